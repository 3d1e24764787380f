"""Under ``defaults: fedml``, stock FedML's loader, trainer and aggregator give our weights."""

import copy
import json
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import fedml
import numpy as np
import pytest
import torch
from fedml.data.MNIST.data_loader import load_partition_data_mnist
from fedml.ml.aggregator.agg_operator import FedMLAggOperator
from fedml.ml.trainer.fedprox_trainer import FedProxModelTrainer
from fedml.ml.trainer.my_model_trainer_classification import ModelTrainerCLS
from fedml.model.cv.resnet import resnet20
from fedml.simulation.sp.fedavg import FedAvgAPI
from safetensors.torch import load_file

from fedml_filterfl import InputError, Recipe, load_config, run
from fedml_filterfl.adapter.hub_data import NORMALISATION
from fedml_filterfl.core.updates import snapshot
from fedml_filterfl.data.augment import Cutout
from fedml_filterfl.data.base import Share
from fedml_filterfl.learning.task import load_task
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.rounds.server import Server
from fedml_filterfl.studies.places import Places
from tests import fedml_configs
from tests.data import miniatures
from tests.fedml_configs import STOCK, stock_config
from tests.support import invoke, play_round


def stock_round(model, args, clients):
    """Return FedML's aggregate for (sample count, batches) of each client."""
    kind = FedProxModelTrainer if args.federated_optimizer == "FedProx" else ModelTrainerCLS
    uploads = []
    for count, batches in clients:
        trainer = kind(copy.deepcopy(model), args)
        trainer.train(batches, "cpu", args)
        uploads.append((count, trainer.get_model_params()))
    return FedMLAggOperator.agg(Namespace(federated_optimizer="FedAvg"), uploads)


def assert_same_step(ours, theirs, start, tolerance):
    """Compare each float tensor, against the length of the step that FedML's has taken."""
    assert ours.keys() == theirs.keys()
    for name in (name for name in ours if ours[name].is_floating_point()):
        step = (theirs[name] - start[name]).norm()
        assert (ours[name] - theirs[name]).norm() < tolerance * step, name


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"client_optimizer": "adam", "learning_rate": 0.001},
        {"federated_optimizer": "FedProx", "fedprox_mu": 2.0},
        {"federated_optimizer": "FedOpt", "server_optimizer": "sgd", "server_lr": 0.5},
        {"federated_optimizer": "FedOpt", "server_optimizer": "adam", "server_lr": 0.01},
        {"federated_optimizer": "FedOpt", "server_optimizer": "adagrad", "server_lr": 0.01},
    ],
    ids=lambda values: "-".join(map(str, values.values())),
)
def test_a_whole_mnist_run_from_the_file_alone(values):
    fedml_configs.leaf()
    values = {"comm_round": 3, "epochs": 2, "client_num_per_round": 3} | values
    config, args = stock_config(**values), Namespace(**STOCK | values)
    start = snapshot(load_task(config.settings).model)
    experiment = Experiment.load(config)
    server = Server(experiment.config.settings, experiment.task, experiment.defense, None, Mock())

    loaded = load_partition_data_mnist(args, 10, "data/MNIST/train", "data/MNIST/test")
    total, counts, batches = loaded[0], loaded[5], loaded[6]
    model = fedml.model.create(args, 10)
    model.load_state_dict(start)
    rules = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adagrad": torch.optim.Adagrad}
    optimizer = rules[values.get("server_optimizer", "sgd")](
        model.parameters(), values.get("server_lr", 1)
    )
    for round in range(3):
        play_round(experiment, server)
        sampled = FedAvgAPI._client_sampling(None, round, total, 3)
        aggregate = stock_round(model, args, [(counts[c], batches[c]) for c in sampled])
        for name, parameter in model.named_parameters():
            parameter.grad = parameter.detach() - aggregate[name]
        optimizer.step()
    ours, theirs = dict(server.weights), model.state_dict()
    # The first pixel gets no gradient, and an adaptive server makes a whole step of rounding.
    for weights in (ours, theirs, start) if "server_lr" in values else ():
        weights["linear.weight"] = weights["linear.weight"][:, 1:]
    assert_same_step(ours, theirs, start, 1e-4)


