"""A warm colour filter, after TrojAI's Kelvin: x' = clip(0.48·(x + luma(x)) + 0.2·(1, 0.6, 0)).

That is brightness at 120 % and saturation at 50 %, under 20 % of orange. Kelvin also sets each
image's gamma; this is one fixed map of colours. Further targets get the tint in other channels.
"""

import torch
from torch import Tensor

from fedml_filterfl.attacks.base import Goal, Trigger
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_attack

LUMA, TINT = (0.299, 0.587, 0.114), (1.0, 0.6, 0.0)


@register_attack("colour_filter")
class ColourFilter(Trigger):
    """A warm, pale tint over the whole image."""

    class Settings(Options):
        on_grey: bool = False
        """Allow grey images. They get the filter's brightness alone: black turns dark grey."""

    settings: Settings

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        channels = goal.shape[0]
        if channels != 3 and not (channels == 1 and settings.on_grey):
            raise InputError(
                "colour_filter needs colour images; for its brightness alone on grey ones, set "
                "colour_filter_on_grey: true"
            )
        if len(goal.targets) > channels:
            raise InputError(f"colour_filter has a tint for at most {channels} targets here")
        luma, tint = torch.tensor(LUMA), torch.tensor(TINT).roll(goal.slot)
        if channels == 1:
            luma, tint = torch.ones(1), (luma @ tint)[None]
        self._luma, self._tint = (t.view(-1, 1, 1).to(goal.device) for t in (luma, tint))

    def stamp(self, images: Tensor) -> Tensor:
        """Map each pixel's colour."""
        luma = (images * self._luma).sum(1, keepdim=True)
        return (0.48 * (images + luma) + 0.2 * self._tint).clamp(0, 1)
