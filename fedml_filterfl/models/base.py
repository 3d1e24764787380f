"""Checking any network, and making it take pixels."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.updates import Weights, trainable
from fedml_filterfl.data.base import Shape, over_image

Network = Callable[[Tensor], Tensor]


def own_copy(model: Any, name: str) -> nn.Module:
    """Return a copy of what a model's function returned, which may be shared, if it can train."""
    if not isinstance(model, nn.Module):
        found = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise InputError(f"model '{name}' must return an instance of nn.Module, not {found}")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"model '{name}' is TorchScript; return the plain nn.Module")
    try:
        model = unwrapped(copy.deepcopy(_inside(model)))
    except (RuntimeError, TypeError) as error:
        raise InputError(f"model '{name}' cannot be copied for each client: {error}") from error
    if not trainable(model):
        raise InputError(f"model '{name}' has no parameters to train")
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    """Take DataParallel and ``torch.compile`` off a model and its parts, in place."""
    model = _inside(model)
    for name, part in model._modules.items():
        model._modules[name] = part if part is None else unwrapped(part)
    return model


def _inside(model: Any) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _inside(model.module)
    return _inside(model._orig_mod) if "_orig_mod" in model._modules else model


def stateless(model: nn.Module) -> Callable[[Weights, Tensor], Tensor]:
    """Return the model as a function of some of its weights, by first name, and of images.

    ``functional_call`` alone would leave the given tensors in a layer that is used twice.
    """
    first: dict[int, str] = {}
    places = {
        name: first.setdefault(id(tensor), name)
        for prefix, layer in model.named_modules()
        for members in (layer.named_parameters, layer.named_buffers)
        for name, tensor in members(prefix, recurse=False, remove_duplicate=False)
    }

    def call(weights: Weights, images: Tensor) -> Tensor:
        given = {place: weights[name] for place, name in places.items() if name in weights}
        return functional_call(model, given, images, tie_weights=False)

    return call


def use_group_norm(model: nn.Module) -> None:
    """Replace each BatchNorm layer with a GroupNorm of up to 8 groups."""
    replaced: dict[nn.Module, nn.Module] = {}  # a shared layer stays shared, a frozen one frozen
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            channels = layer.num_features
            groups = math.gcd(8, channels // 2) if channels % 2 == 0 else 1  # of 2 channels or more
            norm = nn.GroupNorm(groups, channels, layer.eps, layer.affine)
            norm.requires_grad_(bool(trainable(layer)))
            model.set_submodule(name, replaced.setdefault(layer, norm))


def take_pixels(model: nn.Module, mean: Sequence[Any], std: Sequence[Any]) -> nn.Module:
    """Make ``model`` normalise its own input. Its ``state_dict`` keeps the same names."""
    for name, values in (("pixel_mean", mean), ("pixel_std", std)):
        model.register_buffer(name, over_image(values)[None], persistent=False)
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
    _check_state(model, name)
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


def _check_state(model: nn.Module, name: str) -> None:
    """Refuse what cannot be averaged or sent, and give each value of a buffer its own memory."""
    for key, entry in model.state_dict(keep_vars=True).items():
        if not isinstance(entry, Tensor) or entry.is_complex() or entry.layout != torch.strided:
            raise InputError(
                f"model '{name}': {key} is not a dense tensor of real numbers, so it cannot be "
                "uploaded. If it never changes, register it as a buffer with persistent=False"
            )
        if entry.isnan().any() or (entry.requires_grad and entry.isinf().any()):
            raise InputError(f"model '{name}' starts with NaN or inf in {key}")
        if 0 in entry.stride():
            entry.data = entry.data.contiguous()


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


def frozen(model: nn.Module, weights: Weights) -> Network:
    """Return a new network like ``model``, in eval mode, on the tensors of ``weights``."""
    stand_ins = {}
    for name, own in model.state_dict(keep_vars=True).items():
        given = weights[name].detach()
        if (given.device, given.stride()) != (own.device, own.stride()):
            given = torch.empty_like(own).copy_(given)
        stand_ins[id(own)] = nn.Parameter(given, False) if isinstance(own, nn.Parameter) else given
    return first_order(copy.deepcopy(model, stand_ins).eval())
