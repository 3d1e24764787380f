"""Several defenses in a row: each sees what the one before it let through."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch

from fedml_filterfl.component import Options
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.defenses.ideal import Ideal
from fedml_filterfl.training import Turn, fit
from fedml_filterfl.updates import State, Weights, nest, unnest


def chain_problems(defenses: Mapping[str, type[Defense]]) -> list[str]:
    """Say why these defenses cannot run in this order."""
    if len(defenses) < 2:
        return []
    if Ideal in defenses.values():
        return ["defense_type: 'ideal' is a yardstick, and cannot be part of a chain"]
    on_server = [name for name, defense in defenses.items() if defense.role != "trains"]
    return [
        f"defense_type: '{name}' combines the uploads in its own way, which leaves none for "
        f"'{following}'. It can only come last, and a chain can hold only one such defense"
        for name, following in pairwise(on_server)
        if defenses[name].role == "aggregates"
    ]


class Chain(Defense):
    """The last defense on the server aggregates; those before it filter or transform uploads."""

    def __init__(self, links: Mapping[str, Defense], setup: Setup) -> None:
        super().__init__(Options(), setup)
        self.links = links

    def aggregate(self, round: Round) -> Verdict:
        """Pass the round along.

        An upload's decision is that of the defense that excluded it, or else the last with a score.
        """
        links = [(name, link) for name, link in self.links.items() if link.role != "trains"]
        decisions = dict.fromkeys(round.clients, Decision())
        weights, pictures = None, {}
        for name, link in links:
            if link.role == "transforms" and name != links[-1][0]:
                round = replace(round, uploads=link.transform(round))
                continue
            verdict = link.aggregate(round)
            weights = verdict.weights
            pictures |= verdict.pictures
            for client, decision in zip(round.clients, verdict.decisions, strict=True):
                if decision.excluded:
                    decisions[client] = replace(decision, reason=f"{name}: {decision.reason}")
                elif decision.score is not None:
                    decisions[client] = decision
            kept = [
                slot for slot, decision in enumerate(verdict.decisions) if not decision.excluded
            ]
            if not kept:
                break
            round = replace(
                round,
                uploads=[round.uploads[slot] for slot in kept],
                clients=[round.clients[slot] for slot in kept],
                shares=[round.shares[slot] for slot in kept],
            )
        ordered = list(decisions.values())
        return Verdict(weights or round.average(ordered), ordered, pictures)

    def before_broadcast(self, weights: Weights, round: int, generator: torch.Generator) -> Weights:
        """Let each defense change the model in turn."""
        for link in self.links.values():
            weights = link.before_broadcast(weights, round, generator)
        return weights

    def train_client(self, turn: Turn, train: Callable[[Turn], None] = fit) -> None:
        """Let each defense wrap the training of those after it."""
        for link in reversed(list(self.links.values())):
            train = partial(link.train_client, train=train)
        train(turn)

    def cautions(self) -> list[str]:
        """Gather them all."""
        return [caution for link in self.links.values() for caution in link.cautions()]

    def state_dict(self) -> State:
        """Return each defense's state under its name."""
        state: State = {}
        for name, link in self.links.items():
            state |= nest(name, link.state_dict())
        return state

    def load_state_dict(self, state: State) -> None:
        """Give each defense its state."""
        for name, link in self.links.items():
            link.load_state_dict(unnest(name, state))
