"""FedML's MQTT_S3 transport, with its topics and messages, made to notice failure and to end.

Stock, it trains inside the MQTT client's callback, where it answers no ping and completes no
delivery, so its last message is lost and the server never exits. It also retains every message on
the broker, pickles every model, and leaves every object in the bucket.
"""

import json
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any
from unittest.mock import patch

from fedml.core.distributed.communication.mqtt.mqtt_manager import MqttManager
from fedml.core.distributed.communication.mqtt_s3 import mqtt_s3_multi_clients_comm_manager as stock

from fedml_filterfl.adapter.remote import CAUSE, FAILED, Link
from fedml_filterfl.cluster.services import Store
from fedml_filterfl.core.errors import RunFailed
from fedml_filterfl.settings.services import Access


class _Mailbox:
    """Takes the place of FedML's ``S3Storage``. Each object is safetensors, and has one reader."""

    def __init__(self, access: Access, peers: int) -> None:
        self._store, self._prefix = Store(access.bucket), f"fedml_{access.run_id}_"
        self._latest: deque[str] = deque(maxlen=peers)

    def write_model(self, key: str, content: bytes) -> str:
        self._latest.append(key)
        return self._store.write(key, content)

    def read_model(self, key: str) -> bytes:
        if not key.startswith(self._prefix):
            raise RunFailed(f"a message names the model {key!r}, which is not from this run")
        content = self._store.read(key)
        self._store.delete(key)
        return content

    def clear(self) -> None:
        """Remove what may not have been read, if the store still answers."""
        with suppress(RunFailed):
            while self._latest:
                self._store.delete(self._latest.pop())


class _Connection(MqttManager):
    """The network has a thread of its own, and the handlers run in the main one.

    Its will is a ``FAILED`` message, which the broker sends to the other side if we vanish.
    """

    def __init__(self, access: Access, rank: int, *arguments: Any, **_: Any) -> None:
        self._broker, self._rank = access.broker, rank
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lost = False
        self._from_server = f"fedml_{access.run_id}_0_all"
        topic = f"fedml_{access.run_id}_{rank}" if rank else self._from_server
        will = self._failure("its connection to the broker broke")
        super().__init__(*arguments, topic, will, retain_msg=False)

    def connect(self) -> None:
        try:
            super().connect()
        except OSError as error:
            raise RunFailed(f"lost {self._broker}: {error}") from error
        self._client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def on_connect(self, client: Any, *details: Any) -> None:
        if self._rank:
            client.subscribe(self._from_server, qos=2)
        self._jobs.put(partial(super().on_connect, client, *details))

    def on_message(self, *details: Any) -> None:
        self._jobs.put(partial(super().on_message, *details))

    def on_disconnect(self, client: Any, *_: Any) -> None:
        """Give up: what is sent before a reconnection would never arrive."""
        self._lost = True
        client.loop_stop()
        self._jobs.put(self._give_up)

    def loop_forever(self) -> None:
        self.loop_start()
        while job := self._jobs.get():
            job()

    def send_message(self, topic: str, message: str) -> None:
        """Publish a message, and wait until the broker has it."""
        delivery = self._client.publish(topic, message, qos=2)
        while not (self._lost or delivery.rc or delivery.is_published()):
            delivery.wait_for_publish(0.2)
        if delivery.rc or not delivery.is_published():
            self._give_up()

    def close(self) -> None:
        """Leave in good order, so that the broker drops the will."""
        self._jobs.put(None)
        network = self._client._thread  # its own way to stop races with the thread's end
        self.disconnect()
        if network:
            network.join()

    def tell_silos(self, cause: str) -> None:
        """Say why the server stops."""
        self.send_message(self._from_server, self._failure(cause))

    def _failure(self, cause: str) -> str:
        return json.dumps({"msg_type": FAILED, "sender": self._rank, "receiver": 0, CAUSE: cause})

    def _give_up(self) -> None:
        raise RunFailed(f"lost {self._broker}")


class OverMqtt(Link):
    """Mixed into one of FedML's cross-silo managers, whose ``args`` have an ``access``."""

    def get_training_mqtt_s3_config(self) -> tuple[dict[str, Any], None]:
        """Return the broker's settings. FedML would ask its cloud for them."""
        return self.args.access.broker.for_fedml(), None

    def _init_manager(self) -> None:
        access = self.args.access
        mailbox = _Mailbox(access, 1 if self.rank else self.size)
        with patch.multiple(
            stock, MqttManager=partial(_Connection, access, self.rank), S3Storage=lambda _: mailbox
        ):
            super()._init_manager()

    def finish(self) -> None:
        """Stop receiving, and leave nothing in the bucket."""
        self.com_manager.mqtt_mgr.close()
        self.com_manager.s3_storage.clear()
