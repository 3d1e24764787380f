"""BadNets (Gu et al., 2017), with the FilterFL paper's stripe.

The paper calls the stripe white, but its code writes 1.0 after normalising, which is grey.
Ours is white.
"""

import torch
from torch import Tensor

from fedml_filterfl.attacks.base import Goal, Trigger
from fedml_filterfl.component import Options
from fedml_filterfl.errors import InputError
from fedml_filterfl.registry import register_attack
from fedml_filterfl.settings.types import Fraction

ROWS, COLUMNS = (0, 3), (0, 1, 2, 3, 6, 7, 8, 9)


@register_attack("badnets")
class BadNets(Trigger):
    """Sixteen pixels in the top left corner."""

    class Settings(Options):
        brightness: Fraction = 1.0
        """The value of the trigger's pixels; 1 is white."""

    settings: Settings

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        _, height, width = goal.shape
        if height <= max(ROWS) or width <= max(COLUMNS):
            raise InputError(f"the BadNets stripe needs 4×10 pixels; images are {height}×{width}")
        self._mask = torch.zeros(height, width, dtype=torch.bool, device=goal.device)
        self._mask[torch.tensor(ROWS)[:, None], torch.tensor(COLUMNS)] = True

    def stamp(self, images: Tensor) -> Tensor:
        """Set the stripe's pixels."""
        return images.masked_fill(self._mask, self.settings.brightness)
