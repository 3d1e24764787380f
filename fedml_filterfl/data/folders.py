"""Data sets with a file for each image: finding the files, and their classes."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data.archives import Source, read_archives
from fedml_filterfl.data.base import MAX_IMAGES
from fedml_filterfl.data.cache import Tensors, cached
from fedml_filterfl.data.images import is_image, read_images, usual_size

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".avif", ".jp2", ".pcx", ".qoi"),
    # Images that cannot be read. They give an error, where a stray file would be passed over.
    *(".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".nef", ".svg"),
)
"""A file of another name is an image if its content says so."""
CLUTTER = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".yaml", ".yml", ".ini", ".db", ".log")
"""Such files are passed over without a word, unless they are images."""
HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir")
SYSTEM = ("._", ".DS_Store", ".git", ".ipynb_checkpoints", *HIDDEN[1:])
"""Hidden files that nobody takes for data."""
MAX_TEXT = 16_000_000
ByClass = dict[str, list[str]]
"""Image files under their class's name."""


@dataclass(frozen=True)
class Listing:
    """The files of both splits. Training's class names, in order, give the labels."""

    train: ByClass
    test: ByClass
    root: Path
    annotations: Sequence[Path] = ()
    """Other files on which the labels depend."""
    numbered: bool = False
    """Whether each class's name is its label, even if numbers are left out."""
    passed_over: Sequence[str] = ()
    """What lies among the images, or beside the classes, and is not read."""

    def __post_init__(self) -> None:
        if empty := sorted(name for name, files in self.train.items() if not files):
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

    @property
    def cautions(self) -> list[str]:
        """Name what is passed over."""
        if not (names := [os.path.relpath(path, self.root) for path in self.passed_over]):
            return []
        more = f", and {len(names) - 10:,} more" if len(names) > 10 else ""
        return [
            "Not read, being hidden, outside a class's folder, a broken link or no image: "
            f"{', '.join(names[:10])}{more}."
        ]

    def files(self) -> list[str]:
        """Return the training images by label, then the test images likewise."""
        names = self.names
        return [f for split in (self.train, self.test) for n in names for f in split.get(n, ())]

    def decode(self, side: int | None) -> Tensors:
        """Read all images as squares of ``side``, or at the size that most of them have."""
        files, names = self.files(), self.names
        images = read_images(files, (side, side) if side else usual_size(files))
        numbers = torch.tensor([*map(int, names)] if self.numbered else range(len(names)))
        tensors = {}
        for split, by_class in (("train", self.train), ("test", self.test)):
            counts = torch.tensor([len(by_class.get(name, ())) for name in names])
            tensors[f"{split}_labels"] = labels = numbers.repeat_interleave(counts)
            tensors[f"{split}_images"], images = images[: len(labels)], images[len(labels) :]
        return tensors

    def load(self, side: int | None) -> Tensors:
        """Return :meth:`decode`'s result, from the cache if it is there."""
        files = [*self.files(), *map(str, self.annotations)]
        return cached(
            f"images {side} {self.numbered} {self.root}", files, lambda: self.decode(side)
        )


class Incomplete(InputError):
    """Part of an unpacked data set is missing."""


def load_listed(
    find: Callable[[Path], Listing | None], source: Source, root: Path, side: int, *inside: str
) -> dict[str, Any]:
    """Read what ``find`` lists in ``root``, or else what it lists in the source's archives.

    Returns:
        The tensors, and ``cautions``.
    """
    try:
        if listing := find(root):
            return {**listing.load(side), "cautions": listing.cautions}
    except Incomplete as incomplete:
        try:
            source.fetch(root, *inside, partly=True)
        except InputError as error:
            raise InputError(f"{incomplete}. Its archives would do, but {error}") from error

    def read(folder: Path) -> Tensors | None:
        unpacked = find(folder)
        return unpacked.decode(side) if unpacked else None

    return read_archives(source.fetch(root, *inside), read, side)


