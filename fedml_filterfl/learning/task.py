"""The learning task of a run: the clients' data, the test set and the first model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedml_filterfl.core import seeds
from fedml_filterfl.core.devices import training_device
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import MODELS, call_registered, is_ours
from fedml_filterfl.data.base import ClientData, ImageData, Shape, Share
from fedml_filterfl.data.cameras import camera_owners, photograph
from fedml_filterfl.data.loading import Origin, load_data
from fedml_filterfl.data.partition import partition
from fedml_filterfl.models.base import (
    check_training,
    fastest_layout,
    own_copy,
    take_pixels,
    use_group_norm,
)
from fedml_filterfl.models.memory import check_memory
from fedml_filterfl.models.weights import load_weights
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
    label_counts: Tensor = field(default_factory=lambda: torch.zeros(0, 0, dtype=torch.long))
    """Each client's images of each class, (clients, classes), on the CPU. Empty if unknown."""
    class_names: Sequence[str] = ()
    cautions: Sequence[str] = ()
    """What a reader of the results must know about the data."""
    origin: Origin | None = None


def load_task(settings: Settings) -> Task:
    """Load and share out the data, and build the model."""
    device = training_device(settings.using_gpu, settings.gpu_id)
    data, origin = load_data(settings)
    shares = _share_out(data, settings)
    labels, classes = data.train_labels.cpu().long(), data.classes
    counts = torch.stack([labels[rows].bincount(minlength=classes) for rows in shares])
    model = build_model(data.shape, classes, (data.mean, data.std), settings, device)
    data = data.to(device)
    clients = [Share(data.train_images, data.train_labels, rows, data.augment) for rows in shares]
    for client in camera_owners(len(shares), settings.feature_skew, settings.random_seed):
        rows = shares[client]
        images = photograph(data.train_images[rows], settings.random_seed, client)
        clients[client] = Share(
            images, data.train_labels[rows], torch.arange(len(rows)), data.augment
        )
    return Task(
        clients,
        data.test_images,
        data.test_labels,
        model,
        data.shape,
        classes,
        device,
        counts,
        data.names,
        data.cautions,
        origin,
    )


def _share_out(data: ImageData, settings: Settings) -> Sequence[Tensor]:
    if data.shares is None:
        return partition(
            data.train_labels,
            settings.client_num_in_total,
            settings.partition_alpha if settings.partition_method == "hetero" else None,
            seeds.derive_seed(settings.random_seed, "partition"),
            same_class=settings.partition_top_up == "same_class",
        )
    if settings.clients_from_data and settings.client_num_in_total == 1:  # centralised training
        return [torch.cat(list(data.shares))]
    if len(data.shares) != settings.client_num_in_total and not settings.clients_from_data:
        raise InputError(
            f"data set '{settings.dataset}' defines {len(data.shares)} clients, so set "
            f"client_num_in_total to {len(data.shares)}, not {settings.client_num_in_total}"
        )
    return [torch.as_tensor(rows).cpu().long() for rows in data.shares]


def build_network(shape: Shape, classes: int, settings: Settings) -> nn.Module:
    """Return ``settings.model`` with random weights. It does not yet normalise its input."""
    name = settings.model
    model = own_copy(
        call_registered(f"model '{name}'", MODELS[name], shape, classes, settings), name
    )
    if settings.model_norm == "group":
        use_group_norm(model)
    return model


def build_model(
    shape: Shape,
    classes: int,
    normalisation: tuple[Sequence[Any], Sequence[Any]],
    settings: Settings,
    device: torch.device,
) -> nn.Module:
    """Return the run's first model, checked. It takes pixels."""
    name = settings.model
    if settings.model_width and is_ours(MODELS[name]):
        with torch.device("meta"):
            check_memory(build_network(shape, classes, settings), settings, device)
    # Lazy layers draw their weights in the first forward pass, so that is seeded too.
    with seeds.global_randomness(seeds.generator(settings.random_seed, "model")):
        model = take_pixels(build_network(shape, classes, settings), *normalisation).to(device)
        model = fastest_layout(model, shape, classes, name)
        check_memory(model, settings, device)
        check_training(model, shape, classes, name)
    if settings.initial_model:
        load_weights(model, settings.initial_model)
    return model
