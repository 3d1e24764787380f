import math

import pytest
import torch

from fedml_filterfl import InputError
from fedml_filterfl.defenses.filterfl import cgan
from fedml_filterfl.defenses.filterfl.knowledge_extraction import knowledge_loss
from fedml_filterfl.defenses.filterfl.paper import judge, superimpose, trigger_loss
from tests.support import first_round, tiny_config, tiny_experiment


def test_equation_2_by_hand():
    before = torch.tensor([[0.2, 0.3, 0.5], [1 / 3, 1 / 3, 1 / 3]])
    after = torch.tensor([[0.1, 0.6, 0.3], [0.0, 0.0, 1.0]])
    # The squared deviations of the first row sum to 0.38 − 1/3 = 7/150; the second is ideal.
    expected = [0.75 * math.sqrt(7 / 300) + 0.25 * 0.4, 0]
    loss = knowledge_loss(before, after, torch.tensor([1, 2]), 0.75)
    assert loss.tolist() == pytest.approx(expected, abs=1e-6)


def test_equation_3_by_hand():
    samples = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1, 1)
    triggers = torch.tensor([10.0, 20.0]).view(2, 1, 1, 1)
    images = superimpose(samples, triggers, torch.tensor([2, 0]))
    assert images.flatten(1).tolist() == [[11, 12, -7], [-19, 22, 23]]


def test_equation_4_by_hand():
    before = torch.tensor([[[1, 0, 0], [1 / 3, 1 / 3, 1 / 3], [0.5, 0.5, 0]]])
    after = torch.tensor([[[0.1, 0.8, 0.1], [0.7, 0.1, 0.2], [0.2, 0.6, 0.2]]])
    deviations = math.sqrt(1 / 3) + 0 + math.sqrt(1 / 12)
    expected = 0.5 * deviations / 3 + 0.3 * (0.2 + 0.4) / 2 + 0.2 * 0.1
    assert float(trigger_loss(before, after, torch.tensor([1]), 0.5, 0.3)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("rows", "rho", "excluded"),
    [
        ([[0.4, 0.6], [0.25, 0.75]], 0.5, True),
        ([[0.4, 0.6], [0.25, 0.75]], 0.75, False),  # the test is strict
        ([[0.4, 0.6], [0.6, 0.4]], 0.3, False),  # over ρ, but not the top class
        ([[math.nan, math.nan], [0.6, 0.4]], 0.5, True),
    ],
)
def test_line_32_of_algorithm_1(rows, rho, excluded):
    assert judge(torch.tensor(rows), rho).excluded is excluded


def verdict(**settings):
    values = {f"filterfl_paper_{key}": value for key, value in settings.items()}
    experiment = tiny_experiment(defense_type="filterfl_paper", **values)
    return experiment.defense.aggregate(first_round(experiment))


@pytest.mark.parametrize(("rounds", "skipped"), [(0, True), (1, False), (None, False)])
def test_without_step_2_the_samples_stand_in_for_the_triggers(rounds, skipped):
    pictures = verdict(step2_rounds=rounds).pictures
    samples, triggers = (
        pictures[title][0] for title in ("Generated samples", "Recovered triggers")
    )
    assert torch.equal(samples, triggers) is skipped


def test_working_in_chunks_of_classes_changes_nothing(monkeypatch):
    whole = verdict(e1=2, e2=2).pictures["Recovered triggers"][0]
    monkeypatch.setattr(cgan, "classes_per_pass", lambda *_: 1)
    chunked = verdict(e1=2, e2=2).pictures["Recovered triggers"][0]
    torch.testing.assert_close(chunked, whole, atol=2e-3, rtol=0)


def test_the_generator_lowers_its_loss():
    setup = tiny_experiment().defense.setup

    def loss(images, classes):
        return (images - classes.view(-1, 1, 1, 1) / 5).square().mean((1, 2, 3))

    images = cgan.generate(setup, loss, torch.Generator().manual_seed(0), steps=30, rate=3e-3)
    torch.testing.assert_close(images.mean((1, 2, 3)), torch.arange(4) / 5, atol=0.05, rtol=0)


def test_weights_of_equation_4_over_1_are_refused():
    with pytest.raises(InputError, match="at most 1"):
        tiny_config(defense_type="filterfl_paper", filterfl_paper_lambda1=0.9)
