"""F3BA, the focused-flip backdoor (Fang and Chen, 2023).

An attacker flips the signs of a few unimportant weights to match its patch, optimises the patch
for the flipped first layer, and then trains. Each attacker has its own patch; ASR is measured with
their mean. Departures from the authors' code: the patch moves by the sign of its gradient, and the
fifth of the data that guides the flips is drawn anew each time and is also trained on.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fedml_filterfl.attacks.base import (
    AttackRound,
    Goal,
    Stamp,
    TrainingRule,
    Trigger,
)
from fedml_filterfl.attacks.common.layers import Layer, trace
from fedml_filterfl.attacks.common.pictures import paste, place
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.core.updates import State, nest, trainable, unnest
from fedml_filterfl.learning.training import LocalRound, fit
from fedml_filterfl.models.base import first_order
from fedml_filterfl.settings.types import Fraction

MARGIN = 3
GUIDE_SHARE = 0.2
CLEAN_WEIGHT = 0.6
LINEAR_EVERY = 3


def candidates(weight: Tensor, previous: Tensor, share: float) -> Tensor:
    """Mark the ``share`` of a layer's weights with the lowest signed importance (w − w_prev)·w."""
    importance = ((weight - previous) * weight).flatten()
    marked = torch.zeros_like(importance, dtype=torch.bool)
    marked[importance.topk(int(share * len(marked)), largest=False).indices] = True
    return marked.view(weight.shape)


def aligned(weight: Tensor, marked: Tensor, pattern: Tensor) -> Tensor:
    """Give the marked weights the sign of ``pattern``, which is shaped like the layer's input.

    For a convolution, the pattern is first resized to the kernel and mapped to each filter's range.
    """
    if weight.ndim == 4:
        pattern = F.interpolate(pattern[None], weight.shape[2:], mode="bilinear", antialias=True)
        pattern = (pattern - pattern.min()) / (pattern.max() - pattern.min())
        low, high = weight.amin((1, 2, 3), keepdim=True), weight.amax((1, 2, 3), keepdim=True)
        pattern = low + (high - low) * pattern.nan_to_num(1.0)
    return weight.copysign(pattern).where(marked & (pattern != 0), weight)


