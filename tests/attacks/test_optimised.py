"""The triggers that are fitted to the model, and their floor."""

import pytest
import torch
from torch.nn import functional as F

from fedml_filterfl.attacks.common.layers import trace
from fedml_filterfl.attacks.rules.f3ba import aligned, candidates
from fedml_filterfl.core.updates import snapshot, unnest
from tests.attacks.attackers import (
    attack,
    begin,
    changed,
    figures,
    noise,
    part,
    play,
    same,
    trained,
)


def first_trigger(name, **values):
    experiment = attack(name, **values)
    return experiment.adversary.trigger.members[0], begin(experiment)


@pytest.mark.parametrize("name", ["a3fl", "iba"])
def test_the_search_lowers_the_targets_loss_and_leaves_the_model(name):
    trigger, local = first_trigger(name)
    images, labels = local.data.tensors()

    def loss():
        return F.cross_entropy(local.model.eval()(trigger.stamp(images)), torch.ones_like(labels))

    before, sent = loss(), trigger.state_dict()
    kept = {key: tensor.clone() for key, tensor in sent.items()}
    trigger.search(local, True)
    assert loss() < 0.9 * before
    assert same(snapshot(local.model), trained()) and same(sent, kept)


def test_a3fl_stamps_its_square_only_and_carries_it_on():
    trigger, local = first_trigger("a3fl", a3fl_passes=1, a3fl_step=0.01)
    for _ in range(2):
        trigger.search(local, True)
    images = noise(shape=(3, 12, 12))
    assert changed(images, trigger.stamp(images)) == {
        (r, c) for r in range(2, 7) for c in range(2, 7)
    }
    assert (trigger.state_dict()["patch"] - 0.5).abs().max() == pytest.approx(0.04, abs=1e-6)


def test_a3fl_unlearns_towards_the_true_labels_and_heeds_that_model():
    patches = []
    for weight in (0, 10):
        trigger, local = first_trigger("a3fl", a3fl_weight=weight, a3fl_unlearn_epochs=5)
        trigger.search(local, True)
        patches.append(trigger.state_dict()["patch"])
    assert not torch.equal(*patches)
    images, labels = local.data.tensors()
    models = (local.model, trigger.unlearn(local))
    before, after = (F.cross_entropy(model(trigger.stamp(images)), labels) for model in models)
    assert after < before


def test_a_reduced_budget_is_recorded_and_a_full_one_is_not():
    assert "a3fl_passes is 6, not 200" in " ".join(attack("a3fl").adversary.cautions())
    assert not part("a3fl", passes=200, unlearn_epochs=5, refresh=1).cautions()


def test_f3ba_ranks_by_signed_importance_and_aligns_signs():
    weight, previous = torch.tensor([[1.0, -2, 3, -4]]), torch.tensor([[3.0, -2, 0, -5]])
    marked = candidates(weight, previous, 0.5)  # importances −2, 0, 9 and −4
    assert marked.tolist() == [[True, False, False, True]]
    assert aligned(weight, marked, torch.tensor([-1.0, 1, -1, -1])).tolist() == [[-1, -2, 3, -4]]
    kernel, patch = torch.tensor([[[[1.0, -2], [-3, 4]]]]), torch.tensor([[[0.0, 1], [0.1, 0.9]]])
    assert aligned(kernel, kernel != 0, patch).flatten().tolist() == [-1, 2, -3, 4]


@pytest.mark.parametrize(("round", "layers"), [(1, {0, 3}), (3, {0, 3, 8})])
def test_f3ba_flips_only_candidates_and_keeps_every_magnitude(round, layers):
    experiment = attack("f3ba", f3ba_conv_share=0.2, f3ba_linear_share=0.2)
    local, previous = begin(experiment, round=round), snapshot(experiment.task.model)
    experiment.adversary.rule.flip(local, previous)
    flipped = set()
    for name, now in snapshot(local.model).items():
        before = trained()[name]
        assert torch.equal(now.abs(), before.abs())
        if (now != before).any():
            flipped.add(name)
            assert candidates(before, previous[name], 0.2)[now != before].all()
    assert flipped == {f"{layer}.weight" for layer in layers}


def test_f3ba_flips_from_an_attackers_second_turn_on():
    def played(rounds, share):
        return play(
            attack("f3ba", attack_epochs=1, attack_floor=False, f3ba_conv_share=share), rounds
        )

    assert same(played([1], 0), played([1], 0.2))
    assert not same(played([1, 2], 0), played([1, 2], 0.2))


def test_f3ba_widens_the_first_layers_gap_and_tests_with_the_mean_patch():
    experiment = attack("f3ba", f3ba_step=0.02)
    trigger, clients = experiment.adversary.trigger.members[0], experiment.adversary.malicious[:2]
    local = begin(experiment)
    images = local.data.tensors()[0]

    def gap():
        stamped, clean = (
            trace(local.model, x)[local.model[3]] for x in (trigger.stamp(images), images)
        )
        return (stamped - clean).mean((0, 1)).square().sum()

    before = gap()
    trigger.search(local, True)
    assert gap() > before
    for _ in range(2):
        trigger.search(begin(experiment, clients[1]), False)
    own = [trigger.training_stamp(client)(images) for client in clients]
    assert not torch.equal(*own)
    assert torch.allclose(trigger.stamp(images), (own[0] + own[1]) / 2)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 13, 17)])
def test_iba_stays_within_its_bound_and_differs_by_image(shape):
    images = noise(shape=shape)
    change = part("iba", shape, start_epsilon=0.07).stamp(images) - images
    assert 0.06 < change.abs().max() <= 0.07 + 1e-6
    assert not torch.allclose(change[0], change[1], atol=0.01)


def test_ibas_bound_shrinks_to_its_floor():
    trigger, local = first_trigger("iba", iba_decay=0.5, iba_first_passes=1, iba_passes=1)
    bounds, warned = [], []
    for _ in range(5):
        trigger.search(local, True)
        bounds.append(trigger.epsilon)
        warned.append("only shrunk" in trigger.cautions()[-1])
    assert bounds == pytest.approx([0.3, 0.15, 0.075, 0.05, 0.05])
    assert warned == [True, True, True, False, False]


def test_the_floor_ignores_the_poison_and_does_not_touch_the_run():
    strong, weak, unmeasured = (
        attack("a3fl", a3fl_passes=2, attack_epochs=epochs, attack_floor=floor)
        for epochs, floor in ((6, True), (1, True), (6, False))
    )
    models = [play(run, [1, 2]) for run in (strong, weak, unmeasured)]
    controls = [unnest("control", run.adversary.state_dict()) for run in (strong, weak)]
    assert same(*controls) and not same(unnest("model", controls[0]), trained())
    assert same(models[0], models[2]) and not same(models[0], models[1])
    assert "asr_floor" not in figures(unmeasured, models[2])


def test_the_floor_shows_a_trigger_that_needs_no_backdoor():
    experiment = attack("a3fl", a3fl_size=8, a3fl_step=0.1)
    assert figures(experiment, trained())["asr_floor"] < 10
    play(experiment, [1])
    measured = figures(experiment, trained())
    assert measured["asr_floor"] > 90 and measured["control_ma"] > 90
