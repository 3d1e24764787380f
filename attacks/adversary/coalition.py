"""The attackers' coalition: a trigger for each target, a training rule and a schedule."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import nn

from fedml_filterfl.attacks.adversary.floor import Control
from fedml_filterfl.attacks.adversary.schedule import Schedule, draw_attackers
from fedml_filterfl.attacks.adversary.targets import Triggers
from fedml_filterfl.attacks.adversary.visibility import check_visible, visibility_cautions
from fedml_filterfl.attacks.base import AttackRound, Goal, TrainingRule, Untargeted
from fedml_filterfl.attacks.common.pool import Pool
from fedml_filterfl.attacks.common.weights import scale_update
from fedml_filterfl.core import seeds
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.core.updates import State, nest, unnest
from fedml_filterfl.data.base import ClientData
from fedml_filterfl.learning.evaluation import accuracy, attack_success
from fedml_filterfl.learning.task import Task
from fedml_filterfl.learning.training import LocalRound, epochs_of
from fedml_filterfl.settings.attack_parts import choose_parts
from fedml_filterfl.settings.config import Config


class Adversary:
    """The server's process holds the coalition's state and sends it to each attacker.

    That is the simulator's bookkeeping: no defense can reach this object.
    """

    def __init__(self, config: Config, task: Task) -> None:
        self._settings = settings = config.settings
        self._task, self._options, self._defenses = task, config.attacks, config.defenses
        self.malicious = draw_attackers(settings, len(task.clients))

        trigger, rule = choose_parts(settings)
        kind = ATTACKS[trigger]
        self._targeted = not issubclass(kind, Untargeted)
        if self._targeted:
            _check_targets(settings.attack_target, task)
        self.trigger = self._build_triggers(trigger)
        self.rule: TrainingRule
        if rule == trigger:
            self.rule = self.trigger.members[0]  # type: ignore[assignment]
        else:
            self.rule = self._build(rule) if rule else TrainingRule(Options(), self.trigger.goal)
        self._control = None
        if kind.optimised() and settings.attack_floor:
            self._control = Control(self._build_triggers(trigger), task, settings)
        usable = {client: self.trigger.usable(task.clients[client]) for client in self.malicious}
        self._schedule = Schedule(
            settings,
            [len(data) for data in task.clients],
            dict.fromkeys(usable, sum(usable.values())) if settings.attack_pool_data else usable,
            kind.roles(config.attacks[trigger]),
        )
        rates = [DEFENSES[name].server_rates(options) for name, options in config.defenses.items()]
        rates.append((settings.server_rate(), 1.0))
        self._rate, self._buffer_rate = (
            math.prod(pair[part] for pair in rates) if settings.attack_scale == "auto" else 1.0
            for part in (0, 1)
        )
        if self._targeted and not kind.optimised():
            for member in self.trigger.members:
                check_visible(member, task.test_images, task.test_labels)
        self._round = 0
        self._clients: list[int] = []
        self._notes: dict[str, float] = {}
        """The latest attack's ``scale``, and the figures right after the last shot."""

    def _build(self, name: str, slot: int = 0) -> Any:
        settings, task = self._settings, self._task
        goal = Goal(
            settings.attack_target,
            slot,
            settings.attack_poison_rate,
            tuple(self.malicious),
            task.shape,
            task.classes,
            task.device,
            seeds.generator(settings.random_seed, "trigger", client=slot),
            self._defenses,
        )
        part = ATTACKS[name](self._options[name], goal)
        part.check(task.model)
        return part

    def _build_triggers(self, name: str) -> Triggers:
        slots = len(self._settings.attack_target) if self._targeted else 1
        return Triggers([self._build(name, slot) for slot in range(slots)])

    def _data(self, client: int) -> ClientData:
        clients = self._task.clients
        if self._settings.attack_pool_data:
            return Pool([clients[attacker] for attacker in self.malicious], len(clients[client]))
        return clients[client]

    def enlist(self, round: int, sampled: Sequence[int]) -> list[int]:
        """Begin a round. Return its clients, after any attacker has forced its way in."""
        self._round, self._clients = round, self._schedule.enlist(round, sampled)
        return list(self._clients)

    def drop(self, unlucky: Collection[int]) -> set[int]:
        """Take clients out of the round, but for an attacker who has forced its way in."""
        forced = self._schedule.shots or self._settings.attack_per_round
        dropped = {c for c in unlucky if not (forced and self.poisons(self._round, c))}
        self._clients = [client for client in self._clients if client not in dropped]
        return dropped

    def poisons(self, round: int, client: int) -> bool:
        """Tell whether ``client`` attacks in ``round``."""
        return self._schedule.poisons(round, client)

    @property
    def is_placebo(self) -> bool:
        """Whether the attackers' uploads are free of poison."""
        return not self._settings.attack_poison_rate

    def prepare(
        self, round: int, attackers: Sequence[int], local: Callable[[int], LocalRound]
    ) -> None:
        """Do the coalition's shared work, once a round, before any of its ``attackers`` trains."""
        if attackers:
            self._notes["scale"] = self._schedule.scale(self._clients, attackers) / self._rate

        def begin(client: int) -> LocalRound:
            return replace(local(client), data=self._data(client))

        _search(self.trigger, attackers, begin)
        if control := self._control:
            _search(control.triggers, attackers, lambda client: control.redirect(begin(client)))
            if self._clients:
                control.advance(self._clients, local)

    def train(self, local: LocalRound) -> None:
        """Make ``local.model`` the attacker's upload. ``local`` comes with the honest recipe."""
        settings = self._settings
        rate = local.recipe.learning_rate * settings.attack_learning_rate / settings.learning_rate
        epochs = epochs_of(local.client, settings.attack_epochs, settings.random_seed)
        recipe = replace(
            local.recipe, epochs=epochs, learning_rate=rate, anneal=settings.attack_anneal
        )
        fields: dict[str, Any] = vars(local) | {"recipe": recipe, "data": self._data(local.client)}
        attack = AttackRound(**fields, honest=local.recipe, scale=self._notes.get("scale", 1.0))
        self.rule.train(attack, self.trigger)
        if (factor := self.rule.scale(attack)) != 1:
            buffers = factor * self._rate / self._buffer_rate
            scale_update(local, factor, buffers=buffers if settings.attack_scale_buffers else 1)

    def wants_evaluation(self, round: int) -> bool:
        """Tell whether the model should be tested after ``round`` whatever the test frequency."""
        return round in self._schedule.shots

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """Return the attack's columns of ``metrics.csv``; the same ones every time."""
        images, labels = self._task.test_images, self._task.test_labels
        columns = {}
        if self._targeted:
            rates = self._success(model, self.trigger)
            columns["asr"] = fmean(rates.values())
            if len(rates) > 1:
                columns |= {f"asr_{target}": rate for target, rate in rates.items()}
        if control := self._control:
            clean = control.model(model)
            columns["asr_floor"] = fmean(self._success(clean, control.triggers).values())
            columns["control_ma"] = accuracy(clean, images, labels)
        if self._round == max(self._schedule.shots, default=None):
            figures = {"ma": accuracy(model, images, labels)} | columns
            self._notes |= {f"{name}_after_shot": value for name, value in figures.items()}
        return columns

    def _success(self, model: nn.Module, triggers: Triggers) -> dict[int, float]:
        images, labels = self._task.test_images, self._task.test_labels
        return {
            t.goal.target: attack_success(model, images, labels, t.stamp, t.goal.target)
            for t in triggers.members
        }

    def facts(self) -> dict[str, object]:
        """Return what ``summary.json`` says about the attack."""
        facts: dict[str, object] = {"malicious_clients": self.malicious}
        if shots := self._schedule.shots:
            facts["shot_rounds"] = list(shots)
            facts |= {k: round(v, 4) for k, v in sorted(self._notes.items()) if k != "scale"}
        return facts

    def cautions_on_uploads(self) -> list[str]:
        """Return those cautions that hold wherever the uploads are judged."""
        cautions = self.trigger.cautions() + self.rule.cautions()
        if self.is_placebo:
            cautions.append(
                "The attackers are a placebo: they trained by their own recipe on clean images, "
                "so their uploads count as honest."
            )
        return cautions

    def cautions(self) -> list[str]:
        """Return what a reader of the results must know about the attack."""
        cautions = self.cautions_on_uploads()
        for member in self.trigger.members if self._targeted else ():
            cautions += visibility_cautions(member, self._task.test_images, self._task.test_labels)
        if "scale" not in self._notes:
            cautions.append("No attacker was sampled in the attack's rounds: nothing was poisoned.")
        if idle := sorted(set(self.malicious) - set(self._schedule.able)):
            cautions.append(f"Attackers {idle} own no image to poison, so they trained honestly.")
        if "asr_after_shot" in self._notes:
            cautions.append(
                f"ASR right after the shot in round {max(self._schedule.shots)} was "
                f"{self._notes['asr_after_shot']:.2f} % (asr_after_shot). The headline ASR is a "
                "mean over the last tests, which may come before the shot or long after it."
            )
        if self.trigger.members[0].optimised():
            cautions.append(
                "The trigger is fitted to the model, so it can fool one with no backdoor. "
                + (
                    "Read the ASR against asr_floor."
                    if self._control
                    else "That floor was not measured (attack_floor)."
                )
            )
        return list(dict.fromkeys(cautions))

    def state_dict(self) -> State:
        """Return what the coalition remembers."""
        notes = {name: torch.tensor(v, dtype=torch.float64) for name, v in self._notes.items()}
        state = nest("notes", notes) | nest("trigger", self.trigger.state_dict())
        return state | nest("control", self._control.state_dict() if self._control else {})

    def load_state_dict(self, state: State) -> None:
        """Restore what the coalition remembers."""
        self._notes = {name: float(value) for name, value in unnest("notes", state).items()}
        self.trigger.load_state_dict(unnest("trigger", state))
        if self._control:
            self._control.load_state_dict(unnest("control", state))


def _search(
    triggers: Triggers, attackers: Sequence[int], local: Callable[[int], LocalRound]
) -> None:
    for trigger in triggers.members:
        for client in attackers if trigger.optimised() else ():
            trigger.search(local(client), client == attackers[0])


def _check_targets(targets: Sequence[int], task: Task) -> None:
    for target in targets:
        if target >= task.classes:
            raise InputError(
                f"attack_target is {target}, but the classes are 0 to {task.classes - 1}"
            )
        if bool((task.test_labels == target).all()):
            raise InputError(
                f"every test image is of attack_target's class {target}, so ASR cannot be measured"
            )
