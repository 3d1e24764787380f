"""The parts of an attack: a trigger, and a rule for local training.

An attack registers one of the two, or a class that is both. Unless the config names the other
part, it is BadNets's stripe or plain training.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedml_filterfl.core.component import Component, Options
from fedml_filterfl.data.base import Batch, ClientData, Shape
from fedml_filterfl.learning.training import LocalRound, Recipe, fit
from fedml_filterfl.settings.attack import SameAs

Stamp = Callable[[Tensor], Tensor]
Poison = Callable[[Tensor, Tensor], Batch]
"""Poisons a shuffled batch of images and labels, possibly in place."""

_ROUND_DOWN_FROM = 16
_ROUNDING_SLACK = 1e-9


@dataclass(frozen=True)
class Goal:
    """What the attackers want, and what they know before round 1."""

    targets: tuple[int, ...]
    slot: int
    """Each target has a trigger of its own. This one serves ``targets[slot]``."""
    poison_rate: float
    attackers: tuple[int, ...]
    """The malicious clients, in ascending order."""
    shape: Shape
    classes: int
    device: torch.device
    generator: torch.Generator
    """For draws that last the whole run, such as a key image. Use it only in ``__init__``."""
    defenses: Mapping[str, Options] = field(default_factory=dict)
    """The settings of each defense in use, by name."""

    @property
    def target(self) -> int:
        """The class that this trigger should bring about."""
        return self.targets[self.slot]


@dataclass(frozen=True, kw_only=True)
class AttackRound(LocalRound):
    """An attacker's local round. ``recipe`` is the attackers' own."""

    honest: Recipe
    """How this client would have trained."""
    scale: float
    """What the update will be multiplied by after training."""


class Quota:
    """Counts off a share of a local round's images, batch by batch.

    Fractions carry over to the next batch, so the rate holds however small the batches are, and
    the first image always counts.
    """

    def __init__(self, rate: float) -> None:
        self._rate, self._seen, self._taken = rate, 0, 0

    def take(self, size: int) -> int:
        """Return how many of the next ``size`` images to poison."""
        self._seen += size
        count = math.ceil(self._rate * self._seen * (1 - _ROUNDING_SLACK)) - self._taken
        self._taken += count
        return count

    def pick(self, eligible: Tensor) -> Tensor:
        """Return which rows to poison, among those that a mask marks."""
        rows = eligible.nonzero().flatten()
        return rows[: self.take(len(rows))]


class Part(Component):
    """What triggers and training rules share."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """This attack's own defaults for the shared ``attack_*`` keys."""
    single_defaults: ClassVar[Mapping[str, Any]] = {}
    """Laid over ``defaults`` in the single schedule."""
    is_trigger: ClassVar[bool] = False
    is_rule: ClassVar[bool] = False

    def __init__(self, settings: Any, goal: Goal) -> None:
        """Raise :class:`InputError` here for settings that cannot work with ``goal``."""
        self.settings = settings
        self.goal = goal

    def check(self, model: nn.Module) -> None:
        """Raise :class:`InputError` for a network that cannot be attacked."""


class Trigger(Part):
    """The change to an image that should make the model answer the target."""

    is_trigger = True

    def stamp(self, images: Tensor) -> Tensor:
        """Return a triggered copy of a batch of pixels in [0, 1]. ASR is measured with this."""
        raise NotImplementedError

    def training_stamp(self, client: int) -> Stamp:
        """Return what ``client`` stamps while it trains."""
        return self.stamp

    def poisoned_counts(self, local: LocalRound) -> Callable[[int], int]:
        """Return what tells, batch by batch, how many of so many images to poison.

        Where a full batch has 16 poisoned images or more, the count is rounded down, as in the
        FilterFL authors' code. Below that, rounding would distort the rate, so it is a quota.
        """
        rate = self.goal.poison_rate
        if rate * local.recipe.batch_size < _ROUND_DOWN_FROM:
            return Quota(rate).take
        return lambda size: max(1, int(rate * size + _ROUNDING_SLACK))

    def poisoner(self, local: LocalRound) -> Poison:
        """Return what stamps and relabels the batches of one local round."""
        counts, stamp = self.poisoned_counts(local), self.training_stamp(local.client)

        def poison(images: Tensor, labels: Tensor) -> Batch:
            if count := counts(len(labels)):
                images[:count] = stamp(images[:count])
                labels[:count] = self.goal.target
            return images, labels

        return poison

    def usable(self, data: ClientData) -> int:
        """Count the images that could be poisoned. An attacker with none trains honestly."""
        return len(data)

    @classmethod
    def roles(cls, settings: Any) -> int:
        """Return how many attackers the trigger takes. ``goal.attackers`` get roles in turn."""
        return 1

    def search(self, local: LocalRound, first: bool) -> None:
        """Improve the trigger with one attacker's data, before any attacker of the round trains.

        It runs in the server's process, for each of the round's attackers; ``first`` marks the
        first. ``local.model`` is a scratch copy of the global model. The result travels through
        :meth:`state_dict`, so replace its tensors and never change them in place.
        """

    @classmethod
    def optimised(cls) -> bool:
        """Tell whether the trigger has a search. Its ASR then gets a floor beside it."""
        return cls.search is not Trigger.search


class TrainingRule(Part):
    """How an attacker trains. This base class is plain training on poisoned batches."""

    is_rule = True

    def train(self, local: AttackRound, trigger: Trigger) -> None:
        """Train ``local.model``. Remember things only in ``local.memory``."""
        fit(local, prepare=trigger.poisoner(local))

    def scale(self, local: AttackRound) -> float:
        """Return what to multiply the trained update by."""
        return local.scale


class Untargeted(Trigger, TrainingRule):
    """An attack on accuracy. It has no trigger, so its runs report no ASR."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "attack_poison_rate": 1.0,
        "attack_epochs": SameAs("epochs"),
        "attack_learning_rate": SameAs("learning_rate"),
    }
    single_defaults = defaults
