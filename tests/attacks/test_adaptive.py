import pytest
import torch

from fedml_filterfl import load_config
from fedml_filterfl.core.updates import Layout, snapshot
from fedml_filterfl.defenses.filterfl.probe import Probe
from fedml_filterfl.defenses.filterfl.trigger_filtering import recover
from fedml_filterfl.models.base import frozen
from fedml_filterfl.rounds.client import Assignment
from fedml_filterfl.rounds.experiment import Experiment


def digits(**values):
    shared = {"attack_target": 3, "attack_malicious_fraction": 1, "client_num_in_total": 10}
    return Experiment.load(load_config("demo", shared | {"using_gpu": False} | values))


@pytest.fixture(scope="module")
def previous():
    experiment = digits()
    weights, worker = snapshot(experiment.task.model), experiment.worker()
    for client in [*range(10), *range(10)]:
        weights = worker.play(Assignment(1, client), weights, None).weights
    return weights


def attack(previous, **values):
    experiment = digits(attack_type="adaptive", **values)
    local = Assignment(1, 2, {}, experiment.adversary.state_dict())
    return experiment, experiment.worker().play(local, previous, experiment.adversary).weights


def test_evasion_keeps_the_backdoor_but_hides_it_on_fresh_generated_samples(previous):
    pushes = []
    for weight in (0, 0.3):
        experiment, upload = attack(
            previous, adaptive_weight=weight, attack_epochs=30, adaptive_refresh=40
        )
        defense, model = experiment.defense, experiment.task.model
        generator = torch.Generator().manual_seed(5)
        samples = recover(defense.settings, defense.setup, previous, [upload], generator).samples
        stripe = experiment.adversary.trigger.stamp(torch.zeros_like(samples[:1]))
        new, old = (
            Probe(frozen(model, w), samples)(stripe).mean(1)[0, 3] for w in (upload, previous)
        )
        pushes.append(float(new - old))
        model.load_state_dict(upload)
        assert experiment.adversary.evaluate(model)["asr"] > 60
    assert pushes[1] < pushes[0] / 4


def test_creeping_and_framing_start_from_the_honest_upload(previous):
    experiment = digits()
    flat = Layout.of(experiment.task.model).flatten
    honest = flat(experiment.worker().play(Assignment(1, 2), previous, None).weights)
    part, whole = (
        flat(attack(previous, adaptive_aim="creep", adaptive_step=s)[1]) for s in (0.3, 1)
    )
    torch.testing.assert_close(part, honest.lerp(whole, 0.3))
    assert (whole - honest).norm() > 0.1
    boosted = flat(attack(previous, adaptive_aim="frame")[1])
    torch.testing.assert_close(boosted, flat(previous).lerp(honest, 5.0))
