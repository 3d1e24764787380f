"""Tiny-ImageNet-200 (Stanford CS231n). Its test images have no labels, so ``val`` serves."""

from pathlib import Path

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_dataset
from fedml_filterfl.data.archives import Source
from fedml_filterfl.data.augment import Crop
from fedml_filterfl.data.base import ImageData
from fedml_filterfl.data.folders import (
    Incomplete,
    Listing,
    group_files,
    list_classes,
    load_listed,
    read_lines,
)
from fedml_filterfl.settings import Settings

SOURCE = Source(
    "Tiny-ImageNet",
    "http://cs231n.stanford.edu/",
    {"tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"},
    "tiny-imagenet-200/ with wnids.txt, train/ and val/",
)


@register_dataset("tiny_imagenet")
def tiny_imagenet(settings: Settings) -> ImageData:
    """110,000 photographs in 200 classes, 64×64 colour."""
    return ImageData.of(
        load_listed(_list, SOURCE, settings.data_cache_dir, settings.image_size or 64),
        mean=(0.4802, 0.4481, 0.3975),
        std=(0.2770, 0.2691, 0.2821),
        augment=Crop(flip=True),
    ).expecting(SOURCE.name, 100_000, 10_000)


def _list(root: Path) -> Listing | None:
    for folder in (root / "tiny-imagenet-200", root):
        if (folder / "wnids.txt").is_file():
            ids = {line.strip() for line in read_lines(folder / "wnids.txt")}
            if missing := [part for part in ("train", "val") if not (folder / part).is_dir()]:
                raise Incomplete(f"the Tiny-ImageNet in {folder} lacks {missing[0]}/")
            left: list[str] = []
            found = list_classes(folder / "train", left)
            left += [str(folder / "train" / name) for name in sorted(found.keys() - ids)]
            train = {name: found.get(name, []) for name in ids}
            val = list_classes(folder / "val")
            if not val.pop("images", None):  # many scripts move them into a folder for each class
                return Listing(train, val, folder, passed_over=left)
            table = folder / "val" / "val_annotations.txt"
            rows = [line.split() for line in read_lines(table)]
            if any(len(row) < 2 for row in rows):
                raise InputError(f"{table} needs a file's name and its class on each line")
            test = group_files(folder / "val" / "images", [(row[0], row[1]) for row in rows], table)
            return Listing(train, test, folder, annotations=[table], passed_over=left)
        if folder != root and folder.is_dir():
            raise Incomplete(f"the Tiny-ImageNet in {folder} lacks wnids.txt")
    return None
