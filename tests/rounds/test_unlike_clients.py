"""Honest clients who differ: cameras, epochs and dropouts."""

from collections import Counter

import pytest
import torch

from fedml_filterfl import InputError, Recipe, run
from fedml_filterfl.learning.task import load_task
from tests.backends import results
from tests.support import play_round, tiny_config, tiny_experiment

UNLIKE = {"feature_skew": 0.3, "epochs": [1, 3], "client_dropout": 0.3, "attack_type": "wanet"}


def test_a_share_of_the_clients_has_a_camera_each_and_nothing_else_changes():
    plain, skewed = (load_task(tiny_config(feature_skew=share).settings) for share in (0, 0.3))
    shifts = []
    for before, after in zip(plain.clients, skewed.clients, strict=True):
        (old, labels), (new, same_labels) = before.tensors(), after.tensors()
        assert labels.equal(same_labels) and 0 <= new.min() <= new.max() <= 1
        shifts += [] if old.equal(new) else [(new - old).mean((0, 2, 3))]
    assert len(shifts) == 3 and torch.pdist(torch.stack(shifts)).min() > 0.01
    assert plain.test_images.equal(skewed.test_images)


@pytest.mark.parametrize("given", [[1, 5], "1,5", ("1", "5")])
def test_each_client_keeps_its_own_epochs_from_the_range(given):
    settings = tiny_config(epochs=given).settings
    first, later = ([Recipe.honest(settings, r, c).epochs for c in range(500)] for r in (1, 9))
    assert first == later
    assert sorted(Counter(first)) == [1, 2, 3, 4, 5] and min(Counter(first).values()) > 70
    assert Recipe.honest(settings, 1).epochs == 3


@pytest.mark.parametrize("bad", [[5, 1], [0, 2], [1, 2, 3], True])
def test_a_senseless_range_is_refused(bad):
    with pytest.raises(InputError, match="epochs"):
        tiny_config(epochs=bad)


def test_a_dropout_counts_for_nothing_and_the_others_are_sampled_as_before():
    full, thinned = (
        run(tiny_config(client_dropout=chance, comm_round=10)).table("decisions")
        for chance in (0, 0.5)
    )
    assert 20 < len(thinned) < 40
    assert len(full.merge(thinned, on=["round", "client"])) == len(thinned)
    assert (thinned.groupby("round").weight.sum() - 1).abs().max() < 1e-4


def test_a_round_in_which_all_drop_out_keeps_the_model_but_a_forced_attacker_stays():
    assert run(tiny_config(client_dropout=0.9999)).summary()["uploads"]["honest"] == 0
    experiment = tiny_experiment(client_dropout=0.9999, attack_type="model_replacement")
    with experiment.serve() as (server, folder):
        before = server.weights
        play_round(experiment, server)
        torch.testing.assert_close(server.weights, before, atol=0, rtol=0)
        play_round(experiment, server)
    assert folder.table("decisions")[["round", "malicious"]].to_numpy().tolist() == [[2, 1]]


def test_they_resume_exactly():
    whole = run(tiny_config(**UNLIKE, comm_round=4))
    cut = run(tiny_config(**UNLIKE, comm_round=2))
    run(tiny_config(**UNLIKE, comm_round=4, run_dir=cut.path), resume=True)
    assert results(cut.path) == results(whole.path)
