"""Several defenses in a row: each sees what the one before it let through."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import is_ours
from fedml_filterfl.core.updates import State, Weights, nest_all, unnest
from fedml_filterfl.defenses.base import (
    Decision,
    Defense,
    FedAvg,
    Round,
    Setup,
    Verdict,
    rescaled,
    verdict_of,
)
from fedml_filterfl.learning.training import LocalRound, fit


class Chain(Defense):
    """The last defense on the server aggregates; those before it filter or transform uploads."""

    def __init__(self, links: Mapping[str, Defense], setup: Setup) -> None:
        super().__init__(Options(), setup)
        self.links = links
        self._dropped = torch.tensor(False)

    def aggregate(self, round: Round) -> Verdict:
        """Pass the round along.

        Scores come from the first defense that gives any, so that all are on one scale.
        An upload's weight is the product of what the links gave it.
        """
        links = [(name, link) for name, link in self.links.items() if link.role != "trains"]
        links = links or [("", FedAvg(Options(), self.setup))]
        decisions = dict.fromkeys(round.clients, Decision())
        shrunk = dict.fromkeys(round.clients, 1.0)  # what transforms have left of each update
        pictures: dict[str, tuple[Tensor, Tensor]] = {}
        for name, link in links:
            if link.role == "transforms" and name != links[-1][0]:
                before, round = round.geometry.norms, _transformed(round, link)
                left = (round.geometry.norms / before).nan_to_num(1).tolist()
                shrunk |= {c: shrunk[c] * part for c, part in zip(round.clients, left, strict=True)}
                continue
            verdict = verdict_of(link, round)
            pictures |= verdict.pictures
            scored = any(decision.score is not None for decision in decisions.values())
            own = rescaled(verdict.decisions, (shrunk[client] for client in round.clients))
            for client, decision in zip(round.clients, own, strict=True):
                decisions[client] = _merged(decisions[client], decision, name, scored)
            if name == links[-1][0] or all(decision.excluded for decision in own):
                break
            round = _passed_on(round, verdict.decisions)
        if round.discounts and not is_ours(link) and any(d.weight is None for d in own):
            self._dropped = torch.tensor(True)
        return Verdict(dict(verdict.weights), list(decisions.values()), pictures)

    def before_broadcast(self, weights: Weights, round: int, generator: torch.Generator) -> Weights:
        """Let each defense change the model in turn."""
        for link in self.links.values():
            weights = link.before_broadcast(weights, round, generator)
        return weights

    def train_client(self, local: LocalRound, train: Callable[[LocalRound], None] = fit) -> None:
        """Let each defense wrap the training of those after it."""
        for link in reversed(list(self.links.values())):
            train = partial(link.train_client, train=train)
        train(local)

    def deployed(self, model: nn.Module) -> nn.Module:
        """Let each defense wrap the model in turn."""
        for link in self.links.values():
            model = link.deployed(model)
        return model

    def cautions(self) -> list[str]:
        """Gather them all."""
        cautions = [caution for link in self.links.values() for caution in link.cautions()]
        if self._dropped:
            cautions.append(
                "A link of the chain lowered some uploads' weights, and the last one may have "
                "dropped that: it uses neither round.average() nor round.combine()."
            )
        return cautions

    def state_dict(self) -> State:
        """Return each defense's state under its name."""
        state = nest_all({name: link.state_dict() for name, link in self.links.items()})
        return state | ({"dropped": self._dropped} if self._dropped else {})

    def load_state_dict(self, state: State) -> None:
        """Give each defense its state."""
        self._dropped = state.get("dropped", torch.tensor(False))
        for name, link in self.links.items():
            link.load_state_dict(unnest(name, state))


def _transformed(round: Round, link: Defense) -> Round:
    uploads = [round.layout.conform(upload, round.previous) for upload in link.transform(round)]
    return replace(round, uploads=uploads)


def _merged(earlier: Decision, later: Decision, name: str, scored: bool) -> Decision:
    """Keep the first score and any remark; take the exclusion and the weight of the later link."""
    if later.excluded:
        later = replace(later, reason=f"{name}: {later.reason}")
        return replace(later, score=earlier.score) if scored else later
    return replace(earlier, weight=later.weight) if scored else later


def _passed_on(round: Round, decisions: Sequence[Decision]) -> Round:
    """Return the uploads that a filter has kept, with its weights unless they are plain."""
    kept = [slot for slot, decision in enumerate(decisions) if not decision.excluded]

    def pick[T](values: Sequence[T]) -> list[T]:
        return [values[slot] for slot in kept]

    rest = replace(
        round,
        uploads=pick(round.uploads),
        clients=pick(round.clients),
        shares=pick(round.shares),
        discounts=round.discounts and pick(round.discounts),
    )
    weights = [d.weight for d in pick(decisions) if d.weight is not None]
    if len(weights) < len(kept):
        return rest
    discounts = torch.tensor(weights, dtype=torch.float64) / rest.portions()
    return replace(
        rest, discounts=discounts.tolist() if (discounts - 1).abs().max() > 1e-9 else None
    )
