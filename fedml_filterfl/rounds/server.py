"""The server's round, the same on every backend: open, aggregate, close."""

import copy
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedml_filterfl.attacks.adversary.coalition import Adversary
from fedml_filterfl.core import seeds
from fedml_filterfl.core.screening import SCREENED, find_fault
from fedml_filterfl.core.updates import Layout, State, Weights, nest, snapshot, to_device, unnest
from fedml_filterfl.defenses.base import Decision, Defense, Round, Verdict, verdict_of
from fedml_filterfl.defenses.ideal import Ideal
from fedml_filterfl.learning.evaluation import accuracy
from fedml_filterfl.learning.privacy import privacy_facts
from fedml_filterfl.learning.server_optimizer import ServerOptimizer
from fedml_filterfl.learning.task import Task
from fedml_filterfl.models.weights import renamed
from fedml_filterfl.rounds.client import Assignment, Upload, Worker
from fedml_filterfl.runs.checkpoint import Checkpoint
from fedml_filterfl.runs.recorder import Recorder
from fedml_filterfl.runs.recording import RecordedRound, describe
from fedml_filterfl.settings import Settings

NO_FEEDBACK = (
    "This is a replay: a miss changes no later upload, so it has no MA or ASR. Confirm what it "
    "shows in a whole run."
)


