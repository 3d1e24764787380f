"""Reflect, or Refool (Liu et al., 2020): a reflection as if the picture were taken through glass.

The two kinds of reflection, ghost and out of focus, and their random ranges follow the authors'
script. Its lengths are for 560 pixels and are scaled to the image. Departures: poisoned images
are relabelled; the pool of reflections is fixed, with no search; no sample is rejected by SSIM.
"""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.attacks.base import Goal, Trigger
from fedml_filterfl.attacks.common.pictures import Paths, read_fitted
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.data.cameras import blur

GAMMA = 2.2
SCRIPT_SIDE = 560
GHOST_ODDS = 0.49
VARIANTS = 251
TEXTURE_CELL = 3


def ghost(layers: Tensor, shifts: Tensor, weights: Tensor) -> Tensor:
    """Mix each layer with itself moved by ``shifts`` (N, 2) pixels, across and down."""
    moves = torch.eye(2, 3).repeat(len(layers), 1, 1)
    moves[:, :, 2] = -2 * shifts / torch.tensor([layers.shape[3], layers.shape[2]])
    grid = F.affine_grid(moves, list(layers.shape), align_corners=False)
    moved = F.grid_sample(layers, grid, padding_mode="border", align_corners=False)
    return moved.lerp(layers, weights)


@register_attack("reflect")
class Reflect(Trigger):
    """A reflection from a small pool, with a strength and a blur of its own on each image."""

    class Settings(Options):
        images: Paths = ()
        """Your pool of reflections; they are resized. Several targets take them in turn."""
        textures: int = Field(3, ge=1, le=VARIANTS)
        """With no pictures of yours, the pool is so many seeded textures for each target."""

    settings: Settings
    defaults: ClassVar = {"attack_epochs": 10, "attack_learning_rate": 0.03, "attack_anneal": True}

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        generator, (_, height, width) = goal.generator, goal.shape

        def uniform(low: float, high: float, columns: int = 1) -> Tensor:
            return low + (high - low) * torch.rand(VARIANTS, columns, 1, 1, generator=generator)

        pool = self._pool() ** GAMMA
        layers = pool[torch.arange(VARIANTS) % len(pool)]
        unit = max(height, width) / SCRIPT_SIDE
        is_ghost, weights = uniform(0, 1) < GHOST_ODDS, uniform(0.15, 0.5)
        weights = weights.where(uniform(0, 1) < 0.5, 1 - weights)
        ghosts = ghost(layers, unit * uniform(3, 8, 2).flatten(1), weights)
        layers = ghosts.where(is_ghost, blur(layers, unit * uniform(1, 5)))
        rows, columns = (torch.linspace(-1, 1, side) ** 2 for side in (height, width))
        vignette = (-(rows[:, None] + columns)).exp()

        device = goal.device
        self.is_ghost, self._layers = is_ghost.to(device), layers.to(device)
        self._vignette = (vignette / vignette.max()).to(device)
        self._clearness = (1 - uniform(0.05, 0.45)).to(device)
        self._damping = uniform(1.08, 1.18).to(device)
        self._hash = torch.randint(VARIANTS, goal.shape, generator=generator).to(device)

    def _pool(self) -> Tensor:
        goal, (channels, height, width) = self.goal, self.goal.shape
        if paths := self.settings.images:
            targets = len(goal.targets)
            if not targets <= len(paths) <= targets * VARIANTS:
                raise InputError(f"reflect_images needs 1 to {VARIANTS} pictures for each target")
            return torch.stack([read_fitted(p, goal.shape) for p in paths[goal.slot :: targets]])
        cells = (channels, height // TEXTURE_CELL + 1, width // TEXTURE_CELL + 1)
        coarse = torch.rand(self.settings.textures, *cells, generator=goal.generator)
        return F.interpolate(coarse, (height, width), mode="bicubic").clamp(0, 1)

    def variants(self, images: Tensor) -> Tensor:
        """Pick each image's draws by a hash of its pixels, so batch order does not matter."""
        return ((images * 255).round().long() * self._hash).sum((1, 2, 3)) % VARIANTS

    def stamp(self, images: Tensor) -> Tensor:
        """Add each image's reflection, in linear light."""
        chosen = self.variants(images)
        scene, layer, clearness = images**GAMMA, self._layers[chosen], self._clearness[chosen]
        excess = (scene + layer - 1).relu()
        glare = excess.sum((2, 3), keepdim=True) / (excess > 0).sum((2, 3), keepdim=True).clamp(1)
        soft = (layer - glare * self._damping[chosen]).clamp(0, 1) * self._vignette
        added = torch.where(
            self.is_ghost[chosen], (1 - clearness) * layer, (1 - clearness / 2) * soft
        )
        return (clearness * scene + added).clamp(0, 1) ** (1 / GAMMA)

    def cautions(self) -> list[str]:
        """Say how the pool differs from the authors'."""
        pool = "the given pictures" if self.settings.images else "seeded textures (reflect_images)"
        return [f"Reflect's pool is {pool}, with no search for the most effective reflections."]
