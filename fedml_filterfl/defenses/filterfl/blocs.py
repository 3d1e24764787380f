"""Damping a bloc: uploads that answer one trigger, to which the rest are nearly blind.

In a run's first rounds, honest uploads have learned too little to serve as references, and a
backdoor that gets in then is no longer new when they can. That several searches end in one class is
too little evidence to mark a client, but enough to keep the backdoor out until there is more.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedml_filterfl.core.updates import State
from fedml_filterfl.defenses.filterfl.probe import mean_responses
from fedml_filterfl.defenses.filterfl.scoring import pushes
from fedml_filterfl.defenses.filterfl.trigger_filtering import Recovery

LAST_FOUNDING, LAST_ROUND = 3, 10
"""The last rounds in which a new bloc counts, and in which a remembered minority does.

Damping only buys time. Without an end, it would keep a model that learns slowly from ever learning
a class, and so keep that class's teachers a bloc.
"""
BY_CHANCE, MOST_VOTES = 2, 8
"""So many of ten honest uploads commonly name the same class; the others are votes against it."""
ORDINARY = 1.5
"""How much more than outsiders an honest bloc answers its trigger."""
WEAKEST = 0.25
"""An upload that answers under this share of what the bloc does is left alone."""
QUANTILE = 0.25
"""Of the outsiders' responses; low, since some of them are attackers too."""
UNANIMOUS, ON_TRIAL = 0.1, 0.125
"""If all of round 1's uploads push a trigger by so much, they count so little.

Only a later round can show whether they were all attackers, or honest clients with like data.
"""
MOST_TRIGGERS = 10
"""Tried for one bloc, so that cost is linear in uploads."""
WORTH_KEEPING, FADE = 3.0, 0.85
"""The evidence that a bloc needs to be remembered, and what is left of its votes after a round."""


@dataclass(frozen=True)
class Bloc:
    """A bloc's trigger. Each upload's E counts relative to its ‖E‖ on its own trigger."""

    trigger: Tensor
    named: Tensor
    """The class."""
    push: Tensor
    """The median member's E[c]."""
    blindness: Tensor
    """The outsiders' ‖E‖; where there are none, the least of any member."""
    votes: Tensor

    @classmethod
    def of(
        cls, triggers: Tensor, responses: Tensor, members: Tensor, named: Tensor, votes: Tensor
    ) -> tuple[Bloc, Tensor]:
        """Choose the trigger that best sets ``members`` (a mask) apart. Also return E on it."""
        push = responses[members][:, :, named].nanquantile(0.5, dim=0, interpolation="lower")
        norms = responses.norm(dim=2)
        outsiders, quantile = (norms, 0.0) if members.all() else (norms[~members], QUANTILE)
        blindness = outsiders.nanquantile(quantile, dim=0)
        best = (push / blindness).nan_to_num(0).argmax()
        return cls(triggers[best], named, push[best], blindness[best], votes), responses[:, best]

    @property
    def evidence(self) -> float:
        """Return how strongly it speaks of a backdoor, on a log scale."""
        return float(self.votes * (self.push / self.blindness / ORDINARY).log())

    def factors(self, responses: Tensor) -> Tensor:
        """Return what to multiply the uploads' shares by, from their E on the trigger."""
        allowed = torch.maximum(ORDINARY * self.blindness, WEAKEST * self.push)
        return (responses[:, self.named] / allowed).nan_to_num(0).clamp(min=1) ** -self.votes


class Blocs:
    """Finds each round's blocs. It remembers the clearest, for a round with no honest upload."""

    def __init__(self, state: State | None = None) -> None:
        self._kept = Bloc(**state) if state else None

    def damp(self, round: int, found: Recovery, proven: Collection[int]) -> Tensor:
        """Return a factor in [0, 1] for each upload's share of the average.

        Once the model has settled, a minority is left to the remembered triggers if its class is
        in ``proven``.
        """
        old, uploads, kept = found.old, found.uploads, self._kept
        young, factors = found.youth, torch.ones_like(found.sizes)
        counts = found.classes.bincount(minlength=len(found.samples))
        watching = kept is not None and (
            2 * counts[kept.named] >= len(uploads)
            or (round <= LAST_ROUND and (young or int(kept.named) not in proven))
        )
        young *= round <= LAST_FOUNDING
        if not young and not watching:
            self._kept = None
            return factors
        strengths = found.answers[0].norm(dim=1)

        def relative(triggers: Tensor) -> Tensor:
            responses = mean_responses([old, *uploads], triggers)
            return (responses[1:] - responses[0]) / strengths[:, None, None]

        excess = (counts * min(1.0, 10 / len(uploads)) - BY_CHANCE).clamp(min=0)
        votes, blocs = young * excess, []
        if kept:
            votes[kept.named] = (excess[kept.named] + FADE * kept.votes).clamp(max=MOST_VOTES)
            blocs.append(
                (replace(kept, votes=votes[kept.named]), relative(kept.trigger[None])[:, 0])
            )
        for named in (votes * excess > 0).nonzero()[:, 0]:
            members = found.classes == named
            triggers = found.triggers[members][:MOST_TRIGGERS]
            blocs.append(Bloc.of(triggers, relative(triggers), members, named, votes[named]))
        for bloc, responses in blocs:
            involved = (found.classes == bloc.named) | (found.favourites == bloc.named)
            factors = factors.minimum(bloc.factors(responses).where(involved, 1))
        if round == 1:
            answers = pushes(
                relative(found.triggers[:MOST_TRIGGERS]), found.classes[:MOST_TRIGGERS]
            )
            if answers.amin(0).max() > UNANIMOUS:
                factors = factors.clamp(max=ON_TRIAL)
        clear = [bloc for bloc, _ in blocs if bloc.evidence > WORTH_KEEPING]
        self._kept = max(clear, key=lambda bloc: bloc.evidence, default=None)
        return factors

    def state_dict(self) -> State:
        """Return what the constructor takes."""
        return {name: t.clone() for name, t in vars(self._kept).items()} if self._kept else {}
