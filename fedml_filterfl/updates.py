"""Model weights as named tensors and as flat vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]
"""A model's whole ``state_dict``: parameters, float buffers and integer counters."""

State = dict[str, Tensor]
"""What an algorithm remembers. Tensors only, so that it is saved and sent without pickles."""


def snapshot(model: nn.Module) -> Weights:
    """Copy a model's weights; a plain ``state_dict()`` would follow later training."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def to_device(tensors: Mapping[str, Tensor], device: torch.device) -> Weights:
    """Return the tensors on ``device``. Those already there are shared, not copied."""
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def nest(prefix: str, state: Mapping[str, Tensor]) -> State:
    """Put ``prefix/`` before every name, so that several states fit in one."""
    return {f"{prefix}/{name}": tensor for name, tensor in state.items()}


def unnest(prefix: str, state: Mapping[str, Tensor]) -> State:
    """Take back what :func:`nest` put in."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in state.items() if name.startswith(start)}


def weighted_mean(models: Sequence[Weights], shares: Sequence[float]) -> Weights:
    """Average models' float tensors. Integer counters come from the first model."""
    total = sum(shares)
    mean = {}
    for name, first in models[0].items():
        if first.is_floating_point():
            mean[name] = torch.zeros_like(first)
            for model, share in zip(models, shares, strict=True):
                if share:
                    mean[name].add_(model[name], alpha=share / total)
        else:
            mean[name] = first.clone()
    return mean


@dataclass(frozen=True)
class Layout:
    """Which entries of a model's weights are parameters, and their order in a flat vector."""

    parameters: tuple[str, ...]
    buffers: tuple[str, ...]
    """Float buffers, such as BatchNorm statistics. They stay out of norms, votes and noise."""

    @classmethod
    def of(cls, model: nn.Module) -> Layout:
        """Read the layout from a model."""
        parameters = tuple(name for name, _ in model.named_parameters(remove_duplicate=False))
        floats = (name for name, t in model.state_dict().items() if t.is_floating_point())
        return cls(parameters, tuple(name for name in floats if name not in parameters))

    def flatten(self, weights: Mapping[str, Tensor], out: Tensor | None = None) -> Tensor:
        """Join the parameters into one new vector, or into ``out``."""
        return torch.cat([weights[name].reshape(-1) for name in self.parameters], out=out)

    def unflatten(self, vector: Tensor, like: Mapping[str, Tensor]) -> Weights:
        """Return views of ``vector`` by name, with the shapes that they have in ``like``."""
        pieces = vector.split([like[name].numel() for name in self.parameters])
        return {
            name: piece.view(like[name].shape)
            for name, piece in zip(self.parameters, pieces, strict=True)
        }
