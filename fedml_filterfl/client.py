"""A client's round, the same on every backend."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

from fedml_filterfl import seeds
from fedml_filterfl.attacks.adversary import Adversary
from fedml_filterfl.defenses.base import Defense
from fedml_filterfl.errors import InputError
from fedml_filterfl.privacy import Mechanism
from fedml_filterfl.settings import Settings
from fedml_filterfl.task import Task
from fedml_filterfl.training import Recipe, Turn, fit
from fedml_filterfl.updates import State, Weights, snapshot, to_device


@dataclass(frozen=True)
class Assignment:
    """Whose turn it is. With the global model, it is all that a worker needs."""

    round: int
    client: int
    memory: State = field(default_factory=dict)
    """What the client kept from its last turn."""
    coalition: State | None = None
    """The attackers' shared state if this turn is an attack, and otherwise None."""


@dataclass(frozen=True)
class Upload:
    """A client's answer."""

    client: int
    weights: Weights
    samples: int
    memory: State = field(default_factory=dict)


class Worker:
    """Plays any client's turn, on one reused model."""

    def __init__(
        self,
        settings: Settings,
        task: Task,
        defense: Defense,
        train_honestly: Callable[[Turn], None] = fit,
    ) -> None:
        self._settings, self._task, self._defense = settings, task, defense
        self._train_honestly = train_honestly
        self._mechanism = Mechanism(settings) if settings.ldp_epsilon else None
        if self._mechanism and train_honestly is not fit:
            raise InputError("ldp_epsilon replaces local training, so it cannot use your trainer")
        self.model = copy.deepcopy(task.model)

    def begin(self, assignment: Assignment, weights: Weights, purpose: str = "train") -> Turn:
        """Load the global model and return the turn, with the honest recipe."""
        round, client, device = assignment.round, assignment.client, self._task.device
        self.model.load_state_dict(weights)
        return Turn(
            round,
            client,
            self.model,
            to_device(weights, device),
            self._task.clients[client],
            Recipe.honest(self._settings, round),
            seeds.generator(self._settings.random_seed, purpose, round, client),
            to_device(assignment.memory, device),
        )

    def play(self, assignment: Assignment, weights: Weights, adversary: Adversary | None) -> Upload:
        """Train honestly or attack, as the assignment says."""
        turn = self.begin(assignment, weights)
        with seeds.global_randomness(turn.generator):
            if assignment.coalition is None:
                return self.train(turn, None)
            assert adversary is not None
            adversary.load_state_dict(assignment.coalition)
            return self.train(turn, adversary)

    def train(self, turn: Turn, attacker: Adversary | None) -> Upload:
        """Finish a turn from :meth:`begin`: honestly, unless there is an ``attacker``."""
        if attacker and self._mechanism:
            self._mechanism.attack(turn, attacker.train)
        elif attacker:
            attacker.train(turn)
        elif self._mechanism:
            self._mechanism.train(turn)
        else:
            self._defense.train_client(turn, self._train_honestly)
        return Upload(turn.client, snapshot(self.model), len(turn.data), turn.memory)
