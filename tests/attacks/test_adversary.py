"""Choosing parts and defaults, the schedules, and whole rounds of every attack."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load

from fedml_filterfl import InputError
from fedml_filterfl.attacks.adversary.coalition import Adversary
from fedml_filterfl.attacks.rules.neurotoxin import Neurotoxin
from fedml_filterfl.attacks.triggers.blended import Blended
from fedml_filterfl.commands.catalogue import catalogue
from fedml_filterfl.runs.recorder import to_safetensors
from fedml_filterfl.settings.config import check_config
from fedml_filterfl.settings.files import flatten
from tests.attacks.attackers import attack, figures, play, same, trained
from tests.support import play_round, tiny_config

BACKDOORS = [
    "a3fl",
    "badnets",
    "blended",
    "chameleon",
    "clean_label",
    "constrain_and_scale",
    "dba",
    "f3ba",
    "iba",
    "model_replacement",
    "neurotoxin",
    "pgd",
    "reflect",
]


def finish(experiment):
    with experiment.serve() as (server, folder):
        while not server.finished:
            play_round(experiment, server)
    summary = json.loads((folder.path / "summary.json").read_text())
    return summary, folder.table("metrics"), folder.table("decisions")


@pytest.mark.parametrize("name", BACKDOORS)
def test_each_attack_implants_a_backdoor(name):
    experiment = attack(name, attack_malicious_fraction=0.5, comm_round=5)
    before = figures(experiment, trained())["asr"]
    weights = play(experiment, range(1, 6))
    model, task = experiment.worker().model, experiment.task
    model.load_state_dict(weights)
    assert (model.eval()(task.test_images).argmax(1) == task.test_labels).float().mean() > 0.9
    assert figures(experiment, weights)["asr"] > before + 50


@pytest.mark.parametrize("name", ["a3fl", "f3ba", "iba", "model_replacement"])
def test_state_that_is_saved_and_sent_gives_the_same_run(name):
    def build():
        budget = {"a3fl_passes": 2, "iba_first_passes": 1, "iba_passes": 1, "attack_epochs": 1}
        return attack(name, comm_round=3, **budget)

    whole, first, second, memories = build(), build(), build(), {}
    expected = play(whole, [1, 2, 3])
    halfway = play(first, [1, 2], memories=memories, remote=build())
    second.adversary.load_state_dict(load(to_safetensors(first.adversary.state_dict())))
    assert same(play(second, [3], halfway, memories, remote=build()), expected)
    assert same(second.adversary.state_dict(), whole.adversary.state_dict())


@pytest.mark.parametrize(
    "values",
    [
        {"attack_type": "blended", "attack_training": "Neurotoxin"},
        {"attack_type": "neurotoxin", "attack_trigger": "blended"},
    ],
)
def test_parts_combine_from_either_side(values):
    experiment = attack(None, blended_alpha=0.2, **values)
    [trigger] = experiment.adversary.trigger.members
    assert isinstance(trigger, Blended) and trigger.settings.alpha == 0.2
    assert isinstance(experiment.adversary.rule, Neurotoxin)


def test_own_defaults_are_recorded_and_listed_and_yield_to_the_user():
    config = tiny_config(attack_type="model_replacement", comm_round=100, attack_epochs=3)
    recorded = flatten(config.document())
    keys = ("attack_schedule", "attack_scale", "attack_start_round", "attack_epochs")
    assert [recorded[key] for key in keys] == ["single", "auto", 91, 3]
    assert check_config(recorded) == config
    [entry] = [entry for entry in catalogue()["attacks"] if entry.name == "model_replacement"]
    assert ("attack_schedule", "single") in [setting[:2] for setting in entry.settings]
    plain = tiny_config(attack_type="badnets").settings
    assert (plain.attack_poison_rate, plain.attack_epochs, plain.attack_scale) == (0.3, 6, 1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"attack_trigger": "dba"}, "'badnets' has its own trigger"),
        ({"attack_type": "pgd", "attack_training": "neurotoxin"}, "its own training rule"),
        ({"attack_type": "pgd", "attack_trigger": "f3ba"}, "no trigger that combines. Valid: a3fl"),
        ({"attack_training": "blended"}, "no training rule that combines"),
        ({"attack_type": "dlg"}, "'dlg' is not supported"),
        ({"attack_malicious_fraction": 0}, "is nobody"),
        ({"attack_start_round": 3}, "after the last round"),
        ({"attack_start_round": 2, "attack_stop_round": 1}, "after attack_stop_round"),
        ({"attack_type": "dba", "attack_schedule": "single"}, "the 4 shots"),
        ({"attack_type": "dba"}, "4 pieces, but only 3"),
        ({"attack_per_round": 4}, "there are 3 attackers"),
        ({"attack_per_round": 1, "attack_schedule": "single"}, "a shot is one upload"),
        ({"attack_target": [1, 4]}, "classes are 0 to 3"),
        ({"attack_target": [1, 1]}, "names a class twice"),
        ({"attack_target": True}, "must be a number"),
        ({"attack_type": "f3ba", "attack_target": [1, 2]}, "one attack_target"),
        ({"attack_type": "pgd", "pgd_norm": "linf"}, "needs a pgd_radius"),
        ({"attack_type": "label_flipping", "target_class_list": [1]}, "equally long"),
        ({"attack_type": "label_flipping", "target_class_list": [1, 9]}, "names class 9"),
        ({"attack_type": "label_flipping", "ratio_of_poisoned_client": 0.5}, "keep one"),
    ],
)
def test_a_config_that_cannot_attack_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        attack("badnets", **values)


def test_a_key_of_another_attack_gets_a_notice():
    assert tiny_config(attack_type="dba", badnets_pattern=2).notices == (
        "badnets_pattern has no effect: the attack is dba",
    )
    assert not tiny_config(attack_type="pgd", badnets_pattern=2).notices


def test_a_misspelt_default_is_refused(monkeypatch):
    monkeypatch.setattr(Blended, "defaults", {"attack_epoch": 3})
    with pytest.raises(InputError, match="'attack_epoch'"):
        tiny_config(attack_type="blended")


def test_a_test_set_of_the_target_class_alone_is_refused():
    experiment = attack("badnets")
    task = replace(experiment.task, test_labels=torch.ones_like(experiment.task.test_labels))
    with pytest.raises(InputError, match="ASR cannot be measured"):
        Adversary(experiment.config, task)


def test_an_attacker_with_nothing_to_poison_is_honest():
    values = {"partition_method": "hetero", "partition_alpha": 0.1, "attack_pool_data": False}
    experiment = attack("clean_label", attack_malicious_fraction=1, **values)
    owns = [bool((data.tensors()[1] == 1).any()) for data in experiment.task.clients]
    assert [experiment.adversary.poisons(1, client) for client in range(10)] == owns
    assert not all(owns) and "trained honestly" in " ".join(experiment.adversary.cautions())
    empty = [experiment.task.clients[owns.index(False)]] * 10
    with pytest.raises(InputError, match="none of the 10 malicious clients"):
        Adversary(experiment.config, replace(experiment.task, clients=empty))


def test_a_window_with_forced_attackers_and_two_targets():
    window = {"attack_start_round": 2, "attack_stop_round": 3, "attack_per_round": 2}
    summary, metrics, decisions = finish(
        attack("badnets", comm_round=4, attack_target="2, 0", **window)
    )
    assert decisions.groupby("round").malicious.sum().tolist() == [0, 2, 2, 0]
    assert decisions.groupby("round").client.nunique().tolist() == [6] * 4
    assert metrics.asr.tolist() == pytest.approx((metrics.asr_2 + metrics.asr_0) / 2, abs=1e-3)
    assert {"asr_2", "asr_0"} <= summary.keys()
    assert all("still moving" in caution for caution in summary["cautions"])


def test_dbas_shots_are_forced_one_for_each_piece_and_tested_at_once():
    values = {"attack_schedule": "single", "attack_start_round": 2, "dba_pieces": 2}
    experiment = attack(
        "dba", comm_round=5, frequency_of_the_test=9, client_num_per_round=2, **values
    )
    summary, metrics, decisions = finish(experiment)
    shots = decisions[decisions.malicious == 1]
    assert shots["round"].tolist() == summary["shot_rounds"] == [2, 3]
    assert [summary["malicious_clients"].index(client) % 2 for client in shots.client] == [0, 1]
    assert decisions.groupby("round").client.nunique().tolist() == [2] * 5
    assert metrics["round"].tolist() == [2, 3, 5]
    assert [summary["asr_after_shot"], summary["ma_after_shot"]] == [metrics.asr[1], metrics.ma[1]]


def test_a_shot_replaces_one_sampled_client_at_most():
    adversary = attack("model_replacement", comm_round=1).adversary
    [shooter] = [client for client in range(10) if adversary.poisons(1, client)]
    others = [client for client in range(10) if client != shooter]
    assert adversary.enlist(1, [*others[:5], shooter]) == sorted([*others[:5], shooter])
    assert set(adversary.enlist(1, others[:6])) - set(others[:6]) == {shooter}


def test_fedmls_attacks_take_fedmls_keys_and_report_no_asr():
    summary, _, decisions = finish(attack("byzantine", byzantine_client_num=1, attack_target=7))
    assert decisions.groupby("round").malicious.sum().tolist() == [1, 1]
    assert summary["asr"] is None
    keys = {"poison_start_round_id": 1, "poison_end_round_id": 2, "ratio_of_poisoned_client": 0.4}
    settings = check_config({"attack_type": "label_flipping", "epochs": 3} | keys).settings
    assert (settings.attack_start_round, settings.attack_stop_round) == (2, 3)
    assert (settings.attack_malicious_fraction, settings.attack_epochs) == (0.4, 3)
