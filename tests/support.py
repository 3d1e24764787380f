"""Small configs, and ways to run them."""

import subprocess
import sys
from pathlib import Path

import torch
from click.testing import CliRunner

from fedml_filterfl.commands.main import main
from fedml_filterfl.core.updates import Layout, snapshot
from fedml_filterfl.defenses.base import Round
from fedml_filterfl.learning.task import load_task
from fedml_filterfl.rounds.client import Assignment
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.settings.config import check_config
from fedml_filterfl.settings.files import dump_yaml

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
TINY = {
    "plugins": str(ROOT / "tests" / "tiny.py"),
    "dataset": "tiny",
    "model": "tiny_bn",
    "client_num_in_total": 10,
    "client_num_per_round": 6,
    "comm_round": 2,
    "epochs": 1,
    "batch_size": 16,
    "frequency_of_the_test": 1,
    "using_gpu": False,
    "defense_device": "cpu",
    "attack_target": 1,
    "attack_malicious_fraction": 0.3,
}


def tiny_config(**values):
    return check_config(TINY | values)


def tiny_file(folder, **values):
    path = folder / "tiny.yaml"
    path.write_text(dump_yaml({"train_args": TINY | values}))
    return path


def tiny_experiment(**values):
    config = tiny_config(**values)
    return Experiment.build(config, load_task(config.settings))


def play_round(experiment, server, tamper=lambda uploads: uploads):
    """Take the place of a FedML engine for one round."""
    server.open_round()
    worker = experiment.worker()
    uploads = [worker.play(a, server.weights, experiment.adversary) for a in server.assignments]
    server.close_round(server.aggregate(tamper(uploads)))


def first_round(experiment):
    """What a defense would be given if the first six clients trained honestly."""
    model, worker = experiment.task.model, experiment.worker()
    previous, clients = snapshot(model), list(range(6))
    uploads = [worker.play(Assignment(1, c), previous, None).weights for c in clients]
    generator = torch.Generator().manual_seed(0)
    return Round(1, previous, uploads, clients, [1] * 6, Layout.of(model), generator)


def command(*words, **options):
    """Run an installed command as a user would."""
    words = [str(BIN / words[0]), *map(str, words[1:])]
    return subprocess.run(words, capture_output=True, text=True, timeout=600, **options)


def invoke(*words):
    """Run ``filterfl`` in this process, which is far quicker."""
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
