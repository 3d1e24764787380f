"""Image files as people save them, turned into bytes shaped (N, 3, H, W)."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data.base import MAX_SIDE, check_size

FORMATS = (
    "JPEG",
    "PNG",
    "PPM",
    "BMP",
    "GIF",
    "TIFF",
    "WEBP",
    "AVIF",
    "JPEG2000",
    "QOI",
    "PCX",
    "TGA",
)
MAX_FILE_PIXELS = 64_000_000
Size = tuple[int, int]
"""Width and height."""


def read_images(files: Sequence[str], size: Size) -> Tensor:
    """Decode files as a viewer shows them, in RGB, and stretch those of another size to fit."""
    width, height = size
    check_size(len(files), (3, height, width))
    images = np.empty((len(files), 3, height, width), np.uint8)
    for row, file in enumerate(files):
        with opened(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            colour = as_rgb(image)
            if colour.size != size:
                colour = colour.resize(size, Image.Resampling.BILINEAR)
            images[row] = np.asarray(colour).transpose(2, 0, 1)
    return torch.from_numpy(images)


def is_image(file: str) -> bool:
    """Tell from its header whether a file is in one of the formats."""
    try:
        with opened(file):
            return True
    except InputError:
        return False


def usual_size(files: Sequence[str]) -> Size:
    """Return the size of more than half of the files, from their headers."""
    counts: Counter[Size] = Counter()
    for file in files:
        with opened(file) as image:
            width, height = image.size
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sideways = turned and image.format != "TIFF"  # whose size is already the upright one
        size = (height, width) if sideways else (width, height)
        counts[size] += 1
        if 2 * counts[size] > len(files):
            return size
    examples = ", ".join(f"{width}×{height}" for (width, height), _ in counts.most_common(3))
    raise InputError(
        f"the images have {len(counts)} sizes ({examples}), and no size is that of most. "
        f"Set image_size, up to {MAX_SIDE}, to resize them all"
    )


@contextmanager
def opened(file: str) -> Iterator[Image.Image]:
    """Open an image file. Any fault in it, also one found later, is an error that names it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd metadata, and a size that is refused below
            # Given a path, Pillow maps a TIFF into memory, and scrambles it if it is rotated.
            with open(file, "rb") as stream, Image.open(stream, formats=FORMATS) as image:  # noqa: PTH123
                if image.width * image.height > MAX_FILE_PIXELS:
                    raise ValueError(f"it has more than {MAX_FILE_PIXELS:,} pixels")
                yield image
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{file} is damaged, or is none of {', '.join(FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file}: {error}") from error


def eight_bit(image: Image.Image) -> Image.Image:
    """Scale a 16-bit image to 8 bits; return any other as it is."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, not scale them
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels are neither 8-bit nor 16-bit")
        image = Image.fromarray(np.rint(values / 257).astype(np.uint8))
    return image


def as_rgb(image: Image.Image) -> Image.Image:
    """Return 8-bit colour, with white behind any transparency."""
    image = eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
