"""BadNets (Gu et al., 2017), with the FilterFL paper's four patterns or a user's own.

The paper calls the stripe white, but its code writes 1.0 after normalising, which is grey.
Ours is white. The paper does not give the patterns of further targets: here each is 16 random
pixels in a box of the stripe's size, in a place of its own.
"""

from pathlib import Path

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from fedml_filterfl.attacks.base import Goal, Trigger
from fedml_filterfl.attacks.common.pictures import Paths, path_for_target, place, read_picture
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_attack

BOX = (4, 10)
ROWS, COLUMNS = (0, 3), (0, 1, 2, 3, 6, 7, 8, 9)


class PatchSettings(Options):
    """What the attacks that stamp a fixed patch share."""

    pattern: int = Field(1, ge=1, le=4)
    """1: a white stripe, top left. 2: that in all four corners. 3 and 4: the same in red."""
    brightness: float = Field(1.0, ge=0, le=1)
    """Multiplies the trigger's pixels; 1 is white."""
    image: Paths = ()
    """Your picture in place of the pattern, one for each target. Transparent parts are left out."""
    mask: Paths = ()
    """Your mask, one for each target: white where the trigger goes, grey to blend."""
    row: NonNegativeInt = 0
    """The top row of your picture or mask, which is not resized."""
    column: NonNegativeInt = 0
    """Its left column."""


@register_attack("badnets")
class BadNets(Trigger):
    """A fixed patch: by default, sixteen white pixels in the top left corner."""

    Settings = PatchSettings
    settings: PatchSettings

    def __init__(self, settings: PatchSettings, goal: Goal) -> None:
        super().__init__(settings, goal)
        image = path_for_target(settings.image, goal, "the trigger's image")
        mask = path_for_target(settings.mask, goal, "the trigger's mask")
        pixels, opacity = self._read(image, mask) if image or mask else self._draw()
        self.pixels = (pixels * settings.brightness).to(goal.device)
        self.opacity = opacity.to(goal.device)

    def stamp(self, images: Tensor) -> Tensor:
        """Lay the patch over each image."""
        return images.lerp(self.pixels, self.opacity)

    def _draw(self) -> tuple[Tensor, Tensor]:
        goal, pattern = self.goal, self.settings.pattern
        if self.settings.row or self.settings.column:
            raise InputError("the trigger's row and column place your own image or mask; give one")
        stripe = torch.zeros(BOX)
        stripe[torch.tensor(ROWS)[:, None], torch.tensor(COLUMNS)] = 1
        if goal.slot:
            stripe = stripe.take(torch.randperm(stripe.numel(), generator=goal.generator)).view(BOX)
        opacity = torch.zeros(goal.shape[1:])
        for slot in range(4) if pattern in (2, 4) else [goal.slot]:
            opacity[place(slot, BOX, goal.shape)] += stripe
        pixels = torch.ones(goal.shape)
        if pattern in (3, 4):
            if goal.shape[0] != 3:
                raise InputError(f"pattern {pattern} is red, but the images are not in colour")
            pixels[1:] = 0
        return pixels, opacity.clamp(max=1)[None]

    def _read(self, image: Path | None, mask: Path | None) -> tuple[Tensor, Tensor]:
        settings, (channels, height, width) = self.settings, self.goal.shape
        if settings.pattern != 1:
            raise InputError("give the trigger a pattern, or your own image or mask, not both")
        patch, cover = read_picture(image, channels) if image else (torch.ones(()), torch.ones(()))
        if mask:
            grey, alpha = read_picture(mask, 1)
            if image and grey.shape != cover.shape:
                raise InputError(f"{image} and its mask {mask} differ in size")
            cover = cover * grey * alpha
        bottom, right = settings.row + cover.shape[1], settings.column + cover.shape[2]
        if bottom > height or right > width:
            raise InputError(
                f"{image or mask} needs {bottom}×{right} pixels from its row and column; "
                f"images are {height}×{width}"
            )
        pixels, opacity = torch.zeros(self.goal.shape), torch.zeros(1, height, width)
        pixels[:, settings.row : bottom, settings.column : right] = patch
        opacity[:, settings.row : bottom, settings.column : right] = cover
        if not opacity.any():
            raise InputError(f"{mask or image} covers no pixel, so there is no trigger")
        if bool((opacity == 1).all()):
            raise InputError(
                f"{mask or image} would hide the whole image: give a smaller picture, "
                "transparency or a mask, or use the attack 'blended'"
            )
        return pixels, opacity
