"""Every defense for two rounds against every attack, on the tiny BatchNorm model."""

import math
from functools import cache
from unittest.mock import Mock

import pytest
import torch

from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.learning.task import load_task
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.rounds.server import Server
from tests.defenses.rounds import SMALL_BUDGETS, built_in
from tests.support import play_round, tiny_config

QUICK = SMALL_BUDGETS | {
    "partition_method": "homo",
    "client_num_per_round": 4,
    "batch_size": 20,
    "attack_epochs": 1,
    "attack_schedule": "multiple",
    "attack_per_round": 1,
    "attack_malicious_fraction": 0.4,
}
QUICK_ATTACKS = {
    "a3fl_passes": 1,
    "adaptive_refresh": 100,
    "f3ba_passes": 1,
    "iba_width": 2,
    "iba_first_passes": 1,
    "iba_passes": 1,
    "chameleon_head_epochs": 1,
    "clean_label_steps": 1,
    "sig_frequency": 2,
}


@cache
def task(using_gpu=False):
    return load_task(tiny_config(**QUICK, using_gpu=using_gpu).settings)


def play(**values):
    """Return the server after two rounds, and what it recorded for each."""
    config = tiny_config(**QUICK | QUICK_ATTACKS | values)
    experiment = Experiment.build(config, task(config.settings.using_gpu))
    recorder = Mock()
    server = Server(
        config.settings, experiment.task, experiment.defense, experiment.adversary, recorder
    )
    for _ in range(2):
        play_round(experiment, server)
    return server, [call.args for call in recorder.record.call_args_list]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("name", "attack"),
    [(name, "badnets") for name in built_in(DEFENSES)]
    + [("filterfl", a) for a in built_in(ATTACKS)],
)
def test_everything_runs_on_a_gpu(name, attack, precision):
    values = {"defense_type": name, "attack_type": attack, "mixed_precision": precision}
    server, _ = play(using_gpu=True, defense_device="cuda", **values)
    assert all(tensor.is_cuda and tensor.isfinite().all() for tensor in server.weights.values())


@pytest.mark.parametrize("attack", built_in(ATTACKS))
def test_mixed_precision_is_close_to_float32(attack):
    exact, mixed = (
        torch.cat(
            [
                tensor.flatten()
                for tensor in play(attack_type=attack, mixed_precision=p)[0].weights.values()
            ]
        )
        for p in (None, "bfloat16")
    )
    assert 0 < (mixed - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("attack", built_in(ATTACKS))
@pytest.mark.parametrize("name", built_in(DEFENSES))
def test_two_rounds_are_finite(name, attack):
    server, records = play(defense_type=name, attack_type=attack)
    assert all(tensor.isfinite().all() for tensor in server.weights.values())
    assert len(records) == 2
    for _, decisions, poisoned, metrics, *_ in records:
        assert len(decisions) == 4 and poisoned
        assert all(d.score is None or math.isfinite(d.score) for d in decisions.values())
        assert all(0 <= value <= 100 for value in metrics.values())
        if name == "ideal":
            assert {client for client, d in decisions.items() if d.excluded} == poisoned


def test_clipping_that_never_binds_leaves_filterfl_as_it_is():
    alone, _ = play(defense_type="filterfl", attack_type="badnets")
    chained, _ = play(
        defense_type="norm_diff_clipping, filterfl", attack_type="badnets", norm_bound=1e9
    )
    torch.testing.assert_close(chained.weights, alone.weights, atol=0, rtol=0)
    assert [d.score for d in chained.decisions.values()] == [
        d.score for d in alone.decisions.values()
    ]


def test_flips_refusals_reach_both_metrics():
    _, records = play(defense_type="flip", attack_type="badnets", flip_confidence=0.99)
    assert records[-1][3] == {"ma": 0, "asr": 0}
