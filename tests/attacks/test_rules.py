"""The training rules, and scaling."""

import math

import pytest
import torch

from fedml_filterfl import InputError
from fedml_filterfl.attacks.common.weights import scale_update
from fedml_filterfl.attacks.rules.chameleon import contrastive_loss
from fedml_filterfl.attacks.rules.neurotoxin import quiet_coordinates
from fedml_filterfl.core.screening import find_fault
from fedml_filterfl.core.updates import snapshot, weighted_mean
from fedml_filterfl.rounds.client import Assignment
from tests.attacks.attackers import attack, begin, open_round, same, trained, update, upload

PLAIN = {
    "attack_schedule": "multiple",
    "attack_scale": 1,
    "attack_epochs": 4,
    "attack_learning_rate": 0.02,
    "attack_poison_rate": 0.3,
    "attack_pool_data": False,
    "attack_anneal": False,
}


def plain(name, **values):
    return upload(name, **PLAIN | values)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("model_replacement", {}),
        ("neurotoxin", {"neurotoxin_trainable_fraction": 1}),
        ("constrain_and_scale", {"constrain_and_scale_alpha": 1}),
        ("pgd", {"pgd_radius": 1e6}),
    ],
)
def test_a_rule_without_its_constraint_is_plain_poisoning(name, values):
    assert same(plain(name, **values), plain("badnets"))


@pytest.mark.parametrize("weighting", ["equal", "samples"])
def test_a_scaled_upload_replaces_the_model_if_the_others_return_it(weighting):
    values = PLAIN | {"partition_method": "hetero", "client_weighting": weighting}
    experiment = attack("model_replacement", **values | {"attack_scale": "auto"})
    adversary = experiment.adversary
    honest = [c for c in range(10) if c not in adversary.malicious][:4]
    clients, attackers = open_round(experiment, 1, trained(), [*honest, *adversary.malicious[:2]])
    sizes = [len(experiment.task.clients[c]) if weighting == "samples" else 1 for c in clients]

    def models(run):
        turns = [Assignment(1, c, {}, run.adversary.state_dict()) for c in attackers]
        return [run.worker().play(local, trained(), run.adversary).weights for local in turns]

    average = weighted_mean([trained()] * 4 + models(experiment), sizes)
    wanted = weighted_mean(models(attack("model_replacement", **values)), sizes[4:])
    assert torch.allclose(update(average), update(wanted), atol=1e-5)
    assert update(wanted).norm() > 0.1


@pytest.mark.parametrize("buffers", [True, False])
def test_scaling_keeps_variances_positive_and_counters_whole(buffers):
    local = begin(attack("badnets"))
    norm = local.model[1]
    norm.running_var *= 0.5
    norm.running_mean += 1
    norm.num_batches_tracked += 1
    scale_update(local, 10, buffers=10 if buffers else 1)
    assert find_fault(snapshot(local.model), trained()) is None
    assert local.model.eval()(local.data.tensors()[0]).isfinite().all()
    shift = norm.running_mean - trained()["1.running_mean"]
    assert torch.allclose(shift, torch.tensor(10.0 if buffers else 1.0))
    assert norm.num_batches_tracked == trained()["1.num_batches_tracked"] + 1


def test_a_lower_alpha_gives_a_shorter_update_and_a_bound_limits_scaling():
    name = "constrain_and_scale"
    norms = [update(plain(name, constrain_and_scale_alpha=a)).norm() for a in (1, 0.7, 0.3)]
    assert norms[0] > norms[1] > norms[2] > 0
    bounded = plain(name, attack_scale=1000, constrain_and_scale_bound=2)
    assert update(bounded).norm() == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize("scale", [1, 5])
@pytest.mark.parametrize(("norm", "order", "radius"), [("l2", 2, 0.05), ("linf", math.inf, 0.002)])
def test_a_projected_upload_stays_in_its_ball(norm, order, radius, scale):
    weights = plain("pgd", pgd_norm=norm, pgd_radius=radius, attack_scale=scale)
    assert update(weights).norm(order) == pytest.approx(radius, rel=1e-3)


