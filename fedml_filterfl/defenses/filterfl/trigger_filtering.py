"""FilterFL's Step 2: triggers from CGAN-2 and Step 1's samples, sharpened against each upload."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from fedml_filterfl.core.threads import side_by_side
from fedml_filterfl.core.updates import Weights, weighted_mean
from fedml_filterfl.defenses.base import Setup
from fedml_filterfl.defenses.filterfl import cgan
from fedml_filterfl.defenses.filterfl.knowledge_extraction import extract_knowledge
from fedml_filterfl.defenses.filterfl.probe import Probe, mean_responses, objective
from fedml_filterfl.defenses.filterfl.search import project, rotating_rows, sharpen
from fedml_filterfl.defenses.filterfl.settings import FilterSettings
from fedml_filterfl.models.base import frozen

GROUP = 5
"""Uploads searched together. It changes the speed alone."""


@dataclass(frozen=True)
class Recovery:
    """A round's models, with a sample for each class and a trigger and class for each upload."""

    old: Probe
    uploads: Sequence[Probe]
    samples: Tensor
    triggers: Tensor
    classes: Tensor


def recover(
    settings: FilterSettings,
    setup: Setup,
    previous: Weights,
    uploads: Sequence[Weights],
    generator: torch.Generator,
) -> Recovery:
    """Extract knowledge from the uploads, and filter from it the trigger that each answers most."""
    mean_upload = weighted_mean(uploads, [1] * len(uploads))
    networks = [frozen(setup.model, weights) for weights in (previous, mean_upload, *uploads)]
    samples = extract_knowledge(settings, setup, networks[0], networks[1], generator)
    chosen = samples[torch.randperm(len(samples), generator=generator)[: settings.samples]]
    old, mean, *probes = side_by_side(lambda net: Probe(net, chosen), networks, setup.device)
    starts = _filter_triggers(settings, setup, old, mean, len(uploads), generator)
    classes = _candidates(old, probes, starts, settings.samples)
    found = side_by_side(
        lambda group: sharpen(settings, old, probes[group], starts, classes[group]),
        [slice(first, first + GROUP) for first in range(0, len(uploads), GROUP)],
        setup.device,
    )
    return Recovery(old, probes, samples, *map(torch.cat, zip(*found, strict=True)))


def _filter_triggers(
    settings: FilterSettings,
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


def _candidates(old: Probe, uploads: Sequence[Probe], starts: Tensor, most: int) -> Tensor:
    """Return the classes to search for each upload: all, or those that it has changed most."""
    if len(starts) <= most:
        return torch.arange(len(starts), device=starts.device).expand(len(uploads), -1)
    responses = mean_responses([old, *uploads], starts, slice(1))
    pushes = (responses[1:] - responses[0]).diagonal(dim1=1, dim2=2)
    biases = torch.stack([upload.bias(old) for upload in uploads])
    ranks = torch.stack([pushes, biases.abs()]).argsort(descending=True, stable=True).argsort()
    return ranks.amin(0).argsort(stable=True)[:, :most]
