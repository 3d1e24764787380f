"""Independent pieces of work side by side, each on its own share of the cores.

PyTorch's own threads meet after every layer, which wastes most of them on a small network.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

NAME = "side_by_side"


def side_by_side[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> list[Result]:
    """Return ``work`` of each item, started in their order. On a GPU they go one at a time.

    ``work`` must not use the global generators, and must set any gradient mode for itself.
    """
    cores = torch.get_num_threads()
    lanes = min(cores, len(items))
    if lanes < 2 or device.type != "cpu" or threading.current_thread().name.startswith(NAME):
        return list(map(work, items))
    torch.set_num_threads(cores // lanes)  # a thread keeps the number that it first finds
    try:
        return list(_pool(cores // lanes, cores).map(work, items))
    finally:
        torch.set_num_threads(cores)


@cache
def _pool(cores_each: int, cores: int) -> ThreadPoolExecutor:
    """Keep the threads, since each prepares its convolutions anew."""
    return ThreadPoolExecutor(cores // cores_each, NAME)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
