"""An existing FedML script, without and with ``register()``."""

import argparse
from collections import Counter

import pytest
import torch
from torch import nn

import fedml_filterfl
from fedml_filterfl import InputError
from fedml_filterfl.adapter import patches, script
from fedml_filterfl.adapter.script_data import image_shape
from fedml_filterfl.adapter.security import take_slots
from fedml_filterfl.runs.folder import RunFolder
from tests.support import ROOT, command

fedml = patches.fedml


def script_inputs():
    return (torch.rand(40, 144) - 0.2) / 0.3, torch.arange(40) % 3, nn.Linear(144, 3)


@pytest.fixture
def run_script(monkeypatch, tmp_path):
    """Run a script with flat, normalised inputs, its own trainer and its own aggregator."""
    from fedml.core import FedMLAttacker, FedMLDefender
    from fedml.ml.aggregator.default_aggregator import DefaultServerAggregator
    from fedml.ml.trainer.my_model_trainer_classification import ModelTrainerCLS

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(fedml.FedMLRunner, "__init__", fedml.FedMLRunner.__init__)
    monkeypatch.setattr(FedMLDefender, "_defender_instance", None)
    monkeypatch.setattr(FedMLAttacker, "_attacker_instance", None)
    script.register.cache_clear()
    patches.go_offline()
    calls = Counter()

    class Trainer(ModelTrainerCLS):
        def train(self, *args):
            calls["trainer"] += 1
            super().train(*args)

    class Aggregator(DefaultServerAggregator):
        def aggregate(self, uploads):
            calls["aggregator"] += 1
            return uploads[0][1] if hasattr(self.args, "bypass") else super().aggregate(uploads)

    def run(**values):
        settings = {
            "training_type": "simulation",
            "backend": "sp",
            "federated_optimizer": "FedAvg",
            "dataset": "own",
            "client_num_in_total": 4,
            "client_num_per_round": 4,
            "comm_round": 2,
            "epochs": 1,
            "batch_size": 8,
            "client_optimizer": "sgd",
            "learning_rate": 0.01,
            "frequency_of_the_test": 1,
            "enable_wandb": False,
            "a_key_of_the_scripts_own": 1,
            "alpha": 3,
        }
        args = fedml.init(argparse.Namespace(**settings | values), should_init_logs=False)
        inputs, labels, model = script_inputs()
        loaders = {c: [(inputs[c::4], labels[c::4])] for c in range(4)}
        dataset = [
            40,
            40,
            None,
            [(inputs, labels)],
            dict.fromkeys(loaders, 10),
            loaders,
            loaders,
            3,
        ]
        parts = Trainer(model, args), Aggregator(model, args)
        fedml.FedMLRunner(args, torch.device("cpu"), dataset, model, *parts).run()
        return model

    yield run, calls
    take_slots()


ATTACK = {
    "enable_attack": True,
    "attack_type": "badnets",
    "attack_target": 1,
    "attack_malicious_fraction": 0.25,
}


def test_stock_fedml_ignores_the_trainer_aggregator_attack_and_defense(run_script):
    run, calls = run_script
    plain = run()
    impossible = {"enable_defense": True, "defense_type": "krum", "byzantine_client_num": 99}
    assert torch.equal(run(**ATTACK, **impossible).weight, plain.weight)
    assert not calls


def test_after_register_all_four_take_effect(run_script, tmp_path):
    run, calls = run_script
    fedml_filterfl.register()
    clean = run(run_dir="clean")
    assert calls == {"trainer": 8, "aggregator": 2}
    attacked = run(**ATTACK)
    defended = run(**ATTACK, enable_defense=True, defense_type="ideal", run_dir="defended")
    assert calls["trainer"] == 8 + 6 + 6
    assert len({model.weight.sum().item() for model in (clean, attacked, defended)}) == 3
    decisions = RunFolder(tmp_path / "defended").table("decisions")
    assert decisions.excluded.sum() == decisions.malicious.sum() == 2


def test_honest_training_is_the_scripts_own_and_is_averaged(run_script):
    fedml_filterfl.register()
    model = run_script[0](run_dir="ours", comm_round=1)
    # One full batch for each client, by plain SGD: their mean is one step on all the data.
    torch.manual_seed(0)
    inputs, labels, start = script_inputs()
    nn.functional.cross_entropy(start(inputs), labels).backward()
    torch.testing.assert_close(model.weight, start.weight - 0.01 * start.weight.grad)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"enable_attack": True, "attack_type": "badnet"}, "Did you mean 'badnets'"),
        ({"defense_type": "filterfl", "filterfl_histroy": 1}, "filterfl_history"),
        ({"defense_type": "flip"}, "changes local training"),
        ({"defense_type": "filterfl", "bypass": True}, "bypasses the defense"),
        ({"defense_type": "filterfl", "federated_optimizer": "FedProx"}, "FedAvg"),
        ({"defense_type": "filterfl", "training_type": "cross_device"}, "standalone"),
    ],
)
def test_nothing_runs_silently_undefended(run_script, values, message):
    fedml_filterfl.register()
    with pytest.raises(InputError, match=message):
        run_script[0](**values)


def test_inputs_are_recognised_as_images():
    shapes = [image_shape(torch.Size(s)) for s in ((784,), (3072,), (28, 28), (3, 8, 9))]
    assert shapes == [(1, 28, 28), (3, 32, 32), (1, 28, 28), (3, 8, 9)]
    with pytest.raises(InputError, match="not an image"):
        image_shape(torch.Size([80]))


def test_the_example_script_is_defended(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    example = ROOT / "examples" / "fedml_script"
    result = command("python", f"{example}.py", "--cf", f"{example}.yaml")
    assert result.returncode == 0, result.stderr
    [summary] = [RunFolder(path).summary() for path in tmp_path.glob("runs/*")]
    assert summary["ma"] > 70
    assert summary["asr"] < 10
    assert summary["far"] < 50
