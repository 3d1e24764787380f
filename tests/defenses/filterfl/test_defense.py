import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedml_filterfl import InputError, load_config, run
from fedml_filterfl.defenses.filterfl.probe import Probe, objective
from fedml_filterfl.defenses.filterfl.scoring import (
    Reference,
    specific,
    stand_apart,
    upload_sizes,
    youth,
)
from fedml_filterfl.defenses.filterfl.search import Search, project
from fedml_filterfl.models.base import frozen
from tests.support import first_round, tiny_experiment

SEEDS = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))


def linear(matrix, bias=0.0):
    return lambda images: images.flatten(1) @ matrix + bias


def test_response_by_hand():
    samples = torch.tensor([[0.0, 0.0], [0.9, 0.0]]).view(2, 1, 1, 2)
    probe = Probe(linear(torch.eye(2)), samples)
    # The second sample is clipped at 1, so it moves by 0.1 and not 0.4; then logits are centred.
    expected = torch.tensor([[[0.2, -0.2], [0.05, -0.05]]])
    torch.testing.assert_close(probe(torch.tensor([0.4, 0.0]).view(1, 1, 1, 2)), expected)


def test_objective_by_hand():
    response, old = torch.tensor([[[3.0, -3], [1, -1]]]), torch.tensor([[[1.0, -1], [0, 0]]])
    value = objective(response, old, torch.tensor([0]), penalty=0.5, gain=2)
    assert float(value) == pytest.approx(2 * 1.5 - 0.5 * math.sqrt(1.01))


def test_units_by_hand():
    # Norms 1, 2, 5 and 10, and one upload left out. The quantile is 2.6, so 10 is not ordinary.
    responses = torch.tensor([[0.0, 1], [0, -2], [3, 4], [-6, 8], [math.nan] * 2])[:, None]
    reference = Reference.of(responses, torch.tensor([[-2.0, 2]]), torch.tensor([1]), 0.4)
    fitted = math.sqrt((1 + 4 + 16) / 3) + 0.4 * 2.6 + 0.3 * 2 + 0.02
    assert float(reference.fitted_unit()) == pytest.approx(fitted)
    assert float(reference.independent_unit()) == pytest.approx(0.5 * 2 + 0.04 * 2.6 + 2 + 0.05)


def test_what_a_triggers_negative_also_causes_is_discounted_up_to_a_share():
    plain, negative = [4.0, 4, 4, -4, -4], [1.0, 9, -3, -1, 2]
    responses = torch.tensor([plain, negative])[:, None]
    assert specific(responses, 0.75).tolist() == [[3, 1, 4, -3, -4]]
    assert specific(responses, 0).tolist() == [plain]


def test_youth_raises_both_units_until_the_model_settles():
    old = torch.tensor([[1.0, 0], [-1, 0]])  # of size 1
    assert [float(youth(torch.tensor(size), old)) for size in (0.3, 1.2, 9)] == pytest.approx(
        [0, 0.5, 1]
    )
    reference = Reference(torch.zeros(1, 1), torch.tensor([2.0]), torch.zeros(1))
    assert float(reference.fitted_unit(1) - reference.fitted_unit(0)) == pytest.approx(1)
    assert float(reference.independent_unit(1) - reference.independent_unit(0)) == pytest.approx(2)


@pytest.mark.parametrize(("spread", "apart"), [(1.0, True), (1.1, True), (1.4, False)])
def test_a_large_upload_stands_apart_only_where_the_others_are_alike(spread, apart):
    sizes = torch.tensor([1 / spread, 1 / spread, 1, spread, 5])
    assert stand_apart(sizes, sizes).tolist() == [False] * 4 + [apart]


def test_one_honest_reference_outweighs_eight_poisoned_ones():
    responses = torch.tensor([[0.1, -0.1]] + [[-9.0, 9]] * 8)[:, None]
    reference = Reference.of(responses, torch.zeros(1, 2), torch.tensor([1]), 0.4)
    assert 9 / float(reference.fitted_unit()) > 25


@given(SEEDS)
def test_a_bias_adds_nothing_to_an_uploads_size(generator):
    changes, bias = (
        torch.rand(4, 5, 3, generator=generator),
        torch.rand(4, 1, 3, generator=generator),
    )
    torch.testing.assert_close(upload_sizes(changes + bias), upload_sizes(changes))


@given(SEEDS)
def test_a_models_bias_towards_its_own_classes_does_not_show(generator):
    matrix, bias, samples, triggers = (
        torch.rand(shape, generator=generator)
        for shape in ((4, 3), (3,), (5, 1, 2, 2), (3, 1, 2, 2))
    )
    plain, skewed = Probe(linear(matrix), samples), Probe(linear(matrix, 9 * bias), samples)
    torch.testing.assert_close(plain(triggers), skewed(triggers))


@given(SEEDS, st.floats(0.1, 9))
def test_projection_shortens_only_what_is_too_long(generator, radius):
    triggers = torch.randn(6, 3, 2, 2, generator=generator)
    norms, projected = triggers.flatten(1).norm(dim=1), project(triggers, radius)
    torch.testing.assert_close(projected.flatten(1).norm(dim=1), norms.clamp(max=radius))
    assert (torch.cosine_similarity(projected.flatten(1), triggers.flatten(1)) > 0.999).all()


