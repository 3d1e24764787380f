import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# One thread here and in every child process: tests run side by side, and must agree bit for bit.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FILTERFL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def real_data():
    """The folder named by FILTERFL_TEST_DATA, which holds mnist/."""
    if "FILTERFL_TEST_DATA" not in os.environ:
        pytest.skip("set FILTERFL_TEST_DATA to a folder that holds mnist/")
    return Path(os.environ["FILTERFL_TEST_DATA"])
