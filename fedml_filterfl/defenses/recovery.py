"""FilterFL's Steps 1 and 2: samples from CGAN-1, triggers from CGAN-2, and their sharpening."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from fedml_filterfl.component import Options
from fedml_filterfl.defenses import cgan
from fedml_filterfl.defenses.base import Network, Setup
from fedml_filterfl.defenses.probe import (
    Probe,
    Probes,
    frozen,
    mean_responses,
    mirrored_responses,
    objective,
)
from fedml_filterfl.defenses.search import Search, project, rotating_rows
from fedml_filterfl.models.base import denormalise
from fedml_filterfl.settings.types import Fraction
from fedml_filterfl.threads import side_by_side
from fedml_filterfl.updates import Weights, weighted_mean

CONTRAST = 2
"""CGAN-1's pixels reach so many standard deviations of the data from its mean."""
CANDIDATES = 10
"""Classes searched for each upload."""
GROUP = 5
"""Uploads searched together."""


class RecoverySettings(Options):
    """The settings of Steps 1 and 2."""

    e1: NonNegativeInt = 12
    """Training steps of CGAN-1."""
    e2: NonNegativeInt = 15
    """Training steps of CGAN-2."""
    gamma1: Fraction = 0.75
    """γ₁ of the paper's Equation 2."""
    generator_rate: PositiveFloat = 3e-3
    """Adam's learning rate for both generators."""
    grid: int = Field(6, ge=0, le=64)
    """CGAN-1 draws so many points a side, which keeps its samples smooth. 0: every pixel."""
    radius: PositiveFloat = 3.0
    """Largest L2 norm of a trigger, with pixels in [0, 1]."""
    penalty: NonNegativeFloat = 0.5
    """Weight of the demand that a trigger leave the previous model alone."""
    sharpen_classes: PositiveInt = 2
    """Classes whose triggers are sharpened to the end against each upload."""
    sharpen_steps: NonNegativeInt = 8
    """Ascent steps of that sharpening."""
    samples: PositiveInt = 10
    """Most generated samples that a trigger is tried on, so that cost is linear in classes."""


@dataclass(frozen=True)
class Recovery(Probes):
    """Probes, with a sample for each class and a trigger and class for each upload."""

    samples: Tensor
    triggers: Tensor
    classes: Tensor

    @cached_property
    def known(self) -> Tensor:
        """The previous model's mean R, shaped (2, uploads, classes): on each trigger, mirrored."""
        return mirrored_responses([self.old], self.triggers)[0]

    @cached_property
    def answers(self) -> Tensor:
        """Each upload's E on its own trigger, in the same shape."""
        pairs = zip(self.uploads, self.triggers, strict=True)
        return torch.cat([mirrored_responses([u], t[None])[0] for u, t in pairs], 1) - self.known


def recover(
    settings: RecoverySettings,
    setup: Setup,
    previous: Weights,
    uploads: Sequence[Weights],
    generator: torch.Generator,
) -> Recovery:
    """Extract knowledge from the uploads, and filter from it the trigger that each answers most."""
    mean_upload = weighted_mean(uploads, [1] * len(uploads))
    networks = [frozen(setup.model, weights) for weights in (previous, mean_upload, *uploads)]
    samples = _extract_knowledge(settings, setup, networks[0], networks[1], generator)
    chosen = samples[torch.randperm(len(samples), generator=generator)[: settings.samples]]
    old, mean, *probes = side_by_side(lambda net: Probe(net, chosen), networks, setup.device)
    starts = _filter_triggers(settings, setup, old, mean, len(uploads), generator)
    candidates, settled = _candidates(old, probes, starts), not Probes(old, probes).youth

    def sharpen(first: int) -> tuple[Tensor, Tensor]:
        group = slice(first, first + GROUP)
        search, classes = (
            Search(old, probes[group], settings.radius, settings.penalty),
            candidates[group],
        )
        return search.best(
            starts[classes], classes, settings.sharpen_classes, settings.sharpen_steps, settled
        )

    found = side_by_side(sharpen, range(0, len(uploads), GROUP), setup.device)
    return Recovery(old, probes, samples, *map(torch.cat, zip(*found, strict=True)))


def _extract_knowledge(
    settings: RecoverySettings,
    setup: Setup,
    previous: Network,
    mean_upload: Network,
    generator: torch.Generator,
) -> Tensor:
    """Step 1: one sample for each class, from CGAN-1 and Equation 2."""
    loss = cgan.knowledge_objective(previous, mean_upload, settings.gamma1)
    outputs = cgan.generate(
        setup,
        lambda outputs, classes: loss(denormalise(setup.model, CONTRAST * outputs), classes),
        generator,
        steps=settings.e1,
        rate=settings.generator_rate,
        grid=settings.grid,
    )
    return denormalise(setup.model, CONTRAST * outputs).clamp(0, 1)


def _filter_triggers(
    settings: RecoverySettings,
    setup: Setup,
    old: Probe,
    mean: Probe,
    uploads: int,
    generator: torch.Generator,
) -> Tensor:
    """Step 2: one trigger for each class, from CGAN-2 and J against the mean upload."""
    steps = count()

    def loss(outputs: Tensor, classes: Tensor) -> Tensor:
        triggers, row = (
            project(outputs, settings.radius),
            rotating_rows(old.samples, next(steps), 1),
        )
        # Averaging has diluted one attacker's response by the number of uploads.
        return -objective(
            mean(triggers, row), old(triggers, row), classes, settings.penalty, uploads
        )

    outputs = cgan.generate(setup, loss, generator, steps=settings.e2, rate=settings.generator_rate)
    return project(outputs, settings.radius)


def _candidates(old: Probe, uploads: Sequence[Probe], starts: Tensor) -> Tensor:
    """Return the classes to search for each upload: all, or those that it has changed most."""
    if len(starts) <= CANDIDATES:
        return torch.arange(len(starts), device=starts.device).expand(len(uploads), -1)
    responses = mean_responses([old, *uploads], starts, slice(1))
    pushes = (responses[1:] - responses[0]).diagonal(dim1=1, dim2=2)
    biases = torch.stack([upload.bias(old) for upload in uploads])
    ranks = torch.stack([pushes, biases.abs()]).argsort(descending=True, stable=True).argsort()
    return ranks.amin(0).argsort(stable=True)[:, :CANDIDATES]
