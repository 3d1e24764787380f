"""Centred clipping (Karimireddy et al.).

It makes one pass a round, around the previous round's step; clients keep no momentum between
rounds. It can first average the uploads in random groups, as FedML's `cclip` does.
"""

import math
from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import State, to_device
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.defenses.common.averages import random_groups
from fedml_filterfl.defenses.common.geometry import clipping


@register_defense("cclip")
class CentredClipping(Defense):
    """Pulls each update to within a radius of the previous round's step."""

    class Settings(Options):
        radius: PositiveFloat = 10.0
        """τ, as an L2 norm."""
        bucket_size: PositiveInt = 1
        """Average the uploads in random groups of at most this size first."""

    settings: Settings

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self._step: State = {}

    def state_dict(self) -> State:
        """Return the previous round's step."""
        return dict(self._step)

    def load_state_dict(self, state: State) -> None:
        """Restore the step."""
        self._step = dict(state)

    def aggregate(self, round: Round) -> Verdict:
        """Clip and average. The score is the upload's distance from the centre."""
        previous, step = round.previous, to_device(self._step, round.device)
        centred = replace(round, previous=previous | {k: previous[k] + step[k] for k in step})
        means, weights = random_groups(
            round, math.ceil(len(round.uploads) / self.settings.bucket_size)
        )
        norms = (means @ centred.geometry.gram @ means.T).diagonal().clamp(min=0).sqrt()
        factors = weights * clipping(norms, self.settings.radius) @ means
        model = centred.combine(factors, round.portions())
        self._step = {name: model[name] - previous[name] for name in round.layout.parameters}
        return Verdict(model, [Decision(norm) for norm in centred.geometry.norms.tolist()])
