"""Norm clipping (Sun et al., 2019, "Can You Really Backdoor Federated Learning?").

One norm covers all of an update's parameters. BatchNorm statistics are not clipped.
"""

from pydantic import PositiveFloat
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import Weights
from fedml_filterfl.defenses.base import Defense, Round, Verdict
from fedml_filterfl.defenses.common.averages import clipped_mean
from fedml_filterfl.defenses.common.geometry import clipping, median


@register_defense("norm_diff_clipping")
class NormClipping(Defense):
    """Shortens each update to a bound."""

    class Settings(Options):
        bound: PositiveFloat | None = None
        """Largest L2 norm of an update. By default, the round's median norm."""

    settings: Settings
    role = "transforms"

    def aggregate(self, round: Round) -> Verdict:
        """Average the clipped updates. An upload's score is its update's norm."""
        return clipped_mean(round, self._factors(round))

    def transform(self, round: Round) -> list[Weights]:
        """Return the clipped uploads."""
        names, previous = round.layout.parameters, round.previous
        return [
            upload | {name: previous[name].lerp(upload[name], factor) for name in names}
            if factor < 1
            else upload
            for upload, factor in zip(round.uploads, self._factors(round).tolist(), strict=True)
        ]

    def _factors(self, round: Round) -> Tensor:
        norms = round.geometry.norms
        return clipping(norms, self.settings.bound or median(norms))
