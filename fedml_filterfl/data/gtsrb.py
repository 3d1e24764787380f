"""The German Traffic Sign Recognition Benchmark (Stallkamp et al., 2012).

Training uses the final archive of 39,209 images. torchvision downloads a smaller one.
"""

import csv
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

CLASSES = 43
SOURCE = Source(
    "GTSRB",
    "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/",
    {
        "GTSRB_Final_Training_Images.zip": "f33fd80ac59bff73c82d25ab499e03a3",
        "GTSRB_Final_Test_Images.zip": "c7e4e6327067d32654124b0fe9e82185",
        "GTSRB_Final_Test_GT.zip": "fe31e9c9270bbcd7b84b7f21a9d9d9e5",
    },
    "GTSRB/Final_Training/, GTSRB/Final_Test/ and GT-final_test.csv "
    "(torchvision's GTSRB/Training/ is a smaller set, and is not used)",
)


@register_dataset("gtsrb")
def gtsrb(settings: Settings) -> ImageData:
    """51,839 traffic signs in 43 classes, resized to 32×32 colour."""
    side = settings.image_size or 32
    return ImageData.of(
        load_listed(_list, SOURCE, settings.data_cache_dir, side, "gtsrb"),
        mean=(0.3337, 0.3064, 0.3171),
        std=(0.2672, 0.2564, 0.2629),
        augment=Crop(flip=False),  # a mirrored sign can mean something else
    ).expecting(SOURCE.name, 39_209, 12_630)


def _list(root: Path) -> Listing | None:
    folders = (root / "gtsrb" / "GTSRB", root / "GTSRB", root / "gtsrb", root)
    places = [f / part for f in folders for part in ("", "Final_Test", "Final_Test/Images")]
    places += [root.parent] * (root.name == "GTSRB") + [
        place / "GTSRB_Final_Test_GT" for place in folders
    ]
    parts = {
        name: next(filter(Path.exists, (folder / name for folder in where)), None)
        for name, where in (
            ("Final_Training/Images", folders),
            ("Final_Test/Images", folders),
            ("GT-final_test.csv", places),
        )
    }
    train, test, table = parts.values()
    if not (train and test and table):
        if train or test:
            missing = " and ".join(name for name, path in parts.items() if not path)
            raise Incomplete(f"the GTSRB in {root} lacks {missing}")
        return None
    left: list[str] = []
    by_class = {_number(name, train): files for name, files in list_classes(train, left).items()}
    rows = csv.DictReader(read_lines(table), delimiter=";", restval="")
    if not {"Filename", "ClassId"} <= set(rows.fieldnames or ()):
        raise InputError(f"{table} needs the columns Filename and ClassId, split by ';'")
    pairs = [(row["Filename"], _number(row["ClassId"], table)) for row in rows]
    labelled = group_files(test, pairs, table)
    return Listing(by_class, labelled, train.parents[1], [table], numbered=True, passed_over=left)


def _number(name: str, where: Path) -> str:
    if not name.strip().isdecimal() or int(name) >= CLASSES:
        raise InputError(f"{where} has the class '{name}'; GTSRB's are 0 to {CLASSES - 1}")
    return str(int(name))
