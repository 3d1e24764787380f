"""Models as MNN files, which is what FedML's cross-device server sends and receives.

FedML's own reader loses weights, and the names of the rest. Here a file holds the network as a
graph from ``pixels`` to ``logits``, with each entry of the ``state_dict`` as a named constant.
"""

import ctypes
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from fedml_filterfl.core.errors import InputError, RunFailed
from fedml_filterfl.core.updates import Weights
from fedml_filterfl.data.base import Shape


@contextmanager
def _output_dropped() -> Iterator[None]:
    flush, kept = ctypes.CDLL(None).fflush, os.dup(1)
    with Path(os.devnull).open("wb") as nowhere:
        flush(None)
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            flush(None)
            os.dup2(kept, 1)
            os.close(kept)


with _output_dropped():  # MNN lists the processor's features as it loads
    from MNN import expr
    from MNN.nn import load_module_from_file

Var = Any
"""A node of an MNN graph."""


class MnnFormat:
    """Writes and reads the weights of one architecture."""

    def __init__(self, model: nn.Module, shape: Shape) -> None:
        self._model, self._shape = model, shape
        try:
            self._graph = fx.symbolic_trace(model.eval()).graph
        except (fx.proxy.TraceError, RuntimeError, TypeError) as error:
            raise _unsupported(f"its forward method cannot be traced ({error})") from error

    def write(self, path: Path, weights: Weights) -> None:
        """Save a model that MNN can run."""
        constants = {name: _constant(tensor) for name, tensor in weights.items()}
        for name, constant in constants.items():
            constant.name = f"weights/{name}"
            if weights[name].is_floating_point():
                constant.fix_as_trainable()
        pixels = expr.placeholder([1, *self._shape], expr.NCHW)
        pixels.name = "pixels"
        logits = self._forward(pixels, constants)
        logits.name = "logits"
        path.unlink(missing_ok=True)
        expr.save([logits, *constants.values()], str(path), False)
        if not path.exists() or path.stat().st_size < sum(t.numel() for t in weights.values()) * 4:
            raise RunFailed(f"cannot write {path}; is the disk full?")  # MNN only prints that

    def read(self, path: Path) -> Weights:
        """Return the weights that a file holds. Those that fit get the model's type and layout."""
        variables, weights = expr.load_as_dict(str(path)), {}
        for name, like in self._model.state_dict().items():
            if (variable := variables.get(f"weights/{name}")) is not None:
                tensor = torch.from_numpy(np.array(variable.read()))
                if tensor.numel() == like.numel():
                    tensor = torch.empty_like(like, device="cpu").copy_(tensor.view(like.shape))
                weights[name] = tensor
        return weights

    def check(self, path: Path) -> None:
        """Refuse a model that MNN cannot hold, or that answers otherwise there."""
        weights = self._model.state_dict()
        if any(t.is_floating_point() and t.dtype != torch.float32 for t in weights.values()):
            raise _unsupported("it is not in float32")
        self.write(path, weights)
        pixels = torch.rand(1, *self._shape, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            expected = self._model(pixels.to(next(self._model.parameters()).device)).cpu()
        logits = predict(path, pixels)
        if logits.shape != expected.shape or (logits - expected).norm() > 0.01 * expected.norm():
            raise _unsupported("MNN's answers differ from PyTorch's")

    def _forward(self, pixels: Var, constants: dict[str, Var]) -> Var:
        model: Any = self._model
        values: dict[fx.Node, Any] = {}
        for node in self._graph.nodes:
            inputs, options = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = (pixels - _constant(model.pixel_mean)) / _constant(model.pixel_std)
            elif node.op == "call_module":
                layer, prefix = model.get_submodule(node.target), f"{node.target}."
                own = {k[len(prefix) :]: v for k, v in constants.items() if k.startswith(prefix)}
                values[node] = _layer(layer, own, *inputs)
            elif node.op == "output":
                break
            elif node.op != "get_attr" and node.target in _FUNCTIONS:
                values[node] = _FUNCTIONS[node.target](*inputs, **options)
            else:
                raise _unsupported(f"it uses {getattr(node.target, '__name__', node.target)}")
        return inputs[0]


def predict(path: Path, pixels: Tensor) -> Tensor:
    """Run a file's network in MNN, on one image shaped (1, C, H, W)."""
    logits = load_module_from_file(str(path), ["pixels"], ["logits"]).forward(_constant(pixels))
    return torch.from_numpy(np.array(logits.read()))


def _layer(layer: nn.Module, own: dict[str, Var], x: Var) -> Var:
    match layer:
        case nn.Conv2d(groups=1, padding_mode="zeros", padding=(rows, columns)):
            margins = torch.tensor([0, 0, rows, columns]).expand(2, 4).T
            x = expr.pad(x, _constant(margins)) if margins.any() else x
            x = expr.convert(x, expr.NC4HW4)
            bias = own.get("bias", _constant(torch.zeros(layer.out_channels)))
            x = expr.conv2d(
                x, own["weight"], bias, layer.stride[::-1], (0, 0), layer.dilation[::-1]
            )
            return expr.convert(x, expr.NCHW)
        case nn.Linear():
            x = expr.matmul(x, own["weight"], False, True)
            return x + own["bias"] if "bias" in own else x
        case nn.BatchNorm1d(track_running_stats=True) | nn.BatchNorm2d(track_running_stats=True):
            mean, variance = (_by_channel(own[f"running_{n}"], x) for n in ("mean", "var"))
            return _affine((x - mean) * expr.rsqrt(variance + layer.eps), own)
        case nn.GroupNorm():
            groups = expr.reshape(x, [1, layer.num_groups, -1])
            groups = groups - expr.reduce_mean(groups, [2], True)
            groups = groups * expr.rsqrt(expr.reduce_mean(groups * groups, [2], True) + layer.eps)
            return _affine(expr.reshape(groups, x.shape), own)
        case nn.MaxPool2d(padding=0, kernel_size=int(size), stride=int(stride)):
            mode = expr.SAME if layer.ceil_mode else expr.VALID
            x = expr.max_pool(expr.convert(x, expr.NC4HW4), [size] * 2, [stride] * 2, mode)
            return expr.convert(x, expr.NCHW)
        case nn.AdaptiveAvgPool2d(output_size=1 | (1, 1)):
            return expr.reduce_mean(x, [2, 3], True)
        case nn.AdaptiveAvgPool2d() | nn.AvgPool2d():  # a linear map of each channel
            _, channels, height, width = x.shape
            matrix = layer(torch.eye(height * width).view(-1, height, width))
            x = expr.matmul(expr.reshape(x, [channels, -1]), _constant(matrix.flatten(1)))
            return expr.reshape(x, [1, channels, *matrix.shape[1:]])
        case nn.ReLU():
            return expr.relu(x)
        case nn.Flatten():
            return _flatten(x)
        case nn.Identity() | nn.Dropout() | nn.Dropout2d():
            return x
    raise _unsupported(f"it uses {layer}")


def _affine(x: Var, own: dict[str, Var]) -> Var:
    return x * _by_channel(own["weight"], x) + _by_channel(own["bias"], x) if "bias" in own else x


def _by_channel(vector: Var, like: Var) -> Var:
    return expr.reshape(vector, [1, -1] + [1] * (len(like.shape) - 2))


def _average(x: Var, kernel_size: int, stride: int | None = None, *more: Any, **named: Any) -> Var:
    if kernel_size == 1 and not (more or named):  # it only skips pixels, which needs no matrix
        return _layer(nn.MaxPool2d(1, stride), {}, x)
    return _layer(nn.AvgPool2d(kernel_size, stride, *more, **named), {}, x)


def _flatten(x: Var, *_: Any, **__: Any) -> Var:
    return expr.reshape(x, [1, -1])


def _slice(x: Var, index: Any) -> Var:
    if not (isinstance(index, tuple) and all(isinstance(part, slice) for part in index)):
        raise _unsupported(f"it uses the index {index}")
    bounds = torch.tensor([part.indices(size) for part, size in zip(index, x.shape, strict=False)])
    return expr.strided_slice(x, *map(_constant, bounds.T), 0, 0, 0, 0, 0)


_FUNCTIONS: dict[Any, Callable[..., Var]] = {
    F.avg_pool2d: _average,
    **dict.fromkeys(("relu", "relu_", torch.relu, F.relu), lambda x, **_: expr.relu(x)),
    **dict.fromkeys(("flatten", torch.flatten), _flatten),
    operator.add: operator.add,
    operator.getitem: _slice,
}


def _constant(tensor: Tensor) -> Var:
    floats = tensor.is_floating_point()
    values = tensor.detach().to("cpu", torch.float32 if floats else torch.int32).contiguous()
    kind = expr.float if floats else expr.int
    return expr.const(values.reshape(-1).numpy(), list(tensor.shape) or [1], expr.NCHW, kind)


def _unsupported(reason: str) -> InputError:
    return InputError(f"cross_device cannot turn this model into an MNN file: {reason}")
