"""Sharpening triggers against single uploads, by projected ascent on J in pixel space."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedml_filterfl.defenses.filterfl.cgan import gradient
from fedml_filterfl.defenses.filterfl.probe import Probes, objective

MOMENTUM = 0.6
HEAT_LENGTHS, HEAT_SAMPLES = (0.6, 0.5), 2
"""The steps that every candidate class gets, as shares of the radius, and the samples of each."""
FINAL_LENGTHS, FINAL_SAMPLES = (0.4, 0.1), 3
"""The first and the last step of the best classes, and the samples of each."""


@dataclass(frozen=True)
class Search(Probes):
    """A search against a few uploads at once, which share each pass through the old model.

    Triggers are shaped (uploads, candidates, C, H, W), and classes (uploads, candidates).
    """

    radius: float
    penalty: float

    @torch.no_grad()
    def best(
        self, starts: Tensor, classes: Tensor, finalists: int, steps: int, settled: bool
    ) -> tuple[Tensor, Tensor]:
        """Give all candidates a heat and the best a final; return one trigger for each upload.

        Once the model has ``settled``, the class that an upload favours has a place in a final of
        two or more: a dormant trigger starts slowly, and poisoned labels tilt a model their way.
        """
        if steps:
            starts = self._climb(starts, classes, HEAT_LENGTHS, HEAT_SAMPLES)
            values = self._value(starts, classes, self._rows(-1, HEAT_SAMPLES))
            if settled and finalists > 1:
                values[classes == self.favourites[:, None]] = torch.inf
            starts, classes = _top(starts, classes, values, finalists)
            lengths = torch.linspace(*FINAL_LENGTHS, steps).tolist()
            starts = self._climb(starts, classes, lengths, FINAL_SAMPLES)
        triggers, classes = _top(starts, classes, self._value(starts, classes, slice(None)), 1)
        return triggers[:, 0], classes[:, 0]

    def _climb(
        self, triggers: Tensor, classes: Tensor, lengths: Sequence[float], samples: int
    ) -> Tensor:
        velocity = torch.zeros_like(triggers)
        for step, length in enumerate(lengths):
            rows = self._rows(step, samples)
            slope = gradient(lambda at, rows=rows: self._value(at, classes, rows), triggers)
            velocity = MOMENTUM * velocity + _unit(slope)
            triggers = project(triggers + length * self.radius * _unit(velocity), self.radius)
        return triggers

    def _value(self, triggers: Tensor, classes: Tensor, rows: Tensor | slice) -> Tensor:
        new = torch.cat(
            [upload(own, rows) for upload, own in zip(self.uploads, triggers, strict=True)]
        )
        old = self.old(triggers.flatten(0, 1), rows)
        return objective(new, old, classes.flatten(), self.penalty).view(classes.shape)

    def _rows(self, step: int, count: int) -> Tensor:
        return rotating_rows(self.old.samples, step, count)


def rotating_rows(samples: Tensor, step: int, count: int) -> Tensor:
    """Return the ``count`` samples whose turn it is in ``step``."""
    return torch.arange(step * count, (step + 1) * count, device=samples.device) % len(samples)


def project(triggers: Tensor, radius: float) -> Tensor:
    """Shrink each trigger to an L2 norm of at most ``radius``."""
    return triggers * (radius / _norms(triggers).clamp(min=radius))


def _top(triggers: Tensor, classes: Tensor, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    kept = values.argsort(dim=1, descending=True, stable=True)[:, :count]
    return triggers.take_along_dim(kept[..., None, None, None], 1), classes.gather(1, kept)


def _norms(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(-3, -2, -1), keepdim=True)


def _unit(images: Tensor) -> Tensor:
    return images / _norms(images).clamp(min=1e-12)
