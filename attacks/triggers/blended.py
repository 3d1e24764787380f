"""Blended (Chen et al., 2017): x' = (1 − a)·x + a·k, with one key image k for the whole run.

The FilterFL paper's key is a copyrighted picture, so the default here is seeded noise.
"""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from fedml_filterfl.attacks.base import Goal, Trigger
from fedml_filterfl.attacks.common.pictures import Paths, path_for_target, read_fitted
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_attack


@register_attack("blended")
class Blended(Trigger):
    """A faint key image over the whole picture."""

    class Settings(Options):
        alpha: float = Field(0.1, gt=0, lt=1)
        """The key's weight in the blend."""
        image: Paths = ()
        """Your key, one for each target; it is resized. By default, noise of 0s and 1s."""

    settings: Settings
    defaults: ClassVar = {
        "attack_poison_rate": 0.5,
        "attack_epochs": 10,
        "attack_learning_rate": 0.03,
        "attack_anneal": True,
    }
    single_defaults: ClassVar = {"attack_poison_rate": 0.3}

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        if path := path_for_target(settings.image, goal, "blended_image"):
            key = read_fitted(path, goal.shape)
        else:
            key = torch.rand(goal.shape, generator=goal.generator).round()
        self._key = key.to(goal.device)

    def stamp(self, images: Tensor) -> Tensor:
        """Blend the key in."""
        return images.lerp(self._key, self.settings.alpha)

    def cautions(self) -> list[str]:
        """Say when the key is not a picture."""
        if self.settings.image:
            return []
        return ["Blended's key is seeded noise, not the FilterFL paper's picture (blended_image)."]
