"""The quick ways give what the plain ways give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedml_filterfl import Defense, register_defense
from fedml_filterfl.client import Assignment
from fedml_filterfl.models.base import first_order
from fedml_filterfl.models.cnn import cnn
from fedml_filterfl.registry import ATTACKS, DEFENSES
from fedml_filterfl.settings import Settings
from fedml_filterfl.team import Team
from fedml_filterfl.threads import side_by_side
from fedml_filterfl.updates import snapshot
from tests.defenses.rounds import built_in
from tests.defenses.test_against_attacks import QUICK, QUICK_ATTACKS
from tests.support import command, first_round, invoke, tiny_experiment


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@given(
    st.tuples(st.integers(1, 4), st.integers(4, 23), st.integers(4, 23)),
    st.integers(1, 9),
    st.integers(1, 3),
    st.sampled_from([torch.channels_last, torch.contiguous_format]),
    st.integers(0, 2**31),
)
def test_the_fused_cnn_has_pytorchs_own_gradients(shape, width, count, layout, seed):
    torch.manual_seed(seed)
    model = cnn(shape, 3, Settings(model_width=width)).to(memory_format=layout)
    images, weights = torch.randn(count, *shape, requires_grad=True), torch.randn(count, 3)
    plain, fused = (
        torch.autograd.grad((network(images) * weights).sum(), [images, *model.parameters()])
        for network in (model, first_order(model))
    )
    torch.testing.assert_close(fused, plain)
    [alone] = torch.autograd.grad(
        (first_order(model.requires_grad_(False))(images) * weights).sum(), images
    )
    torch.testing.assert_close(alone, plain[0])


def test_a_changed_or_hooked_cnn_is_not_fused():
    plain, hooked, changed = (cnn((1, 28, 28), 3, Settings()) for _ in range(3))
    hooked.conv2.register_forward_hook(lambda *_: None)
    changed.conv1 = nn.Conv2d(1, 16, 3)
    assert first_order(plain) is not plain
    for model in (hooked, changed, plain[:3], plain.double()):
        assert first_order(model) is model


def test_work_side_by_side_keeps_its_order_and_gets_one_core_each(two_threads):
    cpu = torch.device("cpu")
    found = side_by_side(lambda item: (item, torch.get_num_threads()), range(5), cpu)
    assert found == [(item, 1) for item in range(5)]
    assert torch.get_num_threads() == 2
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda item: 1 / item, range(5), cpu)


def assert_the_team_plays_as_one_worker(experiment):
    adversary, weights = experiment.adversary, snapshot(experiment.task.model)
    state = adversary.state_dict()
    turns = [Assignment(1, c, {}, state if c in adversary.malicious else None) for c in range(10)]
    torch.set_num_threads(1)
    alone = [experiment.worker().play(turn, weights, adversary) for turn in turns]
    torch.set_num_threads(2)
    together = Team(experiment).play(turns, weights, adversary)
    torch.testing.assert_close(list(map(vars, together)), list(map(vars, alone)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "values",
    [
        *({"attack_type": attack} for attack in built_in(ATTACKS)),
        {"attack_type": "badnets", "defense_type": "flip"},
        {"attack_type": "badnets", "ldp_epsilon": 10, "model_norm": "group"},
    ],
    ids=str,
)
def test_threads_change_no_upload(two_threads, values):
    assert_the_team_plays_as_one_worker(tiny_experiment(**QUICK | QUICK_ATTACKS | values))


def test_a_model_with_dropout_is_still_repeatable(two_threads):
    experiment = tiny_experiment(attack_type="badnets", model="lr")
    experiment.task.model.append(nn.Dropout())
    assert_the_team_plays_as_one_worker(experiment)


def test_a_users_client_code_keeps_its_seeded_global_generator(two_threads, monkeypatch):
    monkeypatch.setattr(DEFENSES, "_entries", DEFENSES.entries())

    @register_defense("noting")
    class Noting(Defense):
        def train_client(self, turn, train):
            turn.memory["draw"] = torch.rand(3)

    assert_the_team_plays_as_one_worker(
        tiny_experiment(attack_type="badnets", defense_type="noting")
    )


def test_filterfl_decides_alike_on_two_threads(two_threads):
    verdicts = []
    for threads in (1, 2):
        torch.set_num_threads(1)
        experiment = tiny_experiment(defense_type="filterfl")
        round = first_round(experiment)
        torch.set_num_threads(threads)
        verdicts.append([d.score for d in experiment.defense.aggregate(round).decisions])
    assert verdicts[1] == pytest.approx(verdicts[0], abs=0.05)


NO_TORCH = """\
import sys
from fedml_filterfl.cli import main
try:
    main(sys.argv[1:])
finally:
    assert "torch" not in sys.modules
"""


@pytest.mark.parametrize(
    "words",
    [
        "list filterfl adaptive badnets mnist resnet8 settings studies",
        "list nothing",
        "run mnist comm_rond=1 filterfl_radius=-1 attack_type=dba attack_trigger=iba",
    ],
)
def test_lists_and_config_errors_need_no_pytorch(words):
    quick, plain = command("python", "-c", NO_TORCH, *words.split()), invoke(*words.split())
    assert quick.returncode == plain.exit_code
    assert (quick.stdout + quick.stderr).split() == plain.output.split()


EVERY_CONFIG = """\
import sys
import fedml_filterfl
from fedml_filterfl.preflight import preflight
checks = lambda: [fedml_filterfl.load_config("mnist", [word]) for word in sys.argv[1:]]
sys.exit(not preflight(checks))
"""


def test_the_check_without_pytorch_accepts_every_algorithm():
    words = [f"defense_type={name}" for name in built_in(DEFENSES)]
    words += [f"attack_type={name}" for name in built_in(ATTACKS)]
    result = command("python", "-c", EVERY_CONFIG, *words)
    assert result.returncode == 0, result.stderr
