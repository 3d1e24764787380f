"""Data sets with a file for each image: finding the files, and their classes."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fedml_filterfl.data.base import MAX_IMAGES, ImageData
from fedml_filterfl.data.cache import Tensors, cached
from fedml_filterfl.data.images import read_images, usual_size
from fedml_filterfl.errors import InputError
from fedml_filterfl.registry import register_dataset
from fedml_filterfl.settings import Settings

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    # Images that cannot be read. They give an error, where a stray file would be passed over.
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".nef", ".svg"),
)
HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir")
ByClass = Mapping[str, Sequence[str]]
"""Image files under their class's name."""


@dataclass(frozen=True)
class Listing:
    """The files of both splits. Training's class names, in order, give the labels."""

    train: ByClass
    test: ByClass
    root: Path
    annotations: Sequence[Path] = ()
    """Other files on which the labels depend."""

    def __post_init__(self) -> None:
        if empty := [name for name, files in self.train.items() if not files]:
            raise InputError(f"the class '{empty[0]}' of {self.root} has no training images")
        if unknown := [name for name in self.test if self.test[name] and name not in self.train]:
            raise InputError(
                f"the class '{unknown[0]}' of {self.root} has test images but no training images"
            )
        for split, by_class in (("training", self.train), ("test", self.test)):
            if not any(by_class.values()):
                raise InputError(f"{self.root} has no {split} images in a folder for each class")

    @property
    def names(self) -> list[str]:
        """The classes by label: in order of number if all are numbers, and otherwise of name."""
        numbers = all(name.isdecimal() for name in self.train)
        return sorted(sorted(self.train), key=int) if numbers else sorted(self.train)

    def files(self) -> list[str]:
        """Return the training images by label, then the test images likewise."""
        names = self.names
        return [f for split in (self.train, self.test) for n in names for f in split.get(n, ())]

    def decode(self, side: int | None) -> Tensors:
        """Read all images as squares of ``side``, or at the size that most of them have."""
        files, names = self.files(), self.names
        images = read_images(files, (side, side) if side else usual_size(files))
        tensors = {}
        for split, by_class in (("train", self.train), ("test", self.test)):
            counts = torch.tensor([len(by_class.get(name, ())) for name in names])
            tensors[f"{split}_labels"] = labels = torch.repeat_interleave(counts)
            tensors[f"{split}_images"], images = images[: len(labels)], images[len(labels) :]
        return tensors

    def load(self, side: int | None) -> Tensors:
        """Return :meth:`decode`'s result, from the cache if it is there."""
        files = [*self.files(), *map(str, self.annotations)]
        return cached(f"images {side} {self.root}", files, lambda: self.decode(side))


@register_dataset("image_folder")
def image_folder(settings: Settings) -> ImageData:
    """Your own images: `train/<class>/*` and `test/<class>/*` under `data_cache_dir`."""
    listing = list_splits(settings.data_cache_dir)
    if not listing:
        raise InputError(
            f"image_folder needs train/<class>/ and test/<class>/ in {settings.data_cache_dir}; "
            "point data_cache_dir at the folder that holds both"
        )
    tensors = listing.load(settings.image_size)
    splits = {name: tensor for name, tensor in tensors.items() if name.endswith("images")}
    if all(torch.equal(images[:, :2], images[:, 1:]) for images in splits.values()):
        tensors |= {name: images[:, :1].contiguous() for name, images in splits.items()}
    return ImageData.of(tensors, names=listing.names).standardised()


def list_splits(root: Path) -> Listing | None:
    """List ``train/<class>/`` and ``test/<class>/``, or return None if a split is missing."""
    train, test = subfolder(root, "train"), subfolder(root, "test")
    return Listing(list_classes(train), list_classes(test), root) if train and test else None


def subfolder(root: Path, name: str) -> Path | None:
    """Return the folder called ``name`` in any letter case, if there is one."""
    entries = _visible(root) if root.is_dir() else []
    found = [Path(e) for e in entries if e.name.lower() == name.lower() and e.is_dir()]
    if len(found) > 1:
        raise InputError(f"{root} has both {found[0].name} and {found[1].name}; keep one")
    return found[0] if found else None


def list_classes(split: Path) -> ByClass:
    """Return the images below each folder of ``split``, under that folder's name."""
    by_class: dict[str, list[str]] = {}
    count = 0
    for folder in filter(os.DirEntry.is_dir, _visible(split)):
        # macOS writes an accent as a letter and a mark; other systems, as one character.
        files = by_class.setdefault(unicodedata.normalize("NFC", folder.name), [])
        for file in find_images(Path(folder)):
            files.append(file)
            if (count := count + 1) > MAX_IMAGES:
                raise InputError(f"{split} has more than the limit of {MAX_IMAGES:,} images")
    return by_class


def find_images(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the images in and below ``folder``, in order of name."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} is a link to a folder that holds it")
    for entry in _visible(folder):
        if entry.is_dir():
            yield from find_images(Path(entry), (*above, real))
        elif entry.name.lower().endswith(SUFFIXES):
            if not entry.is_file():
                raise InputError(f"{entry.path} is a broken link, or not a plain file")
            yield entry.path


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(HIDDEN)]
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}") from error
    return sorted(visible, key=lambda entry: unicodedata.normalize("NFC", entry.name))
