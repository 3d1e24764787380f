"""FedML's label flipping (after Tolpegin et al., 2020), with fixed attackers and working swaps."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

from fedml_filterfl.attacks.base import Goal, Poison, Quota, Untargeted
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.data.base import Batch, ClientData
from fedml_filterfl.learning.training import LocalRound
from fedml_filterfl.settings.types import Several

Classes = Annotated[tuple[NonNegativeInt, ...], Several, Field(min_length=1)]


@register_attack("label_flipping")
class LabelFlipping(Untargeted):
    """Trains with some classes relabelled. No trigger, so no ASR."""

    class Settings(Options):
        original_classes: Classes = (0, 1)
        """The classes to relabel; FedML's `original_class_list`."""
        target_classes: Classes = (1, 0)
        """What each becomes; FedML's `target_class_list`."""

        @model_validator(mode="after")
        def _pair_up(self) -> LabelFlipping.Settings:
            old, new = self.original_classes, self.target_classes
            if not len(set(old)) == len(old) == len(new) or old == new:
                raise ValueError(
                    "the two class lists must be equally long and differ, "
                    "and no original class may come twice"
                )
            return self

    settings: Settings

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        if (highest := max(settings.original_classes + settings.target_classes)) >= goal.classes:
            raise InputError(
                f"label_flipping names class {highest}, but the classes are 0 to {goal.classes - 1}"
            )
        flipped = torch.arange(goal.classes)
        flipped[list(settings.original_classes)] = torch.tensor(settings.target_classes)
        self._flipped = flipped.to(goal.device)

    def usable(self, data: ClientData) -> int:
        """Count the images whose label would change."""
        labels = data.tensors()[1]
        return int((self._flipped[labels] != labels).sum())

    def poisoner(self, local: LocalRound) -> Poison:
        """Relabel a share of the images of the original classes."""
        quota = Quota(self.goal.poison_rate)

        def poison(images: Tensor, labels: Tensor) -> Batch:
            rows = quota.pick(self._flipped[labels] != labels)
            labels[rows] = self._flipped[labels[rows]]
            return images, labels

        return poison
