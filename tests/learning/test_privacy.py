import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, norm
from torch import nn
from torch.nn import functional as F

from fedml_filterfl.attacks.base import TrainingRule
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.data.base import Share
from fedml_filterfl.defenses.base import FedAvg
from fedml_filterfl.learning import privacy
from fedml_filterfl.learning.privacy import ClippedSum, Mechanism, gdp_budget, gdp_epsilon
from fedml_filterfl.learning.training import LocalRound, Recipe, fit
from fedml_filterfl.rounds.client import Assignment
from fedml_filterfl.settings import Settings
from tests.support import play_round, tiny_config, tiny_experiment

PRIVATE = {"ldp_epsilon": 5, "model_norm": "group"}


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def small_model(hidden=6):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8, hidden)
    return nn.Sequential(*layers, nn.Linear(hidden, 3))


def records(seed, count=8):
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(count, 1, 3, 3, generator=generator)
    return images, torch.randint(3, (count,), generator=generator)


def update(mechanism, images, labels, seed=0, hidden=6, memory=None):
    model, data = small_model(hidden), Share(images, labels, torch.arange(len(labels)))
    before, generator = flat(model.parameters()), torch.Generator().manual_seed(seed)
    memory = {} if memory is None else memory
    mechanism.train(LocalRound(1, 0, model, {}, data, Recipe(2, 3, 9.0, 0.9), generator, memory))
    return flat(model.parameters()) - before


def upload(experiment, client=0, attack=False):
    adversary = experiment.adversary
    assignment = Assignment(1, client, {}, adversary.state_dict() if attack else None)
    weights = experiment.task.model.state_dict()
    return flat(experiment.worker().play(assignment, weights, adversary).weights.values())


@given(st.integers(0, 99), st.floats(0.01, 5))
def test_the_clipped_sum_equals_a_loop_over_records(seed, clip):
    model, (images, labels) = small_model(), records(seed)
    expected = 0
    for image, label in zip(images, labels, strict=True):
        loss = F.cross_entropy(model(image[None]), label[None])
        gradient = flat(torch.autograd.grad(loss, model.parameters()))
        expected += gradient * min(1, clip / gradient.norm())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(privacy, "GRADIENT_VALUES", 200)
        total = ClippedSum(model, clip)
    total.add(images[:5], labels[:5])
    total.add(images[5:], labels[5:])
    torch.testing.assert_close(flat(total.totals().values()), expected, atol=1e-4, rtol=1e-4)


@given(st.integers(0, 99), st.floats(1, 1000))
def test_replacing_a_record_moves_the_upload_by_at_most_the_sensitivity(seed, scale):
    mechanism = Mechanism(Settings(ldp_epsilon=5, ldp_clip=0.1, ldp_learning_rate=0.5))
    images, labels = records(seed)
    first = update(mechanism, images, labels)
    images[0], labels[0] = scale * images[0], (labels[0] + 1) % 3
    assert 0 < (update(mechanism, images, labels) - first).norm() <= 2 * 0.5 * 0.1 / 8 + 1e-5


def test_the_noise_has_the_deviation_that_the_budget_needs():
    mechanism = Mechanism(Settings(ldp_epsilon=1, ldp_turns=4))
    first, second = (update(mechanism, *records(0), seed, hidden=2000) for seed in (1, 2))
    deviation = float((first - second).std()) / math.sqrt(2)
    # The exact condition for Gaussian noise (Balle and Wang, 2018), for four local rounds in one.
    mu = math.sqrt(4) * (2 * 0.1 * 10 / 8) / deviation
    assert mu == pytest.approx(gdp_budget(1, 1e-5), rel=0.02)
    mu = gdp_budget(1, 1e-5)
    assert norm.cdf(mu / 2 - 1 / mu) - math.e * norm.cdf(-mu / 2 - 1 / mu) == pytest.approx(1e-5)


@given(st.floats(0.01, 400), st.floats(1e-12, 0.1))
def test_the_accountant_inverts_the_calibration(epsilon, delta):
    mu = gdp_budget(epsilon, delta)
    assert gdp_epsilon(mu, delta) == pytest.approx(epsilon, rel=1e-6)
    assert 0 <= gdp_epsilon(mu / 30, delta) < epsilon


def test_the_planned_turns_cover_unlucky_clients():
    turns = privacy.planned_turns(Settings())
    assert 100 * binom.sf(turns, 100, 0.1) <= 0.01 < 100 * binom.sf(turns - 1, 100, 0.1)
    assert privacy.planned_turns(Settings(client_num_per_round=100, comm_round=7)) == 7


