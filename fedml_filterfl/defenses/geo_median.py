"""The geometric median (RFA: Pillutla et al., 2022), and centred clipping (Karimireddy et al.).

Both can first average the uploads in random groups, as FedML's `geo_median` and `cclip` do. The
median is taken over all parameters at once. Centred clipping makes one pass a round, around the
previous round's step; clients keep no momentum between rounds.
"""

import math
from dataclasses import replace

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.component import Options
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.defenses.geometry import clipping, ratio
from fedml_filterfl.registry import register_defense
from fedml_filterfl.updates import State, to_device


def random_groups(round: Round, count: int) -> tuple[Tensor, Tensor]:
    """Return a matrix that turns uploads into ``count`` group means, and each group's weight."""
    order = torch.randperm(len(round.uploads), generator=round.generator)
    members = F.one_hot(order % count).T * round.portions()
    return ratio(members, members.sum(1, keepdim=True)), members.sum(1)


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