def test_the_radius_can_be_the_honest_updates_norm():
    experiment = attack("pgd")
    local = Assignment(1, experiment.adversary.malicious[0])
    honest = update(experiment.worker().play(local, trained(), None).weights).norm()
    norm = update(plain("pgd", pgd_radius="honest")).norm()
    assert norm == pytest.approx(honest.item(), rel=1e-3)
    assert update(plain("badnets")).norm() > 2 * honest


@pytest.mark.parametrize("fraction", [0.25, 0.95])
def test_neurotoxin_moves_only_the_coordinates_with_the_smallest_clean_gradient(fraction):
    local = begin(attack("neurotoxin"))
    mask = torch.cat([piece.flatten() for piece in quiet_coordinates(local, fraction)])
    assert mask.sum() == int(fraction * len(mask))
    assert same(snapshot(local.model), trained())
    images, labels = local.data.tensors()
    loss = torch.nn.functional.cross_entropy(local.model(images), labels)
    slopes = torch.autograd.grad(loss, list(local.model.parameters()))
    sizes = torch.cat([slope.flatten() for slope in slopes]).abs()
    assert sizes[mask].max() <= sizes[~mask].min() * 1.001
    moved = update(plain("neurotoxin", neurotoxin_trainable_fraction=fraction)) != 0
    assert moved[mask].any() and not moved[~mask].any()


def test_the_contrastive_loss_by_hand():
    embeddings = torch.tensor([[2.0, 0], [3, 0], [0, 1]], requires_grad=True)
    loss = contrastive_loss(embeddings, torch.tensor([0, 0, 1]), torch.tensor([2, 1, 9]), 0.5)
    # Each of the pair sees the other at e² and the third at e⁰; the third has no positive.
    assert loss.item() == pytest.approx((2 + 1) * math.log(1 + math.exp(-2)) / 3)
    assert torch.autograd.grad(loss, embeddings)[0].isfinite().all()


def test_chameleons_stages_train_the_encoder_and_then_the_output_layer_alone():
    experiment = attack("chameleon")
    rule, head = experiment.adversary.rule, {"10.weight", "10.bias"}
    for stage, expected in ((rule.train_encoder, set(trained()) - head), (rule.train_head, head)):
        stage(local := begin(experiment), experiment.adversary.trigger)
        now = snapshot(local.model)
        assert {name for name in now if not torch.equal(now[name], trained()[name])} == expected


@pytest.mark.parametrize("name", ["chameleon", "f3ba"])
def test_a_model_without_the_layers_that_an_attack_needs_is_refused(name):
    with pytest.raises(InputError, match=f"{name} needs a model with"):
        attack(name, model="lr")


def test_byzantine_modes():
    experiment = attack("byzantine")
    local = Assignment(1, experiment.adversary.malicious[0])
    honest = experiment.worker().play(local, trained(), None).weights
    assert torch.allclose(
        update(upload("byzantine", attack_mode="flip")), -update(honest), atol=1e-6
    )
    assert not upload("byzantine", attack_mode="zero")["0.weight"].any()
    random = upload("byzantine", attack_mode="random")
    assert 0.9 < random["8.weight"].abs().max() <= 1 and find_fault(random, trained()) is None


def test_label_flipping_swaps_classes_and_leaves_images():
    experiment = attack("label_flipping", original_class_list=[0, 1], target_class_list=[1, 0])
    images = torch.rand(5, 3, 12, 12)
    poison = experiment.adversary.trigger.poisoner(begin(experiment))
    poisoned, labels = poison(images.clone(), torch.tensor([0, 1, 2, 3, 0]))
    assert labels.tolist() == [1, 0, 2, 3, 1] and torch.equal(poisoned, images)
