"""Augmenting a whole batch at once, on its own device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.data.base import Augment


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


@dataclass(frozen=True)
class Cutout:
    """After any other augmentation, fill a square (DeVries and Taylor, 2017). It may jut out."""

    side: int
    colour: Tensor
    """It broadcasts over one image."""
    first: Augment | None = None

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Return an augmented copy, with a draw for each image."""
        images = self.first(images, generator) if self.first else images
        spans = []
        for length in images.shape[2:]:
            start = torch.randint(length, (len(images), 1), generator=generator) - self.side // 2
            spans.append(
                (torch.arange(length) >= start) & (torch.arange(length) < start + self.side)
            )
        square = spans[0][:, None, :, None] & spans[1][:, None, None, :]
        return torch.where(square.to(images.device), self.colour.to(images.device), images)


AUGMENTATIONS = {"none": None, "crop": Crop(flip=False), "crop_flip": Crop(flip=True)}
