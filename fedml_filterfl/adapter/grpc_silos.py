"""Cross-silo over gRPC: one process of a run, or all of them on this machine."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fedml_filterfl.adapter import cross_silo
from fedml_filterfl.adapter.patches import start_fedml
from fedml_filterfl.cluster.addresses import (
    Address,
    free_ports,
    on_loopback,
    read_table,
    write_table,
)
from fedml_filterfl.cluster.children import Children, require_module
from fedml_filterfl.cluster.dispatch import Dispatch, check_capacity
from fedml_filterfl.cluster.placement import local_workers, place_worker, silo_count
from fedml_filterfl.cluster.watch import Watch, listening, wait_until
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.settings import Settings
from fedml_filterfl.settings.config import Config

MESSAGE_LIMIT = 1000 << 20  # set by FedML


def run_server(experiment: Experiment) -> RunFolder:
    """Be the server. With neither a rank nor a table of addresses, start the silos too."""
    config, settings = experiment.config, experiment.config.settings
    alone = settings.rank is None and not settings.grpc_ipconfig_path
    ports = free_ports(local_workers(settings) + 1) if alone else None
    table = _addresses(settings, 0, ports)
    check_capacity(experiment, len(table) - 1, MESSAGE_LIMIT)
    with experiment.serve() as (server, folder):
        if server.finished:
            return folder
        with _fedml(settings, 0, table) as (args, children), Watch() as watch:
            dispatch = Dispatch(experiment, server, watch, len(table) - 1, "silo")
            for rank in dispatch.ranks if alone else ():
                silo = children.python(run_silo, config, rank=rank, ports=ports)
                children.start(f"silo {rank}", silo)
            watch.keep_checking(children.casualty)
            if not alone:
                server.say(f"Waiting for {len(dispatch.ranks)} silos on port {table[0].public[1]}")

            def joined(rank: int) -> None:
                watch.follow(f"silo {rank}", table[rank].public, lambda: not dispatch.done)

            cross_silo.serve(args, dispatch, joined)
    return folder


def run_silo(config: Config, rank: int, ports: Sequence[int] | None = None) -> None:
    """Be a silo. It waits for the server, and stops if the server does."""
    settings = config.settings
    table = _addresses(settings, rank, ports)
    here = [row.rank for row in table[1:] if row.public[0] == table[rank].public[0]]
    experiment = Experiment.load(place_worker(config, here.index(rank), len(here)))
    with _fedml(settings, rank, table) as (args, _), Watch() as watch:
        watch.expect(settings.start_timeout, "start_timeout", lambda: "the server")
        if not ports:
            print("Waiting for the server at {}:{}".format(*table[0].public), file=sys.stderr)
        wait_until(lambda: listening(table[0].public))
        watch.follow("the server", table[0].public, lambda: True)
        cross_silo.work(args, experiment, watch)


def _addresses(settings: Settings, rank: int, ports: Sequence[int] | None) -> list[Address]:
    require_module("grpc", "grpc")
    if settings.grpc_ipconfig_path:
        table = read_table(settings.grpc_ipconfig_path)
    else:
        first, silos = settings.grpc_base_port, silo_count(settings)
        table = on_loopback(ports or range(first, first + silos + 1))
    if rank >= len(table):
        raise InputError(f"rank is {rank}, but the silos are 1 to {len(table) - 1}")
    table[rank].check_free()
    return table


@contextmanager
def _fedml(
    settings: Settings, rank: int, table: Sequence[Address]
) -> Iterator[tuple[Any, Children]]:
    with Children() as children:
        args = start_fedml(settings, rank, len(table) - 1)
        args.grpc_ipconfig_path = children.folder / "addresses.csv"
        write_table(table, args.grpc_ipconfig_path)
        yield args, children
