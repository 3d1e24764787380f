"""The parts of an attack: a trigger, and a rule for local training.

An attack registers one of the two, or a class that is both. BadNets supplies the missing part.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedml_filterfl.component import Component
from fedml_filterfl.data.base import Batch, Shape
from fedml_filterfl.training import Turn, fit


@dataclass(frozen=True)
class Goal:
    """What the attackers want, and what they know before round 1."""

    target: int
    poison_rate: float
    shape: Shape
    classes: int
    device: torch.device
    generator: torch.Generator
    """For draws that last the whole run, such as a key image."""


class Part(Component):
    """What triggers and training rules share."""

    def __init__(self, settings: Any, goal: Goal) -> None:
        """Raise :class:`InputError` here for settings that cannot work with ``goal``."""
        self.settings = settings
        self.goal = goal


class Trigger(Part):
    """The change to an image that should make the model answer the target."""

    def stamp(self, images: Tensor) -> Tensor:
        """Return a triggered copy of a batch of pixels in [0, 1]. ASR is measured with this."""
        raise NotImplementedError

    def poison(self, images: Tensor, labels: Tensor, turn: Turn) -> Batch:
        """Stamp and relabel ⌊rate × size⌋ images of a shuffled batch, and at least one."""
        count = max(1, int(self.goal.poison_rate * len(labels) + 1e-9))
        images[:count] = self.stamp(images[:count])
        labels[:count] = self.goal.target
        return images, labels


class TrainingRule(Part):
    """How an attacker trains. This base class is plain training on poisoned batches."""

    def train(self, turn: Turn, trigger: Trigger) -> None:
        """Turn ``turn.model`` into the model to upload."""
        fit(turn, prepare=lambda images, labels: trigger.poison(images, labels, turn))