def read_lines(path: Path) -> list[str]:
    """Return the lines of a small text file that are not blank."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT + 1)
        if len(text) > MAX_TEXT:
            raise ValueError(f"it is longer than {MAX_TEXT:,} characters")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    return [line for line in text.splitlines() if line.strip()]


def group_files(folder: Path, pairs: Sequence[tuple[str, str]], table: Path) -> ByClass:
    """Sort the images of ``folder`` by the (file name, class) pairs that ``table`` gives."""
    files = {Path(file).name.lower(): file for file in find_images(folder)}
    by_class: ByClass = {}
    for file, name in pairs:
        if (found := files.pop(file.strip().lower(), None)) is None:
            raise InputError(f"{table} lists {file} twice, or it is missing from {folder}")
        by_class.setdefault(name, []).append(found)
    if files:
        raise InputError(f"{table} has no class for {min(files.values())}; it may be cut short")
    return by_class


def list_splits(root: Path) -> Listing | None:
    """List ``train/<class>/`` and ``test/<class>/``, or return None if a split is missing."""
    train, test = subfolder(root, "train"), subfolder(root, "test")
    if not (train and test):
        return None
    left: list[str] = []
    return Listing(list_classes(train, left), list_classes(test, left), root, passed_over=left)


def subfolder(root: Path, name: str) -> Path | None:
    """Return the folder called ``name`` in any letter case, if there is one."""
    entries = _visible(root, []) if root.is_dir() else []
    found = [Path(e) for e in entries if e.name.lower() == name.lower() and e.is_dir()]
    if len(found) > 1:
        raise InputError(f"{root} has both {found[0].name} and {found[1].name}; keep one")
    return found[0] if found else None


def list_classes(split: Path, passed_over: list[str] | None = None) -> ByClass:
    """Return the images below each folder of ``split``, under that folder's name."""
    by_class: ByClass = {}
    count, passed_over = 0, [] if passed_over is None else passed_over
    for entry in _visible(split, passed_over):
        if not entry.is_dir():
            if not (entry.is_file() or "." in entry.name):
                raise InputError(f"{entry.path} is a broken link, so its class has no images")
            passed_over += [entry.path] * (not _is_clutter(entry))
            continue
        # macOS writes an accent as a letter and a mark; other systems, as one character.
        files = by_class.setdefault(unicodedata.normalize("NFC", entry.name), [])
        for file in find_images(Path(entry), passed_over):
            files.append(file)
            if (count := count + 1) > MAX_IMAGES:
                raise InputError(f"{split} has more than the limit of {MAX_IMAGES:,} images")
    return by_class


def find_images(
    folder: Path, passed_over: list[str] | None = None, above: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Yield the images in and below ``folder``, in order of name. Note what else is there."""
    passed_over = [] if passed_over is None else passed_over
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} is a link to a folder that holds it")
    for entry in _visible(folder, passed_over):
        if entry.is_dir():
            yield from find_images(Path(entry), passed_over, (*above, real))
        elif entry.name.lower().endswith(SUFFIXES):
            if not entry.is_file():
                raise InputError(f"{entry.path} is a broken link, or not a plain file")
            yield entry.path
        elif entry.is_file() and is_image(entry.path):
            yield entry.path
        elif not _is_clutter(entry):
            passed_over.append(entry.path)


def _is_clutter(entry: os.DirEntry[str]) -> bool:
    return entry.is_file() and entry.name.lower().endswith(CLUTTER) and not is_image(entry.path)


def _visible(folder: Path, passed_over: list[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: unicodedata.normalize("NFC", entry.name))
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}") from error
    hidden = (entry for entry in entries if entry.name.startswith(HIDDEN))
    passed_over += [entry.path for entry in hidden if not entry.name.startswith(SYSTEM)]
    return [entry for entry in entries if not entry.name.startswith(HIDDEN)]
