"""The rules that need only the round's uploads, against answers worked out by hand."""

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.defenses.common import geometry
from fedml_filterfl.defenses.common.averages import trimmed_mean
from tests.defenses.rounds import apply, defense, excluded, noise, scores, vector_round


def test_blocks_give_what_whole_vectors_give(monkeypatch):
    monkeypatch.setattr(geometry, "CPU_BLOCK", 100)
    models = [
        {
            "conv": noise(7, 3, 2, 2, seed=i).to(memory_format=torch.channels_last),
            "x": noise((), seed=i),
        }
        for i in range(4)
    ]
    whole = torch.stack([torch.cat([t.reshape(-1) for t in m.values()]) for m in models]).double()
    found = geometry.Geometry.of(models[1:], models[0], ["conv", "x"])
    torch.testing.assert_close(found.norms, (whole[1:] - whole[0]).norm(dim=1))
    torch.testing.assert_close(found.model_gram, whole[1:] @ whole[1:].T)
    torch.testing.assert_close(found.squared_distances, torch.cdist(whole[1:], whole[1:]) ** 2)
    second = geometry.by_coordinate(models, ["conv", "x"], lambda block: block[1])
    torch.testing.assert_close(second, models[1])


def test_krum_adopts_the_best_upload_with_its_buffers():
    step, verdict = apply("krum", vector_round([0, 1, 2, 4, 8, 100]), attackers=1)
    assert scores(verdict) == [21, 11, 9, 29, 101, 27284]
    assert (step, verdict.weights["running_var"], verdict.weights["count"]) == (2, 2, 5)


def test_multikrum_averages_all_but_f():
    step, verdict = apply("multikrum", vector_round([0, 1, 2, 4, 8, 100]))
    assert excluded(verdict) == [5]
    assert step == approx(3)


def test_multikrum_withstands_three_of_ten_by_default():
    _, verdict = apply("multikrum", vector_round([50, 50, 50, 0, 1, 2, 3, 4, 5, 6]))
    assert excluded(verdict) == [0, 1, 2]


def test_median_takes_the_mean_of_the_middle_two():
    step, verdict = apply("median", vector_round([[1, -1], [2, -100], [3, -3], [100, -2]]))
    assert step.tolist() == [2.5, -2.5]
    assert verdict.weights["running_var"] == 1.5


def test_trimmed_mean_drops_values_and_not_clients():
    first = [1, 2, 3, 4, 5, 6, 7, 8, 9, 1000]
    round = vector_round(list(zip(first, first[5:] + first[:5], strict=True)))
    assert apply("trimmed_mean", round)[0].tolist() == [5.5, 5.5]
    assert apply("trimmed_mean", round, trim=0)[0].tolist() == [104.5, 104.5]
    assert apply("slsgd", round, rate=0.5)[0].tolist() == [2.75, 2.75]


@pytest.mark.parametrize("count", [*range(1, 19), 31, 33, 100])
def test_sorting_network_agrees_with_scipy(count):
    values = noise(count, 300, seed=count)
    for trim in {0, count // 4, (count - 1) // 2}:
        expected = scipy.stats.trim_mean(values.numpy(), (trim + 0.01) / count)
        assert trimmed_mean(values.clone(), trim).numpy() == approx(expected, abs=1e-6)


def test_rlr_keeps_seven_to_three_and_reverses_six_to_four():
    updates = [[1 if i < 7 else -1, 1 if i < 6 else -1] for i in range(10)]
    round = vector_round(updates, previous=[100, 100])
    step, verdict = apply("rlr", round)
    assert step.tolist() == approx([0.4, -0.2], abs=1e-5)
    assert verdict.weights["running_var"] == approx(4.5)
    assert apply("rlr", round, threshold=0)[0].tolist() == approx([0.4, 0.2], abs=1e-5)


def test_rlr_weights_the_mean_but_not_the_vote():
    round = vector_round([1, 1, 1, -1], shares=[1, 1, 1, 7])
    assert apply("rlr", round, threshold=2)[0] == approx(-0.4)


def test_clipping_uses_one_norm_and_keeps_directions():
    round = vector_round([[3, 4], [0, 0.5]], previous=[10, 10])
    step, verdict = apply("norm_diff_clipping", round, bound=1)
    assert step.tolist() == approx([0.3, 0.65], abs=1e-5)
    assert (scores(verdict), verdict.weights["running_var"]) == ([5, 0.5], 0.5)
    assert torch.equal(apply("weak_dp", round, bound=1, stddev=0)[0], step)
    assert apply("norm_diff_clipping", vector_round([1, 2, 30]))[0] == approx(5 / 3)


@pytest.mark.parametrize(("noise_on", "deviation"), [("average", 0.015), ("uploads", 0.0075)])
def test_weak_dp_adds_noise_to_parameters_only(noise_on, deviation):
    step, verdict = apply("weak_dp", vector_round(torch.zeros(4, 20000)), noise_on=noise_on)
    assert step.std() == approx(deviation, rel=0.02)
    assert verdict.weights["running_var"] == 1.5


def first_majority(vectors):
    """FLAME's cluster, slowly: join the nearest pairs until a component holds a majority."""
    distances = scipy.spatial.distance.cdist(vectors, vectors, "cosine")
    for limit in np.unique(distances):
        _, parts = scipy.sparse.csgraph.connected_components(distances <= limit)
        if np.bincount(parts).max() > len(vectors) // 2:
            return parts == np.bincount(parts).argmax()
    raise AssertionError


@given(st.integers(3, 12), st.integers(0, 1000), st.sampled_from(["models", "updates"]))
def test_flame_agrees_with_a_slow_version(count, seed, compare):
    updates = noise(count, 20, seed=seed) * noise(count, 1, seed=seed + 1).exp()
    round = vector_round(updates)
    step, verdict = apply("flame", round, noise=0, compare=compare)
    kept = first_majority((updates + (compare == "models")).numpy())
    assert excluded(verdict) == np.flatnonzero(~kept).tolist()
    bound = np.median(updates.norm(dim=1))
    clipped = [row * min(1, bound / row.norm()) for row in updates[kept]]
    torch.testing.assert_close(step, sum(clipped) / len(clipped), atol=1e-5, rtol=1e-4)


def test_flame_rejects_the_opposed_and_scales_noise_by_the_median_norm():
    updates = noise(20000) + 0.1 * noise(10, 20000, seed=1)
    updates[7:] *= -1
    quiet, verdict = apply("flame", vector_round(updates), noise=0)
    assert {7, 8, 9} <= set(excluded(verdict)) and len(excluded(verdict)) <= 4
    added = apply("flame", vector_round(updates))[0] - quiet
    assert added.std() == approx(0.001 * np.median(updates.norm(dim=1)), rel=0.02)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("krum", {"attackers": 4}, "krum_attackers .* at most 3"),
        ("multikrum", {"keep": 11}, "multikrum_keep .* only 10"),
        ("trimmed_mean", {"trim": 5}, "at most 4"),
        ("rlr", {"threshold": 11}, "every step would be reversed"),
    ],
)
def test_impossible_settings_are_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        defense(name, **settings)
