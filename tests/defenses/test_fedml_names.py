"""FedML's names and keys, and FedML's classes as oracles where they are right."""

import re
from argparse import Namespace

import pytest
import torch

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import DEFENSES
from fedml_filterfl.core.updates import snapshot, weighted_mean
from fedml_filterfl.settings import files
from fedml_filterfl.settings.config import check_config
from fedml_filterfl.settings.defense import FEDML_NAMES
from tests.defenses.rounds import defense, excluded, model_round, noise, vector_round
from tests.support import ROOT, tiny_config


def stock(name, **keys):
    """FedML's own object for a name."""
    from fedml_filterfl import adapter  # noqa: F401, I001  (silences FedML's import warnings)
    from fedml.core import FedMLDefender

    place = {"training_type": "simulation", "backend": "sp", "using_gpu": False}
    defender = FedMLDefender()
    defender.init(Namespace(enable_defense=True, defense_type=name, **place, **keys))
    return defender.defender


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("krum", {"byzantine_client_num": 2}),
        ("krum", {"byzantine_client_num": 1, "krum_param_m": 3}),
        ("multikrum", {"byzantine_client_num": 2, "krum_param_m": 4}),
        ("norm_diff_clipping", {"norm_bound": 5.0}),
    ],
)
def test_the_same_keys_give_what_fedml_gives(name, keys):
    round = vector_round(noise(10, 30))
    options = tiny_config(defense_type=name, client_num_per_round=10, **keys).defenses[name]
    ours = defense(name, **options.model_dump()).aggregate(round).weights
    floats = [
        {k: model[k] for k in ("w", "running_var")} for model in (round.previous, *round.uploads)
    ]
    kept = stock(name, **keys).defend_before_aggregation([(1, m) for m in floats[1:]], floats[0])
    theirs = weighted_mean([model for _, model in kept], [1] * len(kept))
    torch.testing.assert_close({key: ours[key] for key in theirs}, theirs)


def test_3sigma_follows_fedmls_object_over_rounds():
    ours, theirs = defense("3sigma"), stock("3sigma")
    start = snapshot(ours.setup.model)
    for seed in range(3):
        uploads = [start | {"1.weight": weight} for weight in noise(8, 2, 2, seed=seed) + seed]
        theirs.defend_before_aggregation([(1, upload) for upload in uploads])
        verdict = ours.aggregate(model_round(ours.setup.model, uploads))
        assert excluded(verdict) == sorted(theirs.get_malicious_client_idxs()) != []


def test_anomaly_detection_follows_fedmls_object_where_clients_keep_their_places():
    ours, theirs = (
        defense("anomaly_detection"),
        stock("anomaly_detection", cosine_similarity_bound=0.5),
    )
    start, found = snapshot(ours.setup.model), []
    layer = start["1.weight"]
    for seed, factors in enumerate(({0: -9}, {1: 9}, {1: 9, 2: -9}, {})):
        layers = layer + 0.05 * layer.norm() * noise(8, 2, 2, seed=seed)
        uploads = [start | {"1.weight": factors.get(c, 1) * w} for c, w in enumerate(layers)]
        kept = theirs.defend_before_aggregation([(c, u) for c, u in enumerate(uploads)], start)
        found.append(excluded(ours.aggregate(model_round(ours.setup.model, uploads))))
        assert found[-1] == sorted({*range(8)} - {client for client, _ in kept})
    assert found == [[0], [], [2], []]  # client 1 is far off, but has not turned


def test_every_name_of_fedmls_is_handled_and_documented():
    stock("3sigma")
    from fedml.core.security import constants

    names = {v for k, v in vars(constants).items() if k.startswith(("DEFENSE_", "ANOMALY_"))}
    assert len(names) == 19 and names <= FEDML_NAMES | DEFENSES.entries().keys()
    page = (ROOT / "docs" / "defenses.md").read_text(encoding="utf-8")
    assert names <= set(re.findall(r"`(\w+)`", page))


@pytest.mark.parametrize(
    ("given", "name", "expected"),
    [
        ({"defense_type": "Wise_Median"}, "median", {}),
        ({"defense_type": "robust_learning_rate", "robust_threshold": 3}, "rlr", {"threshold": 3}),
        ({"defense_type": "rfa"}, "geo_median", {"groups": None}),
        ({"defense_type": "geo_median", "batch_num": 3}, "geo_median", {"groups": 3}),
        ({"defense_type": "trimmed_mean", "beta": 0.34}, "trimmed_mean", {"trim": 2}),
        (
            {"defense_type": "weak_dp", "stddev": 0.1, "norm_bound": 2},
            "weak_dp",
            {"stddev": 0.1, "noise_on": "uploads", "bound": 2},
        ),
        (
            {"defense_type": "slsgd", "trim_param_b": 2, "alpha": 0.5, "option_type": 2},
            "slsgd",
            {"trim": 2, "rate": 0.5},
        ),
        ({"defense_type": "slsgd", "trim_param_b": 2, "option_type": 1}, "slsgd", {"trim": 0}),
        (
            {"defense_type": "cclip", "tau": 3, "bucket_size": 2},
            "cclip",
            {"radius": 3, "bucket_size": 2},
        ),
        (
            {"defense_type": "crfl", "clip_threshold": 9, "sigma": 0.2},
            "crfl",
            {"bound": 9, "stddev": 0.2},
        ),
    ],
)
def test_fedmls_keys_reach_our_settings_and_the_resolved_config(given, name, expected):
    config = tiny_config(**given)
    assert expected.items() <= config.defenses[name].model_dump().items()
    assert not config.notices
    assert check_config(files.flatten(config.document())).defenses == config.defenses


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"defense_type": "dp"}, "use 'weak_dp'"),
        ({"defense_type": "3sigma_geo"}, "use '3sigma'"),
        ({"defense_type": "krum", "byzantine_client_num": -1}, "byzantine_client_num: .* 0"),
        ({"defense_type": "trimmed_mean", "beta": 0.5}, "beta: .* less than 0.5"),
        ({"defense_type": "rlr", "robust_threshold": 3, "rlr_threshold": 2}, "give just one"),
        ({"defense_type": "krum", "alpha": 0.1}, "partition_alpha"),
    ],
)
def test_what_would_go_wrong_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        tiny_config(**given)


def test_a_key_that_nothing_reads_gets_a_notice():
    [notice] = tiny_config(defense_type="median", norm_bound=1).notices
    assert "norm_bound has no effect" in notice and "'norm_diff_clipping'" in notice
    [notice] = tiny_config(enable_defense=False, defense_type="trimmed_mean", beta=0.2).notices
    assert "beta has no effect" in notice
