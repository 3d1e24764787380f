"""A user's own images, in a folder for each split and class."""

import torch

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_dataset
from fedml_filterfl.data.base import ImageData
from fedml_filterfl.data.folders import list_splits
from fedml_filterfl.settings import Settings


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
    cautions = [
        f"There are no test images of the class '{name}', so accuracy says nothing about it."
        for name in listing.names
        if not listing.test.get(name)
    ]
    cautions += listing.cautions
    return ImageData.of(tensors, names=listing.names, cautions=cautions).standardised()
