import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedml_filterfl.data.base import Share
from fedml_filterfl.learning.training import LocalRound, Recipe, fit
from fedml_filterfl.settings import Settings


def make_turn(recipe, count=6, augment=None, middle=()):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 5), *middle, nn.Linear(5, 3))
    data = Share(torch.rand(count, 1, 2, 2), torch.arange(count) % 3, torch.arange(count), augment)
    return LocalRound(1, 0, model, {}, data, recipe, torch.Generator().manual_seed(0))


def test_full_batches_follow_sgd_with_momentum_and_decay():
    local = make_turn(Recipe(3, 99, 0.1, momentum=0.9, weight_decay=0.01))
    twin, (images, labels) = copy.deepcopy(local.model), local.data.tensors()
    velocities = [torch.zeros_like(p) for p in twin.parameters()]
    for _ in range(3):
        gradients = torch.autograd.grad(F.cross_entropy(twin(images), labels), twin.parameters())
        for p, gradient, velocity in zip(twin.parameters(), gradients, velocities, strict=True):
            p.data -= 0.1 * velocity.mul_(0.9).add_(gradient + 0.01 * p.data)
    fit(local)
    torch.testing.assert_close(local.model.state_dict(), twin.state_dict())


def test_adams_first_step_moves_each_weight_by_the_rate():
    local = make_turn(Recipe(1, 99, 0.01, optimizer="adam"))
    before = local.model[1].weight.clone()
    fit(local)
    assert (local.model[1].weight - before).abs().flatten().tolist() == pytest.approx(
        [0.01] * 20, rel=1e-3
    )


def test_annealing_follows_half_a_cosine():
    local = make_turn(Recipe(3, 99, 0.1, anneal=True))
    bias = local.model[2].bias
    before = bias[0].item()
    fit(local, loss=lambda images, labels: bias[0])
    assert before - bias[0].item() == pytest.approx(0.1 * (1 + 0.75 + 0.25))


def test_the_rate_decays_from_round_2():
    settings = Settings(learning_rate=0.4, lr_decay=0.5)
    assert [Recipe.honest(settings, r).learning_rate for r in (1, 2, 3)] == [0.4, 0.2, 0.1]


def test_each_step_augments_then_poisons_then_projects():
    local = make_turn(Recipe(2, 4, 0.1), augment=lambda images, _: torch.zeros_like(images))
    events = []

    def loss(images, labels):
        events.append(images.unique().tolist())
        return local.model(images).sum()

    fit(
        local,
        prepare=lambda images, labels: (images + 1, labels),
        loss=loss,
        after_step=lambda: events.append(torch.is_grad_enabled()),
    )
    assert events == [[1], False] * 4


def test_one_sample_trains_through_batch_norm_and_frozen_weights_stay():
    local = make_turn(Recipe(1, 4, 0.1, weight_decay=0.1), count=1, middle=[nn.BatchNorm1d(5)])
    local.model[1].requires_grad_(False)
    before = copy.deepcopy(local.model)
    fit(local)
    assert torch.equal(local.model[1].weight, before[1].weight)
    assert not torch.equal(local.model[3].bias, before[3].bias)
