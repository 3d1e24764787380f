"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from the official batches or from class folders."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fedml_filterfl.data.augment import Crop
from fedml_filterfl.data.base import ImageData
from fedml_filterfl.data.batches import read_batch
from fedml_filterfl.data.cache import Tensors
from fedml_filterfl.data.folders import list_splits
from fedml_filterfl.errors import InputError
from fedml_filterfl.registry import register_dataset
from fedml_filterfl.settings import Settings


@register_dataset("cifar10")
def cifar10(settings: Settings) -> ImageData:
    """60,000 photographs in 10 classes, 32×32 colour."""
    root = settings.data_cache_dir
    batches = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    tensors = _read(root / "cifar-10-batches-py", batches) or _read(root, batches)
    if not tensors:
        listing = list_splits(root)
        if not listing or len(listing.names) != 10:
            raise InputError(f"CIFAR-10 is not in {root}")
        tensors = listing.load(32)
    return ImageData.of(
        tensors, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), augment=Crop(flip=True)
    )


def _read(folder: Path, names: Sequence[str]) -> Tensors | None:
    if not all((folder / name).is_file() for name in names):
        return None
    *train, test = (read_batch(folder / name, "labels", 10) for name in names)
    images, labels = map(torch.cat, zip(*train, strict=True))
    return {
        "train_images": images,
        "train_labels": labels,
        "test_images": test[0],
        "test_labels": test[1],
    }
