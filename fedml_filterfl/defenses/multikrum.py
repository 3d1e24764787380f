"""Krum and Multi-Krum (Blanchard et al., 2017, "Machine Learning with Adversaries").

The paper takes the number of attackers f as known. A defense here is never told it, so the default
is the most that the guarantee covers. A round that has lost uploads lowers f to fit.
"""

import math

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Defense, Round, Setup, Verdict, decide
from fedml_filterfl.defenses.common.geometry import lowest


def most_attackers(uploads: int) -> int:
    """Return the largest f with n > 2f + 2."""
    return max(0, (uploads - 3) // 2)


def krum_scores(squared_distances: Tensor, attackers: int) -> Tensor:
    """Return each upload's sum of squared distances to its n − f − 2 nearest others."""
    neighbours = max(0, len(squared_distances) - attackers - 2)
    others = squared_distances.clone().fill_diagonal_(math.inf)
    return others.sort().values[:, :neighbours].sum(1)


@register_defense("multikrum")
class MultiKrum(Defense):
    """Averages the uploads that lie closest to their neighbours."""

    class Settings(Options):
        attackers: NonNegativeInt | None = None
        """f, the attackers to withstand among a round's n uploads. By default ⌊(n − 3) / 2⌋."""
        keep: PositiveInt | None = None
        """m, the uploads to average. By default n − f for `multikrum`, and 1 for `krum`."""

    settings: Settings
    role = "filters"

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        name, count = type(self).__name__.lower(), setup.clients_per_round
        most = most_attackers(count)
        self._attackers = most if settings.attackers is None else settings.attackers
        if self._attackers > most:
            raise InputError(
                f"{name}_attackers (FedML's byzantine_client_num) is {self._attackers}, but Krum "
                f"needs n > 2f + 2: with {count} clients a round it can be at most {most}"
            )
        if (settings.keep or 1) > count:
            raise InputError(
                f"{name}_keep (FedML's krum_param_m) is {settings.keep}, but a round has only "
                f"{count} clients"
            )

    def aggregate(self, round: Round) -> Verdict:
        """Keep the uploads with the lowest scores."""
        attackers = min(self._attackers, most_attackers(len(round.uploads)))
        scores = krum_scores(round.geometry.squared_distances, attackers)
        keep = self.settings.keep or self._default_keep(len(scores) - attackers)
        decisions = decide(scores, lowest(scores, keep), "others lie closer to their neighbours")
        return Verdict(round.average(decisions), decisions)

    def _default_keep(self, honest: int) -> int:
        return honest
