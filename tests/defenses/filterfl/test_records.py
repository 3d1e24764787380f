"""What FilterFL remembers, and how it holds against a majority and against framing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedml_filterfl import load_config
from fedml_filterfl.core.serialisation import pack, unpack
from fedml_filterfl.core.updates import Layout, snapshot, weighted_mean
from fedml_filterfl.defenses.base import Round
from fedml_filterfl.defenses.filterfl import records
from fedml_filterfl.defenses.filterfl.defense import FilterFL
from fedml_filterfl.defenses.filterfl.records import Strikes, Suspects
from fedml_filterfl.rounds.client import Assignment
from fedml_filterfl.rounds.experiment import Experiment


@given(
    st.lists(st.tuples(st.integers(0, 5), st.floats(0, 50, width=32)), min_size=1),
    st.integers(0, 12),
)
def test_the_best_triggers_are_kept_and_no_class_crowds_out_the_others(found, count):
    classes, scores = map(torch.tensor, zip(*found, strict=True))
    new = Suspects(scores.view(-1, 1, 1, 1), classes, scores, classes, scores)
    kept = Suspects.none((1, 1, 1)).joined(new, 2, count)
    by_class = [sorted(s for c, s in found if c == own and s > 2)[-3:] for own in range(6)]
    best = sorted((score for part in by_class for score in part), reverse=True)[:count]
    assert kept.priority.tolist() == kept.triggers.flatten().tolist() == best


def test_strikes_forgive_a_narrow_alarm_and_wear_off():
    strikes, barred = Strikes(), []
    for multiple in (1.4, 0.3, 4, 0.4, 0.4, 0.4):
        strikes.add(7, multiple)
        barred.append(Strikes(strikes.state_dict()).bars(7))
    assert barred == [False, False, True, True, True, False]


def test_strikes_are_bounded_when_clients_never_come_back():
    strikes = Strikes()
    for client in range(records.MOST_CLIENTS + 5):
        strikes.add(client, 9)
    assert len(strikes.state_dict()["clients"]) == records.MOST_CLIENTS
    assert (strikes.bars(4), strikes.bars(5)) == (False, True)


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


def test_eight_attackers_of_ten_are_caught_and_the_step_is_shortened(digits):
    previous, honest, poisoned, judge = digits
    verdict, state = judge(honest[:2] + poisoned[2:])
    assert [decision.excluded for decision in verdict.decisions] == [False] * 2 + [True] * 8
    torch.testing.assert_close(verdict.weights, weighted_mean([previous, *honest[:2]], [3, 1, 1]))

    verdict, _ = judge(poisoned, state, 2, range(10, 20))  # ten strangers, and none is honest
    assert sum(decision.excluded for decision in verdict.decisions) >= 9


@pytest.mark.parametrize("boost", [0, 1e-3, 5])
def test_shrunken_or_boosted_uploads_get_no_honest_one_rejected(digits, boost):
    previous, honest, _, judge = digits
    framing = [weighted_mean([previous, upload], [1 - boost, boost]) for upload in honest[:3]]
    verdict, _ = judge(framing + honest[3:])
    assert not any(decision.excluded for decision in verdict.decisions[3:])
