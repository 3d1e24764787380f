"""Measuring uploads a block of coordinates at a time, so that they are never copied whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedml_filterfl.core.updates import Weights

CPU_BLOCK, GPU_BLOCK = 1 << 20, 1 << 24
"""Values in a block, over all uploads."""
ROUNDING = 1e-13
"""Relative differences under this come from float64 rounding."""


def blocks(models: Sequence[Weights], name: str) -> Iterator[Tensor]:
    """Yield one tensor of all the models as new (models, coordinates) matrices, in order."""
    tensors = [torch.atleast_1d(model[name]) for model in models]
    first = tensors[0]
    budget = GPU_BLOCK if first.is_cuda else CPU_BLOCK
    rows = max(1, budget * len(first) // max(1, len(models) * first.numel()))
    for pieces in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
        yield torch.stack(pieces).flatten(1)


def by_coordinate(
    models: Sequence[Weights], names: Iterable[str], rule: Callable[[Tensor], Tensor]
) -> Weights:
    """Reduce the named tensors by a ``rule`` from a block, which it may change, to one row."""
    reduced = {}
    for name in names:
        first, done = models[0][name], 0
        values = first.new_empty(first.numel())
        for block in blocks(models, name):  # a list of small results would fragment the heap
            values[done : done + block.shape[1]] = rule(block)
            done += block.shape[1]
        reduced[name] = values.view(first.shape)
    return reduced


@dataclass(frozen=True)
class Geometry:
    """Inner products of the updates Δ and the previous model G, in float64 on the CPU."""

    gram: Tensor
    """Δᵢ · Δⱼ"""
    along: Tensor
    """Δᵢ · G"""
    origin: Tensor
    """G · G"""

    @classmethod
    def of(cls, uploads: Sequence[Weights], previous: Weights, names: Iterable[str]) -> Geometry:
        """Measure the named tensors in one pass."""
        total = torch.zeros(())
        for name in names:
            for block in blocks([*uploads, previous], name):
                block = block.double()
                block[:-1] -= block[-1]
                total = total + block @ block.T
        total = ((total + total.T) / 2).cpu()
        return cls(total[:-1, :-1], total[:-1, -1], total[-1, -1])

    @property
    def norms(self) -> Tensor:
        """‖Δᵢ‖"""
        return self.gram.diagonal().sqrt()

    @property
    def model_gram(self) -> Tensor:
        """Wᵢ · Wⱼ, for the whole models W = G + Δ."""
        return self.gram + (self.along[:, None] + self.along) + self.origin

    @property
    def squared_distances(self) -> Tensor:
        """‖Wᵢ − Wⱼ‖²"""
        squares = self.gram.diagonal()[:, None] + self.gram.diagonal()
        distances = squares - 2 * self.gram
        return distances.where(distances > ROUNDING * squares, 0)


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, and give 0 where the denominator is 0."""
    return (numerator / denominator).where(denominator != 0, 0)


def cosines(gram: Tensor) -> Tensor:
    """Return the cosines between vectors from their inner products; 0 for a zero vector."""
    norms = gram.diagonal().clamp(min=0).sqrt()
    return ratio(gram, norms[:, None] * norms).clamp(-1, 1)


def cosine_distances(gram: Tensor) -> Tensor:
    """Return 1 − cosine: exactly 0 on the diagonal and between parallel vectors."""
    distances = (1 - cosines(gram)).fill_diagonal_(0)
    return distances.where(distances > ROUNDING, 0)


def median(values: Tensor) -> Tensor:
    """Return the median. ``torch.median`` would give the lower of two middle values."""
    return values.quantile(0.5)


def clipping(norms: Tensor, bound: Tensor | float) -> Tensor:
    """Return the factors that bring ``norms`` down to at most ``bound``."""
    return (bound / norms).where(norms > bound, 1)


def lowest(scores: Tensor, count: int) -> Tensor:
    """Return a mask of the ``count`` lowest scores. The earlier upload wins a tie."""
    return scores.argsort(stable=True).argsort() < count


def add_noise(
    weights: Weights, names: Iterable[str], deviation: float, generator: torch.Generator
) -> Weights:
    """Return ``weights`` with Gaussian noise of this standard deviation on the named tensors."""
    noisy = dict(weights)
    for name in names if deviation else ():
        noise = torch.randn(weights[name].shape, generator=generator).to(weights[name])
        noisy[name] = weights[name].add(noise, alpha=deviation)
    return noisy
