"""Several defenses in a row: each sees what the one before it let through."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from fedml_filterfl.component import Options
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.training import Turn, fit
from fedml_filterfl.updates import State, Weights, nest, unnest


class Chain(Defense):
    """The last defense on the server aggregates; those before it filter or transform uploads."""

    def __init__(self, links: Mapping[str, Defense], setup: Setup) -> None:
        super().__init__(Options(), setup)
        self.links = links

    def aggregate(self, round: Round) -> Verdict:
        """Pass the round along.

        Scores come from the first defense that gives any, so that all are on one scale.
        """
        links = [(name, link) for name, link in self.links.items() if link.role != "trains"]
        decisions = dict.fromkeys(round.clients, Decision())
        weights: Weights = {}
        pictures: dict[str, tuple[Tensor, Tensor]] = {}
        for name, link in links:
            if link.role == "transforms" and name != links[-1][0]:
                round = replace(round, uploads=link.transform(round))
                continue
            verdict = link.aggregate(round)
            weights = verdict.weights
            pictures |= verdict.pictures
            scored = any(decision.score is not None for decision in decisions.values())
            for client, decision in zip(round.clients, verdict.decisions, strict=True):
                if decision.excluded:
                    decision = replace(decision, reason=f"{name}: {decision.reason}")
                if not scored:
                    decisions[client] = decision
                elif decision.excluded:
                    decisions[client] = replace(decision, score=decisions[client].score)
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

    def deployed(self, model: nn.Module) -> nn.Module:
        """Let each defense wrap the model in turn."""
        for link in self.links.values():
            model = link.deployed(model)
        return model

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
