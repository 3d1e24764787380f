"""Every change that we make to FedML's transports, but for those in ``mqtt_transport``."""

import io
import pickle
import socket
import sys
import threading
import time
from queue import Queue
from types import SimpleNamespace
from typing import Any

from fedml.core.distributed.communication.message import Message

from fedml_filterfl.core.errors import RunFailed


def fix_transport(backend: str, transport: Any) -> None:
    """Repair a communication manager that FedML has just built."""
    if backend != "MQTT_S3":  # which is built of other parts
        {"MPI": _fix_mpi, "GRPC": _fix_grpc, "MQTT_S3_MNN": _fix_mqtt}[backend](transport)


def wait_in_qsize(queue: Queue[Any]) -> None:
    """Make ``qsize`` wait a little for a message. FedML calls it in a loop that takes a core."""

    def qsize() -> int:
        with queue.not_empty:
            queue.not_empty.wait_for(lambda: queue.queue, timeout=0.2)
            return len(queue.queue)

    vars(queue)["qsize"] = qsize


def load_message(content: bytes) -> Message:
    """Unpickle only plain values and a ``Message``. FedML runs whatever reaches its gRPC port."""
    return _MessageUnpickler(io.BytesIO(content)).load()


class _MessageUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        """Refuse every other class and function."""
        if (module, name) != (Message.__module__, Message.__name__):
            raise RunFailed(f"a message asked for {module!r}.{name!r}; it is not from this run")
        return Message


def _fix_mpi(transport: Any) -> None:
    wait_in_qsize(transport.q_receiver)
    # This thread probes a thousand times a second, and takes the interpreter's lock each time.
    thread = transport._server_receive_thread or transport._client_receive_thread
    comm = thread.comm
    thread.comm = SimpleNamespace(recv=comm.recv, Iprobe=lambda: _probe_slowly(comm))


def _probe_slowly(comm: Any) -> bool:
    if comm.Iprobe():
        return True
    time.sleep(0.004)
    return comm.Iprobe()


def _fix_grpc(transport: Any) -> None:
    import grpc

    wait_in_qsize(transport.grpc_servicer.message_q)
    module = vars(sys.modules[type(transport).__module__])
    module["pickle"] = SimpleNamespace(dumps=pickle.dumps, loads=load_message)
    module["lock"] = threading.Lock()  # an error in an earlier run has left it held
    send, stop = transport.send_message, transport.stop_receive_message

    def send_message(message: Message) -> None:
        try:
            send(message)
        except grpc.RpcError as error:
            receiver = message.get_receiver_id()
            whom = f"silo {receiver}" if receiver else "the server"
            raise RunFailed(f"lost {whom}: {error.details()}") from None

    def stop_receive_message() -> None:
        # Stopped at once, it would make the call that brought the last message fail.
        transport.grpc_server.stop(grace=3).wait()
        stop()

    transport.send_message, transport.stop_receive_message = send_message, stop_receive_message


def _fix_mqtt(transport: Any) -> None:
    transport._on_message = transport._on_message_impl  # FedML would log an error, and hang
    # Each message takes four small packets, and Nagle's algorithm would hold some back for 40 ms.
    connection = transport.mqtt_mgr._client.socket()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
