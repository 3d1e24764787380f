"""Refusing a model that a round cannot hold, before the system kills the run for it."""

import resource

import psutil
import torch
from torch import nn

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.settings import Settings

WORKING_COPIES = 8
"""Beside the uploads: the server's and the defense's, and a client's with its optimiser."""


def check_memory(model: nn.Module, settings: Settings, device: torch.device) -> None:
    """Compare the least that a round needs with ``device``. The model may be a meta one."""
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    needed, limit = size * (settings.client_num_per_round + WORKING_COPIES), _limit(device)
    if needed > limit:
        width = f" at model_width {settings.model_width}" if settings.model_width else ""
        raise InputError(
            f"model '{settings.model}'{width} takes {size / 2**30:.1f} GiB, so a round of "
            f"{settings.client_num_per_round} clients needs at least {needed / 2**30:.1f} GiB of "
            f"memory; {device} has {limit / 2**30:.1f} GiB for it. Lower model_width or "
            "client_num_per_round"
        )


def _limit(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total, (allowed, _) = psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)
    if allowed == resource.RLIM_INFINITY:
        return total
    return min(total, allowed - psutil.Process().memory_info().vms)
