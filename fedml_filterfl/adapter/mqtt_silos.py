"""Cross-silo over MQTT_S3: one process of a run, or all of them on this machine."""

import secrets
import sys
from contextlib import suppress
from typing import Any

from fedml.cross_silo.server.fedml_server_manager import FedMLServerManager

from fedml_filterfl.adapter import cross_silo
from fedml_filterfl.adapter.mqtt_transport import OverMqtt
from fedml_filterfl.adapter.patches import start_fedml
from fedml_filterfl.adapter.remote import CAUSE, FAILED, describe
from fedml_filterfl.cluster import services
from fedml_filterfl.cluster.children import Children
from fedml_filterfl.cluster.dispatch import Dispatch, check_capacity
from fedml_filterfl.cluster.placement import local_workers, place_worker, silo_count
from fedml_filterfl.cluster.watch import Watch
from fedml_filterfl.core.errors import InputError, RunFailed
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.settings import Settings
from fedml_filterfl.settings.config import Config
from fedml_filterfl.settings.services import Access

MESSAGE_LIMIT = 4000 << 20  # S3 takes 5 GB in one request


class _Server(OverMqtt, cross_silo.SiloServer):
    # The broker keeps nothing, so a silo that came first has to be asked to announce itself again.
    send_message_check_client_status = FedMLServerManager.send_message_check_client_status

    def process_online_status(self, client_status: str, msg_params: Any) -> None:
        if str(msg_params.get_sender_id()) not in self.client_online_mapping:
            super().process_online_status(client_status, msg_params)

    def run(self) -> None:
        try:
            super().run()
        except BaseException as error:
            if self.args.by_rank:  # otherwise the silos are our children, and are stopped
                with suppress(RunFailed):
                    self.com_manager.mqtt_mgr.tell_silos(describe(error))
            raise

    def _add_orders(self, message: Any) -> None:
        super()._add_orders(message)
        message.add_params(message.MSG_ARG_KEY_MODEL_PARAMS_URL, "")  # an object for each silo


class _Silo(OverMqtt, cross_silo.Silo):
    def receive_message(self, msg_type: int, msg_params: Any) -> None:
        if msg_type == FAILED:
            raise RunFailed(f"the server stopped: {msg_params.get(CAUSE)}")
        super().receive_message(msg_type, msg_params)


def run_server(experiment: Experiment) -> RunFolder:
    """Be the server. With no rank, start the silos too, and the services if none are named."""
    config, settings = experiment.config, experiment.config.settings
    alone, access = settings.rank is None, config.services
    silos = local_workers(settings) if alone else silo_count(settings)
    check_capacity(experiment, silos, MESSAGE_LIMIT)
    if access:
        services.check_services(access)
    else:
        services.find_programs()
    with experiment.serve() as (server, folder):
        if server.finished:
            return folder
        with Children() as children, Watch() as watch:
            dispatch = Dispatch(experiment, server, watch, silos, "silo")
            watch.keep_checking(children.casualty)
            if not access:
                access = services.start_services(children)
                services.open_store(access)
            if alone:  # so that no other run on the broker has its topics
                access = access.model_copy(update={"run_id": secrets.token_hex(8)})
                for rank in dispatch.ranks:
                    place = {"rank": rank, "silos": silos, "access": access.model_dump()}
                    children.start(f"silo {rank}", children.python(run_own_silo, config, **place))
            else:
                server.say(f"Waiting for {silos} silos on {access.broker}")
            cross_silo.serve(_args(settings, 0, silos, access), dispatch, kind=_Server)
    return folder


def run_silo(config: Config, rank: int) -> None:
    """Be a silo that the user has started. It waits for the server, and stops if that does."""
    silos, access = silo_count(config.settings), config.services
    assert access
    if rank > silos:
        raise InputError(f"rank is {rank}, but the silos are 1 to {silos}")
    services.check_services(access)
    experiment = Experiment.load(place_worker(config, 0, 1))
    print(f"Waiting for the server on {access.broker}", file=sys.stderr)
    _work(experiment, rank, silos, access)


def run_own_silo(config: Config, rank: int, silos: int, access: dict[str, Any]) -> None:
    """Be one of the silos that the server has started on its machine."""
    experiment = Experiment.load(place_worker(config, rank - 1, silos))
    _work(experiment, rank, silos, Access.model_validate(access))


def _work(experiment: Experiment, rank: int, silos: int, access: Access) -> None:
    settings = experiment.config.settings
    with Watch() as watch:
        watch.expect(settings.start_timeout, "start_timeout", lambda: "the server")
        cross_silo.work(_args(settings, rank, silos, access), experiment, watch, _Silo)


def _args(settings: Settings, rank: int, silos: int, access: Access) -> Any:
    args = start_fedml(settings, rank, silos)
    args.access, args.run_id, args.by_rank = access, access.run_id, settings.rank is not None
    return args
