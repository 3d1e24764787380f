"""FedML's image data sets, with the clients that FedML gives them.

``fedml.data.load`` is not called. It answers an unknown name with CIFAR-10, downloads even when the
files are there, drops short batches from the test set, and normalises and cuts out parts of images
before a trigger could be stamped. Its readers and partitioners are used on the plain pixels.
"""

import itertools
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from fedml.constants import FEDML_DATA_MNIST_URL
from fedml.data.MNIST.data_loader import read_data

from fedml_filterfl.core.errors import InputError, unknown_name
from fedml_filterfl.data.archives import Source, read_archives
from fedml_filterfl.data.augment import Crop
from fedml_filterfl.data.base import ImageData, check_size
from fedml_filterfl.data.cache import Tensors, cached
from fedml_filterfl.data.cifar import cifar10, cifar100
from fedml_filterfl.data.image_folder import image_folder
from fedml_filterfl.settings import Settings

MAX_JSON_BYTES = 2 << 30
MAX_DRAWS = 20_000
"""FedML draws Dirichlet shares until every client has 10 images, which may be never."""

_CIFAR100 = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)
NORMALISATION = {
    "fedml:femnist": ((0.0,), (1.0,)),
    "fedml:fed_cifar100": _CIFAR100,
    "fedml:cifar10": ((0.49139968, 0.48215827, 0.44653124), (0.24703233, 0.24348505, 0.26158768)),
    "fedml:cifar100": _CIFAR100,
    "fedml:cinic10": ((0.47889522, 0.47227842, 0.43047404), (0.24205776, 0.23828046, 0.25874835)),
}
"""The mean and deviation of FedML's loaders. MNIST's follow from its files."""

LEAF_MNIST = Source(
    "FedML's MNIST",
    FEDML_DATA_MNIST_URL.removesuffix("MNIST.zip"),
    {"MNIST.zip": None},
    "MNIST/train/*.json and MNIST/test/*.json",
)


def load_data(settings: Settings) -> ImageData:
    """Load ``settings.dataset``, with its ``shares`` set."""
    if settings.dataset not in LOADERS:
        raise InputError(unknown_name("FedML image data set", settings.dataset, LOADERS))
    data = LOADERS[settings.dataset](settings)
    if settings.normalisation == "fedml" and settings.dataset in NORMALISATION:
        mean, std = NORMALISATION[settings.dataset]
        data = replace(data, mean=mean, std=std)
    return data


def _mnist(settings: Settings) -> ImageData:
    root = settings.data_cache_dir
    if folder := _find_leaf(root):
        files = sorted(folder.glob("t*/*.json"))
        tensors = cached(f"leaf {folder}", files, lambda: _read_leaf(folder))
    else:
        tensors = read_archives(LEAF_MNIST.fetch(root), lambda top: _read_leaf(top / "MNIST"))
    train, test = tensors["train_images"], tensors["test_images"]
    low = torch.minimum(train.amin(0), test.amin(0))
    high = torch.maximum(train.amax(0), test.amax(0))
    cautions, shift, span = [], torch.zeros(1), torch.ones(1)
    if low.min() < 0 or high.max() > 1:
        # Files in this format are often standardised pixel by pixel. A trigger needs pixels.
        span = (high - low).clamp(min=1e-6) if low.min() < 0 else high.max()[None]
        shift = low if low.min() < 0 else shift
        tensors |= {"train_images": (train - shift) / span, "test_images": (test - shift) / span}
        cautions = ["The values in FedML's MNIST files were rescaled to pixels from 0 to 1."]
    data = _with_clients(tensors, cautions=cautions)
    if settings.normalisation == "auto":
        return data
    # The model maps the pixels back to the stored values. A pixel that never varies is stored
    # as black, and gets a range all the same, or a trigger could not show there.
    span = span.where(span > 1e-6, 1)
    return replace(data, mean=(-shift / span).tolist(), std=(1 / span).tolist(), cautions=[])


def _find_leaf(root: Path) -> Path | None:
    return next((f for f in (root / "MNIST", root) if any(f.glob("train/*.json"))), None)


def _read_leaf(folder: Path) -> Tensors:
    def clients(split: Mapping[str, Any]) -> Iterable[tuple[np.ndarray, Any]]:
        for _, client in sorted(split.items()):
            yield np.asarray(client["x"], np.float32).reshape(-1, 1, 28, 28), client["y"]

    for path in folder.glob("t*/*.json"):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 30} GiB")
    try:
        _, _, train, test = read_data(folder / "train", folder / "test")
        return _join(clients(train), clients(test))
    except json.JSONDecodeError as error:  # FedML does not say which file it was reading
        paths = (p for p in folder.glob("t*/*.json") if p.read_text(errors="replace") == error.doc)
        raise InputError(f"{next(paths, folder)} is damaged: {error}") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"the JSON files in {folder} are damaged: {error!r}") from error


