import subprocess

import psutil
import pytest

from fedml_filterfl import InputError, run
from fedml_filterfl.cluster.addresses import free_ports, on_loopback, write_table
from fedml_filterfl.cluster.watch import listening
from fedml_filterfl.core.errors import RunFailed
from tests.backends import (
    REMEMBERING,
    eventually,
    leaving_nothing,
    need_module,
    remembering,
    results,
)
from tests.support import BIN, tiny_file

need_module("grpc")
GRPC = {"training_type": "cross_silo", "backend": "GRPC", "worker_num": 1}


@pytest.fixture
def apart(tmp_path):
    """Settings for a server and a silo that are started separately."""
    write_table(on_loopback(free_ports(2)), tmp_path / "table.csv")
    return GRPC | {"grpc_ipconfig_path": str(tmp_path / "table.csv")}


def start(folder, values, *words):
    command = [BIN / "filterfl", "run", tiny_file(folder, **REMEMBERING | values), *words]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def ended(process):
    shown = process.communicate(timeout=240)[1]
    assert "Traceback" not in shown
    return process.returncode, shown


def test_either_may_start_first_and_a_killed_server_resumes(tmp_path, apart):
    with leaving_nothing(tmp_path, "server:3:kill"):
        server = start(tmp_path, apart, "run_dir=run", "--rank", "0")
        assert any("Waiting for 1 silos" in line for line in server.stderr)
        status, shown = ended(start(tmp_path, apart, "--rank", "1", "--role", "client"))
        assert ended(server)[0] == -9
    assert status == 1
    assert "lost the server" in shown

    with leaving_nothing(tmp_path):
        silo = start(tmp_path, apart, "--rank", "1")
        assert any("Waiting for the server" in line for line in silo.stderr)
        run(remembering(tmp_path / "run", **apart), resume=True)
        assert ended(silo)[0] == 0
    assert results(tmp_path / "run") == results(run(remembering(None)).path)


def test_a_silo_that_dies_ends_the_run(tmp_path, apart):
    with leaving_nothing(tmp_path, "client:2:kill"):
        silo = start(tmp_path, apart, "--rank", "1")
        with pytest.raises(RunFailed, match="lost silo 1"):
            run(remembering(None, **apart))
        silo.communicate()


def test_a_silo_with_another_config_is_refused(tmp_path, apart):
    with leaving_nothing(tmp_path):
        silo = start(tmp_path, apart, "--rank", "1", "learning_rate=0.5")
        with pytest.raises(InputError, match=r"silo 1 does not run .* learning_rate is 0.5"):
            run(remembering(None, **apart))
        assert ended(silo)[0] == 1


def test_an_error_in_a_silo_ends_the_run(tmp_path):
    with leaving_nothing(tmp_path, "client:1:raise"), pytest.raises(RunFailed) as failure:
        run(remembering(None, **GRPC))
    assert "silo 1 stopped: KeyError: 'planted fault'" in str(failure.value)


def test_a_silent_silo_meets_the_time_out(tmp_path):
    silence = pytest.raises(RunFailed, match="no answer from silo 1 in 1 s; round_timeout")
    with leaving_nothing(tmp_path, "client:1:hang"), silence:
        run(remembering(None, **GRPC, round_timeout=1))


def test_a_server_alone_listens_on_loopback_only(monkeypatch):
    [port], seen = free_ports(1), set()

    def look(watch):
        connections = psutil.Process().net_connections("tcp")
        seen.update(c.laddr.ip for c in connections if c.laddr.port == port)
        return "seen" if seen else None

    monkeypatch.setattr("fedml_filterfl.cluster.children.Children.casualty", look)
    with pytest.raises(RunFailed, match="seen"):
        run(remembering(None, **GRPC, rank=0, grpc_base_port=port))
    assert {ip.removeprefix("::ffff:") for ip in seen} == {"127.0.0.1"}
    eventually(lambda: not listening(("127.0.0.1", port)))


@pytest.mark.parametrize(("rank", "absent"), [(0, "silo 1"), (1, "the server")])
def test_a_process_that_never_comes_meets_the_time_out(apart, rank, absent):
    with pytest.raises(RunFailed, match=f"no answer from {absent} in 1 s; start_timeout"):
        run(remembering(None, **apart, rank=rank, start_timeout=1))
