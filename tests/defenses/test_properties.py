"""What every registered defense must do, on real uploads of a BatchNorm model."""

import copy
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load

from fedml_filterfl.core import seeds
from fedml_filterfl.core.registry import DEFENSES
from fedml_filterfl.core.screening import find_fault
from fedml_filterfl.core.updates import Layout, snapshot
from fedml_filterfl.defenses.base import Round
from fedml_filterfl.defenses.common.build import build_defense
from fedml_filterfl.rounds.client import Assignment, Worker
from fedml_filterfl.runs.recorder import to_safetensors
from tests.defenses.rounds import SMALL_BUDGETS, built_in, excluded, scores
from tests.support import tiny_config, tiny_experiment

NAMES = [name for name in built_in(DEFENSES) if name != "ideal"]
CHAINS = ["flip, norm_diff_clipping, indicator, 3sigma, foolsgold"]
BASELINES = [name for name in NAMES if not name.startswith("filterfl")]
QUIET = {"weak_dp_stddev": 0, "flame_noise": 0, "crfl_bound": 1000}


@cache
def honest_round():
    experiment = tiny_experiment(partition_method="homo")
    task, worker = experiment.task, experiment.worker()
    previous = snapshot(task.model)
    uploads = [worker.play(Assignment(1, client), previous, None).weights for client in range(6)]
    return task, Round(1, previous, uploads, range(6), [1] * 6, Layout.of(task.model), None)


def build(name, **values):
    config = tiny_config(defense_type=name, **SMALL_BUDGETS | values)
    return build_defense(config, honest_round()[0], torch.device("cpu"))


def judge(defense, **changes):
    round = replace(honest_round()[1], generator=seeds.generator(0, "test"), **changes)
    round = replace(round, shares=[1] * len(round.uploads))
    with seeds.global_randomness(round.generator):
        defense.before_broadcast(round.previous, round.number, round.generator)
        verdict = defense.aggregate(round)
    assert find_fault(verdict.weights, round.previous) is None
    assert len(verdict.decisions) == len(round.uploads)
    assert all(score is None or abs(score) < float("inf") for score in scores(verdict))
    return verdict


def two_rounds(name, order, ids):
    defense, uploads = build(name), honest_round()[1].uploads
    first = judge(defense, uploads=uploads, clients=ids)
    return judge(
        defense,
        number=2,
        previous=first.weights,
        uploads=[uploads[slot - 1] for slot in order],
        clients=[ids[slot] for slot in order],
    )


@pytest.mark.parametrize("name", NAMES + CHAINS)
def test_order_and_ids_do_not_matter(name):
    order = [3, 0, 5, 1, 4, 2]
    plain = two_rounds(name, range(6), list(range(6)))
    shuffled = two_rounds(name, order, [907, 15, 3, 88, 41, 0])
    torch.testing.assert_close(shuffled.weights, plain.weights, atol=1e-5, rtol=1e-4)
    assert sorted(order[slot] for slot in excluded(shuffled)) == excluded(plain)
    if name in BASELINES:
        expected = [scores(plain)[slot] or 0 for slot in order]
        assert [score or 0 for score in scores(shuffled)] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", NAMES + CHAINS)
@pytest.mark.parametrize("count", [1, 2, 6])
def test_identical_uploads_or_just_one(name, count):
    _, round = honest_round()
    upload = round.uploads[0]
    verdict = judge(build(name, **QUIET), uploads=[upload] * count, clients=range(count))
    if name.endswith("foolsgold") and count > 1:
        assert len(excluded(verdict)) == count
    elif name in BASELINES and name not in ("fltrust", "fedredefense", "indicator"):
        floats = round.layout.parameters + round.layout.buffers
        torch.testing.assert_close(
            [verdict.weights[n] for n in floats], [upload[n] for n in floats]
        )
    elif len(excluded(verdict)) == count:
        torch.testing.assert_close(verdict.weights, round.previous)


