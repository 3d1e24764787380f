import gc
import types
from dataclasses import replace

import pytest
import torch
from torch import nn

from fedml_filterfl.attacks.adversary.coalition import Adversary
from fedml_filterfl.attacks.base import Trigger
from fedml_filterfl.learning.evaluation import accuracy, attack_success
from fedml_filterfl.learning.task import Task
from fedml_filterfl.settings import Settings
from tests.support import play_round, tiny_experiment

DAMAGE = {
    "NaN or inf in 0.weight": lambda w: w | {"0.weight": w["0.weight"] * torch.nan},
    "NaN or inf in 1.running_mean": lambda w: w | {"1.running_mean": torch.full((4,), -torch.inf)},
    "negative variance in 4.running_var": lambda w: w | {"4.running_var": -w["4.running_var"]},
    "missing key 0.bias": lambda w: {k: v for k, v in w.items() if k != "0.bias"},
    "unexpected key": lambda w: w | {"=cmd()": torch.zeros(1)},
    "0.bias has shape": lambda w: w | {"0.bias": torch.zeros(5)},
    "0.bias has type": lambda w: w | {"0.bias": w["0.bias"].double()},
    "0.bias is not a dense tensor": lambda w: w | {"0.bias": "text"},
    "not a mapping": lambda w: None,
}


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_upload_is_excluded_logged_and_changes_nothing(reason):
    experiment, kept = tiny_experiment(comm_round=1), []

    def tamper(uploads):
        kept.extend(uploads[1:])
        return [replace(uploads[0], weights=DAMAGE[reason](uploads[0].weights)), *kept]

    with pytest.raises(StopIteration), experiment.serve() as (server, folder):
        play_round(experiment, server, tamper)
        raise StopIteration  # skips the report
    decisions = folder.table("decisions")
    assert decisions.excluded.tolist() == [1, 0, 0, 0, 0, 0]
    assert decisions.reason[0].startswith(f"screened: {reason}")
    expected = torch.stack([upload.weights["0.weight"] for upload in kept]).mean(0)
    torch.testing.assert_close(server.weights["0.weight"], expected)


@pytest.mark.parametrize(
    ("values", "tamper"),
    [
        ({"defense_type": "filterfl"}, lambda uploads: [replace(u, weights={}) for u in uploads]),
        ({"defense_type": "ideal", "enable_attack": True, "attack_malicious_fraction": 1}, list),
    ],
)
def test_a_round_with_nobody_accepted_keeps_the_old_model(values, tamper):
    experiment = tiny_experiment(comm_round=1, **values)
    with experiment.serve() as (server, folder):
        before = server.weights
        play_round(experiment, server, tamper)
    assert same(before, server.weights)
    assert folder.table("decisions").excluded.all()


def test_the_defense_changes_neither_the_sampling_nor_the_attackers():
    def who(**values):
        experiment = tiny_experiment(enable_attack=True, **values)
        with experiment.serve() as (server, folder):
            play_round(experiment, server)
            play_round(experiment, server)
        return folder.table("decisions")[["round", "client", "malicious"]].to_numpy().tolist()

    undefended = who()
    assert who(defense_type="filterfl_paper", filterfl_paper_e2=1) == undefended
    assert who(random_seed=1) != undefended


def test_nothing_secret_can_be_reached_from_a_defense():
    experiment = tiny_experiment(enable_attack=True, defense_type="filterfl")
    seen, stack = set(), [experiment.defense]
    while stack:
        item = stack.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType):
            continue
        seen.add(id(item))
        assert not isinstance(item, Settings | Task | Adversary | Trigger)
        is_function = isinstance(item, types.FunctionType)
        stack += (item.__closure__ or ()) if is_function else gc.get_referents(item)
    assert id(experiment.defense.setup.model) in seen
    assert id(experiment.task.test_images) not in seen


def test_asr_leaves_out_the_target_class_and_broken_outputs_count_for_nothing():
    images, labels = torch.eye(3)[[0, 1, 1, 2]].view(4, 3, 1, 1), torch.tensor([0, 1, 2, 2])
    model = nn.Flatten()
    assert accuracy(model, images, labels) == 75
    assert attack_success(model, images, labels, lambda x: x, 1) == pytest.approx(100 / 3)
    assert attack_success(model, images, labels, lambda x: x * torch.nan, 0) == 0
