"""FilterFL as its authors' code runs it, and how it alone comes to know the target."""

import copy
import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedml_filterfl import InputError
from fedml_filterfl.core import seeds
from fedml_filterfl.defenses.common.build import build_defense
from fedml_filterfl.defenses.filterfl import released
from fedml_filterfl.learning.task import load_task
from fedml_filterfl.models.base import denormalise, take_pixels
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.runs.identity import Identity
from fedml_filterfl.runs.replayable import load_replay
from fedml_filterfl.studies.replay import replay
from fedml_filterfl.studies.results import Result, group_results
from tests.defenses.rounds import SMALL_BUDGETS, defense, excluded, model_round, noise, scores
from tests.support import first_round, play_round, tiny_config, tiny_experiment

NAME, CPU = "filterfl_released", torch.device("cpu")
SMALL = {"e1": 1, "samples": 4, "width": 4}


def config(**values):
    return tiny_config(**SMALL_BUDGETS | {"defense_type": NAME} | values)


@cache
def tiny():
    experiment = tiny_experiment()
    return experiment.task, first_round(experiment)


def build(**values):
    return build_defense(config(**values), tiny()[0], CPU)


def verdict(seed=0, **values):
    round = replace(tiny()[1], generator=torch.Generator().manual_seed(seed))
    return build(**values).aggregate(round)


@pytest.mark.parametrize(
    ("number", "out", "step"),
    [
        (500, [0], [0.2125, 0.2375, 0.3]),
        (501, [0, 1], [0.1375, 0.125, 0.2375]),
        (1001, [0, 1], [0.1375, 0.125, 0.2375]),
    ],
)
def test_a_round_by_hand(number, out, step):
    """Each upload gives one answer to every image, so the triggers do not matter.

    ρ is 0.5, 0.4 and 0.3 in these rounds. The third upload's 0.35 is never its top class.
    """
    answers = torch.tensor(
        [[0.2, 0.7, 0.1], [0.3, 0.45, 0.25], [0.05, 0.35, 0.6], [0.5, 0.15, 0.35]]
    )
    model = take_pixels(nn.Sequential(nn.Flatten(), nn.Linear(2, 3), Log()), [0.5], [0.25])
    model.load_state_dict({"1.weight": torch.zeros(3, 2), "1.bias": torch.zeros(3)})
    uploads = [{"1.weight": torch.zeros(3, 2), "1.bias": row} for row in answers]
    guard = defense(NAME, setup={"model": model, "classes": 3, "targets": (1,)}, **SMALL)
    result = guard.aggregate(model_round(model, uploads, number=number))
    assert scores(result) == pytest.approx([0.7, 0.45, 0.35, 0.15])
    assert excluded(result) == out
    assert [d.weight for d in result.decisions] == [0 if i in out else 0.25 for i in range(4)]
    assert result.weights["1.bias"].tolist() == pytest.approx(step)  # the accepted sum, over 4


class Log(nn.Module):
    def forward(self, probabilities):
        return probabilities.clamp(min=1e-9).log()


def test_the_loss_of_a_trigger_by_hand():
    """An image is one pixel x. Class 0 gets x before and x², after; StD is |2x − 1| / √2."""

    def answer(power):
        return lambda images: torch.cat([x := images.flatten(1) ** power, 1 - x], 1)

    samples = {0: torch.full((1, 1, 1, 1), 0.9), 1: torch.full((1, 1, 1, 1), 0.4)}
    terms = released.trigger_terms(answer(1), answer(2), samples, 0)
    added = 0.75 * 0.2 / math.sqrt(2) + 0.25 * (1 - 0.36)  # x = 0.4 + 0.2
    subtracted = 0.75 * 0.4 / math.sqrt(2) + 0.25 * 0.49  # x = 0.9 − 0.2
    found = [float(term(torch.full((1, 1, 1, 1), 0.2))) for term in terms]
    assert found == pytest.approx([added, subtracted, 0.25 * 0.2])


def test_many_classes_are_split_and_weigh_the_same(monkeypatch):
    samples, triggers = dict(enumerate(noise(12, 2, 3, 2, 2))), noise(2, 1, 2, 2, seed=1)
    networks = [lambda images: images.flatten(1).softmax(1)] * 2
    split = released.trigger_terms(*networks, samples, 5)
    monkeypatch.setattr(released, "CLASSES_PER_BATCH", 11)
    whole = released.trigger_terms(*networks, samples, 5)
    assert (len(split), len(whole)) == (4, 3)
    torch.testing.assert_close(*(sum(term(triggers) for term in terms) for terms in (split, whole)))


def test_answers_are_averaged_and_any_target_can_exclude():
    answers = {0: [[0.45, 0.5, 0.05]], 2: [[0.1, 0.0, 0.9], [0.5, 0.5, 0.0], [0.3, 0.4, 0.3]]}
    answers = {target: torch.tensor(rows) for target, rows in answers.items()}
    decision = released.judge(answers, 0.39)
    assert (decision.excluded, decision.suspect) == (True, 2)
    assert decision.score == pytest.approx(0.45)
    assert not released.judge(answers, 0.41).excluded
    assert released.judge({0: torch.tensor([[math.nan, 0.0]])}, 0.5).excluded


