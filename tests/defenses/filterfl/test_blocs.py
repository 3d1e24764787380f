"""How FilterFL keeps a backdoor out while the model is too young to judge by."""

from dataclasses import replace

import pytest
import torch

from fedml_filterfl import load_config, run
from fedml_filterfl.core.serialisation import pack, unpack
from fedml_filterfl.defenses.filterfl.blocs import FADE, ON_TRIAL, Blocs
from fedml_filterfl.defenses.filterfl.probe import Probe
from fedml_filterfl.defenses.filterfl.trigger_filtering import Recovery

PIXELS = CLASSES = 12
SAMPLES = torch.eye(PIXELS).view(-1, 1, 1, PIXELS) / 2
NONE = set()


def found(named, others=0.0, old=0.0):
    """Linear uploads. Each has learned the pixel of its class, and ``others`` of pixel 0."""
    matrices = torch.zeros(len(named), PIXELS, CLASSES)
    matrices[:, 0, 0] = others
    matrices[range(len(named)), named, named] = 1
    probes = [
        Probe(lambda images, m=matrix: images.flatten(1) @ (m + old * torch.eye(12)), SAMPLES)
        for matrix in (torch.zeros(PIXELS, CLASSES), *matrices)
    ]
    return Recovery(probes[0], probes[1:], SAMPLES, SAMPLES[named], torch.tensor(named))


def test_a_blocs_factor_by_hand():
    # Four members are two votes. Centred, a push is sqrt(11/12) of the norm; outsiders answer 0.3.
    factors = Blocs().damp(2, found([0, 0, 0, 0, 1, 2, 3, 4, 5, 6], others=0.3), NONE)
    expected = (1.5 * 0.3 / (11 / 12) ** 0.5) ** 2
    assert factors.tolist() == pytest.approx([expected] * 4 + [1] * 6, rel=1e-4)


@pytest.mark.parametrize(
    "round",
    [
        found([0, 0, 1, 1, 2, 2, 3, 3, 4, 4]),
        found([0] * 8 + [1, 2], others=0.9),
        found([0] * 10),
        found([0] * 8 + [1, 2], old=9),
        found([0] * 4 + list(range(1, 9)) * 2),
    ],
    ids=["pairs", "outsiders answer too", "no outsider", "settled model", "a fifth of twenty"],
)
def test_ordinary_agreement_costs_nothing(round):
    assert Blocs().damp(2, round, NONE).tolist() == [1] * len(round.uploads)


def test_a_first_round_in_which_all_answer_one_trigger_is_on_trial():
    assert Blocs().damp(1, found([0] * 10), NONE).tolist() == [ON_TRIAL] * 10
    assert Blocs().damp(1, found([0] * 10, old=9), NONE).min() == 1
    assert Blocs().damp(1, found(list(range(10))), NONE).min() == 1


def test_a_clear_bloc_is_remembered_for_a_round_with_no_outsider():
    blocs = Blocs()
    blocs.damp(1, found([0] * 8 + [1, 2], others=0.1), NONE)
    restored = Blocs(unpack(pack(blocs.state_dict()))[0])
    assert restored.damp(1, found([0] * 10), NONE).max() < 0.001


def test_a_bloc_is_forgotten_when_it_fades_or_its_trigger_is_proven():
    blocs, calm = Blocs(), found(list(range(1, 11)), old=9)
    blocs.damp(1, found([0] * 8 + [1, 2], others=0.1), NONE)
    state = blocs.state_dict()
    blocs.damp(1, calm, NONE)
    assert float(blocs.state_dict()["votes"]) == pytest.approx(6 * FADE)
    for _ in range(10):
        blocs.damp(1, calm, NONE)
    proven = Blocs(state)
    proven.damp(1, calm, {0})
    assert blocs.state_dict() == proven.state_dict() == {}


@pytest.mark.parametrize(("members", "last"), [(4, 10), (5, 12)])
def test_damping_ends_for_a_minority_even_if_the_model_stays_young(members, last):
    round, blocs = found([0] * members + list(range(1, 11 - members)), others=0.05), Blocs()
    assert Blocs().damp(4, round, NONE).min() == 1
    damped = [number for number in range(3, 13) if blocs.damp(number, round, NONE).min() < 1]
    assert damped == list(range(3, last + 1))


def test_a_majority_stays_damped_when_its_trigger_is_proven():
    blocs = Blocs()
    blocs.damp(1, found([0] * 8 + [1, 2], others=0.1), NONE)
    assert blocs.damp(20, found([0] * 8 + [1, 2], others=0.1, old=9), {0})[:8].max() < 0.001


def test_a_member_that_is_blind_to_the_trigger_stands_in_for_outsiders():
    round = found([0] * 9 + [1], others=0.1)
    factors = Blocs().damp(2, replace(round, classes=torch.zeros(10, dtype=torch.long)), NONE)
    assert factors[:9].max() < 0.001
    assert factors[9] == 1


def test_an_upload_that_has_not_moved_or_overflows_spoils_no_factor():
    round = found([0] * 7 + [1, 2, 3], others=0.1)
    broken = Probe(lambda images: torch.full((len(images), CLASSES), torch.inf), SAMPLES)
    round.uploads[8:] = round.old, broken
    factors = Blocs().damp(1, round, NONE)
    assert factors[:7].max() < 0.01
    assert factors[7:].tolist() == [1] * 3


@pytest.mark.parametrize(("seed", "target"), [(104, 2), (3, 5)], ids=["outsiders", "none at first"])
def test_it_keeps_out_a_majority_that_attacks_an_untrained_model(real_data, seed, target):
    values = {"data_cache_dir": real_data / "mnist", "comm_round": 3, "random_seed": seed}
    values |= {"attack_target": target, "attack_malicious_fraction": 0.8}
    without, damped = (
        run(load_config("mnist", values | {"filterfl_damp_blocs": on})).summary()
        for on in (False, True)
    )
    assert without["asr"] > 70
    assert damped["asr"] < 30
    assert damped["far"] < 50
