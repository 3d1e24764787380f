"""Weak DP (Sun et al., 2019, "Can You Really Backdoor Federated Learning?").

It gives no privacy guarantee. BatchNorm statistics get neither clipping nor noise. The defaults are
the FilterFL paper's, which names no clipping; its "variance σ" of 0.015 is read as a deviation.
"""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Defense, Round, Verdict
from fedml_filterfl.defenses.common.averages import clipped_mean
from fedml_filterfl.defenses.common.geometry import add_noise, clipping
from fedml_filterfl.settings.types import AnyCase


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
        verdict = clipped_mean(
            round, clipping(round.geometry.norms, settings.bound or float("inf"))
        )
        deviation = settings.stddev
        if settings.noise_on == "uploads":  # the mean of independent draws is itself Gaussian
            deviation *= float(round.portions().norm())
        weights = add_noise(verdict.weights, round.layout.parameters, deviation, round.generator)
        return replace(verdict, weights=weights)
