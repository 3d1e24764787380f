"""Images in memory. Outside a model they are always pixels in [0, 1], shaped (N, C, H, W)."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.core.errors import InputError

Batch = tuple[Tensor, Tensor]
Shape = tuple[int, int, int]
Augment = Callable[[Tensor, torch.Generator], Tensor]

MAX_IMAGES = 2_000_000
MAX_CLASSES = 10_000
MAX_SIDE = 512
MAX_BYTES = 8 << 30
FEDML_SHUFFLE_SEED = 100


def check_size(count: int, shape: Sequence[int], bytes_each: int = 1) -> None:
    """Refuse ``count`` images of this shape, before they are read, if they pass a limit."""
    _, height, width = shape
    size = count * math.prod(shape) * bytes_each
    if count > MAX_IMAGES:
        raise InputError(f"{count:,} images are more than the limit of {MAX_IMAGES:,}")
    if max(height, width) > MAX_SIDE or size > MAX_BYTES:
        raise InputError(
            f"{count:,} images of {width}×{height} take {size / 2**30:.1f} GiB; the limits are "
            f"{MAX_SIDE} pixels a side and {MAX_BYTES >> 30} GiB. Set a smaller image_size"
        )


def as_pixels(images: Tensor) -> Tensor:
    """Return stored images, which may be bytes, as floats in [0, 1]."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def over_image(values: Sequence[Any]) -> Tensor:
    """Return a mean or a deviation, by channel or by pixel, in the shape that fits an image."""
    tensor = torch.tensor(values, dtype=torch.float32)
    return tensor if tensor.ndim == 3 else tensor.view(-1, 1, 1)


def resize(images: Tensor, side: int) -> Tensor:
    """Stretch stored images to squares, keeping their type."""
    if images.shape[2:] == (side, side):
        return images
    check_size(len(images), (images.shape[1], side, side), images.element_size())
    result = images.new_empty(*images.shape[:2], side, side)
    for batch, out in zip(images.split(256), result.split(256), strict=True):
        pixels = F.interpolate(as_pixels(batch), side, mode="bilinear", antialias=True).clamp_(0, 1)
        out.copy_(pixels.mul_(255).round_() if images.dtype == torch.uint8 else pixels)
    return result


@dataclass(frozen=True)
class ImageData:
    """A whole data set. Images are bytes, or floats in [0, 1]; labels count from 0."""

    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor
    mean: Sequence[Any] = (0.5,)
    """With ``std``, how models normalise their input: one value, one a channel, or one a pixel."""
    std: Sequence[Any] = (0.5,)
    augment: Augment | None = None
    """Applied to each training batch, before any trigger."""
    names: Sequence[str] = ()
    """The classes' names by label, if they have any."""
    shares: Sequence[Tensor] | None = None
    """Each client's rows of the training set, if the data set defines its own clients."""
    cautions: Sequence[str] = ()
    """What a reader of the results must know about the data."""

    @classmethod
    def of(cls, tensors: Mapping[str, Any], **details: Any) -> ImageData:
        """Build a data set from its four tensors by name."""
        return cls(**tensors, **details)

    def __post_init__(self) -> None:
        _check_split("training", self.train_images, self.train_labels)
        _check_split("test", self.test_images, self.test_labels)
        if self.test_images.shape[1:] != self.shape:
            raise InputError(
                f"training images are {self.shape}, test images {tuple(self.test_images.shape[1:])}"
            )
        if not 2 <= self.classes <= MAX_CLASSES:
            raise InputError(f"a data set needs 2 to {MAX_CLASSES:,} classes, not {self.classes:,}")
        channels = self.shape[0]
        mean, std = over_image(self.mean), over_image(self.std)
        if {mean.shape, std.shape} - {(1, 1, 1), (channels, 1, 1), self.shape} or std.min() <= 0:
            raise InputError(f"mean and std need 1 or {channels} values each, and std must be > 0")
        for client, share in enumerate(self.shares or ()):
            rows = torch.as_tensor(share)
            if rows.ndim != 1 or not len(rows):
                raise InputError(f"client {client} of the data set has no training images")
            whole = not rows.is_floating_point() and rows.dtype != torch.bool
            if not whole or rows.min() < 0 or rows.max() >= len(self.train_labels):
                raise InputError(f"client {client}'s share is not row numbers of the training set")

    @property
    def shape(self) -> Shape:
        """Channels, height and width."""
        channels, height, width = self.train_images.shape[1:]
        return channels, height, width

    @property
    def classes(self) -> int:
        """The number of classes."""
        return int(max(self.train_labels.max(), self.test_labels.max())) + 1

    def expecting(self, title: str, train: int, test: int) -> ImageData:
        """Return the data set, with a caution unless it has as many images as the published one."""
        found = len(self.train_labels), len(self.test_labels)
        if found == (train, test):
            return self
        caution = (
            f"This copy of {title} has {found[0]:,} training and {found[1]:,} test images; "
            f"the published one has {train:,} and {test:,}."
        )
        return replace(self, cautions=[*self.cautions, caution])

    def resized(self, side: int) -> ImageData:
        """Return the data set with square images of ``side``."""
        if over_image(self.mean).shape[1:] not in ((1, 1), (side, side)):
            raise InputError(
                "image_size cannot change a data set that is normalised pixel by pixel"
            )
        train, test = resize(self.train_images, side), resize(self.test_images, side)
        return replace(self, train_images=train, test_images=test)

    def standardised(self) -> ImageData:
        """Return the data set with the mean and deviation of up to 4,096 of its training images."""
        sample = self.train_images[:: math.ceil(len(self.train_images) / 4096)]
        moments = torch.zeros(2, self.shape[0], dtype=torch.float64)
        for batch in sample.split(64):
            pixels = as_pixels(batch).cpu().double()
            moments += torch.stack([pixels, pixels.square()]).mean((3, 4)).sum(1) / len(sample)
        mean, square = moments
        std = (square - mean.square()).clamp(min=1e-4).sqrt()
        # Rounded, so that every machine gets the same numbers.
        return replace(
            self, mean=mean.round(decimals=4).tolist(), std=std.round(decimals=4).tolist()
        )

    def to(self, device: torch.device) -> ImageData:
        """Return the data set on ``device``."""
        return replace(
            self,
            train_images=self.train_images.to(device),
            train_labels=self.train_labels.to(device, torch.long),
            test_images=self.test_images.to(device),
            test_labels=self.test_labels.to(device, torch.long),
        )