def _hdf5(package: str, key: str, augment: Crop | None, settings: Settings) -> ImageData:
    """Read a data set of TensorFlow Federated's, which has a group for each client."""
    import h5py

    module, root = import_module(f"fedml.data.{package}.data_loader"), settings.data_cache_dir
    paths = [root / module.DEFAULT_TRAIN_FILE, root / module.DEFAULT_TEST_FILE]
    if not all(map(Path.is_file, paths)):
        raise InputError(
            f"{settings.dataset} is not in {root}, and FedML does not download it. Put in that "
            f"folder, or point data_cache_dir at: {paths[0].name}, {paths[1].name}"
        )

    def clients(path: Path) -> Iterable[tuple[np.ndarray, Any]]:
        try:
            with h5py.File(path, "r") as file:
                for client in file["examples"].values():
                    check_size(len(client[key]), (1, *client[key].shape[1:3]))
                    values = client[key][()]
                    if values.dtype.kind == "f":
                        values = np.rint(255 * values)
                    images = values[:, None] if values.ndim == 3 else values.transpose(0, 3, 1, 2)
                    yield images.astype(np.uint8), client["label"][()]
        except (OSError, KeyError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from error

    tensors = cached(f"hdf5 {paths[0]}", paths, lambda: _join(*map(clients, paths)))
    return _with_clients(tensors, augment=augment)


def _join(*splits: Iterable[tuple[np.ndarray, Any]]) -> Tensors:
    """Join each client's images and labels, for training and for testing."""
    tensors = {}
    for split, clients in zip(("train", "test"), splits, strict=True):
        parts, total = [], 0
        for images, labels in clients:
            check_size(total := total + len(images), images.shape[1:], images.itemsize)
            parts.append((torch.tensor(images), torch.tensor(labels).long().flatten()))
            if len(images) != len(parts[-1][1]):
                raise InputError(f"{split} client {len(parts) - 1} has not one label an image")
        if not parts:
            raise InputError(f"the data set's {split} file has no clients")
        joined = map(torch.cat, zip(*parts, strict=True))
        tensors[f"{split}_images"], tensors[f"{split}_labels"] = (t.contiguous() for t in joined)
        tensors.setdefault("sizes", torch.tensor([len(labels) for _, labels in parts]))
    return tensors


def _with_clients(tensors: Mapping[str, torch.Tensor], **details: Any) -> ImageData:
    splits = dict(tensors)
    sizes = splits.pop("sizes").tolist()
    shares = torch.arange(sum(sizes)).split(sizes)
    return ImageData.of(splits, shares=shares, **details).standardised()


def _partitioned(module_name: str, load: Callable[[Settings], ImageData], s: Settings) -> ImageData:
    """Read the images ourselves, and let FedML's module share them out."""
    module, name = import_module(f"fedml.data.{module_name}"), module_name.partition(".")[0]
    data = load(s)
    labels, clients = data.train_labels.numpy(), s.client_num_in_total
    hopeless = InputError(
        f"FedML finds no way to share {len(labels)} images among {clients} clients; "
        "raise partition_alpha or lower client_num_in_total"
    )
    if clients * (10 if s.partition_method == "hetero" else 1) > len(labels):
        raise hopeless
    dirichlet, draws = np.random.dirichlet, itertools.count()

    def draw(alpha: np.ndarray) -> np.ndarray:
        if next(draws) >= MAX_DRAWS:
            raise hopeless
        return dirichlet(alpha)

    # CIFAR-10's functions take and return more values, none of which bears on the shares.
    extra = (None,) * 3 if name == "cifar10" else ()
    with (
        patch.object(module, f"load_{name}_data", return_value=(labels,) * 4 + extra[:2]),
        patch.object(module, "logging", logging.getLogger(__name__)),  # spares the root logger
        patch.object(np.random, "dirichlet", draw),
        np.errstate(invalid="ignore"),
    ):
        found = module.partition_data(
            name, None, s.partition_method, clients, s.partition_alpha, *extra
        )[4]
    shares = [torch.tensor(found[client]) for client in range(clients)]
    fixed = ["FedML's CIFAR-10 shares are the same for every random_seed."] if extra else []
    return replace(data, shares=shares, augment=Crop(flip=True), cautions=[*data.cautions, *fixed])


def _cinic10(settings: Settings) -> ImageData:
    data = image_folder(settings)
    if data.classes != 10:
        raise InputError(f"{settings.data_cache_dir} has {data.classes} classes, not CINIC-10's 10")
    return data.expecting("CINIC-10", 90_000, 90_000)


LOADERS: dict[str, Callable[[Settings], ImageData]] = {
    "fedml:mnist": _mnist,
    "fedml:femnist": partial(_hdf5, "FederatedEMNIST", "pixels", None),
    "fedml:fed_cifar100": partial(_hdf5, "fed_cifar100", "image", Crop(flip=True, padding=0)),
    "fedml:cifar10": partial(_partitioned, "cifar10.efficient_loader", cifar10),
    "fedml:cifar100": partial(_partitioned, "cifar100.data_loader", cifar100),
    "fedml:cinic10": partial(_partitioned, "cinic10.data_loader", _cinic10),
}