def test_the_last_threshold_stays():
    assert [build().rho(number) for number in (1, 1500, 1501, 9000)] == [0.5, 0.3, 0.2, 0.2]
    assert build(filterfl_released_rho=0.7).rho(600) == 0.7


def test_the_doubling_convolution_is_upsampling_and_a_convolution():
    layer, images = released.DoublingConvolution(3, 5), noise(2, 3, 4, 7)
    plain = F.conv2d(F.interpolate(images, scale_factor=2), layer.weight, layer.bias, padding=1)
    torch.testing.assert_close(layer(images), plain)


def test_the_generator_learns_and_a_restart_keeps_its_linear_layer():
    settings = released.FilterFLReleased.Settings(**SMALL, generator_rate=0.02)
    generator = released.ImageGenerator((2, 5, 7), settings, CPU, torch.Generator().manual_seed(0))
    images = generator.generate([lambda images: (images - 0.6).square().mean()], 30)
    assert images.shape == (4, 2, 5, 7) and float(images.mean()) == pytest.approx(0.6, abs=0.1)
    trained = copy.deepcopy(generator.network.state_dict())
    generator.generate([], 0)
    kept = [n for n, t in generator.network.state_dict().items() if torch.equal(t, trained[n])]
    assert kept == ["0.weight", "0.bias", "3.bias", "6.bias", "9.bias"]


def test_it_probes_in_training_mode_and_changes_no_upload():
    task, round = tiny()
    upload, model = copy.deepcopy(round.uploads[0]), copy.deepcopy(task.model)
    model.load_state_dict(upload)
    images = noise(8, *task.shape)
    found = build().network(upload)(images)
    torch.testing.assert_close(upload, round.uploads[0], atol=0, rtol=0)
    assert not torch.allclose(found, model.eval()(denormalise(model, images)).softmax(1), atol=1e-3)
    torch.testing.assert_close(found, model.train()(denormalise(model, images)).softmax(1))


def test_only_the_rounds_generator_is_drawn_from():
    first = verdict()
    with seeds.global_randomness(torch.Generator().manual_seed(5)):
        state = seeds.global_state()
        assert verdict().decisions == first.decisions
        assert seeds.global_state() == state
    assert scores(verdict(seed=1)) != scores(first)


def test_each_target_gets_a_trigger():
    images, classes = verdict(attack_target=[3, 0]).pictures["Recovered triggers"]
    assert classes.tolist() == [0, 3] and not torch.equal(*images)


def test_an_upload_that_overflows_does_not_take_the_others_with_it():
    round = tiny()[1]
    huge = round.uploads[0] | {n: 1e30 * round.uploads[0][n] for n in round.layout.parameters}
    round = replace(round, uploads=[huge, *round.uploads[1:]], generator=torch.Generator())
    assert excluded(build().aggregate(round)) == [0]


def test_in_a_chain_it_alone_is_told_the_target_and_says_so():
    chain = build(defense_type=f"{NAME}, norm_diff_clipping, median", attack_target=[2, 0])
    assert [link.setup.targets for link in chain.links.values()] == [(2, 0), (), ()]
    assert chain.setup.targets == ()
    told, budget = chain.cautions()
    assert "is told the attacker's target" in told and "e1 is 1, not 10" in budget


def test_a_target_that_is_no_class_is_refused_with_no_attack_too():
    with pytest.raises(InputError, match="which is 4, but the classes are 0 to 3"):
        build(attack_target=4)


@pytest.mark.parametrize("attack", ["badnets", "none"])
def test_the_target_keeps_runs_apart_unless_it_is_pooled(attack):
    configs = [config(attack_type=attack, attack_target=n, random_seed=n) for n in (1, 2)]
    configs.append(config(attack_type="badnets", defense_type="none"))
    results = [Result(None, Identity.of(own, {})) for own in configs]
    assert len(group_results(results)) == 3
    assert len(group_results(results, ["attack_target"])) == 2


@pytest.mark.parametrize("attack", ["badnets", "none"])
def test_a_replay_is_told_the_recorded_target(attack, monkeypatch):
    monkeypatch.setattr("fedml_filterfl.runs.report.render_report", lambda *_: "")
    own = config(attack_type=attack, attack_target=2, comm_round=1, record_uploads=True)
    experiment = Experiment.build(own, load_task(own.settings))
    with experiment.serve() as (server, source):
        play_round(experiment, server)
    again = replay(load_replay(source.path, {}), source)
    assert again.table("decisions").equals(source.table("decisions"))
    for folder in (source, again):
        assert "is told the attacker's target" in " ".join(folder.summary()["cautions"])
