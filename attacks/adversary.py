"""The attackers' coalition: who they are, when they strike, and with which parts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from fedml_filterfl import seeds
from fedml_filterfl.attacks.base import Goal, TrainingRule, Trigger
from fedml_filterfl.component import Options
from fedml_filterfl.errors import InputError
from fedml_filterfl.evaluation import attack_success
from fedml_filterfl.registry import ATTACKS
from fedml_filterfl.settings.config import Config
from fedml_filterfl.task import Task
from fedml_filterfl.training import Turn
from fedml_filterfl.updates import State


class Adversary:
    """The server's process holds the coalition's state and sends it to attackers with their turns.

    That is the simulator's bookkeeping: no defense can reach this object.
    """

    def __init__(self, config: Config, task: Task) -> None:
        self._settings = settings = config.settings
        self._task = task
        total = len(task.clients)
        count = int(settings.attack_malicious_fraction * total + 0.5)
        if settings.attack_malicious_fraction and not count:
            raise InputError(
                f"attack_malicious_fraction ({settings.attack_malicious_fraction}) of {total} "
                "clients is nobody"
            )
        order = torch.randperm(total, generator=seeds.generator(settings.random_seed, "attackers"))
        self.malicious = sorted(order[:count].tolist())

        [target] = settings.attack_target
        if target >= task.classes:
            raise InputError(
                f"attack_target is {target}, but the classes are 0 to {task.classes - 1}"
            )
        goal = Goal(
            target,
            settings.attack_poison_rate,
            task.shape,
            task.classes,
            task.device,
            seeds.generator(settings.random_seed, "trigger"),
        )
        part = ATTACKS[settings.attack_type](config.attacks[settings.attack_type], goal)
        badnets = ATTACKS["badnets"]
        self.trigger = part if isinstance(part, Trigger) else badnets(badnets.Settings(), goal)
        self._rule = part if isinstance(part, TrainingRule) else TrainingRule(Options(), goal)

    def enlist(self, round: int, sampled: Sequence[int]) -> list[int]:
        """Return the round's clients, after any attacker has forced its way in."""
        return list(sampled)

    def poisons(self, round: int, client: int) -> bool:
        """Tell whether ``client``'s upload in ``round`` is poisoned."""
        return client in self.malicious and round >= self._settings.attack_start_round

    def prepare(self, round: int, attackers: Sequence[int], turn: Callable[[int], Turn]) -> None:
        """Do the coalition's shared work, once a round, before any of its ``attackers`` trains."""

    def train(self, turn: Turn) -> None:
        """Make ``turn.model`` the attacker's upload. ``turn`` comes with the honest recipe."""
        settings = self._settings
        rate = turn.recipe.learning_rate * settings.attack_learning_rate / settings.learning_rate
        recipe = replace(turn.recipe, epochs=settings.attack_epochs, learning_rate=rate)
        self._rule.train(replace(turn, recipe=recipe), self.trigger)

    def wants_evaluation(self, round: int) -> bool:
        """Tell whether the model should be tested after ``round`` whatever the test frequency."""
        return False

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """Return the attack's columns of ``metrics.csv``; the same ones every time."""
        images, labels = self._task.test_images, self._task.test_labels
        target = self.trigger.goal.target
        return {"asr": attack_success(model, images, labels, self.trigger.stamp, target)}

    def facts(self) -> dict[str, object]:
        """Return what ``summary.json`` says about the attack."""
        return {"malicious_clients": self.malicious}

    def cautions(self) -> list[str]:
        """Return what a reader of the results must know about the attack."""
        return list(dict.fromkeys(self.trigger.cautions() + self._rule.cautions()))

    def state_dict(self) -> State:
        """Return what the coalition remembers."""
        return self.trigger.state_dict()

    def load_state_dict(self, state: State) -> None:
        """Restore what the coalition remembers."""
        self.trigger.load_state_dict(state)
