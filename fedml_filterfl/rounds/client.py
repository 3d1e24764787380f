"""A client's round, the same on every backend."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

from fedml_filterfl.attacks.adversary.coalition import Adversary
from fedml_filterfl.core import seeds
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.updates import State, Weights, snapshot, to_device
from fedml_filterfl.defenses.base import Defense
from fedml_filterfl.learning.privacy import Mechanism
from fedml_filterfl.learning.task import Task
from fedml_filterfl.learning.training import LocalRound, Recipe, fit
from fedml_filterfl.settings import Settings


@dataclass(frozen=True)
class Assignment:
    """Who trains in which round. With the global model, it is all that a worker needs."""

    round: int
    client: int
    memory: State = field(default_factory=dict)
    """What the client kept from its last local round."""
    coalition: State | None = None
    """The attackers' shared state if this local round is an attack, and otherwise None."""
    dropped: bool = False
    """The client drops out. FedML waits for every slot, so it answers without training."""


@dataclass(frozen=True)
class Upload:
    """A client's answer."""

    client: int
    weights: Weights
    samples: int
    memory: State = field(default_factory=dict)


class Worker:
    """Plays any client's local round, on one reused model."""

    def __init__(
        self,
        settings: Settings,
        task: Task,
        defense: Defense,
        train_honestly: Callable[[LocalRound], None] = fit,
    ) -> None:
        self._settings, self._task, self._defense = settings, task, defense
        self._train_honestly = train_honestly
        self._mechanism = Mechanism(settings) if settings.ldp_epsilon else None
        if self._mechanism and train_honestly is not fit:
            raise InputError("ldp_epsilon replaces local training, so it cannot use your trainer")
        self.model = copy.deepcopy(task.model)

    def begin(self, assignment: Assignment, weights: Weights, purpose: str = "train") -> LocalRound:
        """Load the global model and return the local round, with the honest recipe."""
        round, client, device = assignment.round, assignment.client, self._task.device
        self.model.load_state_dict(weights)
        return LocalRound(
            round,
            client,
            self.model,
            to_device(weights, device),
            self._task.clients[client],
            Recipe.honest(self._settings, round, client),
            seeds.generator(self._settings.random_seed, purpose, round, client),
            to_device(assignment.memory, device),
        )

    def play(self, assignment: Assignment, weights: Weights, adversary: Adversary | None) -> Upload:
        """Train honestly or attack, as the assignment says."""
        local = self.begin(assignment, weights)
        if assignment.dropped:
            return Upload(local.client, dict(local.received), len(local.data))
        with seeds.global_randomness(local.generator):
            if assignment.coalition is None:
                return self.train(local, None)
            assert adversary is not None
            adversary.load_state_dict(assignment.coalition)
            return self.train(local, adversary)

    def train(self, local: LocalRound, attacker: Adversary | None) -> Upload:
        """Finish a local round from :meth:`begin`: honestly, unless there is an ``attacker``."""
        if attacker and self._mechanism:
            self._mechanism.attack(local, attacker.train)
        elif attacker:
            attacker.train(local)
        elif self._mechanism:
            self._mechanism.train(local)
        else:
            self._defense.train_client(local, self._train_honestly)
        return Upload(local.client, snapshot(self.model), len(local.data), local.memory)
