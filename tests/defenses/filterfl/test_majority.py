"""How FilterFL holds against a majority, and against framing."""

import pytest
import torch

from fedml_filterfl import load_config
from fedml_filterfl.core.serialisation import pack, unpack
from fedml_filterfl.core.updates import Layout, snapshot, weighted_mean
from fedml_filterfl.defenses.base import Round
from fedml_filterfl.defenses.filterfl.defense import FilterFL
from fedml_filterfl.rounds.client import Assignment
from fedml_filterfl.rounds.experiment import Experiment


@pytest.fixture(scope="module")
def digits():
    """A trained model on digits, and ten honest and ten poisoned uploads from it."""
    values = {"attack_target": 3, "attack_malicious_fraction": 1, "client_num_in_total": 10}
    experiment = Experiment.load(load_config("demo", values | {"using_gpu": False}))
    worker, adversary = experiment.worker(), experiment.adversary
    previous = snapshot(experiment.task.model)
    for client in [*range(10), *range(10)]:
        previous = worker.play(Assignment(1, client), previous, None).weights
    honest, poisoned = (
        [worker.play(Assignment(1, c, {}, state), previous, adversary).weights for c in range(10)]
        for state in (None, adversary.state_dict())
    )
    layout, generator = Layout.of(experiment.task.model), torch.Generator()

    def judge(uploads, state=None, number=1, clients=range(10)):
        defense = FilterFL(FilterFL.Settings(), experiment.defense.setup)
        if state:
            defense.load_state_dict(unpack(pack(state))[0])
        round = Round(
            number, previous, uploads, clients, [1] * 10, layout, generator.manual_seed(number)
        )
        return defense.aggregate(round), defense.state_dict()

    return previous, honest, poisoned, judge


def test_eight_attackers_of_ten_are_caught_and_then_ten_of_ten(digits):
    previous, honest, poisoned, judge = digits
    verdict, state = judge(honest[:2] + poisoned[2:])
    assert [decision.excluded for decision in verdict.decisions] == [False] * 2 + [True] * 8
    torch.testing.assert_close(verdict.weights, weighted_mean([previous, *honest[:2]], [4, 1, 1]))
    assert {decision.suspect for decision in verdict.decisions[2:]} == {3}

    verdict, _ = judge(poisoned, state, 2, range(10, 20))  # ten strangers, and none is honest
    assert sum(decision.excluded for decision in verdict.decisions) >= 9


def test_a_first_round_of_attackers_alone_counts_little_and_is_no_reference(digits):
    _, honest, poisoned, judge = digits
    verdict, state = judge(poisoned)
    assert sum(decision.weight for decision in verdict.decisions) < 0.11
    assert all(decision.reason for decision in verdict.decisions)

    verdict, _ = judge(honest, state, 2)
    assert sum(decision.weight for decision in verdict.decisions) == pytest.approx(1)
    assert not any(decision.excluded for decision in verdict.decisions)


@pytest.mark.parametrize("boost", [0, 1e-3, 5])
def test_shrunken_or_boosted_uploads_get_no_honest_one_rejected(digits, boost):
    previous, honest, _, judge = digits
    framing = [weighted_mean([previous, upload], [1 - boost, boost]) for upload in honest[:3]]
    verdict, _ = judge(framing + honest[3:])
    assert not any(decision.excluded for decision in verdict.decisions[3:])


def test_a_boosted_upload_is_excluded_for_its_length(digits):
    previous, honest, _, judge = digits
    verdict, _ = judge([weighted_mean([previous, honest[0]], [-99, 100]), *honest[1:]])
    assert [decision.reason[:6] for decision in verdict.decisions] == ["length"] + [""] * 9
