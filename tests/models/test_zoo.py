"""Every registered attack and defense on odd models: only what trains may move."""

from functools import cache
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from fedml_filterfl import InputError, register_model, run
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.core.updates import Layout, snapshot
from fedml_filterfl.learning.task import load_task
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.rounds.server import Server
from tests.defenses.rounds import built_in
from tests.defenses.test_against_attacks import QUICK, QUICK_ATTACKS
from tests.support import ROOT, TINY, command, play_round, tiny_config

PLUGINS = {"plugins": [TINY["plugins"], str(ROOT / "tests/models/zoo.py")]}
STILL = {
    "frozen_first": ["first.weight", "first.bias", "hidden.bias"],
    "frozen_encoder": ["first.weight", "second.weight", "hidden.weight", "middle.2.bias"],
    "tied": [],
    "shared_and_wrapped": [],
    "reparametrised": ["norm.weight", "precise"],
    "masked": ["mask", "scale", "used"],
}
CASES = [
    *({"defense_type": name, "attack_type": "badnets"} for name in built_in(DEFENSES)),
    *({"attack_type": name, "attack_scale": 2} for name in built_in(ATTACKS)),
    {"defense_type": "norm_diff_clipping, filterfl, weak_dp", "attack_type": "badnets"},
    {"ldp_epsilon": 10},
]


@cache
def task(model):
    return load_task(tiny_config(**QUICK, **PLUGINS, model=model).settings)


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(next(iter(case.values()))))
@pytest.mark.parametrize("model", STILL)
def test_only_what_trains_moves(model, case):
    values = QUICK | QUICK_ATTACKS | PLUGINS | {"attack_malicious_fraction": 0.1, "dba_pieces": 1}
    config = tiny_config(**values | case, model=model, comm_round=3)
    if model == "reparametrised" and "ldp_epsilon" in case:
        with pytest.raises(InputError, match="BatchNorm"):
            Experiment.build(config, task(model))
        return
    experiment = Experiment.build(config, task(model))
    server = Server(config.settings, task(model), experiment.defense, experiment.adversary, Mock())
    start, layout, uploads = server.weights, Layout.of(task(model).model), []
    for _ in range(3):
        play_round(experiment, server, lambda sent: uploads.extend(sent) or sent)
        assert not any(d.reason.startswith("screened") for d in server.decisions.values())
    for weights in (server.weights, *(upload.weights for upload in uploads)):
        assert all(torch.equal(weights[name], start[name]) for name in STILL[model])
    assert all(not torch.equal(layout.flatten(u.weights), layout.flatten(start)) for u in uploads)
    if "attack_scale" in case or case.get("defense_type") in ("median", "weak_dp", "rlr"):
        assert not torch.equal(layout.flatten(server.weights), layout.flatten(start))


def test_a_tied_weight_counts_once_and_a_defenses_result_reaches_all_its_names():
    model = task("tied").model
    layout, before = Layout.of(model), snapshot(model)
    assert len(layout.flatten(before)) == sum(p.numel() for p in model.parameters())
    moved = layout.conform(before | {"middle.0.weight": before["middle.0.weight"] + 1}, before)
    assert torch.equal(moved["middle.2.weight"], before["middle.0.weight"] + 1)


def test_neurotoxin_chooses_among_what_trains():
    config = tiny_config(**QUICK, **PLUGINS, model="frozen_encoder", attack_type="neurotoxin")
    experiment = Experiment.build(config, task("frozen_encoder"))
    server = Server(
        config.settings, experiment.task, experiment.defense, experiment.adversary, Mock()
    )
    server.open_round()
    [attack] = [a for a in server.assignments if a.coalition is not None]
    upload = experiment.worker().play(attack, server.weights, experiment.adversary).weights
    assert sum(int((upload[n] != t).sum()) for n, t in server.weights.items()) == 0.75 * (8 * 4 + 4)


@pytest.mark.parametrize("form", ["tied once", "prefixed", "float16"])
def test_a_first_model_loads_as_people_save_it(form, tmp_path):
    model, path = task("tied").model, tmp_path / "first.safetensors"
    weights = {name: tensor.clone().contiguous() for name, tensor in model.state_dict().items()}
    if form == "tied once":
        plain = tiny_config(**PLUGINS, model="tied")
        saved = load_task(plain.settings).model.to(memory_format=torch.contiguous_format)
        save_model(saved, path)
    elif form == "prefixed":
        save_file({f"module._orig_mod.{name}": t for name, t in weights.items()}, path)
    else:
        save_file({name: t.half() for name, t in weights.items()}, path)
    config = tiny_config(**PLUGINS, model="tied", initial_model=path, random_seed=5)
    loaded = load_task(config.settings).model.state_dict()
    torch.testing.assert_close(dict(loaded), weights, atol=1e-3, rtol=0)


def test_a_first_model_that_cannot_fit_says_why(tmp_path):
    weights = {
        n: t.clone().contiguous() for n, t in task("frozen_first").model.state_dict().items()
    }
    save_file(weights, "untied.safetensors")
    torch.save(weights, "model.pt")
    for file, cause in (("untied.safetensors", "ties middle.2.weight"), ("model.pt", "save_model")):
        with pytest.raises(InputError, match=cause):
            load_task(tiny_config(**PLUGINS, model="tied", initial_model=file).settings)


def test_state_that_cannot_be_sent_is_refused_by_name():
    @register_model("with_phases")
    def with_phases(shape, classes, settings):
        model = nn.Sequential(nn.Flatten(), nn.Linear(432, classes))
        model.register_buffer("phases", torch.ones(2, dtype=torch.cfloat))
        return model

    with pytest.raises(InputError, match=r"phases .* persistent=False"):
        run(tiny_config(model="with_phases"))


def test_a_model_too_large_for_the_memory_is_refused():
    script = "ulimit -v 8000000; exec filterfl run demo model=resnet34 model_width=1024"
    result = command("python", "-c", f"import os; os.execlp('sh', 'sh', '-c', {script!r})")
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "model_width 1024" in result.stderr and "GiB" in result.stderr
