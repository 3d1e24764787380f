"""FedML's cross-silo engine, over MPI, gRPC or MQTT."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fedml.cross_silo.client.fedml_client_master_manager import ClientMasterManager
from fedml.cross_silo.client.fedml_trainer_dist_adapter import TrainerDistAdapter
from fedml.cross_silo.server.fedml_aggregator import FedMLAggregator
from fedml.cross_silo.server.fedml_server_manager import FedMLServerManager
from fedml.cross_silo.server.message_define import MyMessage

from fedml_filterfl.adapter.plugins import Aggregator
from fedml_filterfl.adapter.remote import Farewell, RemoteTrainer, ServerLink, Slots, WorkerLink
from fedml_filterfl.adapter.security import slots_taken
from fedml_filterfl.cluster.dispatch import Dispatch, check_same, introduction
from fedml_filterfl.cluster.watch import Watch
from fedml_filterfl.rounds.experiment import Experiment

IDENTITY = "filterfl_identity"


class _Aggregator(Slots, FedMLAggregator):
    def aggregate(self) -> Any:
        weights, uploads, _ = super().aggregate()
        return weights, uploads, []  # FedML would look the accepted slots up among the workers


class SiloServer(Farewell, ServerLink, FedMLServerManager):
    """FedML's server. It admits only silos that run its experiment."""

    joined: Callable[[int], None]

    def send_message_check_client_status(self, *_: Any) -> None:
        """Leave it to each silo to announce itself. Asked too, it would be started twice."""

    def process_online_status(self, client_status: str, msg_params: Any) -> None:
        rank, dispatch = msg_params.get_sender_id(), self.dispatch
        check_same(dispatch.experiment, msg_params.get(IDENTITY), f"silo {rank}")
        dispatch.heard_from(rank)
        self.joined(rank)
        super().process_online_status(client_status, msg_params)


class Silo(WorkerLink, ClientMasterManager):
    """FedML's client. With a ``watch``, it gives up on a server that falls silent."""

    experiment: Experiment
    watch: Watch | None

    def waiting(self, for_server: bool) -> None:
        """Say whether it is the server's move."""
        settings = self.experiment.config.settings
        # The server may be waiting for another silo to start or to answer, and then it aggregates.
        patience = max(settings.start_timeout, settings.round_timeout) + settings.round_timeout
        if self.watch and not for_server:
            self.watch.relax()
        elif self.watch and (self.is_inited or self.backend == "GRPC"):
            self.watch.expect(patience, "round_timeout", lambda: "the server")
        elif self.watch:  # over a broker, the server may not be there at all
            self.watch.expect(settings.start_timeout, "start_timeout", lambda: "the server")

    def receive_message(self, msg_type: int, msg_params: Any) -> None:
        self.waiting(False)
        super().receive_message(msg_type, msg_params)
        self.waiting(True)

    def send_message(self, message: Any) -> None:
        if message.get_type() == MyMessage.MSG_TYPE_C2S_CLIENT_STATUS:
            message.add_params(IDENTITY, introduction(self.experiment))
        self.waiting(True)
        super().send_message(message)


def serve(
    args: Any,
    dispatch: Dispatch,
    joined: Callable[[int], None] = lambda _: None,
    kind: type[SiloServer] = SiloServer,
) -> None:
    """Play the remaining rounds as the server. ``joined`` gets each silo's rank as it comes."""
    task, slots = dispatch.experiment.task, args.client_num_per_round
    with slots_taken(dispatch.server, dispatch.experiment.adversary), ExitStack() as stack:
        ours = Aggregator(dispatch.server, task, args)
        aggregator = _Aggregator(None, None, 0, None, None, None, slots, task.device, args, ours)
        aggregator.dispatch = dispatch
        manager = kind(args, aggregator, args.comm, 0, len(dispatch.ranks), args.backend)
        if args.backend != "MPI":
            stack.callback(manager.finish)  # frees the port or the broker after a failure too
        manager.attach(dispatch)
        manager.joined = joined
        manager.run()


def work(
    args: Any, experiment: Experiment, watch: Watch | None = None, kind: type[Silo] = Silo
) -> None:
    """Play whichever clients the server sends."""
    with slots_taken(None, experiment.adversary), ExitStack() as stack:
        ours, device = RemoteTrainer(experiment.worker(), args), experiment.task.device
        silo = TrainerDistAdapter(args, device, args.rank, ours.model, 0, None, None, None, ours)
        manager = kind(args, silo, args.comm, args.rank, args.worker_num, args.backend)
        if args.backend != "MPI":
            stack.callback(manager.finish)
        manager.experiment, manager.watch = experiment, watch
        with manager.reporting_failure():
            manager.run()
