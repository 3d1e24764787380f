"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), from IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedml_filterfl.data.base import ImageData
from fedml_filterfl.errors import InputError
from fedml_filterfl.registry import register_dataset
from fedml_filterfl.settings import Settings

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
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


def read_idx(path: Path, dimensions: int) -> Tensor:
    """Read an IDX file of bytes, gzipped or not."""
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", raw)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    values = np.frombuffer(raw, np.uint8, offset=4 * (dimensions + 1))
    if magic != 0x800 + dimensions or values.size != math.prod(shape):
        raise InputError(f"{path} is damaged: its header does not match its {len(raw)} bytes")
    return torch.tensor(values).view(shape)


def _load(name: str, root: Path, mean: float, std: float) -> ImageData:
    paths = _find(root / name / "raw") or _find(root) or _download(name, root)
    train_images, train_labels, test_images, test_labels = (
        read_idx(path, 3 if "images" in path.name else 1) for path in paths
    )
    for other, labels in FIRST_LABELS.items():
        if other != name and train_labels[: len(labels)].tolist() == labels:
            raise InputError(f"the files in {paths[0].parent} are {other}, not {name}")
    return ImageData(
        train_images[:, None], train_labels, test_images[:, None], test_labels, (mean,), (std,)
    )


def _find(folder: Path) -> list[Path]:
    """Return the four files, or nothing if any is missing."""
    choices = ([folder / name, folder / f"{name}.gz"] for name in FILES)
    found = [next(filter(Path.is_file, paths), None) for paths in choices]
    return [path for path in found if path] if all(found) else []


def _download(name: str, root: Path) -> list[Path]:
    import torchvision

    try:
        getattr(torchvision.datasets, name)(str(root), download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {root}, and downloading it failed. Put these files in that folder, "
            f"or point data_cache_dir at them: {', '.join(f'{file}.gz' for file in FILES)}. "
            f"The download said: {' '.join(str(error).split())}"
        ) from error
    return _find(root / name / "raw")
