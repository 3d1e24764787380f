"""The defenses that train something: FLIP, FedREDefense and BackdoorIndicator."""

from dataclasses import replace

import pytest
import torch
from PIL import Image
from pytest import approx
from torch import nn

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.updates import Layout, snapshot
from fedml_filterfl.data.base import Share
from fedml_filterfl.defenses.common.inversion import invert, mask_sizes, stamp
from fedml_filterfl.defenses.fedredefense import replay
from fedml_filterfl.learning.evaluation import attack_success, predict
from fedml_filterfl.learning.training import LocalRound, Recipe, fit
from fedml_filterfl.models.base import take_pixels
from fedml_filterfl.rounds.client import Assignment
from tests.defenses.rounds import defense, excluded, model_round, noise, scores
from tests.support import tiny_experiment


def seeded():
    return torch.Generator().manual_seed(0)


def backdoored():
    """Class c lights rows 2c + 1 and 2c + 2; the top left pixel alone causes class 2."""
    labels = torch.arange(120) % 3
    pictures = torch.zeros(3, 1, 8, 8)
    for label in range(3):
        pictures[label, 0, 2 * label + 1 : 2 * label + 3] = 1
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3, bias=False))
    model[1].weight.data = 0.6 * pictures.flatten(1)
    model[1].weight.data[2, 0] = 14
    return model, pictures[labels], labels


def patched(images):
    images = images.clone()
    images[..., 0, 0] = 1
    return images


def test_inversion_finds_the_planted_pixel_and_batches_without_crosstalk():
    model, images, labels = backdoored()
    images, starts = images[labels == 0][:4], torch.full((2, 2, 8, 8), 0.1)
    budget = {"steps": 150, "cost": 0.03, "success": 0.85}
    owners, targets = torch.arange(8) // 4, torch.tensor([1, 2])
    triggers = invert(model, images.repeat(2, 1, 1, 1), owners, targets, starts, **budget)
    for target, trigger in zip(targets, triggers, strict=True):
        assert (predict(model, stamp(images, trigger)) == target).all()
    assert triggers[1, 0].argmax() == 0
    assert mask_sizes(triggers)[1] < 1.5 < 5 < mask_sizes(triggers)[0]
    alone = invert(model, images, owners[:4], targets[1:], starts[1:], **budget)
    torch.testing.assert_close(alone[0], triggers[1], atol=1e-3, rtol=0)
    assert model[1].weight.grad is None
    hopeless = invert(model, images, owners[:4], targets[:1], starts[:1], **budget | {"steps": 1})
    assert not hopeless.any()


def test_flip_unlearns_a_backdoor_that_plain_training_keeps():
    known = {"shape": (1, 8, 8), "classes": 3}
    flip = defense("flip", setup=known, warmup_steps=300, steps=100, refine_steps=20)
    results = []
    for train in (fit, flip.train_client):
        model, images, labels = backdoored()
        data = Share(images, labels, torch.arange(120))
        local = LocalRound(1, 0, model, snapshot(model), data, Recipe(4, 30, 0.5, 0.9), seeded())
        train(local)
        assert (predict(model, images) == labels).all()
        results.append(attack_success(model, images, labels, patched, 2))
    assert results == [100, 0] and len(local.memory["flip/pairs"])
    assert "flip_steps is 100, not 200" in flip.cautions()[0]


def test_flip_refuses_unconfident_predictions():
    logits = torch.tensor([[0.39, 0.31, 0.3], [0.3, 0.41, 0.29]]).log()
    assert predict(defense("flip").deployed(nn.Identity()), logits).tolist() == [-1, 1]
    assert predict(defense("flip", confidence=0).deployed(nn.Identity()), logits).tolist() == [0, 1]


def test_flip_inverts_without_touching_batchnorm_statistics():
    experiment = tiny_experiment(
        defense_type="flip", flip_warmup_steps=2, flip_steps=2, flip_refine_steps=1
    )
    local = experiment.worker().begin(Assignment(1, 0), snapshot(experiment.task.model))
    local.model.train()
    experiment.defense.train_client(
        local, lambda local: list(local.data.batches(8, local.generator))
    )
    torch.testing.assert_close(snapshot(local.model), local.received, atol=0, rtol=0)
    assert local.model.training


def small_network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Flatten(), nn.Linear(16, 40), nn.Tanh(), nn.Linear(40, 3)
    return take_pixels(nn.Sequential(*layers), [0.5], [0.25])


