import pytest
import torch

from fedml_filterfl.core.screening import find_fault
from tests.data import miniatures as mini
from tests.support import play_round, tiny_experiment

FORMATS = {
    "mnist": mini.mnist,
    "fashion_mnist": mini.mnist,
    "mnist_pairs": mini.mnist,
    "cifar10": mini.cifar10,
    "cifar100": mini.cifar100,
    "gtsrb": mini.gtsrb,
    "tiny_imagenet": mini.tiny_imagenet,
    "image_folder": lambda root: mini.class_folders(root, size=(21, 13)),
    "fedml:mnist": mini.leaf_mnist,
    "fedml:femnist": mini.femnist,
    "fedml:fed_cifar100": mini.fed_cifar100,
    "fedml:cifar10": mini.cifar10,
}


@pytest.fixture(autouse=True)
def _no_reports(monkeypatch):
    """Drawing a report takes longer than the round."""
    monkeypatch.setattr("fedml_filterfl.runs.recorder.Recorder.finish", lambda *_: None)


def train_a_round(tmp_path, dataset, model, **values):
    experiment = tiny_experiment(
        dataset=dataset,
        data_cache_dir=FORMATS[dataset](tmp_path / "data"),
        model=model,
        client_num_in_total=3,
        client_num_per_round=2,
        partition_method="homo",
        comm_round=1,
        attack_type="badnets",
        attack_malicious_fraction=0.6,
        attack_epochs=1,
        **values,
    )
    with experiment.serve() as (server, _):
        before = server.weights
        play_round(experiment, server)
    assert not any(decision.excluded for decision in server.decisions.values())
    assert find_fault(server.weights, before) is None
    last = [name for name, _ in experiment.task.model.named_parameters()][-1]
    assert not torch.equal(server.weights[last], before[last])


@pytest.mark.parametrize("model", ["lr", "cnn", "resnet8", "resnet18", "resnet34", "vgg16"])
@pytest.mark.parametrize("dataset", FORMATS)
def test_our_models(tmp_path, dataset, model):
    train_a_round(tmp_path, dataset, model, model_width=2)


@pytest.mark.parametrize(
    ("dataset", "model"),
    [
        ("fedml:mnist", "lr"),
        ("gtsrb", "lr"),
        ("fedml:femnist", "cnn"),
        ("gtsrb", "cnn_web"),
        ("fedml:fed_cifar100", "resnet18_gn"),
        ("fedml:fed_cifar100", "resnet20"),
        ("fedml:fed_cifar100", "resnet56"),
        ("fedml:fed_cifar100", "mobilenet"),
        ("fedml:fed_cifar100", "mobilenet_v3"),
    ],
)
def test_fedmls_models(tmp_path, dataset, model, capsys):
    train_a_round(tmp_path, dataset, f"fedml:{model}")
    assert "num_channels" not in capsys.readouterr().out
