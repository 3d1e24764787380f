"""Running one checked config on the backend that it names."""

import json
import os
import signal
import sys
from pathlib import Path
from types import ModuleType

from fedml_filterfl.adapter.installed import require_fedml
from fedml_filterfl.cluster import mpiexec
from fedml_filterfl.cluster.children import require_module
from fedml_filterfl.cluster.faults import interrupt_on_sigterm, reporting_lack_of_memory
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.plugins import load_plugins
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.runs.inputs import Identifier
from fedml_filterfl.runs.resume import prepare
from fedml_filterfl.settings.config import Config


@reporting_lack_of_memory()
def run(config: Config, resume: bool = False) -> RunFolder:
    """Run an experiment on FedML and return its finished folder.

    With ``resume``, go on with the run in ``run_dir``, or start it if there is none. A process
    that is only a worker, by its MPI rank or by ``rank``, has no folder: it exits when done.

    Raises:
        InputError: for bad data or settings, before any training.
        RunFailed: for a lost or silent process, or a full disk.
    """
    require_fedml()
    load_plugins(config.settings.plugins)
    backend, rank = config.settings.backend, config.settings.rank
    if backend == "MPI" and mpiexec.is_rank():
        from fedml_filterfl.adapter.mpi import run_rank

        return run_rank(config, resume)
    if rank:
        _silos(backend).run_silo(config, rank)
        sys.exit(0)

    config, complete = prepare(config, resume, Identifier())
    if complete:
        return complete
    if backend == "MPI":
        return mpiexec.run_ranks(be_rank, config, resume)
    experiment = Experiment.load(config, resume)
    if backend in ("GRPC", "MQTT_S3"):
        return _silos(backend).run_server(experiment)
    if backend == "MQTT_S3_MNN":
        require_module("MNN", "device")
        from fedml_filterfl.adapter.cross_device import run_cross_device

        return run_cross_device(experiment)
    from fedml_filterfl.adapter.standalone import run_standalone

    return run_standalone(experiment)


def _silos(backend: str) -> ModuleType:
    from fedml_filterfl.adapter import grpc_silos, mqtt_silos

    return grpc_silos if backend == "GRPC" else mqtt_silos


def be_rank(config: Config, resume: bool, note: str) -> None:
    """Be one rank of a job that :func:`run` has started."""
    from fedml_filterfl.adapter.mpi import run_rank

    def write(**outcome: object) -> None:
        Path(note).write_text(json.dumps(outcome))

    interrupt_on_sigterm()
    signal.signal(signal.SIGQUIT, lambda *_: os._exit(1))  # the launcher's last word; no core dump
    try:
        folder = run_rank(config, resume, started=lambda folder: write(folder=str(folder.path)))
        write(folder=str(folder.path), done=True)
    except InputError as error:
        write(problems=error.problems)
        sys.exit(2)