def _check_split(split: str, images: Tensor, labels: Tensor) -> None:
    if not (isinstance(images, Tensor) and isinstance(labels, Tensor)):
        raise InputError(f"{split} images and labels must be torch tensors")
    if images.ndim != 4 or not len(images) or labels.shape != images.shape[:1]:
        raise InputError(
            f"{split} data needs images (N, C, H, W) and labels (N,) with N > 0, "
            f"not {tuple(images.shape)} and {tuple(labels.shape)}"
        )
    check_size(len(images), images.shape[1:], images.element_size())
    if labels.is_floating_point() or labels.min() < 0:
        raise InputError(f"{split} labels must be integers from 0")
    if images.dtype != torch.uint8 and not (images.min() >= 0 and images.max() <= 1):
        raise InputError(f"{split} images must be uint8, or floats in [0, 1], not normalised")


class ClientData(Protocol):
    """One client's training data, on the training device."""

    def __len__(self) -> int: ...

    def batches(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        """Yield one shuffled, augmented epoch. Each batch is a copy, free to be changed."""

    def tensors(self) -> Batch:
        """Return a copy of all images and labels."""


@dataclass(frozen=True)
class Share:
    """Some of the rows of a pair of tensors, as :class:`ClientData`."""

    images: Tensor
    labels: Tensor
    rows: Tensor
    augment: Augment | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        """Yield one shuffled, augmented epoch."""
        yield from self._in_order(torch.randperm(len(self), generator=generator), size, generator)

    def fixed_batches(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        """Yield one augmented epoch, in the order that FedML gives a client's MNIST images."""
        order = np.random.RandomState(FEDML_SHUFFLE_SEED).permutation(len(self))
        yield from self._in_order(torch.from_numpy(order), size, generator)

    def _in_order(self, order: Tensor, size: int, generator: torch.Generator) -> Iterator[Batch]:
        for rows in self.rows[order].to(self.images.device, non_blocking=True).split(size):
            images = as_pixels(self.images.index_select(0, rows))
            yield self.augment(images, generator) if self.augment else images, self.labels[rows]

    def tensors(self) -> Batch:
        """Return a copy of all images, not augmented, and their labels."""
        return as_pixels(self.images[self.rows]), self.labels[self.rows]
