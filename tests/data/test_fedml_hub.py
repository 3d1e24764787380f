import json
import logging
import shutil
from argparse import Namespace
from importlib import import_module

import numpy as np
import pytest
import torch

from fedml_filterfl.adapter import hub_data as hub
from fedml_filterfl.core.errors import InputError
from tests.data import miniatures as mini

USERS = [[0, 1], [2, 3, 5, 6], [4, 9, 9]]


@pytest.fixture(autouse=True)
def _no_litter(capfd):
    handlers = list(logging.root.handlers)
    yield
    assert capfd.readouterr() == ("", "")
    assert len(logging.root.handlers) <= len(handlers) + 2  # pytest's own


def client_labels(data):
    return [data.train_labels[rows].tolist() for rows in data.shares]


def test_mnist_has_the_clients_of_fedmls_own_loader(tmp_path, lookups):
    from fedml.data.MNIST.data_loader import load_partition_data_mnist

    folder = mini.leaf_mnist(tmp_path) / "MNIST"
    stock = load_partition_data_mnist(Namespace(model="lr"), 99, folder / "train", folder / "test")
    data = mini.load("fedml:mnist", tmp_path)
    assert client_labels(data) == USERS == [sorted(b[0][1].tolist()) for b in stock[6].values()]
    assert torch.equal(mini.shown_labels(255 * data.test_images), data.test_labels)
    assert not lookups and not data.cautions


def test_mnist_trains_on_the_training_files_and_tests_on_the_others(tmp_path):
    test = {"users": ["f_0"], "user_data": {"f_0": {"x": [[0.5] * 784], "y": [7]}}}
    (mini.leaf_mnist(tmp_path) / "MNIST/test/all_data.json").write_text(json.dumps(test))
    data = mini.load("fedml:mnist", tmp_path)
    assert (client_labels(data), data.test_labels.tolist()) == (USERS, [7])


def test_standardised_mnist_in_its_archive_becomes_pixels(tmp_path, caching):
    made = mini.leaf_mnist(tmp_path / "made", lambda label: label - 3.0)
    shutil.make_archive(tmp_path / "MNIST", "zip", made)
    for _ in range(2):
        data = mini.load("fedml:mnist", tmp_path)
        torch.testing.assert_close(data.train_images[:, 0, 4, 4], data.train_labels / 9)
        assert "rescaled" in data.cautions[0]


@pytest.mark.parametrize(("name", "channels"), [("femnist", 1), ("fed_cifar100", 3)])
def test_hdf5_sets_keep_their_clients_and_whole_images(tmp_path, name, channels, caching):
    data = mini.load(f"fedml:{name}", getattr(mini, name)(tmp_path))
    assert (client_labels(data), data.shape[0]) == (USERS, channels)
    assert mini.agrees(data)


def test_femnist_clients_are_in_the_order_of_fedmls_own_loader(tmp_path, monkeypatch):
    module = import_module("fedml.data.FederatedEMNIST.data_loader")
    monkeypatch.setattr(module, "DEFAULT_TRAIN_CLIENTS_NUM", 3)
    stock = module.load_partition_data_federated_emnist("femnist", mini.femnist(tmp_path))
    assert [loader.dataset.tensors[1].tolist() for loader in stock[6].values()] == USERS


@pytest.mark.parametrize("method", ["hetero", "homo"])
def test_cifar10_has_the_clients_of_fedmls_own_loader(
    tmp_path, method, monkeypatch, capfd, lookups
):
    import fedml
    from torchvision.datasets import CIFAR10

    values = {"client_num_in_total": 4, "partition_method": method, "partition_alpha": 0.5}
    data = mini.load("fedml:cifar10", mini.cifar10(tmp_path, per_batch=20), **values)
    assert "same for every random_seed" in data.cautions[-1]
    assert capfd.readouterr() == ("", "") and not lookups

    monkeypatch.setattr(CIFAR10, "_check_integrity", lambda _: True)
    monkeypatch.setattr(CIFAR10, "_load_meta", lambda _: None)
    args = Namespace(dataset="cifar10", data_cache_dir=tmp_path, batch_size=8, **values)
    args.training_type = "simulation"
    loaders = fedml.data.load(args)[0][5].values()
    assert client_labels(data) == [loader.dataset.targets.tolist() for loader in loaders]
    capfd.readouterr()


@pytest.mark.parametrize(
    ("name", "write"),
    [("cifar100", lambda r: mini.cifar100(r, range(100))), ("cinic10", mini.cifar10_folders)],
)
def test_the_other_partitioned_sets_follow_the_seed(tmp_path, name, write):
    write(tmp_path)
    first, again, other = (
        mini.load(f"fedml:{name}", tmp_path, client_num_in_total=2, random_seed=seed)
        for seed in (0, 0, 1)
    )
    assert sorted(torch.cat(first.shares).tolist()) == list(range(len(first.train_labels)))
    assert client_labels(first) == client_labels(again) != client_labels(other)


@pytest.mark.parametrize("clients", [10, 11])
def test_a_hopeless_partition_ends(tmp_path, monkeypatch, clients):
    monkeypatch.setattr(hub, "MAX_DRAWS", 100)
    dirichlet = np.random.dirichlet
    mini.cifar10(tmp_path, per_batch=20)
    with pytest.raises(InputError, match="finds no way"):
        mini.load("fedml:cifar10", tmp_path, client_num_in_total=clients, partition_alpha=1)
    assert np.random.dirichlet is dirichlet


@pytest.mark.parametrize("name", ["gtsrb", "cifar", "shakespeare", ""])
def test_an_unknown_name_is_not_cifar10(tmp_path, name, lookups):
    with pytest.raises(InputError, match=r"unknown FedML image data set .* fedml:femnist"):
        mini.load(f"fedml:{name}", mini.cifar10(tmp_path))
    assert not lookups


@pytest.mark.parametrize(("name", "file"), [("mnist", "MNIST.zip"), ("femnist", "emnist_test.h5")])
def test_missing_files_are_named(tmp_path, name, file):
    with pytest.raises(InputError, match=f"Put in that folder.*{file}"):
        mini.load(f"fedml:{name}", tmp_path)


def test_damaged_files_are_named(tmp_path):
    for path in (mini.femnist(tmp_path) / "fed_emnist_test.h5", "MNIST/test/all_data.json"):
        if isinstance(path, str):
            path = mini.leaf_mnist(tmp_path) / path
        path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match=r"fed_emnist_test\.h5 is damaged"):
        mini.load("fedml:femnist", tmp_path)
    with pytest.raises(InputError, match=r"test/all_data\.json is damaged"):
        mini.load("fedml:mnist", tmp_path)