def test_replay_is_five_sgd_steps_on_soft_cross_entropy_over_classes():
    model = small_network()
    data = {"images": noise(3, 1, 4, 4), "labels": noise(3, 3), "step": torch.tensor(0.6)}
    replayed = replay(model, snapshot(model), data)
    optimizer = torch.optim.SGD(model.parameters(), 0.6 / 3)
    for _ in range(5):
        optimizer.zero_grad()
        logits = model(0.5 + 0.25 * data["images"])
        nn.functional.cross_entropy(logits, data["labels"].softmax(1)).backward()
        optimizer.step()
    torch.testing.assert_close(replayed, snapshot(model))


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_fedredefense_bans_noise_for_good_and_accepts_training(optimizer):
    model = small_network()
    start, layout = snapshot(model), Layout.of(model)
    data = Share(noise(12, 1, 4, 4).sigmoid(), torch.arange(12) % 2, torch.arange(12))
    fit(LocalRound(1, 0, model, start, data, Recipe(2, 4, 0.02), seeded()))
    honest, origin = snapshot(model), layout.flatten(start)
    direction = nn.functional.normalize(noise(len(origin)), dim=0)
    crafted = layout.unflatten(origin + direction * (layout.flatten(honest) - origin).norm(), start)
    known = {"model": model, "shape": (1, 4, 4), "classes": 3}
    guard = defense("fedredefense", setup=known, first_iterations=80, optimizer=optimizer)
    round = replace(model_round(model, [honest, crafted], [4, 9]), previous=start)
    verdict = guard.aggregate(round)
    assert scores(verdict)[0] <= 0.6 and scores(verdict)[1] > 0.75
    torch.testing.assert_close(verdict.weights, honest)
    assert excluded(guard.aggregate(replace(round, uploads=[honest] * 2, clients=[9, 4]))) == [0]


def test_indicator_rejects_whoever_keeps_one_class_of_the_planted_task():
    experiment = tiny_experiment(
        defense_type="indicator",
        indicator_samples=16,
        indicator_epochs=80,
        indicator_learning_rate=0.05,
    )
    guard, model = experiment.defense, experiment.task.model
    start, layout = snapshot(model), Layout.of(model)
    sent = guard.before_broadcast(start, 1, seeded())
    assert all(torch.equal(sent[name], start[name]) for name in layout.buffers)
    assert len(guard.cautions()) == 1  # the budget alone: the task was learned

    other_statistics = sent | {name: sent[name] + 9 for name in layout.buffers}
    one_class = sent | {"10.bias": sent["10.bias"] + 1000 * torch.eye(4)[2]}
    forgotten = sent | {name: sent[name].roll(1, 0) for name in ("10.weight", "10.bias")}
    verdict = guard.aggregate(model_round(model, [other_statistics, one_class, forgotten]))
    assert scores(verdict) == approx([100, 100, 0])
    assert (excluded(verdict), verdict.decisions[1].suspect) == ([0, 1], 2)


def test_indicator_says_when_it_could_not_work():
    experiment = tiny_experiment(
        defense_type="indicator", indicator_epochs=1, indicator_start_round=2
    )
    guard, start = experiment.defense, snapshot(experiment.task.model)
    assert guard.before_broadcast(start, 1, seeded()) is start
    assert "plain averaging" in guard.cautions()[-1]
    with pytest.raises(RuntimeError, match="before_broadcast"):
        guard.aggregate(model_round(experiment.task.model, [start], number=2))
    guard.before_broadcast(start, 2, seeded())
    assert "In 1 of 1 rounds" in guard.cautions()[-1]


def test_indicator_takes_a_folder_of_images(tmp_path):
    for shade in range(4):
        Image.new("RGB", (20, 9), (51 * shade,) * 3).save(tmp_path / f"{shade}.png")
    values = {"defense_type": "indicator", "indicator_images": tmp_path}
    guard = tiny_experiment(**values, indicator_samples=4).defense
    seen = []
    guard.setup.model.register_forward_pre_hook(lambda _, x: seen.append(x[0]), prepend=True)
    guard.before_broadcast(snapshot(guard.setup.model), 1, seeded())
    assert seen[0].unique().tolist() == approx([0, 0.2, 0.4, 0.6])
    with pytest.raises(InputError, match="has 4 images"):
        tiny_experiment(**values)
    with pytest.raises(InputError, match="cannot read the folder"):
        tiny_experiment(**values | {"indicator_images": tmp_path / "missing"})
