"""What FilterFL keeps of an update. Its size grows with the model's depth, not with its width."""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.updates import Weights, trainable
from fedml_filterfl.defenses.base import Setup


class Sketch(NamedTuple):
    """An update. Only ``length`` changes when it is scaled."""

    moments: Tensor
    """For each view of a layer's update D, whose columns are inputs: DᵀD of unit trace, flat."""
    direction: Tensor
    """A unit vector. The product of two estimates the mean cosine of their layers."""
    unlearning: Tensor
    """How far the output layer's update points against its weights: minus their cosine."""
    length: Tensor
    """The mean over the layers of the log of the update's norm."""


class Sketcher:
    """Makes sketches, by sums with random signs that ``seed`` fixes (a count sketch)."""

    def __init__(self, setup: Setup, width: int, seed: int) -> None:
        self._width, self._channels = width, setup.shape[0]
        layers = {name: p for name, p in trainable(setup.model).items() if p.ndim > 1}
        if not layers:
            raise InputError("filterfl needs a model that trains a linear or convolutional layer")
        self._layers = list(layers)
        self.output: str | None = None
        """The output layer's weights, if the model ends in a layer that trains."""
        with suppress(InputError):
            self.output = setup.output_layer()[0]
        self.widths = [
            min(width, view.shape[1]) for p in layers.values() for view in self._views(p.detach())
        ]
        """The side of each matrix in ``moments``."""
        count = sum(p.numel() for p in layers.values())
        bits = torch.randint(
            2, (count,), generator=torch.Generator().manual_seed(seed), dtype=torch.int8
        )
        self._signs = (2 * bits - 1).to(setup.device)

    def __call__(self, previous: Weights, upload: Weights) -> Sketch:
        """Sketch ``upload`` minus ``previous``. Gradients pass."""
        device, moments, units, norms = self._signs.device, [], [], []
        unlearning = torch.zeros((), device=device)
        for name in self._layers:
            weights = previous[name].to(device)
            change = upload[name].to(device) - weights
            update, along = _unit(change), _unit(weights)
            norms.append((change * update).sum())
            if name == self.output:
                unlearning = -(update * _unit(weights - weights.mean(0))).sum()
            update = _unit(update - (update * along).sum() * along)  # without weight decay
            units.append(update.flatten())
            for view in self._views(update):
                inputs = _unit(self._fold(view, self._width))
                moments.append((inputs.T @ inputs).flatten())
        direction = _unit(self._fold(torch.cat(units), self._width**2))
        length = torch.stack(norms).clamp(1e-12, 1e12).log().mean()
        return Sketch(torch.cat(moments), direction, unlearning, length)

    def _views(self, layer: Tensor) -> list[Tensor]:
        """Return a layer with its inputs as columns: whole patches, and for a kernel channels."""
        views = [layer.flatten(1)]
        if layer[0, 0].numel() > 1 and layer.shape[1] > self._channels:
            views.append(layer.movedim(1, -1).flatten(0, -2))
        return views

    def _fold(self, values: Tensor, size: int) -> Tensor:
        if (count := values.shape[-1]) <= size:
            return values
        signed = F.pad(values * self._signs[:count], (0, -count % size))
        return signed.unflatten(-1, (-1, size)).sum(-2)


def _unit(values: Tensor) -> Tensor:
    """Scale to unit norm, however large or small they are. Zeros stay zeros."""
    values = values / values.detach().abs().max().clamp(min=1e-30)
    return values / values.norm().clamp(min=1)
