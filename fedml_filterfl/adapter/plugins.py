"""The ``ClientTrainer`` and ``ServerAggregator`` that FedML's engines drive."""

from collections import OrderedDict
from typing import Any

from fedml.core import ClientTrainer, FedMLAttacker, ServerAggregator

from fedml_filterfl.attacks.adversary.coalition import Adversary
from fedml_filterfl.core.updates import Weights
from fedml_filterfl.learning.task import Task
from fedml_filterfl.rounds.client import Assignment, Upload, Worker
from fedml_filterfl.rounds.server import Server


class Trainer(ClientTrainer):
    """Plays the assignments that FedML passes as training data."""

    def __init__(self, worker: Worker, args: Any) -> None:
        super().__init__(worker.model, args)
        self._worker = worker
        self._weights: Weights = {}
        self.uploads: list[Upload] = []
        """What has been played. The engine collects and clears it."""

    def get_model_params(self) -> Weights:
        """Return the weights last set or trained."""
        return OrderedDict(self._weights)

    def set_model_params(self, model_parameters: Weights) -> None:
        """Receive the global model."""
        self._weights = model_parameters

    def train(self, train_data: Assignment, device: Any, args: Any) -> None:
        """Train honestly, or attack with whatever FedML's attacker slot holds."""
        self.uploads.append(self._play(train_data, FedMLAttacker.get_instance().adversary))
        self._weights = self.uploads[-1].weights

    def _play(self, assignment: Assignment, adversary: Adversary | None) -> Upload:
        return self._worker.play(assignment, self._weights, adversary)


class Aggregator(ServerAggregator):
    """FedML's three aggregation hooks, unchanged, reach the server through the defender slot."""

    def __init__(self, server: Server, task: Task, args: Any) -> None:
        super().__init__(task.model, args)
        self._server = server

    def get_model_params(self) -> Weights:
        """Return the global model."""
        return OrderedDict(self._server.weights)

    def set_model_params(self, model_parameters: Weights) -> None:
        """Do nothing: the server adopts the new model when the engine closes the round."""

    def test(self, test_data: Any, device: Any, args: Any) -> None:
        """Do nothing: the server tests the model when the engine closes the round."""


def fedml_dataset(task: Task) -> list[Any]:
    """Return the list that FedML's engines take as a data set. The task keeps the images."""
    sizes = {client: len(data) for client, data in enumerate(task.clients)}
    totals = [sum(sizes.values()), len(task.test_labels)]
    return [*totals, None, None, sizes, dict.fromkeys(sizes), dict.fromkeys(sizes), task.classes]
