"""What the backends' tests share."""

import os
from pathlib import Path

from tests.support import TINY

REMEMBERING = {
    "plugins": [TINY["plugins"], str(Path(__file__).with_name("remembering.py"))],
    "defense_type": "remembering",
    "attack_type": "badnets",
    "data_cache_dir": "/unused",
    "comm_round": 5,
    "frequency_of_the_test": 2,
}


def results(path):
    """Return all that a run found, exactly, without its timings."""
    metrics = (path / "metrics.csv").read_text().splitlines()
    pictures = path / "pictures.safetensors"
    return {
        "model": (path / "model.safetensors").read_bytes(),
        "pictures": pictures.exists() and pictures.read_bytes(),
        "decisions": (path / "decisions.csv").read_text(),
        "metrics": [line.split(",")[:-3] for line in metrics],
    }


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != ".lock"}


def with_fault(fault):
    return os.environ | {"FAULT": fault}
