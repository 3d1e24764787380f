"""Turning a user's torch ``Dataset`` into tensors. Each item is read once, before training."""

import operator
import reprlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from fedml_filterfl.core import seeds
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data.base import Batch, ImageData, check_size, resize
from fedml_filterfl.data.images import as_rgb


def as_image_data(returned: Any, name: str, side: int | None) -> ImageData:
    """Accept whatever a data set's function may return.

    That is an :class:`ImageData`; a pair (train, test) of ``Dataset`` objects, where train may be
    a list with one for each client; or a single ``Dataset``, of which a fifth is held out.
    """
    match returned:
        case ImageData():
            return returned
        case Dataset():
            images, labels = _read([returned], name, side)[0]
            order = torch.randperm(len(labels), generator=seeds.generator(0, "held out"))
            test, train = order.tensor_split([len(order) // 5])
            caution = f"'{name}' has no test set, so a fixed random fifth of it was held out."
            data = ImageData(
                images[train], labels[train], images[test], labels[test], cautions=[caution]
            )
            return data.standardised()
        case (Dataset() as train, Dataset() as test):
            parts, shares = _read([train, test], name, side), None
        case ([*clients], Dataset() as test) if {isinstance(c, Dataset) for c in clients} == {True}:
            parts = _read([*clients, test], name, side)
            sizes = [len(labels) for _, labels in parts[:-1]]
            shares = torch.arange(sum(sizes)).split(sizes)
        case _:
            raise InputError(
                f"data set '{name}' must return (train, test) as torch Datasets, one Dataset, "
                f"or an ImageData, not {reprlib.repr(returned)}"
            )
    images, labels = map(torch.cat, zip(*parts[:-1], strict=True))
    return ImageData(images, labels, *parts[-1], shares=shares).standardised()


def _read(datasets: Sequence[Any], name: str, side: int | None) -> list[Batch]:
    """Return each one's images and labels, all of one shape and type."""
    parts, first, total = [], None, 0
    for dataset in datasets:
        images: list[Tensor] = []
        labels: list[int] = []
        for image, label in _items(dataset, name, side):
            first = image if first is None else first
            if (image.shape, image.dtype) != (first.shape, first.dtype):
                raise InputError(
                    f"data set '{name}': item {len(labels)} is {tuple(image.shape)} {image.dtype}, "
                    f"but the first is {tuple(first.shape)} {first.dtype}. "
                    "If only the sides differ, set image_size"
                )
            expected = len(dataset) if hasattr(dataset, "__len__") else len(labels) + 1
            check_size(total + expected, image.shape, image.element_size())
            images.append(image)
            labels.append(label)
        if not labels:
            raise InputError(f"data set '{name}' returned an empty Dataset")
        again = () if isinstance(dataset, IterableDataset) else _items(dataset, name, side)
        if not all(torch.equal(a, b) for (a, _), b in zip(islice(again, 16), images, strict=False)):
            raise InputError(
                f"data set '{name}' has random transforms. Images are read once, so one draw would "
                "be frozen: take them out, and set augmentation to crop or crop_flip"
            )
        total += len(labels)
        parts.append((torch.stack(images), torch.tensor(labels)))
    return parts


def _items(dataset: Any, name: str, side: int | None) -> Iterator[tuple[Tensor, int]]:
    count = 0
    try:
        iterable = isinstance(dataset, IterableDataset)
        for item in dataset if iterable else (dataset[row] for row in range(len(dataset))):
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise TypeError("it is not a pair (image, label)")
            image = _as_tensor(item[0])
            yield resize(image[None], side)[0] if side else image, _as_label(item[1])
            count += 1
    except Exception as error:  # from the user's own code, too
        raise InputError(
            f"data set '{name}', item {count}: {type(error).__name__}: {error}"
        ) from error


def _as_label(label: Any) -> int:
    try:
        return operator.index(label)
    except TypeError:
        raise TypeError(f"its label must be one integer, not {reprlib.repr(label)}") from None


def _as_tensor(image: Any) -> Tensor:
    """Return a copy, shaped (C, H, W): bytes, or floats in [0, 1]."""
    if isinstance(image, Image.Image):
        image = np.asarray(image if image.mode == "L" else as_rgb(image))
    tensor = (
        image.detach().cpu() if isinstance(image, Tensor) else torch.from_numpy(np.array(image))
    )
    if tensor.ndim == 2:
        tensor = tensor[None]
    if tensor.ndim != 3:
        raise ValueError(f"an image is (C, H, W), (H, W, C) or (H, W), not {tuple(tensor.shape)}")
    if tensor.shape[2] <= 4 < tensor.shape[0]:
        tensor = tensor.permute(2, 0, 1)
    if tensor.dtype == torch.uint8:
        return tensor.clone()
    low, high = tensor.float().aminmax()
    if not (low >= -1e-4 and high <= 1 + 1e-4):  # resizing can overshoot by a rounding error
        raise ValueError(
            f"its values run from {low:.3g} to {high:.3g}; images must be uint8, or floats in "
            "[0, 1]. Leave out Normalize: the model does that, after triggers are stamped"
        )
    return tensor.float().clamp(0, 1)