@register_attack("f3ba")
class F3BA(Trigger, TrainingRule):
    """Flips unimportant weights to answer an optimised patch, then trains."""

    class Settings(Options):
        size: PositiveInt = 3
        """The side of the square patch."""
        passes: PositiveInt = 2
        """Passes of the patch's search."""
        step: PositiveFloat = 0.1
        """The change to each pixel for each batch."""
        conv_share: Fraction = 0.02
        """Share of each convolution's weights that may flip."""
        linear_share: Fraction = 0.001
        """The same for hidden linear layers, which flip in every third round."""

    settings: Settings
    defaults: ClassVar = {
        "attack_poison_rate": 0.5,
        "attack_learning_rate": 0.03,
        "attack_anneal": True,
    }

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        if len(goal.targets) > 1:
            raise InputError("f3ba flips weights for one patch, so it takes one attack_target")
        box = (settings.size, settings.size)
        self._where = place(1, box, goal.shape, MARGIN)
        self._start = torch.rand(goal.shape[0], *box, generator=goal.generator).to(goal.device)
        self._patches: State = {}
        self._first_layers: State = {}
        """By client: the first layer of the last model that it attacked."""

    def check(self, model: nn.Module) -> None:
        """Refuse a network that does not begin with a convolution."""
        layers = list(trace(model, self._start.new_zeros(2, *self.goal.shape)))
        if len(layers) < 2 or not isinstance(layers[0], nn.Conv2d):
            raise InputError("f3ba needs a model with a convolution first, and a layer after it")

    def stamp(self, images: Tensor) -> Tensor:
        """Paste the mean of the patches of those who have attacked."""
        patches = [patch for _, patch in sorted(self._patches.items())] or [self._start]
        return paste(images, torch.stack(patches).mean(0), self._where)

    def training_stamp(self, client: int) -> Stamp:
        """Paste the client's own patch."""
        return lambda images: paste(images, self._patch(client), self._where)

    def _patch(self, client: int) -> Tensor:
        return self._patches.get(str(client), self._start)

    def search(self, local: LocalRound, first: bool) -> None:
        """Widen the gap that the client's patch makes in what the flipped first layer passes on."""
        model, key, patch = local.model, str(local.client), self._patch(local.client)
        guide = _guide(local)
        opening, following, *_ = trace(model, guide[:1])
        weight = opening.weight.detach().clone()
        previous = self._first_layers.get(key)
        for images in guide.split(local.recipe.batch_size) * self.settings.passes:
            with torch.no_grad():
                if previous is not None and _trains(opening):
                    opening.weight.copy_(self._flipped(opening, weight, previous, patch))
                clean = trace(model, images)[following].mean(0)
            patch = patch.detach().requires_grad_()
            gap = trace(model, paste(images, patch, self._where))[following].mean(0) - clean
            gap = gap.mean(0) if gap.ndim == 3 else gap
            [slope] = torch.autograd.grad(gap.square().sum(), patch)
            patch = (patch.detach() + self.settings.step * slope.sign()).clamp(0, 1)
        self._patches[key], self._first_layers[key] = patch, weight

    def _flipped(self, layer: Layer, weight: Tensor, previous: Tensor, pattern: Tensor) -> Tensor:
        share = self.settings.linear_share
        if isinstance(layer, nn.Conv2d):
            share = self.settings.conv_share
            pattern = pattern.unflatten(0, (layer.groups, -1)).mean(0)
        else:
            pattern = pattern.reshape(-1, layer.in_features).mean(0)
        return aligned(weight, candidates(weight, previous, share), pattern)

    @torch.no_grad()
    def flip(self, local: LocalRound, previous: Mapping[str, Tensor]) -> None:
        """Align the layers in forward order, each with what the patch now does to its input."""
        model, clean = local.model, _guide(local)
        stamped = self.training_stamp(local.client)(clean)
        names = {layer: f"{name}.weight" for name, layer in model.named_modules()}
        for depth, layer in enumerate(list(trace(model, clean[:1]))[:-1]):
            if not _trains(layer):
                continue
            if not depth:
                pattern = self._patch(local.client)
            elif _flips(layer, local.round):
                pattern = (trace(model, stamped)[layer] - trace(model, clean)[layer]).mean(0)
            else:
                continue
            layer.weight.copy_(self._flipped(layer, layer.weight, previous[names[layer]], pattern))

    def train(self, local: AttackRound, trigger: Trigger) -> None:
        """Flip, if the client has attacked before, and train on clean and poisoned batches."""
        if self.goal.poison_rate and (previous := unnest("f3ba", local.memory)):
            self.flip(local, previous)
        local.memory.update(nest("f3ba", {k: t.clone() for k, t in local.received.items()}))
        poison = trigger.poisoner(local)

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            poisoned, targets = poison(images.clone(), labels.clone())
            clean = F.cross_entropy(first_order(local.model)(images), labels)
            return F.cross_entropy(first_order(local.model)(poisoned), targets).lerp(
                clean, CLEAN_WEIGHT
            )

        fit(local, loss=loss)

    def cautions(self) -> list[str]:
        """Record a budget under the authors'."""
        return self.reduced_budget("f3ba", passes=2)

    def state_dict(self) -> State:
        """Return each attacker's patch and the first layer that it last saw."""
        return nest("patch", self._patches) | nest("first_layer", self._first_layers)

    def load_state_dict(self, state: State) -> None:
        """Restore the patches and first layers."""
        state = {name: tensor.to(self.goal.device) for name, tensor in state.items()}
        self._patches, self._first_layers = unnest("patch", state), unnest("first_layer", state)


def _guide(local: LocalRound) -> Tensor:
    return next(local.data.batches(math.ceil(GUIDE_SHARE * len(local.data)), local.generator))[0]


def _trains(layer: Layer) -> bool:
    """A weight that is frozen, or computed from others, cannot be flipped."""
    return "weight" in trainable(layer)


def _flips(layer: Layer, round: int) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.kernel_size != (1, 1)
    return round % LINEAR_EVERY == 0
