"""Choosing devices, and preparing the process for many short training steps."""

import ctypes
import platform

import torch

from fedml_filterfl.core.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def training_device(using_gpu: bool | str, gpu_id: int) -> torch.device:
    """Return the device that holds the data and trains the clients."""
    if using_gpu is False or (using_gpu == "auto" and not gpu_count()):
        return torch.device("cpu")
    return _gpu(gpu_id, "using_gpu and gpu_id ask")


def defense_device(name: str, gpu_id: int) -> torch.device:
    """Return the device on which the defense runs its networks."""
    if name == "cpu" or (name == "auto" and not gpu_count()):
        return torch.device("cpu")
    return _gpu(int(name.partition(":")[2] or gpu_id), "defense_device asks")


def make_current(device: torch.device) -> None:
    """Make a GPU PyTorch's current one, which is the one whose generator gets seeded."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's activations to the system.

    By default it unmaps them after every step, and the next step pays to fault them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def gpu_count() -> int:
    """Return how many CUDA devices PyTorch can use."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _gpu(index: int, who_asks: str) -> torch.device:
    if index >= gpu_count():
        raise InputError(
            f"{who_asks} for GPU {index}, but PyTorch finds {gpu_count()} CUDA devices. "
            "Use 'auto' to take a GPU only where there is one."
        )
    return torch.device("cuda", index)


def images_per_pass(device: torch.device) -> int:
    """Return how many images to push through a model at once, which bounds the memory used.

    On a CPU, small batches stay in the cache.
    """
    return 1024 if device.type == "cuda" else 128
