"""A3FL (Zhang et al., 2023): a patch that works on the global model and survives unlearning.

The patch is shared by all attackers and carried from round to round. Departures from the authors'
code: the patch is made of valid pixels; the two models are compared by the cosine of their
convolutions' weights, not of left-over gradients; and the default budget is far smaller.
"""

import copy
from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fedml_filterfl.attacks.base import Goal, Trigger
from fedml_filterfl.attacks.common.pictures import paste, place
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.core.updates import State, trainable
from fedml_filterfl.learning.training import LocalRound, Recipe, fit
from fedml_filterfl.models.base import first_order

MARGIN = 2


@torch.no_grad()
def similarity(first: nn.Module, second: nn.Module) -> Tensor:
    """Return the mean cosine of two models' convolutions or, with none, of their parameters."""
    pairs = list(zip(trainable(first).values(), trainable(second).values(), strict=True))
    pairs = [pair for pair in pairs if pair[0].ndim == 4] or pairs
    return torch.stack([F.cosine_similarity(a.flatten(), b.flatten(), 0) for a, b in pairs]).mean()


@register_attack("a3fl")
class A3FL(Trigger):
    """A patch, optimised each round against the global model and one that has unlearned it."""

    class Settings(Options):
        size: PositiveInt = 5
        """The side of the square patch."""
        passes: PositiveInt = 6
        """Passes over one attacker's data in each attacked round. The authors make 200."""
        unlearn_epochs: PositiveInt = 1
        """Epochs that make the unlearned model. The authors train 5."""
        refresh: PositiveInt = 3
        """The unlearned model is remade after so many passes. The authors: after each."""
        step: PositiveFloat = 0.02
        """The change to each pixel for each batch. The authors' is about 0.0025, for 200 passes."""
        weight: NonNegativeFloat = 0.01
        """The weight of the unlearned model's loss."""

    settings: Settings
    defaults: ClassVar = {
        "attack_poison_rate": 0.25,
        "attack_learning_rate": 0.03,
        "attack_anneal": True,
    }

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        box = (settings.size, settings.size)
        self._where = place(goal.slot, box, goal.shape, MARGIN)
        self._patch = torch.full((goal.shape[0], *box), 0.5, device=goal.device)

    def stamp(self, images: Tensor) -> Tensor:
        """Paste the current patch."""
        return paste(images, self._patch, self._where)

    def search(self, local: LocalRound, first: bool) -> None:
        """Descend the target's loss on both models, with the round's first attacker's data."""
        if not first:
            return
        settings, model, unlearned = self.settings, local.model.eval(), None
        for done in range(settings.passes):
            if done and (done - 1) % settings.refresh == 0:
                unlearned = self.unlearn(local)
                weight = settings.weight * similarity(model, unlearned)
            for images, labels in local.data.batches(local.recipe.batch_size, local.generator):
                patch = self._patch.detach().requires_grad_()
                images = paste(images, patch, self._where)
                target = torch.full_like(labels, self.goal.target)
                loss = F.cross_entropy(first_order(model)(images), target)
                if unlearned is not None:
                    loss = loss + weight * F.cross_entropy(first_order(unlearned)(images), target)
                [slope] = torch.autograd.grad(loss, patch)
                self._patch = (self._patch - settings.step * slope.sign()).clamp(0, 1)

    def unlearn(self, local: LocalRound) -> nn.Module:
        """Return a copy of the model, trained on triggered images with their true labels."""
        model = copy.deepcopy(local.model)
        recipe = Recipe(self.settings.unlearn_epochs, local.recipe.batch_size, 0.01, 0.9, 5e-4)
        fit(
            replace(local, model=model, recipe=recipe),
            prepare=lambda images, labels: (self.stamp(images), labels),
        )
        return model.eval()

    def cautions(self) -> list[str]:
        """Record a budget under the authors'."""
        cautions = self.reduced_budget("a3fl", passes=200, unlearn_epochs=5)
        if (refresh := self.settings.refresh) > 1:
            cautions.append(f"Reduced budget: a3fl_refresh is {refresh}; its authors use 1.")
        return cautions

    def state_dict(self) -> State:
        """Return the patch."""
        return {"patch": self._patch}

    def load_state_dict(self, state: State) -> None:
        """Restore the patch."""
        self._patch = state["patch"].to(self.goal.device)
