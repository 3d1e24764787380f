"""Loading the data set that the settings name, and telling it from other data by its content."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedml_filterfl.core import seeds
from fedml_filterfl.core.digests import UNREADABLE, digest
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import DATASETS, call_registered
from fedml_filterfl.data.augment import AUGMENTATIONS, Cutout
from fedml_filterfl.data.base import ImageData, over_image
from fedml_filterfl.data.custom import as_image_data
from fedml_filterfl.settings import Settings
from fedml_filterfl.settings.data import DataArgs


@dataclass(frozen=True)
class Origin:
    """A data set's digest, and the settings on which it has depended."""

    digest: str
    settings: dict[str, Any]
    clients: int | None = None
    """How many the data set defines, if it does."""

    def serves(self, settings: Settings) -> bool:
        """Tell whether ``settings`` would load the same data."""
        return all(getattr(settings, key) == value for key, value in self.settings.items())


class _Watched:
    """Stands in for the settings, and notes which of them a data set's function reads."""

    def __init__(self, settings: Settings, read: set[str]) -> None:
        self._settings, self._read = settings, read

    def __getattr__(self, name: str) -> Any:
        self._read.update([name] if name in Settings.model_fields else Settings.model_fields)
        return getattr(self._settings, name)


def load_data(settings: Settings) -> tuple[ImageData, Origin]:
    """Return the whole data set, before it is shared out or moved to a device."""
    name, side, read = settings.dataset, settings.image_size, {"dataset", "image_size", "plugins"}
    with seeds.global_randomness(seeds.generator(settings.random_seed, "dataset")):
        before = seeds.global_state()
        returned = call_registered(f"data set '{name}'", DATASETS[name], _Watched(settings, read))
        data = as_image_data(returned, name, side)
        if seeds.global_state() != before:
            read.add("random_seed")
    clients = None if data.shares is None else len(data.shares)
    origin = Origin(_digest(data), {key: getattr(settings, key) for key in read}, clients)
    if settings.augmentation != "auto":
        data = replace(data, augment=AUGMENTATIONS[settings.augmentation])
    if settings.cutout:
        data = replace(data, augment=Cutout(settings.cutout, over_image(data.mean), data.augment))
    return data.resized(side) if side else data, origin


def _digest(data: ImageData) -> str:
    tensors = data.train_images, data.train_labels, data.test_images, data.test_labels
    shares = [torch.as_tensor(rows) for rows in data.shares or ()]
    moments = [float(value) for part in (data.mean, data.std) for value in np.ravel(part)]
    return digest(tensors, moments, shares)


class DataDigests:
    """Digests data sets for many runs, loading each once."""

    def __init__(self, *known: Origin) -> None:
        self._known = list(known)

    def __call__(self, settings: Settings) -> dict[str, str]:
        """Return ``data``, which no seed changes, and ``data_of_seed`` if the seed does."""
        own = self.origin(settings).digest
        common = self.origin(settings.model_copy(update={"random_seed": 0})).digest
        return {"data": common} | ({"data_of_seed": own} if own != common else {})

    def origin(self, settings: Settings) -> Origin:
        """Return what is known of the data that ``settings`` would load."""
        origin = next((origin for origin in self._known if origin.serves(settings)), None)
        if not origin:
            try:
                _, origin = load_data(settings)
            except InputError:
                keys = (*DataArgs.model_fields, "plugins", "random_seed", "client_num_in_total")
                origin = Origin(UNREADABLE, {key: getattr(settings, key) for key in keys})
            self._known.append(origin)
        return origin
