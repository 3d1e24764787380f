"""Threads give what one thread gives."""

import pytest
import torch
from torch import nn

from fedml_filterfl import Defense, register_defense
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.core.threads import side_by_side
from fedml_filterfl.core.updates import snapshot
from fedml_filterfl.rounds.client import Assignment
from fedml_filterfl.rounds.client_pool import ClientPool
from tests.defenses.rounds import built_in
from tests.defenses.test_against_attacks import QUICK, QUICK_ATTACKS
from tests.support import first_round, tiny_experiment


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_work_side_by_side_keeps_its_order_and_gets_one_core_each(two_threads):
    cpu = torch.device("cpu")
    found = side_by_side(lambda item: (item, torch.get_num_threads()), range(5), cpu)
    assert found == [(item, 1) for item in range(5)]
    assert torch.get_num_threads() == 2
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda item: 1 / item, range(5), cpu)


def assert_the_team_plays_as_one_worker(experiment):
    adversary, weights = experiment.adversary, snapshot(experiment.task.model)
    state = adversary.state_dict()
    turns = [Assignment(1, c, {}, state if c in adversary.malicious else None) for c in range(10)]
    torch.set_num_threads(1)
    alone = [experiment.worker().play(local, weights, adversary) for local in turns]
    torch.set_num_threads(2)
    together = ClientPool(experiment).play(turns, weights, adversary)
    torch.testing.assert_close(list(map(vars, together)), list(map(vars, alone)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "values",
    [
        *({"attack_type": attack} for attack in built_in(ATTACKS)),
        {"attack_type": "badnets", "defense_type": "flip"},
        {"attack_type": "badnets", "ldp_epsilon": 10, "model_norm": "group"},
    ],
    ids=str,
)
def test_threads_change_no_upload(two_threads, values):
    assert_the_team_plays_as_one_worker(tiny_experiment(**QUICK | QUICK_ATTACKS | values))


def test_a_model_with_dropout_is_still_repeatable(two_threads):
    experiment = tiny_experiment(attack_type="badnets", model="lr")
    experiment.task.model.append(nn.Dropout())
    assert_the_team_plays_as_one_worker(experiment)


def test_a_users_client_code_keeps_its_seeded_global_generator(two_threads, monkeypatch):
    monkeypatch.setattr(DEFENSES, "_entries", DEFENSES.entries())

    @register_defense("noting")
    class Noting(Defense):
        def train_client(self, local, train):
            local.memory["draw"] = torch.rand(3)

    assert_the_team_plays_as_one_worker(
        tiny_experiment(attack_type="badnets", defense_type="noting")
    )


def test_filterfl_decides_alike_on_two_threads(two_threads):
    verdicts = []
    for threads in (1, 2):
        torch.set_num_threads(1)
        experiment = tiny_experiment(defense_type="filterfl")
        round = first_round(experiment)
        torch.set_num_threads(threads)
        verdicts.append([d.score for d in experiment.defense.aggregate(round).decisions])
    assert verdicts[1] == pytest.approx(verdicts[0], abs=0.05)
