"""The learning task of a run: the clients' data, the test set and the first model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedml_filterfl import seeds
from fedml_filterfl.data.augment import AUGMENTATIONS
from fedml_filterfl.data.base import ClientData, ImageData, Shape, Share
from fedml_filterfl.data.partition import partition
from fedml_filterfl.errors import InputError
from fedml_filterfl.hardware import training_device
from fedml_filterfl.models.base import fastest_layout, load_weights, take_pixels
from fedml_filterfl.registry import DATASETS, MODELS
from fedml_filterfl.settings import Settings


@dataclass(frozen=True)
class Task:
    """Everything lies on ``device``. The model takes pixels; copy it before changing it."""

    clients: Sequence[ClientData]
    test_images: Tensor
    test_labels: Tensor
    model: nn.Module
    shape: Shape
    classes: int
    device: torch.device


def load_task(settings: Settings) -> Task:
    """Load and share out the data, and build the model."""
    device = training_device(settings)
    with seeds.global_randomness(seeds.generator(settings.random_seed, "dataset")):
        data = DATASETS[settings.dataset](settings)
    if not isinstance(data, ImageData):
        raise InputError(f"data set '{settings.dataset}' must return an ImageData")
    if settings.augmentation != "auto":
        data = replace(data, augment=AUGMENTATIONS[settings.augmentation])
    data = data.to(device)
    shares = partition(
        data.train_labels,
        settings.client_num_in_total,
        settings.partition_alpha if settings.partition_method == "hetero" else None,
        seeds.derive_seed(settings.random_seed, "partition"),
    )
    with seeds.global_randomness(seeds.generator(settings.random_seed, "model")):
        model = MODELS[settings.model](data.shape, data.classes, settings)
    model = take_pixels(model, data.mean, data.std).to(device)
    model = fastest_layout(model, data.shape, data.classes, settings.model)
    if settings.initial_model:
        load_weights(model, settings.initial_model)
    clients = [Share(data.train_images, data.train_labels, rows, data.augment) for rows in shares]
    return Task(
        clients, data.test_images, data.test_labels, model, data.shape, data.classes, device
    )
