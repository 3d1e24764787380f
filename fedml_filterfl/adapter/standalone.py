"""FedML's standalone engine.

Stock, it ignores a custom trainer, a custom aggregator, the defender and the attacker, and samples
the same clients whatever the seed. Its round loop stays; the steps that it calls are replaced.
"""

import copy
from collections.abc import Callable
from typing import Any

from fedml import FedMLRunner
from fedml.core import FedMLDefender, ServerAggregator
from fedml.simulation.sp.fedavg import FedAvgAPI

from fedml_filterfl.adapter.patches import start_fedml
from fedml_filterfl.adapter.plugins import Aggregator, Trainer, fedml_dataset
from fedml_filterfl.adapter.security import FedMLUploads, slots_taken
from fedml_filterfl.attacks.adversary.coalition import Adversary
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.updates import Weights
from fedml_filterfl.learning.task import Task
from fedml_filterfl.learning.training import LocalRound, fit
from fedml_filterfl.rounds.client import Assignment, Upload
from fedml_filterfl.rounds.client_pool import ClientPool
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.rounds.server import Server
from fedml_filterfl.runs.folder import RunFolder


class PoolTrainer(Trainer):
    """FedML asks for one client after another; its first request plays the whole round."""

    def __init__(self, pool: ClientPool, server: Server, args: Any) -> None:
        super().__init__(pool.leader, args)
        self._pool, self._server = pool, server
        self._played: dict[int, Upload] = {}

    def _play(self, assignment: Assignment, adversary: Adversary | None) -> Upload:
        if not self._played:
            uploads = self._pool.play(self._server.assignments, self._weights, adversary)
            self._played = {upload.client: upload for upload in uploads}
        return self._played.pop(assignment.client)


class StandaloneEngine(FedAvgAPI):
    """``FedAvgAPI`` with the trainer, the aggregator and the sampling honoured."""

    def __init__(
        self, args: Any, task: Task, server: Server, trainer: Trainer, aggregator: ServerAggregator
    ) -> None:
        self._server, self._trainer, self._aggregator = server, trainer, aggregator
        super().__init__(copy.copy(args), task.device, fedml_dataset(task), task.model)

    def run(self) -> None:
        """Play the remaining rounds."""
        self.args.comm_round -= self._server.round
        self._trainer.set_model_params(self._advance())
        self.train()

    def _advance(self) -> Weights:
        if not self._server.finished:
            self._server.open_round()
        return self._server.weights

    def _setup_clients(self, sizes: Any, train_data: Any, test_data: Any, _: Any) -> None:
        self.model_trainer = self._trainer
        super()._setup_clients(sizes, train_data, test_data, self._trainer)

    def _client_sampling(self, *_: Any) -> list[int]:
        assignments = {assignment.client: assignment for assignment in self._server.assignments}
        self.train_data_local_dict = assignments
        return list(assignments)

    def _aggregate(self, w_locals: FedMLUploads) -> Weights:
        aggregator, server = self._aggregator, self._server
        FedMLDefender.get_instance().arrivals, self._trainer.uploads = self._trainer.uploads, []
        aggregator.args.round_idx = server.round - 1
        aggregator.set_model_params(server.weights)
        uploads, _ = aggregator.on_before_aggregation(w_locals)
        weights = aggregator.on_after_aggregation(aggregator.aggregate(uploads))
        if not server.aggregated:
            raise InputError(
                f"{type(aggregator).__name__}.aggregate() bypasses the defense: "
                "it must call super().aggregate()"
            )
        aggregator.set_model_params(weights)
        server.close_round(weights)
        return self._advance()

    def _local_test_on_all_clients(self, round_idx: int) -> None:
        """Do nothing: the server has tested the global model."""


def run_standalone(
    experiment: Experiment,
    args: Any = None,
    train_honestly: Callable[[LocalRound], None] = fit,
    aggregator: ServerAggregator | None = None,
) -> RunFolder:
    """Run every round. A user's own script passes its ``args``, training and aggregator."""
    args, task = args or start_fedml(experiment.config.settings), experiment.task
    with experiment.serve() as (server, folder), slots_taken(server, experiment.adversary):
        trainer = PoolTrainer(ClientPool(experiment, train_honestly), server, args)
        aggregator = aggregator or Aggregator(server, task, args)
        engine = StandaloneEngine(args, task, server, trainer, aggregator)
        FedMLRunner(args, task.device, None, task.model, algorithm_flow=engine).run()
    return folder
