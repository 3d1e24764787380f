"""Reading a user's picture for a trigger, and placing patches."""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.attacks.base import Goal
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data.base import Shape
from fedml_filterfl.data.images import eight_bit, opened
from fedml_filterfl.settings.types import Several, UserPath

Paths = Annotated[tuple[UserPath, ...], Several]

_PLACES = ((0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0), (0.5, 1), (0, 0.5), (1, 0.5))


def read_picture(path: Path, channels: int) -> tuple[Tensor, Tensor]:
    """Return a picture's pixels, (channels, H, W), and its opacity, (1, H, W), both in [0, 1]."""
    if channels not in (1, 3):
        raise InputError(f"{path} cannot go on images of {channels} channels, only of 1 or 3")
    with opened(str(path)) as file:
        picture = eight_bit(ImageOps.exif_transpose(file)).convert("RGBA")
        picture = picture.convert("LA") if channels == 1 else picture
    values = torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255
    return values[:-1], values[-1:]


def read_fitted(path: Path, shape: Shape) -> Tensor:
    """Return a picture resized to ``shape``. Transparent parts are black."""
    pixels, opacity = read_picture(path, shape[0])
    resized = F.interpolate((pixels * opacity)[None], shape[1:], mode="bilinear", antialias=True)
    return resized[0].clamp(0, 1)


def path_for_target(paths: tuple[Path, ...], goal: Goal, key: str) -> Path | None:
    """Return this target's file from a setting that has one for each target, or none at all."""
    if paths and len(paths) != len(goal.targets):
        raise InputError(
            f"{key} needs a file for each of the {len(goal.targets)} targets, not {len(paths)}"
        )
    return paths[goal.slot] if paths else None


def place(slot: int, box: tuple[int, int], shape: Shape, margin: int = 0) -> tuple[slice, slice]:
    """Return the rows and columns of a box: in the four corners, then the middles of the edges.

    Raises:
        InputError: if the box does not fit.
    """
    room = [side - size - 2 * margin for side, size in zip(shape[1:], box, strict=True)]
    if min(room) < 0:
        raise InputError(
            f"the trigger needs {box[0] + 2 * margin}×{box[1] + 2 * margin} pixels; "
            f"images are {shape[1]}×{shape[2]}"
        )
    down, across = _PLACES[slot % len(_PLACES)]
    top, left = margin + int(down * room[0]), margin + int(across * room[1])
    return slice(top, top + box[0]), slice(left, left + box[1])


def paste(images: Tensor, patch: Tensor, where: tuple[slice, slice]) -> Tensor:
    """Return a copy of ``images`` with ``patch`` on each. Gradients reach the patch."""
    pasted = images.clone()
    pasted[:, :, where[0], where[1]] = patch
    return pasted
