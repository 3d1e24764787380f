"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), from IDX files."""

import gzip
import math
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedml_filterfl.core import seeds
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_dataset
from fedml_filterfl.data.archives import Source
from fedml_filterfl.data.base import Batch, ImageData
from fedml_filterfl.settings import Settings

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
MAX_FILE_BYTES = 1 << 30
ADDRESSES = {
    "MNIST": "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "FashionMNIST": "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
}
# The two data sets use the same file names. Their first training labels tell them apart.
FIRST_LABELS = {
    "MNIST": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4],
    "FashionMNIST": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5],
}


@register_dataset("mnist")
def mnist(settings: Settings) -> ImageData:
    """70,000 handwritten digits, 28×28 grey."""
    return _load("MNIST", settings.data_cache_dir, 0.1307, 0.3081)


@register_dataset("fashion_mnist")
def fashion_mnist(settings: Settings) -> ImageData:
    """70,000 pictures of clothes, 28×28 grey."""
    return _load("FashionMNIST", settings.data_cache_dir, 0.2860, 0.3530)


@register_dataset("mnist_pairs")
def mnist_pairs(settings: Settings) -> ImageData:
    """Two MNIST digits side by side, 28×56 grey, as the 100 numbers from 00 to 99."""
    data = mnist(settings)
    train = _pair(data.train_images, data.train_labels)
    test = _pair(data.test_images, data.test_labels)
    return replace(
        data, train_images=train[0], train_labels=train[1], test_images=test[0], test_labels=test[1]
    )


def _pair(images: Tensor, labels: Tensor) -> Batch:
    """Use each image once on the left and once on the right, the same way for every seed."""
    right = torch.randperm(len(labels), generator=seeds.generator(0, "pairs"))
    return torch.cat([images, images[right]], dim=3), 10 * labels.long() + labels[right]


def read_idx(path: Path, dimensions: int) -> Tensor:
    """Read an IDX file of bytes, gzipped or not."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")  # a browser may unpack and keep the name
            raw = (gzip.GzipFile(fileobj=file) if zipped else file).read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise InputError(f"{path} holds more than the limit of {MAX_FILE_BYTES:,} bytes")
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", raw)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    values = np.frombuffer(raw, np.uint8, offset=4 * (dimensions + 1))
    if magic != 0x800 + dimensions or values.size != math.prod(shape):
        raise InputError(f"{path} is damaged: its header does not match its {len(raw)} bytes")
    return torch.tensor(values).view(shape)


def _load(name: str, root: Path, mean: float, std: float) -> ImageData:
    paths = _find(root / name / "raw") or _find(root) or _download(name, root)
    tensors = [read_idx(path, 3 if "images" in path.name else 1) for path in paths]
    train_images, train_labels, test_images, test_labels = tensors
    for other, first in FIRST_LABELS.items():
        if other != name and train_labels[: len(first)].tolist() == first:
            raise InputError(f"the files in {paths[0].parent} are {other}, not {name}")
    for images, labels, path in zip(tensors[::2], tensors[1::2], paths[1::2], strict=True):
        if len(images) != len(labels) or (labels > 9).any():
            raise InputError(f"{path} is damaged: it lacks a label from 0 to 9 for each image")
    return ImageData(
        train_images[:, None], train_labels, test_images[:, None], test_labels, (mean,), (std,)
    ).expecting(name, 60_000, 10_000)


def _find(folder: Path) -> list[Path]:
    """Return the four files, or nothing if any is missing."""
    choices = ([folder / name, folder / f"{name}.gz"] for name in FILES)
    found = [next(filter(Path.is_file, paths), None) for paths in choices]
    return [path for path in found if path] if all(found) else []


def _download(name: str, root: Path) -> list[Path]:
    """Return the four files, of which some may be there, packed or not."""
    import torchvision

    checksums = dict(getattr(torchvision.datasets, name).resources)
    plain = Source(name, "", dict.fromkeys(FILES)).find(root, f"{name}/raw")
    files = {f"{f}.gz": checksums[f"{f}.gz"] for f, p in zip(FILES, plain, strict=True) if not p}
    fetched = iter(
        Source(name, ADDRESSES[name], files).fetch(root, f"{name}/raw", partly=any(plain))
    )
    return [path or next(fetched) for path in plain]
