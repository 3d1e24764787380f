from dataclasses import replace

import pytest
import torch

from fedml_filterfl import Filter, InputError, load_config, run
from fedml_filterfl.core.serialisation import pack, unpack
from fedml_filterfl.defenses.filterfl.settings import FilterSettings
from fedml_filterfl.models.base import frozen
from tests.support import first_round, tiny_config, tiny_experiment


def test_a_frozen_network_equals_the_loaded_model_and_leaves_it_alone():
    experiment = tiny_experiment()
    model, round = experiment.task.model, first_round(experiment)
    images = torch.rand(3, *experiment.task.shape)
    logits = frozen(model, {k: t.contiguous() for k, t in round.uploads[0].items()})(images)
    torch.testing.assert_close(model.state_dict(), round.previous, rtol=0, atol=0)
    model.load_state_dict(round.uploads[0])
    assert not logits.requires_grad
    torch.testing.assert_close(logits, model.eval()(images))


def test_it_has_at_most_twenty_numbers():
    assert len(FilterSettings.model_fields) <= 20


def test_memory_is_bounded_and_restored():
    values = {"defense_type": "filterfl", "filterfl_history": 8, "filterfl_e1": 1, "filterfl_e2": 1}
    experiment, twin = tiny_experiment(**values), tiny_experiment(**values)
    round = first_round(experiment)
    for number in (1, 2, 3):
        experiment.defense.aggregate(replace(round, number=number))
    state = experiment.defense.state_dict()
    assert state["history/rounds"].tolist() == [2] * 2 + [3] * 6
    twin.defense.load_state_dict(unpack(pack(state))[0])
    next_ = [replace(round, number=4, generator=torch.Generator()) for _ in range(2)]
    assert (
        experiment.defense.aggregate(next_[0]).decisions
        == twin.defense.aggregate(next_[1]).decisions
    )


@pytest.mark.parametrize("extra", [{}, {"past/taken_back": 4}, {"taken_back": 4}])
def test_an_earlier_state_gets_a_caution_that_names_the_round(extra):
    experiment = tiny_experiment(defense_type="filterfl", filterfl_e1=1, filterfl_e2=1)
    defense, round = experiment.defense, first_round(experiment)
    assert not defense.cautions()
    old = {"triggers": torch.rand(1, *experiment.task.shape), "classes": torch.tensor([1])}
    defense.load_state_dict(old | {name: torch.tensor(value) for name, value in extra.items()})
    for number in (7, 8):
        decisions = defense.aggregate(replace(round, number=number)).decisions
        assert all(decision.score is not None for decision in decisions)
        defense.load_state_dict(defense.state_dict())
    origin, *others = defense.cautions()
    assert "changed in round 7" in origin
    assert ["rejected 4 of" in caution for caution in others] == [True] * len(extra)


def test_settings_that_are_gone_get_one_message_with_the_upgrade_step():
    with pytest.raises(InputError) as caught:
        tiny_config(defense_type="filterfl", filterfl_threshold=5, filterfl_strikes=False)
    [message] = caught.value.problems
    assert message.startswith("filterfl_threshold, filterfl_strikes: gone")
    assert "set filterfl_false_alarm_rate" in message
    with pytest.raises(InputError, match=r"^threshold: gone.* set false_alarm_rate"):
        Filter(torch.nn.Flatten(), (1, 2, 2), mean=0, std=1, threshold=5)


def test_an_upload_that_overflows_is_excluded_and_spares_the_others():
    experiment = tiny_experiment(defense_type="filterfl")
    round = first_round(experiment)
    huge = {k: v * 1e30 if k.endswith("weight") else v for k, v in round.uploads[0].items()}
    verdict = experiment.defense.aggregate(replace(round, uploads=[huge, *round.uploads[1:]]))
    assert verdict.decisions[0].excluded
    assert all(decision.score is not None for decision in verdict.decisions[1:])
    assert max(t.abs().max() for t in verdict.weights.values()) < 100


def test_it_never_runs_with_nothing_to_compare():
    with pytest.raises(InputError, match="client_num_per_round"):
        tiny_experiment(defense_type="filterfl", client_num_per_round=1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("values", [{"defense_device": "cuda"}, {"using_gpu": True}])
def test_a_missing_gpu_is_an_error_and_no_fallback(values):
    with pytest.raises(InputError, match="CUDA"):
        tiny_experiment(defense_type="filterfl", **values)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("defense", ["filterfl", "filterfl_paper"])
def test_the_cgans_take_the_gpu_while_clients_train_on_the_cpu(defense):
    experiment = tiny_experiment(defense_type=defense, defense_device="auto")
    verdict = experiment.defense.aggregate(first_round(experiment))
    assert verdict.pictures["Generated samples"][0].is_cuda
    assert not any(tensor.is_cuda for tensor in verdict.weights.values())


def test_it_stops_badnets_on_real_mnist_and_names_the_target(real_data):
    values = {"data_cache_dir": real_data / "mnist", "comm_round": 5, "random_seed": 11}
    values |= {"attack_target": 4, "attack_malicious_fraction": 0.3}
    defended = run(load_config("mnist", values))
    assert defended.summary()["uploads"]["poisoned"] > 10
    assert defended.summary()["asr"] < 3
    assert defended.summary()["ma"] > 85
    assert defended.table("decisions").query("excluded == 1").suspected_class.mode()[0] == 4
