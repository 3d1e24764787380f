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


def nest_all(states: Mapping[str, Mapping[str, Tensor]]) -> State:
    """Join several states, each under its own prefix."""
    return {k: t for prefix, state in states.items() for k, t in nest(prefix, state).items()}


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


def first_names(model: nn.Module) -> dict[str, str]:
    """Map each name of the ``state_dict`` to the first that its tensor has, if it is tied."""
    first: dict[int, str] = {}
    entries = model.state_dict(keep_vars=True).items()
    return {name: first.setdefault(id(tensor), name) for name, tensor in entries}


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that train, each once. They alone make up an update."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


@dataclass(frozen=True)
class Layout:
    """Which entries of a model's weights train, and their order in a flat vector."""

    parameters: tuple[str, ...]
    """Those that train. One that is tied or shared is here once."""
    buffers: tuple[str, ...]
    """Float buffers, such as BatchNorm statistics. They stay out of norms, votes and noise."""
    frozen: tuple[str, ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()
    """Each further name of a tensor, with its first."""

    @classmethod
    def of(cls, model: nn.Module) -> Layout:
        """Read the layout from a model."""
        saved, first = model.state_dict(), first_names(model)
        return cls(
            tuple(trainable(model)),
            tuple(n for n, t in model.named_buffers() if n in saved and t.is_floating_point()),
            tuple(n for n, p in model.named_parameters() if not p.requires_grad),
            tuple((name, other) for name, other in first.items() if name != other),
        )

    def conform(
        self, weights: Weights, previous: Weights, uploads: Sequence[Weights] = ()
    ) -> Weights:
        """Return ``weights`` with frozen entries as in ``previous``, and tied ones equal.

        A buffer that none of ``uploads`` has changed stays too: even their mean would round it.
        """
        fixed = [
            name
            for name in self.buffers
            if uploads and all(torch.equal(upload[name], previous[name]) for upload in uploads)
        ]
        weights = weights | {name: previous[name] for name in (*self.frozen, *fixed)}
        return weights | {alias: weights[first] for alias, first in self.aliases}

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
