"""SIG (Barni, Kallas and Tondi, 2019): x' = clip(x + A·sin(2π·f·column / width)).

The original changes no label, which `sig_clean_label` gives. The default relabels, as the other
triggers here do. Each further target gets two more periods.
"""

import math

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from fedml_filterfl.attacks.base import Goal, Poison, Quota, Trigger
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.data.base import Batch, ClientData
from fedml_filterfl.learning.training import LocalRound


@register_attack("sig")
class SIG(Trigger):
    """Faint vertical stripes over the whole image."""

    class Settings(Options):
        amplitude: float = Field(40 / 255, gt=0, le=1)
        """A: the most that a pixel in [0, 1] changes."""
        frequency: PositiveFloat = 6.0
        """f: periods across the image."""
        clean_label: bool = False
        """Stamp only images of the target class, of which the poison rate is then a share."""

    settings: Settings

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        width, periods = goal.shape[2], settings.frequency + 2 * goal.slot
        phases = 2 * math.pi * periods * torch.arange(width, dtype=torch.float64) / width
        if phases.sin().abs().max() < 1e-9:
            raise InputError(
                f"at sig_frequency {periods:g}, every one of {width} columns falls on a zero of "
                "the wave; choose a lower one"
            )
        self._wave = (settings.amplitude * phases.sin()).float().to(goal.device)

    def stamp(self, images: Tensor) -> Tensor:
        """Add the stripes."""
        return (images + self._wave).clamp(0, 1)

    def usable(self, data: ClientData) -> int:
        """With clean labels, count the images of the target class."""
        if self.settings.clean_label:
            return int((data.tensors()[1] == self.goal.target).sum())
        return len(data)

    def poisoner(self, local: LocalRound) -> Poison:
        """Stamp and relabel, or with clean labels only stamp."""
        if not self.settings.clean_label:
            return super().poisoner(local)
        quota = Quota(self.goal.poison_rate)

        def poison(images: Tensor, labels: Tensor) -> Batch:
            rows = quota.pick(labels == self.goal.target)
            images[rows] = self.stamp(images[rows])
            return images, labels

        return poison
