"""FedML's MPI simulation engine."""

from typing import Any

from fedml.simulation.mpi.fedavg.FedAVGAggregator import FedAVGAggregator
from fedml.simulation.mpi.fedavg.FedAvgClientManager import FedAVGClientManager
from fedml.simulation.mpi.fedavg.FedAvgServerManager import FedAVGServerManager
from fedml.simulation.mpi.fedavg.FedAVGTrainer import FedAVGTrainer

from fedml_filterfl.adapter.patches import silence
from fedml_filterfl.adapter.plugins import Aggregator
from fedml_filterfl.adapter.remote import RemoteTrainer, ServerLink, Slots, WorkerLink
from fedml_filterfl.adapter.security import slots_taken
from fedml_filterfl.cluster.dispatch import Dispatch
from fedml_filterfl.rounds.experiment import Experiment


class _Aggregator(Slots, FedAVGAggregator):
    pass


class _Server(ServerLink, FedAVGServerManager):
    pass


class _Worker(WorkerLink, FedAVGClientManager):
    def handle_message_init(self, msg_params: Any) -> None:
        super().handle_message_init(msg_params)
        if self.num_rounds == 1:  # FedML looks for the end only from the second round on
            self.finish()


def serve(args: Any, dispatch: Dispatch) -> None:
    """Play the remaining rounds as the server."""
    task, slots = dispatch.experiment.task, args.client_num_per_round
    silence(FedAVGServerManager)
    with slots_taken(dispatch.server, dispatch.experiment.adversary):
        ours = Aggregator(dispatch.server, task, args)
        aggregator = _Aggregator(None, None, 0, None, None, None, slots, task.device, args, ours)
        aggregator.dispatch = dispatch
        manager = _Server(args, aggregator, args.comm, 0, len(dispatch.ranks) + 1, "MPI")
        manager.attach(dispatch)
        manager.send_init_msg()
        manager.run()


def work(args: Any, experiment: Experiment) -> None:
    """Play whichever clients the server sends."""
    with slots_taken(None, experiment.adversary):
        ours = RemoteTrainer(experiment.worker(), args)
        trainer = FedAVGTrainer(0, None, None, None, 0, experiment.task.device, args, ours)
        manager = _Worker(args, trainer, args.comm, args.rank, args.worker_num, "MPI")
        with manager.reporting_failure():
            manager.run()
