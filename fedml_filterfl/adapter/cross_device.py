"""FedML's cross-device server, with its broker, its store and simulated devices on loopback."""

import base64
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedml_filterfl.cluster.mnn_files import MnnFormat  # isort: skip (it loads MNN quietly)

from fedml.cross_device.server_mnn.fedml_aggregator import FedMLAggregator
from fedml.cross_device.server_mnn.fedml_server_manager import FedMLServerManager

from fedml_filterfl.adapter.devices import ORDERS, run_devices
from fedml_filterfl.adapter.patches import silence, start_fedml
from fedml_filterfl.adapter.plugins import Aggregator
from fedml_filterfl.adapter.remote import MODEL, Farewell, ServerLink, Slots
from fedml_filterfl.adapter.security import slots_taken
from fedml_filterfl.cluster import services
from fedml_filterfl.cluster.children import Children
from fedml_filterfl.cluster.dispatch import Dispatch
from fedml_filterfl.cluster.packing import pack_orders
from fedml_filterfl.cluster.placement import local_workers
from fedml_filterfl.cluster.watch import Watch
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.settings.services import Access


class _Aggregator(Slots, FedMLAggregator):
    files: MnnFormat

    def add_local_trained_result(self, index: int, model_params: Any, sample_num: int) -> None:
        path, rest = model_params
        [slot] = self.dispatch.receive(index + 1, base64.b64decode(rest))
        uploads = self.dispatch.uploads
        uploads[slot] = replace(uploads[slot], weights=self.files.read(Path(path)))
        self.fill([slot])

    def aggregate(self) -> None:
        """Aggregate as FedML does, less its reader and its test of each upload."""
        slots = range(self.worker_num)
        uploads = [(self.sample_num_dict[slot], self.model_dict[slot]) for slot in slots]
        self.set_global_model_params(self.aggregator.aggregate(uploads))

    def test_on_server_for_all_clients_mnn(self, *_: Any) -> None:
        """Do nothing: the server has tested the global model."""


class _Server(Farewell, ServerLink, FedMLServerManager):
    store: services.Store
    _key = ""

    def process_online_status(self, client_status: str, msg_params: Any) -> None:
        self.dispatch.heard_from(msg_params.get_sender_id())
        super().process_online_status(client_status, msg_params)

    def handle_message_receive_model_from_client(self, msg_params: Any) -> None:
        msg_params.add_params(MODEL, (msg_params.get(MODEL), msg_params.get(ORDERS)))
        super().handle_message_receive_model_from_client(msg_params)

    def send_message(self, message: Any) -> None:
        super().send_message(message)
        self._key = message.get(message.MSG_ARG_KEY_MODEL_PARAMS_KEY)

    def _add_orders(self, message: Any) -> None:
        assignments = self.dispatch.orders(message.get_receiver_id())
        message.add_params(ORDERS, base64.b64encode(pack_orders(assignments, {})).decode())
        if not message.get(message.MSG_ARG_KEY_MODEL_PARAMS_URL):  # the round's first message
            self.aggregator.files.write(Path(message.get(MODEL)), self.dispatch.server.weights)
            if self._key:
                self.store.delete(self._key)


def run_cross_device(experiment: Experiment) -> RunFolder:
    """Start everything, play the remaining rounds, and stop everything."""
    config, task = experiment.config, experiment.task
    devices, count = config.settings.client_num_per_round, local_workers(config.settings)
    services.find_programs()
    files = MnnFormat(task.model, task.shape)
    with Children() as children:
        files.check(children.folder / "global.mnn")
        with experiment.serve() as (server, folder):
            if server.finished:
                return folder
            with Watch() as watch, slots_taken(server, experiment.adversary):
                dispatch = Dispatch(experiment, server, watch, devices, "device")
                watch.keep_checking(children.casualty)
                access = services.start_services(children)
                store = services.open_store(access)
                for index in range(count):
                    place = {"index": index, "count": count, "access": access.model_dump()}
                    file = str(children.folder / f"devices_{index}.mnn")
                    command = children.python(run_devices, config, **place, file=file)
                    children.start(f"the process of device {index + 1}", command)
                args = start_fedml(config.settings, 0, devices)
                vars(args).update(_fedml_keys(access, children.folder))
                _serve(args, dispatch, files, store)
    return folder


def _serve(args: Any, dispatch: Dispatch, files: MnnFormat, store: services.Store) -> None:
    silence(FedMLServerManager)
    # The file is written once the next round is open, as a defense may change what is sent out.
    vars(sys.modules[FedMLServerManager.__module__])["write_tensor_dict_to_mnn"] = lambda *_: None
    task, devices = dispatch.experiment.task, len(dispatch.ranks)
    ours = Aggregator(dispatch.server, task, args)
    aggregator = _Aggregator(None, devices, task.device, args, ours)
    aggregator.dispatch, aggregator.files = dispatch, files
    manager = _Server(args, aggregator, None, 0, devices, args.backend)
    manager.store = manager.com_manager.s3_storage = store
    manager.attach(dispatch)
    try:
        manager.run()
    finally:
        manager.finish()


def _fedml_keys(access: Access, folder: Path) -> dict[str, Any]:
    return {
        "global_model_file_path": str(folder / "global.mnn"),
        "model_file_cache_folder": str(folder),
        "customized_training_mqtt_config": access.broker.for_fedml(),
        # With no endpoint FedML builds no client, and with no mapping it would ask its cloud.
        "customized_training_s3_config": dict.fromkeys(("BUCKET_NAME", "CN_S3_AKI", "CN_S3_SAK")),
    }
