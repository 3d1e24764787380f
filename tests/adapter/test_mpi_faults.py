"""Each fault ends the whole job. They strike one run in turn, which must still end as if whole."""

import signal
import subprocess

import pytest

from fedml_filterfl import InputError, run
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

need_module("mpi4py")
MPI = {"backend": "MPI", "worker_num": 1}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("mpi") / "run"


def test_one_round_with_output_that_is_not_ascii(tmp_path, capfd):
    values = {"comm_round": 1, "attack_type": "byzantine"}
    folder = run(remembering(tmp_path / "one", **values, **MPI))
    assert "ASR –" in capfd.readouterr().err
    assert results(folder.path) == results(run(remembering(None, **values)).path)


@pytest.mark.parametrize(
    ("fault", "values", "cause"),
    [
        ("client:2:raise", {}, "rank 1 stopped: KeyError: 'planted fault'"),
        ("server:3:raise", {"training_type": "cross_silo"}, "KeyError: 'planted fault'"),
        ("client:4:kill", {}, "a rank was killed"),
        ("client:4:stop", {"round_timeout": 3}, "no answer from rank 1 in 3 s"),
    ],
)
def test_a_fault_ends_the_job(path, tmp_path, capfd, fault, values, cause):
    with leaving_nothing(tmp_path, fault), pytest.raises(RunFailed) as failure:
        run(remembering(path, **MPI | values), resume=True)
    shown = "".join(capfd.readouterr()) + str(failure.value)
    assert cause in shown
    assert "--resume" in shown


def test_ctrl_c_ends_the_job(path, tmp_path):
    file = tiny_file(tmp_path, **REMEMBERING, **MPI, run_dir=str(path))
    with leaving_nothing(tmp_path, "client:5:hang") as job:
        words = [BIN / "filterfl", "run", file, "--resume"]
        launcher = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)
        eventually(job.hanging)
        assert len(job.processes()) >= 4  # the command, mpiexec and two ranks
        assert not [c for process in job.processes() for c in process.net_connections("inet")]
        launcher.send_signal(signal.SIGINT)
        shown = launcher.communicate(timeout=240)[1]
    assert launcher.returncode == 1
    assert "--resume" in shown
    assert "Traceback" not in shown


def test_after_all_that_the_run_ends_as_if_whole(path, capfd):
    stopped_before = path.exists()
    run(remembering(path, **MPI), resume=True)
    assert ("Resuming after round" in capfd.readouterr().err) == stopped_before
    assert results(path) == results(run(remembering(None)).path)


def test_bad_input_on_the_ranks_is_one_message(tmp_path, capfd):
    with leaving_nothing(tmp_path), pytest.raises(InputError, match="attack_target is 9"):
        run(remembering(tmp_path / "run", attack_target=9, **MPI))
    assert "".join(capfd.readouterr()) == ""
    assert not (tmp_path / "run").exists()
