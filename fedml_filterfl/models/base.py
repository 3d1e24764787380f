"""Making any network take pixels, and loading saved weights into it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedml_filterfl.data.base import Shape
from fedml_filterfl.errors import InputError
from fedml_filterfl.screening import find_fault


def take_pixels(model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    """Make ``model`` normalise its own input. Its ``state_dict`` keeps the same names."""
    for name, values in (("pixel_mean", mean), ("pixel_std", std)):
        tensor = torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)
        model.register_buffer(name, tensor, persistent=False)
    model.register_forward_pre_hook(_normalise)
    return model


def _normalise(model: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    return (inputs[0] - model.pixel_mean) / model.pixel_std


def denormalise(model: Any, inputs: Tensor) -> Tensor:
    """Return the pixels that a model from :func:`take_pixels` turns into ``inputs``."""
    return inputs * model.pixel_std + model.pixel_mean


def fastest_layout(model: nn.Module, shape: Shape, classes: int, name: str) -> nn.Module:
    """Check that ``model`` classifies such images; make it channels-last, which is faster."""
    images = torch.zeros(2, *shape, device=next(model.parameters()).device)
    failure = None
    # A network that calls ``view`` on its activations works only in the standard layout.
    for layout in (torch.channels_last, torch.contiguous_format):
        model.to(memory_format=layout)
        try:
            with torch.no_grad():
                logits = model.eval()(images)
        except (RuntimeError, ValueError) as error:
            failure = error
            continue
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < classes:
            raise InputError(f"model '{name}' must return one tensor of (batch, {classes}) logits")
        return model
    raise InputError(f"model '{name}' cannot take images of shape {shape}: {failure}")


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a safetensors file that fits ``model`` exactly."""
    try:
        weights = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from error
    if fault := find_fault(weights, model.state_dict()):
        raise InputError(f"{path} does not fit the model: {fault}")
    model.load_state_dict(weights)