class Server:
    """Holds the run's state. A FedML engine calls its steps in turn and moves the models."""

    def __init__(
        self,
        settings: Settings,
        task: Task,
        defense: Defense,
        adversary: Adversary | None,
        recorder: Recorder,
    ) -> None:
        self._settings, self._task, self._recorder = settings, task, recorder
        self._defense, self._adversary = defense, adversary
        self._model = copy.deepcopy(task.model)
        self._layout = Layout.of(task.model)
        self._optimizer = ServerOptimizer(settings, self._layout)
        self._planner = Worker(settings, task, defense)
        self._memories: dict[int, State] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._opened_at = 0.0
        self.round = 0
        """The open round; between rounds, the last one closed."""
        self.weights = snapshot(task.model)
        """The global model; in an open round, as it is sent out."""
        self.assignments: list[Assignment] = []
        self.decisions: dict[int, Decision] = {}
        """By client. Empty until the open round has been aggregated."""
        self.aggregated = False
        self._poisoned: Collection[int] = ()
        self._about: Mapping[str, Any] = {}
        """In a replay of uploads that were not made here, what their recording says of them."""

    @property
    def finished(self) -> bool:
        """Between rounds, whether the last has been played."""
        return self.round >= self._settings.comm_round

    def say(self, message: str) -> None:
        """Tell the user something."""
        self._recorder.say(message)

    def open_round(self) -> None:
        """Start the next round: set ``assignments``, and ``weights`` to send with them."""
        self.round += 1
        self.decisions, self.aggregated = {}, False
        with self._step("defense", "broadcast") as generator:
            sent = self._defense.before_broadcast(self.weights, self.round, generator)
            self.weights = self._layout.conform(sent, self.weights)
        with self._step("train", "sampling") as generator:
            clients = self._sample(generator)
            coalition, adversary = {}, self._adversary
            clients = adversary.enlist(self.round, clients) if adversary else clients
            dropped = set(filter(self._drops_out, clients))
            if adversary:
                dropped = adversary.drop(dropped)
                attackers = [
                    c for c in clients if adversary.poisons(self.round, c) and c not in dropped
                ]
                adversary.prepare(
                    self.round,
                    attackers,
                    lambda c: self._planner.begin(Assignment(self.round, c), self.weights, "plan"),
                )
                coalition = dict.fromkeys(attackers, adversary.state_dict())
        self.assignments = [
            Assignment(self.round, c, self._memories.get(c, {}), coalition.get(c), c in dropped)
            for c in clients
        ]
        self._poisoned = () if adversary and adversary.is_placebo else set(coalition)
        self._opened_at = time.perf_counter()

    def reopen(self, recorded: RecordedRound, attacking: bool) -> None:
        """Open a recorded round: as it was, or if ``attacking`` with this server's adversary."""
        self.weights = to_device(recorded.previous, self._task.device)
        if attacking:
            self.round = recorded.number - 1
            self.open_round()
        else:
            self.round, self._poisoned, self._about = (
                recorded.number,
                recorded.poisoned,
                recorded.about,
            )
            self.decisions = {c: Decision.screened(fault) for c, fault in recorded.faults.items()}
            self._opened_at = time.perf_counter()

    def aggregate(self, uploads: Sequence[Upload]) -> Weights:
        """Screen the uploads, let the defense judge the rest, and return the new model."""
        self._seconds["train"] += time.perf_counter() - self._opened_at
        self.aggregated = True
        dropped = {assignment.client for assignment in self.assignments if assignment.dropped}
        uploads = sorted((u for u in uploads if u.client not in dropped), key=lambda u: u.client)
        self._memories |= {upload.client: upload.memory for upload in uploads if upload.memory}
        with self._step("defense", "screening"):
            sound = self._screen(uploads)
        self._recorder.keep_uploads(lambda: self._as_recorded(sound))
        if not sound:
            return self.weights
        with self._step("defense", "defense") as generator:
            verdict = self._defend(sound, generator)
        self.decisions |= zip((u.client for u in sound), verdict.decisions, strict=True)
        self._recorder.keep_pictures(verdict.pictures)
        weights = self._layout.conform(verdict.weights, self.weights, [u.weights for u in sound])
        return self._optimise(weights, verdict.decisions)

    def close_round(self, weights: Weights) -> None:
        """Adopt the new global model, test it if that is due, and record the round."""
        weights = to_device(weights, self._task.device)
        if fault := find_fault(weights, self.weights):
            raise RuntimeError(f"round {self.round} gave an unusable global model: {fault}")
        self._model.load_state_dict(weights)
        self.weights = snapshot(self._model)
        with self._step("evaluate", "evaluate"):
            metrics = self._evaluate()
        self.record(metrics)
        self._recorder.checkpoint(self._state, last=self.finished)

    def record(self, metrics: Mapping[str, float] | None = None) -> None:
        """Write the round's decisions, and its ``metrics`` if the model was tested."""
        self._recorder.record(self.round, self.decisions, self._poisoned, metrics, self._seconds)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go back to the end of the checkpoint's round."""
        tensors, facts = checkpoint.tensors, checkpoint.facts
        self.round = facts["round"]
        self._seconds.update(facts["seconds"])
        self._model.load_state_dict(renamed(unnest("model", tensors), self.weights))
        self.weights = snapshot(self._model)
        self._defense.load_state_dict(unnest("defense", tensors))
        self._optimizer.load_state_dict(unnest("optimizer", tensors))
        if self._adversary:
            self._adversary.load_state_dict(unnest("attack", tensors))
        self._memories = {c: unnest(f"client/{c}", tensors) for c in facts["remembering"]}

    def finish(self) -> None:
        """Write the final model, the summary and the report."""
        facts = self._adversary.facts() if self._adversary else {}
        facts |= privacy_facts(self._settings, self._memories)
        if self._task.class_names:
            facts["class_names"] = list(self._task.class_names)
        parts = (self._defense, self._adversary)
        cautions = [*self._task.cautions, *(c for part in parts if part for c in part.cautions())]
        self._recorder.finish(self.weights, self._seconds, facts, cautions)

    def finish_replay(self) -> None:
        """Write the summary and the report of a replay, which has no model of its own."""
        cautions = [*self._description()["cautions"], *self._defense.cautions(), NO_FEEDBACK]
        self._recorder.finish(None, self._seconds, {}, cautions)

    def _screen(self, uploads: Sequence[Upload]) -> list[Upload]:
        """Return the uploads that are well formed, with what does not train as it was."""
        sound = []
        for upload in uploads:
            if fault := find_fault(upload.weights, self.weights):
                self.decisions[upload.client] = Decision.screened(fault)
                self._recorder.say(f"Round {self.round}: client {upload.client}: {fault}")
            else:
                weights = to_device(upload.weights, self._task.device)
                sound.append(replace(upload, weights=self._layout.conform(weights, self.weights)))
        return sound

    def _as_recorded(self, sound: Sequence[Upload]) -> RecordedRound:
        return RecordedRound(
            self.round,
            self.weights,
            {upload.client: upload.weights for upload in sound},
            {upload.client: upload.samples for upload in sound},
            {client: d.reason.removeprefix(SCREENED) for client, d in self.decisions.items()},
            self._poisoned,
            self._description(),
        )

    def _description(self) -> Mapping[str, Any]:
        attack = self._adversary.cautions_on_uploads() if self._adversary else []
        return self._about or describe(self._task, [*self._task.cautions, *attack])

    def _sample(self, generator: torch.Generator) -> list[int]:
        total, count = len(self._task.clients), self._settings.client_num_per_round
        if self._settings.client_sampling == "fedml":
            return sorted(np.random.RandomState(self.round - 1).permutation(total)[:count].tolist())
        return sorted(torch.randperm(total, generator=generator)[:count].tolist())

    def _drops_out(self, client: int) -> bool:
        luck = seeds.chance(self._settings.random_seed, "dropout", self.round, client)
        return luck < self._settings.client_dropout

    def _state(self) -> Checkpoint:
        tensors = nest("model", self.weights) | nest("defense", self._defense.state_dict())
        tensors |= nest("optimizer", self._optimizer.state_dict())
        if self._adversary:
            tensors |= nest("attack", self._adversary.state_dict())
        for client, memory in self._memories.items():
            tensors |= nest(f"client/{client}", memory)
        facts = {
            "round": self.round,
            "rounds": self._settings.comm_round,
            "test_was_due": self._test_is_due(),
            "seconds": self._seconds,
            "remembering": list(self._memories),
        }
        return Checkpoint(tensors, facts)

    def _defend(self, uploads: Sequence[Upload], generator: torch.Generator) -> Verdict:
        by_samples = self._settings.client_weighting == "samples"
        round = Round(
            self.round,
            self.weights,
            [upload.weights for upload in uploads],
            [upload.client for upload in uploads],
            [upload.samples if by_samples else 1 for upload in uploads],
            self._layout,
            generator,
        )
        if type(self._defense) is Ideal:
            return self._defense.aggregate_knowing(round, self._poisoned)
        return verdict_of(self._defense, round)

    def _optimise(self, aggregate: Weights, decisions: Sequence[Decision]) -> Weights:
        """Take FedOpt's step. A model in which no upload has a part is no step, and stands."""
        if self._settings.federated_optimizer != "FedOpt":
            return aggregate
        aggregate = to_device(aggregate, self._task.device)
        if not all(decision.excluded or decision.weight == 0 for decision in decisions):
            return self._optimizer.step(self.weights, aggregate)
        if not self._layout.flatten(aggregate).equal(self._layout.flatten(self.weights)):
            self._optimizer.load_state_dict({})  # the defense has restarted training
        return aggregate

    def _test_is_due(self) -> bool:
        wanted = self._adversary is not None and self._adversary.wants_evaluation(self.round)
        every = self._settings.frequency_of_the_test
        since = self.round - (self._settings.first_test or every)
        return wanted or (since >= 0 and since % every == 0)

    def _evaluate(self) -> dict[str, float] | None:
        adversary = self._adversary
        if not (self.finished or self._test_is_due()):
            return None
        model = self._defense.deployed(self._model)
        ma = accuracy(model, self._task.test_images, self._task.test_labels)
        return {"ma": ma} | (adversary.evaluate(model) if adversary else {})

    @contextmanager
    def _step(self, account: str, purpose: str) -> Iterator[torch.Generator]:
        """Give a step of the round its own randomness, and add its time to ``account``."""
        started = time.perf_counter()
        generator = seeds.generator(self._settings.random_seed, purpose, self.round)
        with seeds.global_randomness(generator):
            yield generator
        self._seconds[account] += time.perf_counter() - started