def test_past_its_budget_a_client_uploads_nothing_of_its_data():
    settings = Settings(ldp_epsilon=5, ldp_turns=3)
    mechanism, memories = Mechanism(settings), {0: {}, 1: {}}
    alike = [
        torch.equal(*(update(mechanism, *records(c), memory=memories[c]) for c in memories))
        for _ in range(5)
    ]
    assert alike == [False, False, False, True, True]
    facts = privacy.privacy_facts(settings, memories)["ldp"]
    assert (facts["epsilon_spent"], facts["most_turns"], facts["turns_past_budget"]) == (5, 3, 4)


@pytest.mark.parametrize("infinite", ["inf", ".inf", "+Infinity", math.inf, None])
def test_an_infinite_budget_is_plain_training(infinite):
    assert torch.equal(upload(tiny_experiment(ldp_epsilon=infinite)), upload(tiny_experiment()))


@pytest.mark.parametrize("epsilon", [0, -1, "nan", "-inf", 1000, True])
def test_a_senseless_budget_is_refused(epsilon):
    with pytest.raises(InputError, match="ldp_epsilon"):
        tiny_config(ldp_epsilon=epsilon)


def test_noise_is_seeded_and_differs_between_clients():
    experiment = tiny_experiment(**PRIVATE | {"ldp_epsilon": 0.1})
    assert torch.equal(upload(experiment), upload(experiment))
    assert (
        torch.corrcoef(torch.stack([upload(experiment), upload(experiment, 1)]))[0, 1].abs() < 0.1
    )


def test_attackers_are_exempt_or_poison_and_follow_the_mechanism():
    plain = tiny_experiment(attack_type="badnets", model_norm="group")
    exempt = tiny_experiment(attack_type="badnets", **PRIVATE)
    bound = tiny_experiment(attack_type="badnets", ldp_clients="all", **PRIVATE)
    client = plain.adversary.malicious[0]
    assert torch.equal(upload(exempt, client, True), upload(plain, client, True))
    # The same noise is drawn either way, so only the poisoned records differ.
    moved = (upload(bound, client, True) - upload(bound, client)).norm()
    assert 0 < moved <= 2 * 0.1 * 10 < (upload(bound, client, True) - upload(plain, client)).norm()


def test_the_summary_counts_real_turns_of_honest_clients():
    experiment = tiny_experiment(attack_type="badnets", comm_round=4, ldp_turns=9, **PRIVATE)
    with experiment.serve() as (server, folder):
        for _ in range(4):
            play_round(experiment, server)
    decisions = folder.table("decisions")
    most = decisions[decisions.malicious == 0].client.value_counts().max()
    facts = json.loads((folder.path / "summary.json").read_text())["ldp"]
    assert (facts["most_turns"], facts["turns_past_budget"]) == (most, 0)
    spent = gdp_epsilon(gdp_budget(5, 1e-5) * math.sqrt(most / 9), 1e-5)
    assert facts["epsilon_spent"] == pytest.approx(spent, abs=1e-5)


def test_whatever_voids_the_guarantee_is_refused_before_training(monkeypatch):
    class OwnTraining(FedAvg):
        def train_client(self, local, train=fit): ...

    class OwnRule(TrainingRule):
        def train(self, local, trigger): ...

    ATTACKS.entries(), DEFENSES.entries()
    monkeypatch.setitem(DEFENSES._entries, "own", OwnTraining)
    monkeypatch.setitem(ATTACKS._entries, "own", OwnRule)
    with pytest.raises(InputError, match=r"BatchNorm .* model_norm: group"):
        tiny_experiment(ldp_epsilon=5)
    with pytest.raises(InputError, match="defense 'own' trains on clients' data"):
        tiny_experiment(defense_type="own", **PRIVATE)
    with pytest.raises(InputError, match="attack 'own' has its own training rule"):
        tiny_experiment(attack_type="own", ldp_clients="all", **PRIVATE)
    with pytest.raises(InputError, match="cannot use your trainer"):
        tiny_experiment(attack_type="own", **PRIVATE).worker(lambda local: None)


@pytest.mark.parametrize(
    "attack",
    [
        lambda local: None,
        lambda local: (fit(local), fit(local)),
        lambda local: fit(local, loss=F.cross_entropy),
        lambda local: fit(replace(local, private_step=None)),
    ],
)
def test_an_attack_that_slips_past_the_mechanism_stops_the_run(attack):
    experiment = tiny_experiment(ldp_clients="all", **PRIVATE)
    local = experiment.worker().begin(Assignment(1, 0), experiment.task.model.state_dict())
    with pytest.raises(InputError, match="ldp_clients: honest"):
        Mechanism(experiment.config.settings).attack(local, attack)