@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.03), ("adam", 0.001)])
def test_a_round_with_batchnorm_from_the_same_batches(optimizer, rate, monkeypatch):
    """In float64: a deep network, and Adam more so, magnifies float32's rounding."""
    fedml_configs.cifar10(per_batch=7)
    values = {"dataset": "cifar10", "model": "resnet20", "client_optimizer": optimizer}
    values |= {"client_num_in_total": 2, "client_num_per_round": 2, "learning_rate": rate}
    experiment = Experiment.load(stock_config(**values, batch_size=5))
    task, epochs, batches = experiment.task, [], Recipe.batches

    def keep(*arguments):
        epochs.append([(images.double(), labels) for images, labels in batches(*arguments)])
        return epochs[-1]

    monkeypatch.setattr(Recipe, "batches", keep)
    task.model.double()
    server = Server(experiment.config.settings, task, experiment.defense, None, Mock())
    start, sizes = server.weights, list(map(len, task.clients))
    play_round(experiment, server)
    assert sizes[0] != sizes[1] and list(map(len, epochs)) == [size // 5 for size in sizes]

    model = resnet20(10).double()
    model.load_state_dict(start)
    mean, std = task.model.pixel_mean, task.model.pixel_std
    inputs = [[((images - mean) / std, labels) for images, labels in epoch] for epoch in epochs]
    theirs = stock_round(model, Namespace(**STOCK | values), zip(sizes, inputs, strict=True))
    assert_same_step(server.weights, theirs, start, 1e-6)


@pytest.mark.parametrize(
    "module", ["cifar10.efficient_loader", "cifar100.data_loader", "cinic10.data_loader"]
)
def test_the_normalisation_is_that_of_fedmls_loader(module):
    name = module.partition(".")[0]
    _, test = getattr(import_module(f"fedml.data.{module}"), f"_data_transforms_{name}")()
    last = test.transforms[-1]
    assert NORMALISATION[f"fedml:{name}"] == (tuple(last.mean), tuple(last.std))


def test_cutout_covers_what_fedmls_does(monkeypatch):
    from fedml.data.cifar10.efficient_loader import Cutout as Stock

    images, colour = torch.rand(40, 3, 32, 32), torch.tensor([0.2, 0.4, 0.6]).view(3, 1, 1)
    ours = Cutout(16, colour)(images, torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(0)
    centres = torch.stack([torch.randint(32, (40,), generator=generator) for _ in "yx"], 1)
    monkeypatch.setattr(np.random, "randint", Mock(side_effect=centres.flatten().tolist()))
    assert torch.equal(ours - colour, torch.stack([Stock(16)(image) for image in images - colour]))


def test_femnist_reaches_the_model_as_stored():
    miniatures.femnist(Path("data"))
    task = load_task(stock_config(dataset="femnist", model="cnn").settings)
    assert (task.model.pixel_mean.item(), task.model.pixel_std.item()) == (0, 1)


def test_a_client_with_less_than_a_batch_still_trains():
    def sizes(count):
        data = Share(torch.zeros(count, 1, 4, 4), torch.zeros(count), torch.arange(count))
        batches = Recipe(1, 4, 0.1, drop_last=True).batches(data, torch.Generator())
        return [len(labels) for _, labels in batches]

    assert (sizes(3), sizes(4), sizes(11)) == ([3], [4], [4, 4])


def test_the_folder_stores_what_was_resolved_and_can_be_resumed_and_replayed():
    fedml_configs.leaf()
    Path("boot.sh").write_text("touch booted")
    Path("boot.sh").chmod(0o755)
    values = {"bootstrap": "./boot.sh", "frequency_of_the_test": 3, "record_uploads": True}
    file = fedml_configs.stock_file(**values, comm_round=2, run_dir="out")
    output = invoke("run", file).stderr
    assert "client_num_in_total is 6, not 4" in output and "is not run" in output
    assert not Path("booted").exists()

    longer = run(load_config(file, ["comm_round=5"]), resume=True)
    assert list(longer.table("metrics")["round"]) == [1, 4, 5]
    stored = longer.settings()
    assert [stored[key] for key in ("client_num_in_total", "weight_decay")] == [6, 0]
    repeated = run(load_config("out")).path / "model.safetensors"
    torch.testing.assert_close(
        load_file(repeated), load_file("out/model.safetensors"), rtol=0, atol=0
    )
    assert invoke("replay", "out", "defense_type=median").exit_code == 0
    placed, _ = Places(Path.cwd()).place(load_config(file, ["comm_round=5"]), "label", None)
    assert (placed.settings.run_dir, placed.settings.client_num_in_total) == (longer.path, 6)


def test_a_run_that_began_with_our_defaults_resumes_only_with_them():
    miniatures.mnist(Path("data"))
    fedml_configs.leaf()
    words = ["client_num_in_total=2", "client_num_per_round=2", "run_dir=out"]
    run(stock_config(*words, "defaults=filterfl"))
    with pytest.raises(InputError, match=r"momentum is 0, not 0\.9.* add defaults=filterfl"):
        run(stock_config(*words, "comm_round=2"), resume=True)
    longer = run(stock_config(*words, "comm_round=2", "defaults=filterfl"), resume=True)
    assert longer.summary()["rounds"] == 2


def test_an_earlier_run_that_trained_on_mnists_test_files_says_so():
    fedml_configs.leaf()
    folder = run(stock_config("run_dir=out"))
    assert not folder.identity().cautions()
    stored = json.loads(Path("out/identity.json").read_text())
    del stored["settings"]["defaults"]
    Path("out/identity.json").write_text(json.dumps(stored))
    assert invoke("report", "out").exit_code == 0
    assert "on its test images" in Path("out/report/table.csv").read_text()
    with pytest.raises(InputError, match="on its test images"):
        run(load_config("out", ["comm_round=2", "run_dir=out"]), resume=True)


def test_a_sweep_says_what_was_overruled(monkeypatch):
    fedml_configs.leaf()
    Path("study.yaml").write_text(
        f"base: {fedml_configs.stock_file()}\ngrid: {{random_seed: [0, 1]}}"
    )
    monkeypatch.setattr("fedml_filterfl.studies.sweep.state", lambda _: "finished")
    output = invoke("sweep", "study.yaml", "--out", "out").stderr
    assert output.count("Note: weight_decay is 0, not 0.001") == 1


def test_the_files_clients_can_be_pooled_but_not_outnumbered():
    fedml_configs.leaf((7, 12))
    pooled = stock_config(client_num_in_total=1, client_num_per_round=1)
    assert list(map(len, Experiment.load(pooled).task.clients)) == [19]
    with pytest.raises(InputError, match=r"\(4\) is more than the number of clients .* \(2\)"):
        Experiment.load(stock_config())
    with pytest.raises(InputError, match="normalised pixel by pixel"):
        Experiment.load(stock_config("image_size=16"))
