"""Training a round's clients in one process, several at once where that cannot change results."""

import copy
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue

import torch

from fedml_filterfl.attacks.adversary.coalition import Adversary
from fedml_filterfl.core import seeds
from fedml_filterfl.core.registry import ATTACKS, DEFENSES, is_ours
from fedml_filterfl.core.threads import side_by_side
from fedml_filterfl.core.updates import Weights
from fedml_filterfl.data.base import Share
from fedml_filterfl.learning.task import Task
from fedml_filterfl.learning.training import LocalRound, fit
from fedml_filterfl.rounds.client import Assignment, Upload, Worker
from fedml_filterfl.rounds.experiment import Experiment


class ClientPool:
    """Workers on threads.

    Threads share the global generators, and a user's code need not expect them. So a local round
    goes alone if its model or data draws from those, or if a user's trainer, attack or defense
    plays it.
    """

    def __init__(
        self, experiment: Experiment, train_honestly: Callable[[LocalRound], None] = fit
    ) -> None:
        self._experiment = experiment
        self.leader = experiment.worker(train_honestly)
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        config, task = experiment.config, experiment.task
        shared = all(type(data) is Share for data in task.clients) and not _draws_globally(task)
        client_code = [DEFENSES[name].train_client for name in config.defenses]
        self._honest_together = shared and all(map(is_ours, [train_honestly, *client_code]))
        self._attack_together = shared and all(is_ours(ATTACKS[name]) for name in config.attacks)

    def play(
        self, assignments: Sequence[Assignment], weights: Weights, adversary: Adversary | None
    ) -> list[Upload]:
        """Return what :meth:`Worker.play` gives for each of one round's assignments."""
        # The longest start first, so that the threads end together.
        together = sorted(
            filter(self._goes_together, assignments), key=self._experiment.workload, reverse=True
        )
        if coalitions := [a.coalition for a in together if a.coalition is not None]:
            assert adversary is not None
            adversary.load_state_dict(coalitions[0])  # a round has one

        def play(assignment: Assignment) -> Upload:
            try:
                worker = self._idle.get_nowait()
            except Empty:
                worker = self._experiment.worker()
            local = worker.begin(assignment, weights)
            seeds.draw_seed(local.generator)  # as a local round that goes alone does
            upload = worker.train(local, None if assignment.coalition is None else adversary)
            self._idle.put(worker)
            return upload

        done = {u.client: u for u in side_by_side(play, together, self._experiment.task.device)}
        return [done.get(a.client) or self.leader.play(a, weights, adversary) for a in assignments]

    def _goes_together(self, assignment: Assignment) -> bool:
        if assignment.dropped:
            return False
        return self._honest_together if assignment.coalition is None else self._attack_together


def _draws_globally(task: Task) -> bool:
    """Tell whether a batch and its forward pass use a global generator, as dropout does."""
    with seeds.global_randomness(torch.Generator()), torch.no_grad():
        before = seeds.global_state()
        images, _ = next(task.clients[0].batches(2, torch.Generator()))
        copy.deepcopy(task.model).train()(torch.cat([images, images]))
        return seeds.global_state() != before
