"""Making any network take pixels, and loading saved weights into it."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedml_filterfl.data.base import Shape
from fedml_filterfl.errors import InputError
from fedml_filterfl.screening import find_fault
from fedml_filterfl.updates import Weights


def own_copy(model: Any, name: str) -> nn.Module:
    """Return a copy of what a model's function returned, which may be shared, if it can train."""
    if not isinstance(model, nn.Module):
        found = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise InputError(f"model '{name}' must return an instance of nn.Module, not {found}")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"model '{name}' is TorchScript; return the plain nn.Module")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"model '{name}' has no parameters to train")
    try:
        return copy.deepcopy(model)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"model '{name}' cannot be copied for each client: {error}") from error


def use_group_norm(model: nn.Module) -> None:
    """Replace each BatchNorm layer with a GroupNorm of up to 8 groups."""
    for name, layer in model.named_children():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            channels = layer.num_features
            groups = (
                math.gcd(8, channels // 2) if channels % 2 == 0 else 1
            )  # 2 or more channels each
            setattr(model, name, nn.GroupNorm(groups, channels, layer.eps, layer.affine))
        else:
            use_group_norm(layer)


def take_pixels(model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    """Make ``model`` normalise its own input. Its ``state_dict`` keeps the same names."""
    for name, values in (("pixel_mean", mean), ("pixel_std", std)):
        tensor = torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)
        model.register_buffer(name, tensor, persistent=False)
    model.register_forward_pre_hook(_normalise, prepend=True)
    return model


def _normalise(model: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    return (inputs[0] - model.pixel_mean) / model.pixel_std


def denormalise(model: Any, inputs: Tensor) -> Tensor:
    """Return the pixels that a model from :func:`take_pixels` turns into ``inputs``."""
    return inputs * model.pixel_std + model.pixel_mean


@torch.no_grad()
def fastest_layout(model: nn.Module, shape: Shape, classes: int, name: str) -> nn.Module:
    """Check that ``model`` classifies such images; make it channels-last, which is faster."""
    images = torch.zeros(2, *shape, device=next(model.parameters()).device)
    try:
        logits = model.eval()(images)
    except Exception as error:  # from the user's own code, too
        raise InputError(f"model '{name}' cannot take images of shape {shape}: {error}") from error
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < classes:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(
            f"model '{name}' must return one tensor of (batch, {classes}) logits; "
            f"for 2 images it returned {found}"
        )
    # On a CPU, PyTorch's channels-last backward pass of a strided 1×1 convolution overwrites memory
    # if the input has few channels (under 8 with AVX2; 16 leaves room for AVX-512).
    if not any(
        layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.in_channels < 16
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    ):
        try:
            model.to(memory_format=torch.channels_last)(images)
        except RuntimeError:  # a network that calls ``view`` on its activations
            model.to(memory_format=torch.contiguous_format)
    return model


def first_order(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return the quickest form of any model for plain gradients.

    It may refuse second derivatives and ``torch.func`` transforms.
    """
    return partial(model, fused=True) if getattr(model, "can_fuse", False) else model


def check_training(model: nn.Module, shape: Shape, classes: int, name: str) -> None:
    """Check, on a copy, that ``model`` has gradients in training mode, and no spare outputs."""
    images = torch.rand(2, *shape).to(next(model.parameters()).device)
    try:
        logits = copy.deepcopy(model).train()(images)
        if not isinstance(logits, Tensor):
            raise TypeError(f"it returns {type(logits).__name__}, not one tensor of logits")
        logits.sum().backward()
    except Exception as error:  # from the user's own code, too
        raise InputError(f"model '{name}' fails in training mode: {error}") from error
    if logits.shape != (2, classes):
        raise InputError(
            f"model '{name}' returns {tuple(logits.shape)} for 2 images; the data set has "
            f"{classes} classes, so it must return (2, {classes})"
        )


def read_weights(path: Path) -> Weights:
    """Read a safetensors file."""
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from error


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a safetensors file that fits ``model`` exactly."""
    weights = read_weights(path)
    if fault := find_fault(weights, model.state_dict()):
        raise InputError(f"{path} does not fit the model: {fault}")
    model.load_state_dict(weights)
