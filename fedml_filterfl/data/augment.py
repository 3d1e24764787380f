"""Augmenting a whole batch at once, on its own device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Crop:
    """Pad with black and cut out a random window of the old size; perhaps mirror it too."""

    flip: bool
    padding: int = 4

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Return an augmented copy, with a draw for each image."""
        count, channels, height, width = images.shape
        shifts = torch.randint(2 * self.padding + 1, (2, count, 1), generator=generator)
        rows, columns = shifts[0] + torch.arange(height), shifts[1] + torch.arange(width)
        if self.flip:
            mirrored = torch.rand(count, 1, generator=generator) < 0.5
            columns = torch.where(mirrored, columns.flip(1), columns)
        rows, columns = (t.to(images.device, non_blocking=True) for t in (rows, columns))
        padded = F.pad(images, (self.padding,) * 4)
        places = (rows[:, :, None] * padded.shape[3] + columns[:, None, :]).view(count, 1, -1)
        return padded.flatten(2).gather(2, places.expand(-1, channels, -1)).view(images.shape)


AUGMENTATIONS = {"none": None, "crop": Crop(flip=False), "crop_flip": Crop(flip=True)}
