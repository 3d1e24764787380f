"""Robust learning rate (Ozdayi et al., 2021, "Defending against Backdoors in Federated Learning").

The official thresholds are 4 for 10 clients and 8 for 40; the default is the square-root law
through both. BatchNorm statistics are averaged and never reversed. A round with fewer uploads than
the threshold asks for all of them to agree.
"""

import math
from itertools import repeat

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict, rescaled
from fedml_filterfl.defenses.common.geometry import by_coordinate


def robust_step(updates: Tensor, portions: Tensor, threshold: int) -> Tensor:
    """Return the mean update, reversed wherever the sum of signs is under ``threshold``."""
    mean = portions @ updates
    return torch.where(updates.sign().sum(0).abs() >= threshold, mean, -mean)


@register_defense("rlr")
class RLR(Defense):
    """Reverses the mean update in each coordinate whose sign too few clients agree on."""

    class Settings(Options):
        threshold: NonNegativeInt | None = None
        """θ, the least lead of one sign among n updates. By default 4 √(n / 10), rounded."""
        rate: PositiveFloat = 1.0
        """The server's learning rate."""

    settings: Settings

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        count, given = setup.clients_per_round, settings.threshold
        self._threshold = round(4 * math.sqrt(count / 10)) if given is None else given
        if self._threshold > count:
            raise InputError(
                f"rlr_threshold (FedML's robust_threshold) is {given}, but a round has only "
                f"{count} clients, so every step would be reversed"
            )

    @classmethod
    def server_rates(cls, settings: Settings) -> tuple[float, float]:
        """Buffers are averaged whatever the rate."""
        return settings.rate, 1.0

    def aggregate(self, round: Round) -> Verdict:
        """Vote on each parameter's direction. An upload's weight is that before any reversal."""
        names = round.layout.parameters
        threshold = min(self._threshold, len(round.uploads))
        mean = Verdict(round.combine(round.portions()), [Decision()] * len(round.uploads))
        decisions = rescaled(mean.decisions, repeat(self.settings.rate))
        portions = torch.tensor([d.weight for d in mean.decisions], dtype=torch.float64)

        def step(block: Tensor) -> Tensor:
            factors = portions.to(block) * self.settings.rate
            return block[0] + robust_step(block[1:].sub_(block[0]), factors, threshold)

        weights = by_coordinate([round.previous, *round.uploads], names, step)
        return Verdict(mean.weights | weights, decisions)
