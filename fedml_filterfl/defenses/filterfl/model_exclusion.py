"""FilterFL's Step 3: testing each upload on its own trigger, and then on every remembered one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedml_filterfl.defenses.filterfl.probe import mirrored_responses
from fedml_filterfl.defenses.filterfl.records import Suspects
from fedml_filterfl.defenses.filterfl.scoring import (
    Reference,
    allowances,
    pushes,
    specific,
    stand_apart,
    youth,
)
from fedml_filterfl.defenses.filterfl.trigger_filtering import Recovery

BEYOND_DOUBT = 2
"""The priority, as a multiple of the threshold, over which a trigger counts as certain."""
CAUTION = 1.4
"""Multiplies a new trigger's unit, which rests on one round's uploads."""
HOSTILE = 0.3
"""Where this share of the uploads answers a trigger beyond doubt, the panel may be poisoned."""
MOST_RISE_HOSTILE, MOST_RISE = 1.3, 8
"""How far over its past a round can put a trigger's unit."""
NEWS = 0.25
"""The weight of one round in that unit."""
UNEXCUSED = 0.7
"""What divides the scores of a young model's upload that stands apart by its size."""


class Bench:
    """A round's uploads, ready to be tested. Those at the places ``panel`` serve as references.

    A trigger beyond doubt gets no allowance for the model's youth.
    """

    def __init__(
        self,
        found: Recovery,
        panel: Sequence[int],
        quantile: float,
        mirror: float,
        threshold: float,
    ) -> None:
        self._found, self._panel = found, list(panel)
        self._quantile, self._mirror = quantile, mirror
        self._threshold, self._sure = threshold, BEYOND_DOUBT * threshold
        sizes = found.sizes
        moved = sizes.where(sizes > 0, torch.nan)[self._panel]
        self._typical = moved.nanmedian().nan_to_num(1)
        self._to_typical = (self._typical / moved)[:, None, None]
        self._youth = youth(self._typical, found.old.at_rest)
        # Both allowances are for clients with unlike data; together they would hide too much.
        self._excused = ~(stand_apart(sizes, moved) & (self._youth > 0))
        self._allowances = allowances(sizes, self._typical).where(self._excused, UNEXCUSED)

    def test_own(self, clients: Tensor) -> Suspects:
        """Return each upload's own trigger, with its score as the priority."""
        found, panel = self._found, self._panel
        triggers, classes = found.triggers, found.classes
        responses = mirrored_responses([found.uploads[place] for place in panel], triggers)
        # A young model's responses are mostly texture, and what is left of them is no yardstick.
        most = 0 if self._youth else self._mirror
        others = specific(responses - found.known, most) * self._to_typical
        others[range(len(panel)), panel] = torch.nan  # nobody is their own reference
        reference = Reference.of(others, found.known[0], classes, self._quantile)
        scores = (
            pushes(specific(found.answers, self._mirror), classes)
            / self._allowances
            / reference.fitted_unit(self._youth * self._excused)
        )
        units = (
            CAUTION
            * reference.independent_unit(self._youth * (scores <= self._sure))
            / self._typical
        )
        return Suspects(triggers, classes, scores, clients, units)

    def test_remembered(self, suspects: Suspects) -> tuple[Tensor, Suspects]:
        """Return scores shaped (uploads, triggers), and the triggers as they go on."""
        responses = mirrored_responses([self._found.old, *self._found.uploads], suspects.triggers)
        old, new = responses[0, 0], responses[1:] - responses[0]
        panel = new[self._panel, 0] * self._to_typical
        reference = Reference.of(panel, old, suspects.classes, self._quantile)
        answers = pushes(specific(new, self._mirror), suspects.classes) / self._typical
        sure = suspects.priority > self._sure
        now = reference.independent_unit(self._youth * ~sure) / self._typical
        past = suspects.units.where(suspects.units.isfinite(), now)
        hostile = sure & ((answers / past > self._threshold).float().mean(0) >= HOSTILE)
        most = past * torch.where(hostile, MOST_RISE_HOSTILE, MOST_RISE)
        units = past.lerp(now.minimum(most), NEWS)
        scores = answers / self._allowances[:, None] / units
        return scores, suspects.after(scores.nan_to_num(0, 0, 0).amax(0), units)