def test_the_search_finds_the_pixel_and_the_class_that_each_upload_has_learned():
    planted = torch.zeros(3, 9, 4)
    planted[1, 4, 1] = planted[2, 7, 3] = 5
    old, *uploads = (Probe(linear(matrix), torch.zeros(2, 1, 3, 3)) for matrix in planted)
    starts, classes = torch.zeros(2, 4, 1, 3, 3), torch.arange(4).expand(2, 4)
    found, chosen = Search(old, uploads, 1, 0.5).best(starts, classes, 2, 8, False)
    torch.testing.assert_close(found.flatten(1), torch.eye(9)[[4, 7]])
    assert chosen.tolist() == [1, 3]


def test_the_class_that_an_upload_favours_has_a_place_in_the_final():
    samples, starts = torch.zeros(2, 1, 2, 2), torch.zeros(1, 4, 1, 2, 2)
    starts[0, 3, 0, 1, 1] = -1  # the strongest class starts too far away to win its heat
    old, slopes = Probe(linear(torch.zeros(4, 4)), samples), torch.tensor([0.3, 0.3, 0.3, 1]).diag()

    def chosen(bias, settled=True):
        search = Search(old, [Probe(linear(slopes, bias), samples)], 1, 0)
        return int(search.best(starts, torch.arange(4)[None], 2, 8, settled)[1])

    assert chosen(torch.eye(4)[3]) == 3
    assert chosen(torch.eye(4)[0]) != 3
    assert chosen(torch.eye(4)[3], settled=False) != 3


def test_a_frozen_network_equals_the_loaded_model_and_leaves_it_alone():
    experiment = tiny_experiment()
    model, round = experiment.task.model, first_round(experiment)
    images = torch.rand(3, *experiment.task.shape)
    logits = frozen(model, {k: t.contiguous() for k, t in round.uploads[0].items()})(images)
    torch.testing.assert_close(model.state_dict(), round.previous, rtol=0, atol=0)
    model.load_state_dict(round.uploads[0])
    assert not logits.requires_grad
    torch.testing.assert_close(logits, model.eval()(images))


def test_memory_is_bounded_and_restored():
    values = {"defense_type": "filterfl", "filterfl_memory": 2, "filterfl_threshold": 0.01}
    experiment, twin = tiny_experiment(**values), tiny_experiment(**values)
    experiment.defense.aggregate(first_round(experiment))
    assert len(experiment.defense.state_dict()["triggers"]) == 2
    twin.defense.load_state_dict(experiment.defense.state_dict())
    verdicts = [e.defense.aggregate(first_round(e)) for e in (experiment, twin)]
    assert verdicts[0].decisions == verdicts[1].decisions


def test_a_state_of_release_0_1_keeps_its_triggers_and_gets_a_caution():
    experiment = tiny_experiment(defense_type="filterfl")
    defense, trigger = experiment.defense, torch.rand(1, *experiment.task.shape)
    assert not defense.cautions()
    defense.load_state_dict(
        {"triggers": trigger, "classes": torch.tensor([1]), "priority": torch.tensor([30.0])}
    )
    decisions = defense.aggregate(first_round(experiment)).decisions
    assert all(decision.score is not None for decision in decisions)
    assert torch.equal(defense.state_dict()["triggers"][:1], trigger)
    defense.load_state_dict(defense.state_dict())
    assert "release 0.1" in defense.cautions()[0]


@pytest.mark.parametrize(("migrated", "release"), [(False, "0.2"), (True, "0.1")])
def test_a_state_of_release_0_2_keeps_its_triggers_and_strikes(migrated, release):
    experiment = tiny_experiment(defense_type="filterfl")
    kept = {
        "triggers": torch.rand(1, *experiment.task.shape),
        "classes": torch.tensor([1]),
        "priority": torch.tensor([30.0]),
        "finders": torch.tensor([2]),
        "units": torch.tensor([0.5]),
        "strikes/clients": torch.tensor([2]),
        "strikes/counts": torch.tensor([5.0], dtype=torch.float64),
    }
    old = kept | {"migrated": torch.tensor(migrated), "ledger/3/2": torch.zeros(9)}
    experiment.defense.load_state_dict(old)
    state = experiment.defense.state_dict()
    torch.testing.assert_close({name: state[name] for name in kept}, kept)
    experiment.defense.load_state_dict(state)
    assert f"release {release}" in experiment.defense.cautions()[0]


@pytest.mark.parametrize(("began_in", "release"), [(0, "0.3"), (2, "0.2")])
def test_a_state_of_release_0_3_keeps_its_count_of_updates_taken_back(began_in, release):
    defense = tiny_experiment(defense_type="filterfl").defense
    old = {name: t for name, t in defense.state_dict().items() if name != "taken_back"}
    past = {"past/taken_back": torch.tensor(4), "past/0/updates": torch.zeros(3, 9)}
    defense.load_state_dict(old | past | {"began_in": torch.tensor(began_in)})
    defense.load_state_dict(defense.state_dict())
    origin, taken_back = defense.cautions()
    assert f"release {release}" in origin
    assert "rejected 4 of" in taken_back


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
    undefended = run(load_config("mnist", values | {"defense_type": "none"}))
    defended = run(load_config("mnist", values))
    assert undefended.summary()["asr"] > 50
    assert defended.summary()["asr"] < 3
    assert defended.summary()["ma"] > 85
    assert defended.table("decisions").query("excluded == 1").suspected_class.mode()[0] == 4
