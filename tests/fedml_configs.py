"""A config as FedML's users write them, and data in FedML's formats with some variety in it."""

import json
import pickle
from pathlib import Path

import numpy as np

from fedml_filterfl import load_config
from fedml_filterfl.settings.files import dump_yaml

STOCK = {
    "training_type": "simulation",
    "backend": "sp",
    "config_version": "release",
    "dataset": "mnist",
    "data_cache_dir": "data",
    "partition_method": "hetero",
    "partition_alpha": 0.5,
    "model": "lr",
    "federated_optimizer": "FedAvg",
    "client_id_list": None,
    "client_num_in_total": 4,
    "client_num_per_round": 4,
    "comm_round": 1,
    "epochs": 1,
    "batch_size": 10,
    "client_optimizer": "sgd",
    "learning_rate": 0.03,
    "weight_decay": 0.001,
    "frequency_of_the_test": 1,
    "using_gpu": False,
}


def stock_file(**values):
    Path("stock.yaml").write_text(dump_yaml({"train_args": STOCK | values}))
    return Path("stock.yaml")


def stock_config(*overrides, **values):
    return load_config(stock_file(**values), overrides)


def leaf(sizes=(7, 12, 23, 10, 14, 11)):
    """LEAF's JSON, standardised pixel by pixel, with one pixel that never varies."""
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        data = {}
        for user, size in enumerate(sizes):
            values = rng.normal(size=(size, 784)).round(2) * (np.arange(784) > 0)
            data[f"f_{user}"] = {"x": values.tolist(), "y": (np.arange(size) % 10.0).tolist()}
        (folder := Path("data/MNIST", split)).mkdir(parents=True)
        (folder / "all.json").write_text(json.dumps({"users": list(data), "user_data": data}))


def cifar10(per_batch=10):
    rng = np.random.default_rng(0)
    (folder := Path("data/cifar-10-batches-py")).mkdir(parents=True)
    for start, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        rows = rng.integers(256, size=(per_batch, 3072), dtype=np.uint8)
        labels = [(start + row) % 10 for row in range(per_batch)]
        (folder / name).write_bytes(pickle.dumps({"data": rows, "labels": labels}, 2))
