"""The geometric median (RFA: Pillutla et al., 2022), over all parameters at once.

It can first average the uploads in random groups, as FedML's `geo_median` does.
"""

from pydantic import PositiveInt
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Decision, Defense, Round, Verdict
from fedml_filterfl.defenses.common.averages import random_groups


def weiszfeld(gram: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted geometric median of vectors, as a mixture of them."""
    mixture, squares = weights, gram.diagonal()
    for _ in range(200):
        pull = gram @ mixture
        distances = (squares - 2 * pull + mixture @ pull).clamp(min=1e-12).sqrt()
        mixture = weights / distances / (weights / distances).sum()
    return mixture


@register_defense("geo_median")
class GeometricMedian(Defense):
    """Takes the point with the least total distance to the uploads."""

    class Settings(Options):
        groups: PositiveInt | None = None
        """Average the uploads in so many random groups first. By default each stands alone."""

    settings: Settings

    def aggregate(self, round: Round) -> Verdict:
        """Run Weiszfeld's iteration on the inner products alone."""
        count = len(round.uploads)
        means, weights = random_groups(round, min(self.settings.groups or count, count))
        mixture = weiszfeld(means @ round.geometry.gram @ means.T, weights)
        return Verdict(round.combine(mixture @ means), [Decision()] * count)
