"""BadNets against FilterFL gives the standalone run's results, bit for bit, on every backend."""

import subprocess
from pathlib import Path
from shutil import which

import pytest

from fedml_filterfl import run
from tests.backends import leaving_nothing, need, need_module, need_services, results
from tests.support import BIN, tiny_config, tiny_file

EXPERIMENT = {
    "attack_type": "badnets",
    "defense_type": "filterfl",
    "comm_round": 3,
    "client_num_per_round": 5,
    "client_weighting": "samples",
    "worker_num": 2,
    "feature_skew": 0.3,
    "epochs": [1, 2],
    "client_dropout": 0.2,
    "record_uploads": True,
    "federated_optimizer": "FedOpt",
    "server_optimizer": "yogi",
}


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    folder = run(tiny_config(**EXPERIMENT, run_dir=tmp_path_factory.mktemp("standalone")))
    assert folder.table("decisions").malicious.any()
    return results(folder.path)


@pytest.mark.parametrize(
    ("training_type", "backend", "check"),
    [
        ("simulation", "MPI", lambda: need_module("mpi4py")),
        ("cross_silo", "GRPC", lambda: need_module("grpc")),
        ("cross_silo", "MQTT_S3", need_services),
        ("cross_device", "MQTT_S3_MNN", need_services),
    ],
)
def test_started_by_us(standalone, tmp_path, capfd, training_type, backend, check):
    check()
    with leaving_nothing(tmp_path):
        folder = run(tiny_config(**EXPERIMENT, training_type=training_type, backend=backend))
    assert results(folder.path) == standalone
    assert capfd.readouterr().out == ""


def test_cross_silo_under_the_users_mpiexec(standalone, tmp_path):
    need_module("mpi4py")
    file = tiny_file(tmp_path, **EXPERIMENT, training_type="cross_silo", backend="MPI")
    words = [BIN / "mpiexec", "-n", "3", BIN / "fedml", "run", "--cf", file, "run_dir=out"]
    with leaving_nothing(tmp_path):
        done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Report:") == 1
    assert results(tmp_path / "out") == standalone


def test_mpi_over_two_hosts(standalone, tmp_path):
    need_module("mpi4py")
    private = ["unshare", "--map-root-user", "--net", "--uts", "--mount"]
    need(all(map(which, ("unshare", "nsenter", "ip"))), "unshare, nsenter and ip")
    need(subprocess.run([*private, "true"]).returncode == 0, "the right to make namespaces")
    file = tiny_file(tmp_path, **EXPERIMENT, backend="MPI", run_dir="disk/out")
    script = Path(__file__).with_name("two_hosts.sh")
    with leaving_nothing(tmp_path):
        done = subprocess.run(
            [*private, "sh", script, BIN / "mpiexec", BIN / "filterfl", "run", file],
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert done.returncode == 0, done.stderr
    assert results(tmp_path / "disk" / "out") == standalone
    uploads = EXPERIMENT["comm_round"] * EXPERIMENT["client_num_per_round"]
    assert int((tmp_path / "received").read_text()) > uploads * len(standalone["model"])
