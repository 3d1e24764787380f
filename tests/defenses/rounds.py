"""Rounds and defenses small enough to work out by hand."""

from dataclasses import replace

import torch
from torch import nn

from fedml_filterfl.core.registry import DEFENSES
from fedml_filterfl.core.updates import Layout, snapshot
from fedml_filterfl.defenses.base import Round, Setup
from fedml_filterfl.learning.training import Recipe


def vector_round(updates, previous=None, shares=None, number=1):
    """Models with one parameter vector `w`, and a buffer that holds the upload's slot."""
    updates = torch.as_tensor(updates, dtype=torch.float32).reshape(len(updates), -1)
    start = torch.ones(updates.shape[1]) if previous is None else torch.as_tensor(previous).float()
    return Round(
        number,
        {"w": start, "running_var": torch.tensor([-1.0]), "count": torch.tensor(5)},
        [
            {"w": start + row, "running_var": torch.tensor([float(i)]), "count": torch.tensor(9)}
            for i, row in enumerate(updates)
        ],
        list(range(len(updates))),
        shares or [1] * len(updates),
        Layout(("w",), ("running_var",)),
        torch.Generator().manual_seed(0),
    )


def model_round(model, uploads, clients=None, number=1):
    return Round(
        number,
        snapshot(model),
        uploads,
        clients or list(range(len(uploads))),
        [1] * len(uploads),
        Layout.of(model),
        torch.Generator().manual_seed(0),
    )


def defense(name, per_round=10, setup=None, **settings):
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2))
    recipe = Recipe(1, 4, 0.1)
    base = Setup(model, (1, 1, 2), 2, torch.device("cpu"), per_round, lambda round: recipe)
    return DEFENSES[name](DEFENSES[name].Settings(**settings), replace(base, **(setup or {})))


def apply(name, round, **settings):
    """Return the step that the defense takes, and its verdict."""
    verdict = defense(name, len(round.uploads), **settings).aggregate(round)
    return verdict.weights["w"] - round.previous["w"], verdict


def excluded(verdict):
    return [slot for slot, decision in enumerate(verdict.decisions) if decision.excluded]


def scores(verdict):
    return [decision.score for decision in verdict.decisions]


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


SMALL_BUDGETS = {
    "deepsight_samples": 16,
    "fldetector_cold_start": 0,
    "fldetector_window": 1,
    "fedredefense_first_iterations": 2,
    "fedredefense_iterations": 1,
    "fedredefense_threshold": 0.99,
    "flip_warmup_steps": 2,
    "flip_steps": 2,
    "flip_refine_steps": 1,
    "flip_success": 0.01,
    "fltrust_samples": 20,
    "indicator_samples": 16,
    "indicator_epochs": 2,
    "filterfl_e1": 1,
    "filterfl_e2": 1,
    "filterfl_sharpen_steps": 1,
    "filterfl_paper_e1": 1,
    "filterfl_paper_e2": 1,
    "filterfl_released_e1": 1,
    "filterfl_released_samples": 4,
    "filterfl_released_width": 4,
}


def built_in(registry):
    """The names that ship with the package; other tests register more."""
    entries = registry.entries().items()
    return [name for name, entry in entries if entry.__module__.startswith("fedml_filterfl.")]
