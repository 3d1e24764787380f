"""The defenses that inspect or remember uploads, against hand-worked answers and slow versions."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import nn

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.updates import snapshot
from fedml_filterfl.data.base import Share
from fedml_filterfl.defenses import deepsight, fldetector, foolsgold, multi_metrics
from fedml_filterfl.defenses.fltrust import trust_factors
from fedml_filterfl.learning.training import Recipe
from tests.defenses.rounds import apply, defense, excluded, model_round, noise, scores, vector_round
from tests.support import tiny_experiment


def moved(model, steps):
    """Uploads of the linear model, each with a step added to its weight matrix."""
    start = snapshot(model)
    return [start | {"1.weight": start["1.weight"] + torch.as_tensor(step)} for step in steps]


def test_fltrust_rescales_up_and_down_and_weights_by_cosine():
    vectors = torch.tensor([[100, 0], [0.3, 0.4], [-2, 0], [2, 0]], dtype=torch.float64)
    similarity, factors = trust_factors(vectors @ vectors.T)
    assert similarity.tolist() == approx([1, 0.6, -1])
    assert (factors @ vectors[:3]).tolist() == approx([(2 + 0.6 * 1.2) / 1.6, 0.6 * 1.6 / 1.6])


def test_fltrust_takes_as_many_steps_as_a_client_at_the_rounds_rate():
    root = Share(noise(4, 1, 1, 2).sigmoid(), torch.tensor([0, 1, 0, 1]), torch.arange(4))
    known = {"clean_data": root, "samples_per_client": 9, "recipe": lambda r: Recipe(2, 4, 1 / r)}
    trust = defense("fltrust", setup=known)
    model = trust.setup.model
    round = model_round(model, [], number=5)
    for _ in range(2 * 3):
        loss = nn.functional.cross_entropy(model(root.images), root.labels)
        for value, slope in zip(
            model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True
        ):
            value.data -= 0.2 * slope
    expected, start = snapshot(model), round.previous
    uploads = [{k: start[k].lerp(expected[k], scale) for k in start} for scale in (100, -1)]
    verdict = trust.aggregate(replace(round, uploads=uploads, clients=[0, 1], shares=[1, 1]))
    assert excluded(verdict) == [1]
    torch.testing.assert_close(verdict.weights, expected)


def test_clean_data_is_a_seeded_sample_of_training_images_and_is_declared():
    experiment = tiny_experiment(defense_type="fltrust")
    images, labels = experiment.defense.setup.clean_data.tensors()
    known = {
        image.numpy().tobytes(): int(label)
        for client in experiment.task.clients
        for image, label in zip(*client.tensors(), strict=True)
    }
    assert len(images.unique(dim=0)) == 100
    assert [known[image.numpy().tobytes()] for image in images] == labels.tolist()
    assert "100 clean training images" in experiment.defense.cautions()[0]
    again = tiny_experiment(defense_type="fltrust").defense.setup.clean_data
    assert torch.equal(again.tensors()[0], images)
    assert tiny_experiment(defense_type="flame").defense.setup.clean_data is None
    with pytest.raises(InputError, match="201 clean images"):
        tiny_experiment(defense_type="fltrust", fltrust_samples=201)


def test_foolsgold_pardons_the_honest_neighbour_of_sybils():
    histories = torch.tensor([[1, 0, 0], [2, 0, 0], [0.7, 0.51**0.5, 0], [0, 0, 1]]).double()
    likeness, rates = foolsgold.learning_rates(histories)
    assert likeness.tolist() == approx([1, 1, 0.49, 0])
    assert rates.tolist() == approx([0, 0, np.log(0.51 / 0.49) + 0.5, 1])


def test_foolsgold_adds_up_history_by_client_and_divides_by_all():
    gold = defense("foolsgold")
    model, (a, b, c, d) = gold.setup.model, torch.eye(4).view(4, 2, 2)
    assert excluded(gold.aggregate(model_round(model, moved(model, [a, b]), [7, 8]))) == []
    round = model_round(model, moved(model, [c, a, b, d]), [1, 8, 7, 2])
    verdict = gold.aggregate(round)
    assert excluded(verdict) == [1, 2]
    torch.testing.assert_close(verdict.weights, moved(model, [(c + d) / 4])[0])


def test_the_output_layer_is_the_last_that_runs():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(3, 2, bias=False), nn.Linear(2, 3)

        def forward(self, images):
            return self.head(self.body(images.flatten(1)))

    setup = defense("median").setup
    assert replace(setup, model=HeadFirst()).output_layer() == ("head.weight", None)
    with pytest.raises(InputError, match="ends in a linear"):
        replace(setup, model=nn.Flatten()).output_layer()


def test_deepsight_energies():
    changes = torch.tensor([[[1, -2], [0, 4], [0, 0]], [[0, 0], [0, 0], [5, 5]]]).double()
    energies = deepsight.normalised_energies(7 * changes)
    assert energies.flatten().tolist() == approx([9 / 25, 16 / 25, 0, 0, 0, 1])
    assert deepsight.threshold_exceedings(energies).tolist() == [2, 1]


def test_deepsight_drops_a_whole_cluster_for_its_narrow_members():
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 6))
    start = snapshot(model)
    broad, narrow = torch.tensor([1.0, -1, 1, -1, 1, -1]), torch.tensor([0, 0, 0, 0, 0, 3.0])
    steps = [broad] * 6 + [narrow] * 3
    uploads = [start | {"1.bias": start["1.bias"] + step} for step in steps]
    sight = defense("deepsight", setup={"model": model, "classes": 6}, samples=32)
    verdict = sight.aggregate(model_round(model, uploads))
    assert excluded(verdict) == [6, 7, 8]
    torch.testing.assert_close(verdict.weights, uploads[0])
    assert "deepsight_samples is 32, not 20000" in sight.cautions()[0]

    line = torch.tensor([0, 0.1, 0.2, 9, 9.1, 9.2, 9.3]).double()
    suspicious = torch.tensor([1, 0, 0, 1, 0, 0, 0])
    shares = deepsight.suspicious_shares([[(line[:, None] - line).abs()]], suspicious)
    assert shares.tolist() == approx([1 / 3] * 3 + [1 / 4] * 4)


@given(st.integers(0, 1000))
def test_multi_metrics_agrees_with_a_slow_version(seed):
    round = vector_round(noise(10, 30, seed=seed))
    models = [upload["w"].double().numpy() for upload in round.uploads]
    length, cosine = np.linalg.norm, scipy.spatial.distance.cosine
    rows = np.array(
        [
            [[cosine(a, b) ** 2, length(a - b, 1), abs(length(a) - length(b))] for b in models]
            for a in models
        ]
    ).sum(1)
    expected = [row @ np.linalg.inv(np.cov(rows.T)) @ row for row in rows]
    step, verdict = apply("multi_metrics", round)
    assert scores(verdict) == approx(expected)
    assert step + 1 == approx(np.mean([models[i] for i in np.argsort(expected)[:3]], 0), abs=1e-5)
    rescaled = torch.from_numpy(rows * [1e-12, 1e6, 1])
    assert multi_metrics.whitened_lengths(rescaled).tolist() == approx(expected)


@given(st.integers(0, 1000))
def test_alignins_agrees_with_a_slow_version(seed):
    start = noise(101, seed=seed + 1)
    round = vector_round(noise(9, 101, seed=seed), previous=start)
    updates = round.updates.double().numpy()
    majority = np.sign(np.sign(updates).sum(0))
    tda = [1 - scipy.spatial.distance.cosine(row, start.double().numpy()) for row in updates]
    mpsa = [(np.sign(row) == majority)[np.argsort(-abs(row))[:30]].mean() for row in updates]
    z = np.maximum(*(abs(np.array(v) - np.median(v)) / np.std(v) for v in (tda, mpsa)))
    step, verdict = apply("alignins", round)
    assert scores(verdict) == approx(z, abs=1e-5)
    kept = updates[z < 1]
    norms = np.linalg.norm(kept, axis=1, keepdims=True)
    assert step == approx((kept * np.minimum(1, np.median(norms) / norms)).mean(0), abs=1e-5)


def test_alignins_rejects_a_negated_update():
    updates = noise(500) + 0.05 * noise(10, 500, seed=1)
    updates[4] *= -1
    assert excluded(apply("alignins", vector_round(updates, previous=noise(500)))[1]) == [4]


def test_geometric_median_agrees_with_scipy():
    points = noise(7, 3)
    points[0] += 1000
    total = lambda x: np.linalg.norm(points.double().numpy() - x, axis=1).sum()  # noqa: E731
    expected = scipy.optimize.minimize(total, np.zeros(3)).x
    assert apply("geo_median", vector_round(points))[0] == approx(expected, abs=1e-3)
    assert apply("geo_median", vector_round(points), groups=1)[0] == approx(points.mean(0))


def test_centred_clipping_clips_around_the_last_step():
    clip, round = defense("cclip", radius=2), vector_round([1, 3, 100])
    assert clip.aggregate(round).weights["w"] - 1 == approx(5 / 3)
    assert clip.aggregate(round).weights["w"] - 1 == approx(5 / 3 + (-2 / 3 + 4 / 3 + 2) / 3)
    assert apply("cclip", vector_round([-9, 10]), radius=2, bucket_size=2)[0] == approx(0.5)


def test_crfl_clips_the_model_and_perturbs_only_what_it_sends():
    _, verdict = apply("crfl", vector_round([[3, 4]], previous=[3, 4], number=30))
    assert verdict.weights["w"].tolist() == approx([3, 4])
    model = nn.Linear(100, 100)
    crfl, start = defense("crfl", setup={"model": model}), snapshot(model)
    sent = crfl.before_broadcast(start, 2, torch.Generator().manual_seed(0))
    assert (sent["weight"] - start["weight"]).std() == approx(0.01, rel=0.03)


def test_fldetector_hessian_is_the_bfgs_recursion(monkeypatch):
    monkeypatch.setattr(fldetector, "BLOCK", 4)
    models = noise(5, 9).double()
    gradients = models * torch.linspace(1, 3, 9)
    moves, changes = models.diff(dim=0), gradients.diff(dim=0)
    matrix = torch.eye(9).double() * (changes[-1] @ moves[-1]) / (moves[-1] @ moves[-1])
    for s, y in zip(moves, changes, strict=True):
        pushed = matrix @ s
        matrix += y.outer(y) / (y @ s) - pushed.outer(pushed) / (s @ pushed)
    hessian, vector = fldetector.Hessian(models, gradients), noise(9, seed=1).double()
    torch.testing.assert_close(hessian.times(vector), matrix @ vector)
    torch.testing.assert_close(hessian.times(moves[-1]), changes[-1])


def test_fldetector_splits_only_where_there_is_a_gap():
    errors, cut = fldetector.two_means(torch.tensor([10, 1, 12, 2, 3]).double())
    assert (errors.tolist(), cut) == (approx([101.2, 4]), 10)
    generator, values = torch.Generator().manual_seed(0), noise(100).double()
    assert not fldetector.find_outliers(values, generator).any()
    assert not fldetector.find_outliers(torch.ones(100).double(), generator).any()
    values[:10] += 12
    assert fldetector.find_outliers(values, generator).tolist() == [True] * 10 + [False] * 90


@pytest.mark.parametrize("restart", [True, False])
def test_fldetector_bans_sampled_clients_who_are_inconsistent(restart):
    """Honest clients descend their own quadratic bowls; clients 0 to 2 add fresh noise."""
    detector = defense("fldetector", cold_start=12, window=4, restart=restart)
    generator, centres, first = (
        torch.Generator().manual_seed(0),
        noise(20, 50),
        torch.full((50,), 9.0),
    )
    model, models, dropped = first, [], set()
    for number in range(1, 25):
        clients = torch.randperm(20, generator=generator)[:10]
        updates = 0.02 * (centres[clients] - model)
        updates += (clients < 3)[:, None] * torch.randn(10, 50, generator=generator)
        round = replace(vector_round(updates, model, number=number), clients=clients.tolist())
        verdict = detector.aggregate(round)
        assert number >= 16 or not excluded(verdict)
        dropped |= set(clients[excluded(verdict)].tolist())
        models.append(model := verdict.weights["w"])
    assert dropped == {0, 1, 2}
    assert [torch.equal(m, first) for m in models] == [restart and n == 16 for n in range(1, 25)]
    assert bool(detector.cautions()) == restart
