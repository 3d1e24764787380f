"""Norm clipping and weak DP (Sun et al., 2019, "Can You Really Backdoor Federated Learning?").

One norm covers all of an update's parameters. BatchNorm statistics get neither clipping nor noise.
Weak DP gives no privacy guarantee. Its defaults are the FilterFL paper's, which names no clipping;
that paper's "variance σ" of 0.015 is read as a standard deviation.
"""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedml_filterfl.component import Options
from fedml_filterfl.defenses.base import Decision, Defense, Round, Verdict
from fedml_filterfl.defenses.geometry import add_noise, clipping, median
from fedml_filterfl.registry import register_defense
from fedml_filterfl.settings.types import AnyCase
from fedml_filterfl.updates import Weights


def _clipped_mean(round: Round, factors: Tensor) -> Verdict:
    decisions = [Decision(norm) for norm in round.geometry.norms.tolist()]
    return Verdict(round.combine(round.portions() * factors, round.portions()), decisions)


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
        return _clipped_mean(round, self._factors(round))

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


@register_defense("weak_dp")
class WeakDP(Defense):
    """Adds Gaussian noise to the average, after clipping if a bound is given."""

    class Settings(Options):
        stddev: NonNegativeFloat = 0.015
        """Standard deviation of the noise on each parameter."""
        noise_on: Annotated[Literal["average", "uploads"], AnyCase] = "average"
        """Add it once to the `average`, or to each of the `uploads` as FedML does."""
        bound: PositiveFloat | None = None
        """Largest L2 norm of an update. By default none, as in the FilterFL paper."""

    settings: Settings

    def cautions(self) -> list[str]:
        """Say when half of the original defense is off."""
        if self.settings.bound:
            return []
        return [
            "'weak_dp' added noise without clipping, as in the FilterFL paper. "
            "Sun et al. also clip: set weak_dp_bound."
        ]

    def aggregate(self, round: Round) -> Verdict:
        """Clip, average and add noise. An upload's score is its update's norm."""
        settings = self.settings
        verdict = _clipped_mean(
            round, clipping(round.geometry.norms, settings.bound or float("inf"))
        )
        deviation = settings.stddev
        if settings.noise_on == "uploads":  # the mean of independent draws is itself Gaussian
            deviation *= float(round.portions().norm())
        weights = add_noise(verdict.weights, round.layout.parameters, deviation, round.generator)
        return replace(verdict, weights=weights)
