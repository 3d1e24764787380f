import subprocess
import threading

import pytest

from fedml_filterfl import InputError, run
from fedml_filterfl.core.errors import RunFailed
from tests.backends import (
    REMEMBERING,
    eventually,
    leaving_nothing,
    need_services,
    remembering,
    results,
)
from tests.support import BIN, tiny_file

need_services()
DEVICES = {"training_type": "cross_device", "backend": "MQTT_S3_MNN", "worker_num": 1}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("devices") / "run"


@pytest.mark.parametrize(
    ("fault", "values", "cause"),
    [
        ("client:1:hang", {"round_timeout": 1}, "no answer from .*device 6 in 1 s"),
        ("client:2:raise", {}, r"device \d stopped: KeyError: 'planted fault'"),
    ],
)
def test_a_fault_ends_the_run(path, tmp_path, fault, values, cause):
    with leaving_nothing(tmp_path, fault), pytest.raises(RunFailed, match=cause):
        run(remembering(path, **DEVICES | values), resume=True)


def test_the_death_of_a_service_ends_the_run(tmp_path):
    def kill_broker():
        eventually(job.hanging)  # in mid-round, so that every run meets the same moment
        eventually(lambda: [p.kill() for p in job.processes() if p.name() == "mosquitto"])

    with leaving_nothing(tmp_path, "client:1:hang") as job:
        killer = threading.Thread(target=kill_broker)
        killer.start()
        with pytest.raises(RunFailed, match="Mosquitto was killed by signal 9"):
            run(remembering(None, **DEVICES))
        killer.join()


def test_all_is_on_loopback_and_goes_when_the_server_is_killed(path, tmp_path):
    file = tiny_file(tmp_path, **REMEMBERING, **DEVICES, run_dir=str(path))
    with leaving_nothing(tmp_path, "client:4:hang") as job:
        server = subprocess.Popen([BIN / "filterfl", "run", file, "--resume"])
        eventually(job.hanging)
        connections = [c for process in job.processes() for c in process.net_connections()]
        server.kill()
        server.wait()
    assert sum(c.status == "LISTEN" for c in connections) >= 2
    hosts = {end.ip for c in connections for end in (c.laddr, c.raddr) if end}
    assert hosts <= {"127.0.0.1", "::1"}


def test_after_all_that_the_run_ends_as_if_whole(path):
    run(remembering(path, **DEVICES), resume=True)
    assert results(path) == results(run(remembering(None)).path)


def test_a_missing_program_is_named_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name, path: None)
    with pytest.raises(InputError, match="needs the program 'mosquitto'"):
        run(remembering(tmp_path / "run", **DEVICES))
    assert not (tmp_path / "run").exists()
