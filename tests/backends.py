"""What the backends' tests share."""

import os
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from fedml_filterfl import InputError
from fedml_filterfl.cluster.services import find_programs
from fedml_filterfl.core.serialisation import unseal
from tests.support import TINY, tiny_config

REMEMBERING = {
    "plugins": [TINY["plugins"], str(Path(__file__).with_name("remembering.py"))],
    "defense_type": "remembering",
    "attack_type": "badnets",
    "data_cache_dir": "/unused",
    "comm_round": 5,
    "frequency_of_the_test": 2,
}


def need(present, what):
    """Skip without an optional part, except in CI, which must have them all."""
    if not present:
        if os.environ.get("CI"):
            pytest.fail(f"CI lacks {what}", pytrace=False)
        pytest.skip(f"needs {what}", allow_module_level=True)


def need_module(name):
    need(find_spec(name), f"the Python package {name}")


def need_services():
    need_module("MNN")
    try:
        find_programs()
    except InputError as error:
        need(False, f"a program ({error})")


def remembering(path, **values):
    return tiny_config(**REMEMBERING | {"run_dir": path} | values)


@contextmanager
def leaving_nothing(folder, fault=""):
    """Plant a fault, and check that no process or scratch folder from the block outlives it."""
    scratch = Path(tempfile.mkdtemp(dir=folder))

    def processes():
        found = psutil.process_iter(["environ", "cmdline", "ppid"])
        return [p for p in found if str(scratch) in str(p.info["environ"]) and not _is_tracker(p)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(scratch))
        patch.setattr(tempfile, "tempdir", str(scratch))
        patch.setenv("FAULT", fault)
        try:
            yield SimpleNamespace(processes=processes, hanging=(scratch / "hanging").exists)
            eventually(lambda: not processes())
            assert not list(scratch.glob("filterfl-*"))
        finally:
            for process in processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def eventually(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


def results(path):
    """Return all that a run found, exactly, without its timings."""
    metrics = (path / "metrics.csv").read_text().splitlines()
    pictures = path / "pictures.safetensors"
    return {
        "model": (path / "model.safetensors").read_bytes(),
        "pictures": pictures.exists() and pictures.read_bytes(),
        "uploads": [
            unseal(file.read_bytes())[1]["samples"] for file in sorted(path.glob("uploads/*"))
        ],
        "decisions": (path / "decisions.csv").read_text(),
        "metrics": [line.split(",")[:-3] for line in metrics],
    }


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != ".lock"}


def with_fault(fault):
    return os.environ | {"FAULT": fault}


def _is_tracker(process):
    """FedML's first lock starts multiprocessing's tracker, which lasts as long as we do."""
    ours = process.info["ppid"] == os.getpid()
    return ours and "resource_tracker" in str(process.info["cmdline"])
