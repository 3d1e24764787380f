"""A script's own loaders and model as a task.

Loaders give inputs that are already normalised, and often flattened. Triggers and FilterFL work on
pixels, so inputs are mapped to images in [0, 1], and the model maps them back.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedml_filterfl.core import seeds
from fedml_filterfl.core.digests import digest
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data.base import Batch, Shape
from fedml_filterfl.data.loading import Origin
from fedml_filterfl.learning.task import Task
from fedml_filterfl.models.base import fastest_layout, own_copy, take_pixels
from fedml_filterfl.models.weights import load_weights
from fedml_filterfl.settings import Settings

RANGE_BATCHES = 100
"""Training batches whose extremes, channel by channel, are taken for black and white."""


@dataclass(frozen=True)
class LoaderData:
    """A FedML loader as ``ClientData``. It keeps its own batch size, order and augmentation."""

    loader: Iterable[Any]
    size: int
    shape: Shape
    black: Tensor
    white: Tensor

    def __len__(self) -> int:
        return self.size

    def batches(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        """Yield one epoch, each batch shuffled, since poisoning takes a batch's first images."""
        for images, labels in self._epoch():
            order = torch.randperm(len(labels), generator=generator)
            yield images[order], labels[order]

    def tensors(self) -> Batch:
        """Return one epoch in one piece."""
        images, labels = zip(*self._epoch(), strict=True)
        return torch.cat(images), torch.cat(labels)

    def _epoch(self) -> Iterator[Batch]:
        device = self.black.device
        for inputs, labels in self.loader:
            images = inputs.to(device, torch.float32).reshape(-1, *self.shape)
            yield (images - self.black) / (self.white - self.black), labels.to(device, torch.long)


def image_shape(sample: torch.Size) -> Shape:
    """Return (C, H, W) for an input that is an image, a grey matrix or a flattened square."""
    if len(sample) == 3 and sample[0] <= 4:
        return sample[0], sample[1], sample[2]
    if len(sample) == 2:
        return 1, sample[0], sample[1]
    for channels in (1, 3):
        side = math.isqrt(sample.numel() // channels)
        if len(sample) == 1 and channels * side * side == sample[0]:
            return channels, side, side
    raise InputError(f"the script's inputs have shape {tuple(sample)}, which is not an image")


def script_task(dataset: Any, model: nn.Module, device: torch.device, settings: Settings) -> Task:
    """Build the task from FedML's eight-item data set list and the script's model."""
    _, _, _, test_loader, sizes, loaders, _, classes = dataset
    clients = range(settings.client_num_in_total)
    if missing := [client for client in clients if client not in loaders]:
        raise InputError(f"the script's data set has no loader for client {missing[0]}")
    with seeds.global_randomness(seeds.generator(settings.random_seed, "dataset")):
        batches = itertools.chain.from_iterable(loaders[client] for client in clients)
        inputs = torch.cat([batch[0] for batch in itertools.islice(batches, RANGE_BATCHES)])
        if not inputs.is_floating_point():
            raise InputError(f"the script's inputs are {inputs.dtype}, not float images")
        shape = image_shape(inputs.shape[1:])
        images = inputs.reshape(-1, *shape).to(device, torch.float32)
        black, white = images.amin((0, 2, 3), keepdim=True), images.amax((0, 2, 3), keepdim=True)
        if not (white > black).all():
            raise InputError("a channel of the script's training images is constant or NaN")
        test_images, test_labels = LoaderData(test_loader, 0, shape, black, white).tensors()
        # Training loaders may augment, so only the test set can be told. Its order does not count.
        tests = sorted(digest(*pair) for batch in test_loader for pair in zip(*batch, strict=True))
    shapes = [(name, tensor.shape) for name, tensor in model.state_dict().items()]
    origin = Origin(digest(tests, shapes), {})

    std = 1 / (white - black).flatten()
    model = take_pixels(
        own_copy(model, settings.model), (-black.flatten() * std).tolist(), std.tolist()
    )
    model.register_forward_pre_hook(functools.partial(_reshape, inputs.shape[1:]))
    model = fastest_layout(model.to(device), shape, classes, settings.model)
    if settings.initial_model:
        load_weights(model, settings.initial_model)
    data = [LoaderData(loaders[client], sizes[client], shape, black, white) for client in clients]
    return Task(data, test_images, test_labels, model, shape, classes, device, origin=origin)


def _reshape(sample: torch.Size, model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].reshape(-1, *sample)
