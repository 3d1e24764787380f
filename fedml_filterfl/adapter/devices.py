"""Simulated devices. FedML's own are phone apps; these speak the same protocol from Python."""

import base64
import json
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from fedml.cross_silo.server.message_define import MyMessage
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from fedml_filterfl.adapter.patches import start_fedml
from fedml_filterfl.adapter.plugins import Trainer
from fedml_filterfl.adapter.remote import CAUSE, FAILED, MODEL, describe
from fedml_filterfl.adapter.security import slots_taken
from fedml_filterfl.cluster.mnn_files import MnnFormat
from fedml_filterfl.cluster.packing import pack_uploads, unpack_orders
from fedml_filterfl.cluster.placement import place_worker
from fedml_filterfl.cluster.services import Store
from fedml_filterfl.core.updates import Weights
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.settings.config import Config
from fedml_filterfl.settings.services import Access

ORDERS = "filterfl_orders"
"""The key of what an MNN file cannot hold: the local round, and the client's memory."""


class Devices:
    """Several devices that take turns in one process. Each has its own topics and uploads."""

    def __init__(
        self, experiment: Experiment, args: Any, ranks: Sequence[int], access: Access, file: Path
    ) -> None:
        self._args, self._file, self._active = args, file, set(ranks)
        self._trainer, self._device = Trainer(experiment.worker(), args), experiment.task.device
        self._format = MnnFormat(experiment.task.model, experiment.task.shape)
        self._store = Store(access.bucket)
        self._global: tuple[str, Weights] = "", {}
        self._inbox: SimpleQueue[bytes] = SimpleQueue()
        mqtt: Any = Client(CallbackAPIVersion.VERSION2)
        self._mqtt = mqtt
        broker = access.broker
        mqtt.username_pw_set(broker.mqtt_user, broker.mqtt_pwd)
        mqtt.on_message = lambda _, __, message: self._inbox.put(message.payload)
        mqtt.connect(broker.broker_host, broker.broker_port, broker.mqtt_keepalive)
        mqtt.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The broker retains the server's greeting, so it does not matter who comes first.
        mqtt.subscribe([(f"fedml_{args.run_id}_0_{rank}", 2) for rank in ranks])

    def run(self) -> None:
        """Answer the server until every device has had its last round."""
        self._mqtt.loop_start()
        while self._active:
            message = json.loads(self._inbox.get())
            rank = message["receiver"]
            try:
                self._answer(rank, message)
            except Exception as error:
                self._send(rank, FAILED, {CAUSE: describe(error)})
                raise
        self._mqtt.disconnect()
        self._mqtt.loop_stop()

    def _answer(self, rank: int, message: dict[str, Any]) -> None:
        if message["msg_type"] == MyMessage.MSG_TYPE_S2C_CHECK_CLIENT_STATUS:
            self._send(rank, MyMessage.MSG_TYPE_C2S_CLIENT_STATUS, {"client_status": "ONLINE"})
        elif message[MODEL]:
            self._send(
                rank, MyMessage.MSG_TYPE_C2S_SEND_MODEL_TO_SERVER, self._train(rank, message)
            )
        else:
            self._send(rank, MyMessage.MSG_TYPE_C2S_CLIENT_STATUS, {"client_status": "FINISHED"})
            self._active.remove(rank)

    def _train(self, rank: int, message: dict[str, Any]) -> dict[str, Any]:
        if self._global[0] != message[MODEL]:
            self._store.download_model_file(message[MODEL], self._file)
            self._global = message[MODEL], self._format.read(self._file)
        [assignment], _ = unpack_orders(base64.b64decode(message[ORDERS]))
        self._trainer.set_model_params(self._global[1])
        self._trainer.train(assignment, self._device, self._args)
        upload, key = self._trainer.uploads.pop(), f"device_{rank}"
        self._format.write(self._file, upload.weights)
        self._store.upload_model_file(key, self._file)
        rest = base64.b64encode(
            pack_uploads(assignment.round, [replace(upload, weights={})])
        ).decode()
        return {MODEL: key, "num_samples": upload.samples, ORDERS: rest}

    def _send(self, rank: int, kind: int, fields: dict[str, Any]) -> None:
        payload = json.dumps({"msg_type": kind, "sender": rank, "receiver": 0} | fields)
        self._mqtt.publish(f"fedml_{self._args.run_id}_{rank}", payload, 2).wait_for_publish()


def run_devices(config: Config, index: int, count: int, access: dict[str, Any], file: str) -> None:
    """Be process ``index`` of the ``count`` that share the devices."""
    experiment = Experiment.load(place_worker(config, index, count))
    devices = config.settings.client_num_per_round
    args = start_fedml(config.settings, index + 1, devices)
    with slots_taken(None, experiment.adversary):
        ranks = range(index + 1, devices + 1, count)
        Devices(experiment, args, ranks, Access.model_validate(access), Path(file)).run()
