"""Sharing out a round's clients among workers.

A worker keeps nothing between rounds: a client's memory and the attackers' state travel with the
assignment, so any worker can play any client.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fedml_filterfl import __version__
from fedml_filterfl.cluster.watch import Watch
from fedml_filterfl.core.errors import InputError, RunFailed
from fedml_filterfl.core.serialisation import unpack
from fedml_filterfl.core.updates import Weights, unnest
from fedml_filterfl.rounds.client import Assignment, Upload
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.rounds.server import Server
from fedml_filterfl.runs.identity import Identity


def share_out(costs: Sequence[float], workers: int) -> list[list[int]]:
    """Give each worker positions in ``costs``: the dearest first, to whoever has least to do."""
    most = math.ceil(len(costs) / workers)
    shares: list[list[int]] = [[] for _ in range(workers)]
    for position in sorted(range(len(costs)), key=lambda position: -costs[position]):
        free = (share for share in shares if len(share) < most)
        min(free, key=lambda s: (sum(costs[p] for p in s), len(s))).append(position)
    return shares


class Dispatch:
    """The server's record of who plays which client, and of who has yet to answer."""

    def __init__(
        self, experiment: Experiment, server: Server, watch: Watch, workers: int, noun: str
    ) -> None:
        self.experiment, self.server, self.watch, self.noun = experiment, server, watch, noun
        self.ranks = list(range(1, workers + 1))
        self.rounds = experiment.config.settings.comm_round - server.round
        """How many were left at the start."""
        self.uploads: dict[int, Upload] = {}
        """The open round's, by position in the server's assignments."""
        self._shares: list[list[int]] = []
        self._silent: frozenset[int] = frozenset()
        self._await_all("start_timeout")

    @property
    def done(self) -> bool:
        """Whether the last round is closed."""
        return self.server.finished and not self._shares

    def orders(self, rank: int) -> list[Assignment]:
        """Return a worker's assignments, opening the next round if none is open."""
        if not self._shares:
            self.server.open_round()
            self._shares = share_out(
                list(map(self.experiment.workload, self.server.assignments)), len(self.ranks)
            )
            self.uploads = {}
            self._await_all()
        return [self.server.assignments[position] for position in self._shares[rank - 1]]

    def heard_from(self, rank: int) -> None:
        """Note a worker's answer."""
        if rank not in self._silent:
            raise RunFailed(f"an unexpected message came from {self.noun} {rank}")
        self._silent = self._silent - {rank}
        if not self._silent:
            self.watch.relax()

    def receive(self, rank: int, content: bytes) -> list[int]:
        """Put a worker's answers in ``uploads``, and return their positions."""
        self.heard_from(rank)
        try:
            tensors, facts = unpack(content)
        except ValueError as error:
            raise RunFailed(f"cannot read the answer of {self.noun} {rank}: {error}") from error
        if facts.get("round") != self.server.round:
            raise RunFailed(f"{self.noun} {rank} did not answer round {self.server.round}")
        for position in self._shares[rank - 1]:
            client = self.server.assignments[position].client
            weights, memory = (unnest(f"{part}/{client}", tensors) for part in ("model", "memory"))
            samples = len(self.experiment.task.clients[client])
            self.uploads[position] = Upload(client, weights, samples, memory)
        return self._shares[rank - 1]

    def close_round(self, weights: Weights) -> None:
        """Close the server's round. After the last, wait for the workers to take their leave."""
        self.server.close_round(weights)
        self._shares = []
        if self.done:
            self._await_all()

    def _await_all(self, limit: str = "round_timeout") -> None:
        self._silent = frozenset(self.ranks)
        self.watch.expect(
            getattr(self.experiment.config.settings, limit),
            limit,
            lambda: ", ".join(f"{self.noun} {rank}" for rank in sorted(self._silent)),
        )


def introduction(experiment: Experiment) -> dict[str, Any]:
    """Return what a worker tells the server of itself, in plain values."""
    return {"identity": asdict(experiment.identity), "version": __version__}


def check_same(experiment: Experiment, theirs: dict[str, Any], who: str) -> None:
    """Refuse a process whose :func:`introduction` is not of the server's run."""
    if (version := theirs.get("version")) != __version__:
        changes = [f"its release is {version or 'older'}, not {__version__}"]
    else:  # only the server reads the first model
        changes = experiment.identity.differences(Identity(**theirs["identity"]), ["initial_model"])
    if changes:
        raise InputError(f"{who} does not run the server's experiment: {'; '.join(changes)}")


def check_capacity(experiment: Experiment, workers: int, limit: int) -> None:
    """Refuse workers that would be idle, or whose answers would be over ``limit`` bytes."""
    clients = experiment.config.settings.client_num_per_round
    if workers > clients:
        raise InputError(f"{workers} workers are more than client_num_per_round ({clients})")
    most = math.ceil(clients / workers)
    size = most * sum(tensor.nbytes for tensor in experiment.task.model.state_dict().values())
    if size > limit:
        raise InputError(
            f"a worker's {most} uploads come to {size >> 20} MiB, and this backend carries "
            f"{limit >> 20} MiB at once: use more workers"
        )
