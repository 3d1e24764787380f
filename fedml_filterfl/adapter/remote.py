"""What the engines with several processes share.

To FedML's managers a worker is one client, and the "model" that they send it is its share of the
round's clients. FedML's aggregators have a slot for each sampled client, so the defender still
gets each upload alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fedml.core import FedMLDefender
from fedml.core.distributed.communication.message import Message
from fedml.core.distributed.fedml_comm_manager import FedMLCommManager

from fedml_filterfl.adapter.plugins import Trainer
from fedml_filterfl.adapter.transport_patches import fix_transport
from fedml_filterfl.cluster.dispatch import Dispatch
from fedml_filterfl.cluster.packing import pack_orders, pack_uploads, unpack_orders
from fedml_filterfl.core.errors import RunFailed

MODEL = Message.MSG_ARG_KEY_MODEL_PARAMS
ROUNDS, CAUSE = "filterfl_rounds", "filterfl_cause"
FAILED = 100
"""The type of the message in which a worker says why it stops."""


class RemoteTrainer(Trainer):
    """Takes a worker's orders as its model, and gives its uploads back in the same way."""

    def set_model_params(self, model_parameters: Any) -> None:
        """Receive the orders."""
        self._orders = model_parameters

    def train(self, train_data: Any, device: Any, args: Any) -> None:
        """Play each local round from the global model."""
        assignments, weights = unpack_orders(self._orders)
        for assignment in assignments:
            super().set_model_params(weights)
            super().train(assignment, device, args)
        self._answer, self.uploads = pack_uploads(assignments[0].round, self.uploads), []

    def get_model_params(self) -> Any:
        """Return the uploads."""
        return self._answer


class Slots:
    """Mixed into one of FedML's aggregators: our sampling, and our end of a round."""

    dispatch: Dispatch

    def add_local_trained_result(self, index: int, model_params: Any, sample_num: int) -> None:
        """Fill the slots of the clients that a worker has played."""
        self.fill(self.dispatch.receive(index + 1, model_params))

    def fill(self, slots: list[int]) -> None:
        """Hand FedML the uploads that have arrived for ``slots``."""
        uploads, add = self.dispatch.uploads, super().add_local_trained_result  # type: ignore[misc]
        for slot in slots:
            add(slot, uploads[slot].weights, uploads[slot].samples)
        FedMLDefender.get_instance().arrivals = [uploads[slot] for slot in sorted(uploads)]

    def set_global_model_params(self, model_parameters: Any) -> None:
        """Close the round with the new model."""
        self.dispatch.close_round(model_parameters)

    def test_on_server_for_all_clients(self, round_idx: int) -> None:
        """Do nothing: the server has tested the global model."""

    def client_selection(self, *_: Any) -> list[int]:
        """Use every worker in every round."""
        return self.dispatch.ranks

    def client_sampling(self, *_: Any) -> list[int]:
        """Give every worker an index. Which clients it plays is in its orders."""
        return [rank - 1 for rank in self.dispatch.ranks]

    data_silo_selection = client_sampling


class Link(FedMLCommManager):
    """Mixed into one of FedML's managers."""

    def _init_manager(self) -> None:
        super()._init_manager()
        fix_transport(self.backend, self.com_manager)

    def receive_message(self, msg_type: int, msg_params: Message) -> None:
        """Call the handler. FedML would report any ``KeyError`` in it as a wrong rank."""
        if handler := self.message_handler_dict.get(msg_type):
            handler(msg_params)

    def finish(self) -> None:
        """Stop receiving. FedML would also finalise MPI, before the results are written."""
        self.com_manager.stop_receive_message()


class ServerLink(Link):
    """The server's side: it sends each worker its own orders."""

    def attach(self, dispatch: Dispatch) -> None:
        """Serve ``dispatch``, for the rounds that it has left."""
        self.dispatch, self.round_num = dispatch, dispatch.rounds

    def receive_message(self, msg_type: int, msg_params: Message) -> None:
        """Stop if a worker has."""
        if msg_type == FAILED:
            self.dispatch.watch.close()  # its exit is no news, and would replace the cause
            who = f"{self.dispatch.noun} {msg_params.get_sender_id()}"
            raise RunFailed(f"{who} stopped: {msg_params.get(CAUSE)}")
        super().receive_message(msg_type, msg_params)

    def send_message(self, message: Message) -> None:
        """Send a message, with the receiver's orders if it is one that holds a model."""
        if message.get(MODEL) is not None:
            message.add_params(ROUNDS, self.dispatch.rounds)
            if self.dispatch.done:
                message.add_params(MODEL, "")
            else:
                self._add_orders(message)
        super().send_message(message)

    def _add_orders(self, message: Message) -> None:
        assignments = self.dispatch.orders(message.get_receiver_id())
        message.add_params(MODEL, pack_orders(assignments, self.dispatch.server.weights))


class Farewell:
    """Mixed into a server's manager whose workers report that they have finished."""

    dispatch: Dispatch
    client_finished_mapping: dict[int, bool]
    finish: Any

    def process_finished_status(self, client_status: str, msg_params: Message) -> None:
        """Stop when all have. FedML would first sleep for five seconds."""
        self.dispatch.heard_from(msg_params.get_sender_id())
        self.client_finished_mapping[msg_params.get_sender_id()] = True
        if len(self.client_finished_mapping) == len(self.dispatch.ranks):
            self.finish()


class WorkerLink(Link):
    """A worker's side."""

    def receive_message(self, msg_type: int, msg_params: Message) -> None:
        """Learn from the server how many rounds there are, as it may be resuming."""
        if rounds := msg_params.get(ROUNDS):
            self.num_rounds = rounds
        super().receive_message(msg_type, msg_params)

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Tell the server of an error, if it can still be told."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            message = Message(FAILED, self.rank, 0)
            message.add_params(CAUSE, describe(error))
            with suppress(RunFailed):
                self.send_message(message)
            raise


def describe(error: BaseException) -> str:
    """Put an error into one line."""
    if isinstance(error, KeyboardInterrupt):
        return "it was interrupted"
    return f"{type(error).__name__}: {error}"
