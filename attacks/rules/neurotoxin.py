"""Neurotoxin (Zhang et al., 2022): hide the backdoor in coordinates that honest training leaves.

The clean gradient comes from the attacker's own data; the authors' code borrows other clients'.
There, weight decay still moves the masked coordinates. Here they stay exactly as received.
"""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.attacks.base import AttackRound, TrainingRule, Trigger
from fedml_filterfl.attacks.common.weights import parameter_pairs
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.core.updates import trainable
from fedml_filterfl.learning.training import LocalRound, fit


def quiet_coordinates(local: LocalRound, fraction: float) -> list[Tensor]:
    """Mark, across all that trains, the ``fraction`` with the smallest gradient on clean data."""
    model, size = local.model.eval(), local.recipe.batch_size
    images, labels = local.data.tensors()
    for batch, truth in zip(images.split(size), labels.split(size), strict=True):
        F.cross_entropy(model(batch), truth, reduction="sum").backward()
    parameters = list(trainable(model).values())
    # One that the loss never reaches could hide nothing.
    slopes = [torch.full_like(p, torch.inf) if p.grad is None else p.grad for p in parameters]
    sizes = torch.cat([slope.reshape(-1) for slope in slopes]).abs()
    count = int(fraction * sum(p.numel() for p in parameters if p.grad is not None))
    model.zero_grad()
    quiet = torch.zeros_like(sizes, dtype=torch.bool)
    quiet[sizes.argsort(stable=True)[:count]] = True
    pieces = quiet.split([p.numel() for p in parameters])
    return [piece.view(p.shape) for piece, p in zip(pieces, parameters, strict=True)]


@register_attack("neurotoxin")
class Neurotoxin(TrainingRule):
    """Trains only the coordinates with the smallest clean gradient, so that the backdoor lasts."""

    class Settings(Options):
        trainable_fraction: float = Field(0.75, gt=0, le=1)
        """Share of the parameters that may change: the authors' "mask ratio"."""

    settings: Settings
    defaults: ClassVar = {"attack_epochs": 10, "attack_learning_rate": 0.03, "attack_anneal": True}

    def train(self, local: AttackRound, trigger: Trigger) -> None:
        """Train on poisoned batches, and put the other coordinates back after each step."""
        masks = quiet_coordinates(local, self.settings.trainable_fraction)
        pairs = parameter_pairs(local)

        def restore() -> None:
            for (now, start), mask in zip(pairs, masks, strict=True):
                now.copy_(now.where(mask, start))

        fit(local, prepare=trigger.poisoner(local), after_step=restore)