@pytest.mark.parametrize("name", NAMES + CHAINS)
def test_zero_updates_keep_the_model(name):
    previous = honest_round()[1].previous
    verdict = judge(build(name, **QUIET), uploads=[dict(previous) for _ in range(6)])
    torch.testing.assert_close(verdict.weights, previous)


@pytest.mark.parametrize("name", NAMES + CHAINS)
def test_inputs_stay_unchanged_and_buffers_are_only_averaged(name):
    _, round = honest_round()
    before = copy.deepcopy([round.previous, round.uploads])
    weights = judge(build(name)).weights
    torch.testing.assert_close([round.previous, round.uploads], before, atol=0, rtol=0)
    for key, value in weights.items():
        if key in round.layout.buffers and name in BASELINES:
            known = torch.stack([model[key] for model in (round.previous, *round.uploads)])
            assert (known.amin(0) - 1e-6 <= value).all() and (value <= known.amax(0) + 1e-6).all()
        elif not value.is_floating_point():
            assert value == round.previous[key]


# DeepSight runs each upload with its own statistics, as a deployed model would.
@pytest.mark.parametrize("name", [name for name in BASELINES if name != "deepsight"])
def test_buffers_do_not_sway_scores_or_parameters(name):
    _, round = honest_round()
    odd = round.uploads[0] | {key: round.uploads[0][key] + 50 for key in round.layout.buffers}
    plain, swayed = judge(build(name)), judge(build(name), uploads=[odd, *round.uploads[1:]])
    assert swayed.decisions == plain.decisions
    assert torch.equal(round.layout.flatten(swayed.weights), round.layout.flatten(plain.weights))


@pytest.mark.parametrize("name", BASELINES)
def test_a_huge_upload_gives_a_finite_model(name):
    _, round = honest_round()
    huge = round.uploads[0] | {key: 1e30 * round.uploads[0][key] for key in round.layout.parameters}
    judge(build(name), uploads=[huge, *round.uploads[1:]])


@pytest.mark.parametrize("name", [*NAMES, "norm_diff_clipping, filterfl, flame"])
def test_the_recorded_weights_give_the_step(name):
    _, round = honest_round()
    verdict = judge(build(name, **QUIET, rlr_threshold=0, rlr_rate=0.5, cclip_radius=0.01))
    weights = [decision.weight for decision in verdict.decisions]
    if name in ("median", "trimmed_mean", "slsgd"):
        assert weights == [None] * 6
    else:
        step = round.layout.flatten(verdict.weights) - round.layout.flatten(round.previous)
        torch.testing.assert_close(torch.tensor(weights).float() @ round.updates, step)


def train(name, rounds, interrupt):
    """Play rounds, and with ``interrupt`` pass all state through a file's format after each."""
    task, template = honest_round()
    defense, weights, memories, decisions = build(name), template.previous, {}, []
    for number in range(1, rounds + 1):
        generator = seeds.generator(0, "test", number)
        with seeds.global_randomness(generator):
            weights = defense.before_broadcast(weights, number, generator)
            worker = Worker(tiny_config().settings, task, defense)
            clients = [(number + slot) % 5 for slot in range(4)]
            turns = [Assignment(number, client, memories.get(client, {})) for client in clients]
            uploads = [worker.play(local, weights, None) for local in turns]
            memories |= {upload.client: upload.memory for upload in uploads}
            models = [upload.weights for upload in uploads]
            verdict = defense.aggregate(
                Round(number, weights, models, clients, [1] * 4, template.layout, generator)
            )
        weights = verdict.weights
        decisions += verdict.decisions
        if interrupt:
            saved, defense = to_safetensors(defense.state_dict()), build(name)
            defense.load_state_dict(load(saved))
            memories = {client: load(to_safetensors(kept)) for client, kept in memories.items()}
    return weights, decisions, defense.cautions()


@pytest.mark.parametrize("name", NAMES + CHAINS)
def test_a_restored_defense_continues_exactly(name):
    (weights, *facts), (resumed, *resumed_facts) = train(name, 4, False), train(name, 4, True)
    torch.testing.assert_close(resumed, weights, atol=0, rtol=0)
    assert resumed_facts == facts
