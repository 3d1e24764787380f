"""Every change that we make to FedML's start-up. See also ``transport_patches``."""

import argparse
import os
import sys
from typing import Any

import fedml

from fedml_filterfl.adapter.installed import require_fedml
from fedml_filterfl.settings import Settings


def go_offline() -> None:
    """Stop ``fedml.init`` from calling FedML's cloud, which no setting of FedML's prevents."""
    require_fedml()
    # Posts to the cloud, stores a machine id, and on a TLS error edits certifi's bundle.
    fedml.core.mlops.fetch_config = _nothing
    # Probes the cloud, S3 and MQTT on every platform but simulation.
    fedml.collect_env = _nothing


def start_fedml(settings: Settings, rank: int = 0, workers: int = 0) -> argparse.Namespace:
    """Start FedML for a run of ours, and return its ``args``. It writes nothing under ``~``."""
    go_offline()
    fedml.load_env = _nothing  # creates ~/.fedml/.../.env and lays it over the environment
    fedml.set_env_kv = os.environ.__setitem__  # writes to that file too
    fedml.FedMLRunner.log_runner_result = staticmethod(_nothing)  # leaves a file for each process
    fedml.mlops.stop_sys_perf = _nothing  # stops a reporter that we never start
    silence(fedml.init)
    args = argparse.Namespace(**settings.model_dump(mode="json"))
    args.defense_type = ",".join(settings.defense_type)
    args.rank, args.role, args.run_id = rank, "client" if rank else "server", "0"
    args.worker_num = workers
    args.client_id_list = str([rank] if rank else list(range(1, workers + 1)))
    args.using_mlops = args.enable_wandb = args.sys_perf_profiling = False
    return fedml.init(args, should_init_logs=False)


def silence(code: Any) -> None:
    """Stop the module of FedML's that defines ``code`` from printing notes for its developers."""
    vars(sys.modules[code.__module__])["print"] = _nothing


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
