"""Novelty, sketches, and the score that calibrates itself, on made-up updates."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedml_filterfl.defenses.base import Setup
from fedml_filterfl.defenses.filterfl.history import History
from fedml_filterfl.defenses.filterfl.model_exclusion import exclude
from fedml_filterfl.defenses.filterfl.novelty import novelty
from fedml_filterfl.defenses.filterfl.settings import FilterSettings
from fedml_filterfl.defenses.filterfl.sketch import Sketcher

SEEDS = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))
WIDTH = 6


def sketcher(inputs, width=64):
    model = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 3))
    setup = Setup(model, (inputs, 1, 1), 3, torch.device("cpu"), 2, None)
    return Sketcher(setup, width, 0)


def history(generator, triggered=(), strength=1.0):
    """Eight rounds of ten clients. Only the ``triggered`` have much of the last input."""
    updates = torch.randn(80, 20, WIDTH, generator=generator) * torch.logspace(0, -1, WIDTH)
    updates[triggered, :, -1] += strength
    moments = (updates.mT @ updates).flatten(1) / updates.square().sum((1, 2))[:, None]
    directions = F.normalize(torch.randn(80, 999, generator=generator))
    unlearning, lengths = torch.randn(2, 80, generator=generator)
    rounds, clients = torch.arange(80) // 10, torch.arange(80)
    return History(rounds, clients, torch.zeros(80), moments, directions, unlearning, lengths)


def test_novelty_by_hand():
    # The generalised eigenvalues are 0.5 / 0.99 and 0.5 / 0.01.
    own, others = torch.tensor([[0.5, 0, 0, 0.5]]), torch.tensor([[0.99, 0, 0, 0.01]])
    for witnesses, along in ((own, 50), (torch.tensor([[1.0, 0, 0, 0]]), 0.5 / 0.99)):
        found = novelty(own, others, witnesses, [2], 0).exp().flatten()
        assert found.tolist() == pytest.approx([50, along], rel=1e-4)


@given(SEEDS, st.sampled_from([1e-2, 1e3]))
def test_a_sketch_keeps_an_updates_length_apart_and_ignores_weight_decay(generator, scale):
    weights, update = torch.randn(2, 3, 9, generator=generator).double()
    plain, scaled, decayed = (
        sketcher(9)({"1.weight": weights}, {"1.weight": weights + change})
        for change in (update, scale * update, update - 0.1 * weights)
    )
    torch.testing.assert_close(plain[:3], scaled[:3])
    assert float(scaled.length - plain.length) == pytest.approx(math.log(scale))
    torch.testing.assert_close(plain[:2], decayed[:2])


def test_unlearning_by_hand():
    weights = torch.tensor([[1.0, 0], [-1, 0], [0, 0]])
    update = torch.tensor([[-3.0, 4], [3, 4], [0, 0]])
    sketch = sketcher(2)({"1.weight": weights}, {"1.weight": weights + update})
    assert float(sketch.unlearning) == pytest.approx(0.6)


def test_a_wide_layer_has_a_small_sketch():
    weights = torch.rand(2, 3, 5000)
    sketch = sketcher(5000, 8)({"1.weight": weights[0]}, {"1.weight": weights[1]})
    assert (len(sketch.moments), len(sketch.direction)) == (64, 64)


@pytest.mark.parametrize("rate", [0.02, 0.1])
def test_the_share_of_honest_uploads_lost_is_near_the_setting(rate):
    generator, settings = torch.Generator().manual_seed(0), FilterSettings(false_alarm_rate=rate)
    lost = [
        d.excluded for _ in range(12) for d in exclude(settings, history(generator), [WIDTH], 80)
    ]
    assert rate / 2 <= sum(lost) / len(lost) <= 2 * rate


@pytest.mark.parametrize("attackers", [1, 3])
def test_an_input_that_nobody_else_has_is_excluded_as_novel(attackers):
    triggered = [row for row in range(80) if row % 10 < attackers]
    uploads = history(torch.Generator().manual_seed(1), triggered)
    decisions = exclude(FilterSettings(), uploads, [WIDTH], 10)
    assert [decision.excluded for decision in decisions] == [row < attackers for row in range(10)]
    assert decisions[0].reason.startswith("novelty")


def test_similar_updates_of_other_clients_share_their_evidence():
    apart = history(torch.Generator().manual_seed(2), list(range(9, 70, 10)))
    directions = apart.directions.clone()
    directions[9::10] = directions[9]  # the last upload shows nothing itself
    alone, alike = (
        exclude(FilterSettings(), uploads, [WIDTH], 1)[0].score
        for uploads in (apart, replace(apart, directions=directions))
    )
    assert alone < 1 and alike > alone + 2
