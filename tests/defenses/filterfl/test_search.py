"""Responses to triggers, and the search for the trigger that an upload answers most."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedml_filterfl.defenses.filterfl.probe import Probe, objective
from fedml_filterfl.defenses.filterfl.search import project, sharpen
from fedml_filterfl.defenses.filterfl.settings import FilterSettings

SEEDS = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))


def linear(matrix, bias=0.0):
    return lambda images: images.flatten(1) @ matrix + bias


def test_response_by_hand():
    samples = torch.tensor([[0.0, 0.0], [0.9, 0.0]]).view(2, 1, 1, 2)
    probe = Probe(linear(torch.eye(2)), samples)
    # The second sample is clipped at 1, so it moves by 0.1 and not 0.4; then logits are centred.
    expected = torch.tensor([[[0.2, -0.2], [0.05, -0.05]]])
    torch.testing.assert_close(probe(torch.tensor([0.4, 0.0]).view(1, 1, 1, 2)), expected)


def test_objective_by_hand():
    response, old = torch.tensor([[[3.0, -3], [1, -1]]]), torch.tensor([[[1.0, -1], [0, 0]]])
    value = objective(response, old, torch.tensor([0]), penalty=0.5, gain=2)
    assert float(value) == pytest.approx(2 * 1.5 - 0.5 * math.sqrt(1.01))


@given(SEEDS)
def test_a_models_bias_towards_its_own_classes_does_not_show(generator):
    matrix, bias, samples, triggers = (
        torch.rand(shape, generator=generator)
        for shape in ((4, 3), (3,), (5, 1, 2, 2), (3, 1, 2, 2))
    )
    plain, skewed = Probe(linear(matrix), samples), Probe(linear(matrix, 9 * bias), samples)
    torch.testing.assert_close(plain(triggers), skewed(triggers))
    assert skewed.distance(plain) < 1e-5


@given(SEEDS, st.floats(0.1, 9))
def test_projection_shortens_only_what_is_too_long(generator, radius):
    triggers = torch.randn(6, 3, 2, 2, generator=generator)
    norms, projected = triggers.flatten(1).norm(dim=1), project(triggers, radius)
    torch.testing.assert_close(projected.flatten(1).norm(dim=1), norms.clamp(max=radius))
    assert (torch.cosine_similarity(projected.flatten(1), triggers.flatten(1)) > 0.999).all()


def test_the_search_finds_the_pixel_and_the_class_that_each_upload_has_learned():
    planted = torch.zeros(3, 9, 4)
    planted[1, 4, 1] = planted[2, 7, 3] = 5
    old, *uploads = (Probe(linear(matrix), torch.zeros(2, 1, 3, 3)) for matrix in planted)
    starts, classes = torch.zeros(4, 1, 3, 3), torch.arange(4).expand(2, 4)
    found, chosen = sharpen(FilterSettings(radius=1), old, uploads, starts, classes)
    torch.testing.assert_close(found.flatten(1), torch.eye(9)[[4, 7]])
    assert chosen.tolist() == [1, 3]
