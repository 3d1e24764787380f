"""WaNet (Nguyen and Tran, 2021): a smooth warp of the whole image, too slight to see.

Noise mode warps further images with a random jitter on top, and keeps their labels, so that the
model learns this warp and not any warp. The authors augment after warping; here it comes before.
"""

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.attacks.base import Goal, Poison, Trigger
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.data.base import Batch
from fedml_filterfl.learning.training import LocalRound


def warp(images: Tensor, grids: Tensor) -> Tensor:
    """Resample images at one grid of positions in [−1, 1], or at one for each image."""
    grids = grids.clamp(-1, 1).expand(len(images), -1, -1, -1)
    return F.grid_sample(images, grids, align_corners=True).clamp(0, 1)


@register_attack("wanet")
class WaNet(Trigger):
    """A slight, smooth warp of the whole image."""

    class Settings(Options):
        strength: PositiveFloat = 0.5
        """s: scales the warp, which moves a pixel by about s / 2 of its width."""
        grid: int = Field(4, ge=2, le=64)
        """k: control points a side."""
        noise_ratio: NonNegativeFloat = 2.0
        """Images in noise mode, for each poisoned one."""

    settings: Settings

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        if goal.poison_rate * (1 + settings.noise_ratio) > 1 + 1e-9:
            raise InputError(
                f"attack_poison_rate ({goal.poison_rate:g}) leaves too few images for wanet's "
                f"noise mode; lower it, or wanet_noise_ratio to {1 / goal.poison_rate - 1:.2g}"
            )
        _, height, width = goal.shape
        points = 2 * torch.rand(1, 2, settings.grid, settings.grid, generator=goal.generator) - 1
        field = F.interpolate(
            points / points.abs().mean(), (height, width), mode="bicubic", align_corners=True
        )
        still = F.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=True)
        moved = still + settings.strength * field.permute(0, 2, 3, 1) / height
        self._grid = moved.clamp(-1, 1).to(goal.device)

    def stamp(self, images: Tensor) -> Tensor:
        """Warp the images."""
        return warp(images, self._grid)

    def poisoner(self, local: LocalRound) -> Poison:
        """Poison the first images of a batch, and put the next ones in noise mode."""
        counts, ratio = self.poisoned_counts(local), self.settings.noise_ratio

        def poison(images: Tensor, labels: Tensor) -> Batch:
            if count := counts(len(labels)):
                images[:count], labels[:count] = self.stamp(images[:count]), self.goal.target
            if len(noisy := images[count : count + int(ratio * count)]):
                jitter = torch.rand(len(noisy), *self._grid.shape[1:], generator=local.generator)
                jitter = (2 * jitter.to(images.device) - 1) / self.goal.shape[1]
                noisy.copy_(warp(noisy, self._grid + jitter))
            return images, labels

        return poison
