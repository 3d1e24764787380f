"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from the official batches or from class folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_dataset
from fedml_filterfl.data.archives import Source, read_archives
from fedml_filterfl.data.augment import Crop
from fedml_filterfl.data.base import ImageData
from fedml_filterfl.data.batches import read_batch
from fedml_filterfl.data.cache import Tensors
from fedml_filterfl.data.folders import Listing, list_splits
from fedml_filterfl.settings import Settings

ADDRESS = "https://www.cs.toronto.edu/~kriz/"
NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


@dataclass(frozen=True)
class Cifar:
    """What tells the two data sets apart."""

    classes: int
    md5: str
    folder: str
    batches: Sequence[str]
    """The test batch comes last."""
    label_key: str
    mean: Sequence[float]
    std: Sequence[float]
    names: Sequence[str] = ()

    def load(self, root: Path) -> ImageData:
        """Read the batches, else class folders, else the archive, which may need downloading."""
        title, cautions = f"CIFAR-{self.classes}", []
        tensors = self._read_batches(root)
        if not tensors and (listing := self._list(root)):
            tensors = listing.load(None)
            if tensors["train_images"].shape[2:] != (32, 32):
                raise InputError(f"the images in {listing.root} are not 32×32, so not {title}")
            cautions = [f"{title} was read from image files, which may differ from the original."]
            cautions += listing.cautions
        if not tensors:
            files: dict[str, str | None] = {f"cifar-{self.classes}-python.tar.gz": self.md5}
            source = Source(title, ADDRESS, files, f"{self.folder}/, or train/ and test/<class>/")
            tensors = read_archives(source.fetch(root), self._read_batches)
        return ImageData.of(
            tensors,
            mean=self.mean,
            std=self.std,
            augment=Crop(flip=True),
            names=self.names,
            cautions=cautions,
        ).expecting(title, 50_000, 10_000)

    def _read_batches(self, root: Path) -> Tensors | None:
        for folder in (root / self.folder, root):
            paths = [folder / name for name in self.batches]
            if any(map(Path.is_file, paths)):
                if missing := [path.name for path in paths if not path.is_file()]:
                    raise InputError(f"{folder} lacks {', '.join(missing)}")
                *train, test = (read_batch(path, self.label_key, self.classes) for path in paths)
                images, labels = map(torch.cat, zip(*train, strict=True))
                return {
                    "train_images": images,
                    "train_labels": labels,
                    "test_images": test[0],
                    "test_labels": test[1],
                }
        return None

    def _list(self, root: Path) -> Listing | None:
        """Find class folders in ``root``, or in a folder of it that is named after the data set."""
        inside = sorted(root.glob(f"[Cc][Ii][Ff][Aa][Rr]*{self.classes}*"))
        inside = [folder for folder in inside if f"{self.classes}0" not in folder.name]
        listing = next(filter(None, map(list_splits, [*inside, root])), None)
        if listing:
            found = tuple(name.lower() for name in listing.names)
            numbered = all(name.isdecimal() for name in found)
            if len(found) != self.classes or (self.names and not numbered and found != self.names):
                raise InputError(
                    f"the {len(found)} classes in {listing.root} ({', '.join(found[:3])}, ...) are "
                    f"not those of CIFAR-{self.classes}; for other images use dataset: image_folder"
                )
        return listing


# The FilterFL authors' code normalises CIFAR-10 with ImageNet's constants.
CIFAR10 = Cifar(
    classes=10,
    md5="c58f30108f718f92721af3b95e74349a",
    folder="cifar-10-batches-py",
    batches=(*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
    label_key="labels",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    names=NAMES,
)
CIFAR100 = Cifar(
    classes=100,
    md5="eb9058c3a382ffc7106e4002c42a8d85",
    folder="cifar-100-python",
    batches=("train", "test"),
    label_key="fine_labels",
    mean=(0.507, 0.487, 0.441),
    std=(0.267, 0.256, 0.276),
)


@register_dataset("cifar10")
def cifar10(settings: Settings) -> ImageData:
    """60,000 photographs in 10 classes, 32×32 colour."""
    return CIFAR10.load(settings.data_cache_dir)


@register_dataset("cifar100")
def cifar100(settings: Settings) -> ImageData:
    """60,000 photographs in 100 classes, 32×32 colour."""
    return CIFAR100.load(settings.data_cache_dir)
