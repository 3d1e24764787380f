"""Weights as people save them: under a wrapper's names, in half precision, with tied ones once."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.screening import find_fault
from fedml_filterfl.core.updates import Weights, first_names

_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_PYTORCH_FILE = (b"PK\x03\x04", b"\x80\x02\x8a\n")


def renamed[T](weights: Mapping[str, T], like: Mapping[str, Any]) -> dict[str, T]:
    """Use the names of ``like`` where they differ only by DataParallel's or a compiled model's."""
    names = {_WRAPPER.sub("", name): name for name in like}
    result = {
        name if name in like else names.get(_WRAPPER.sub("", str(name)), name): tensor
        for name, tensor in weights.items()
    }
    return result if len(result) == len(weights) else dict(weights)


def adapted(weights: Any, model: nn.Module) -> Any:
    """Undo every difference from ``model`` that loses nothing. Screening finds any other."""
    if not isinstance(weights, Mapping):
        return weights
    own, first = model.state_dict(), first_names(model)
    result = renamed(weights, own)
    for name in result.keys() & own.keys():
        result[name] = _converted(result[name], own[name])
    given = {first[name]: tensor for name, tensor in result.items() if name in first}
    for name in own.keys() - result.keys():
        if first[name] in given:
            result[name] = given[first[name]]
        elif name.endswith("num_batches_tracked"):
            result[name] = own[name]
    return result


def _converted(tensor: Any, like: Tensor) -> Any:
    if isinstance(tensor, np.ndarray | np.number) and tensor.dtype.kind in "biuf":
        tensor = torch.tensor(tensor)
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        return tensor
    # Integers in a float's place are quantised, and mean nothing without their scale.
    harmless = tensor.is_floating_point() or not like.is_floating_point()
    return tensor.detach().to(like.dtype) if harmless else tensor


def read_weights(path: Path) -> Weights:
    """Read a safetensors file."""
    try:
        with path.open("rb") as file:
            if file.read(4) in _PYTORCH_FILE:
                raise InputError(
                    f"{path} is a PyTorch file, not a safetensors file. It is a pickle, which can "
                    "run code, so it is not read. If you trust it, load it into your model and "
                    "call safetensors.torch.save_model(model, 'model.safetensors')"
                )
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from error


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a safetensors file that holds all of ``model``, and nothing else."""
    weights = adapted(read_weights(path), model)
    if fault := find_fault(weights, model.state_dict()):
        raise InputError(f"{path} does not fit the model: {fault}")
    for name, first in first_names(model).items():
        if name != first and not torch.equal(weights[name], weights[first]):
            raise InputError(f"the model ties {name} to {first}, but in {path} they differ")
    model.load_state_dict(weights)
