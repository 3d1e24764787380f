"""How many workers a machine gets, and which of its cores and GPUs each takes."""

import os

import torch

from fedml_filterfl.core.devices import gpu_count, training_device
from fedml_filterfl.settings import Settings
from fedml_filterfl.settings.config import Config

MOST_BY_DEFAULT = 8
"""Each worker holds the whole data set, so memory runs out before cores do."""


def local_workers(settings: Settings) -> int:
    """Return how many workers to start on this machine."""
    on_gpu = training_device(settings.using_gpu, settings.gpu_id).type == "cuda"
    processors = gpu_count() if on_gpu else min(os.process_cpu_count() or 1, MOST_BY_DEFAULT)
    wanted = settings.worker_num or processors
    if settings.defaults == "fedml":  # its configs ask for a process for each sampled client
        wanted = min(wanted, processors)
    return min(wanted, settings.client_num_per_round)


def silo_count(settings: Settings) -> int:
    """Return how many silos there are if the user starts each by its rank."""
    return min(settings.worker_num or settings.client_num_per_round, settings.client_num_per_round)


def place_worker(config: Config, index: int, neighbours: int) -> Config:
    """Set this process up as worker ``index`` of the ``neighbours`` on its machine.

    The first shares the server's GPU, as the two never work at the same time.
    """
    settings = config.settings
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
    changes: dict[str, object] = {"initial_model": None, "defense_device": "cpu"}
    if training_device(settings.using_gpu, settings.gpu_id).type == "cuda":
        changes |= {"gpu_id": (settings.gpu_id + index) % gpu_count(), "defense_device": "cuda"}
    return config.updated(**changes)
