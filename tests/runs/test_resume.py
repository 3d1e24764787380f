import json
import resource
import shlex
import shutil
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from fedml_filterfl import InputError, load_config, run
from fedml_filterfl.core.errors import RunFailed
from fedml_filterfl.core.serialisation import pack, unpack
from fedml_filterfl.runs import checkpoint
from fedml_filterfl.runs.folder import RunFolder, claim_folder
from tests.backends import REMEMBERING, contents, remembering, results, with_fault
from tests.support import command, invoke, tiny_config, tiny_file


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(remembering(tmp_path_factory.mktemp("whole"))).path


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


@contextmanager
def disk_full_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def stop(path, monkeypatch, fault):
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setenv("FAULT", f"{fault}:raise")
        run(remembering(path), resume=True)


@pytest.mark.parametrize("share", [1e-9, 1e9], ids=["one checkpoint", "every round"])
@pytest.mark.parametrize("fault", ["client:1", "server:2", "client:5"])
def test_a_resumed_run_is_identical(whole, tmp_path, monkeypatch, fault, share):
    monkeypatch.setattr(checkpoint, "TIME_SHARE", share)
    stop(tmp_path / "run", monkeypatch, fault)
    assert not (tmp_path / "run" / "summary.json").exists()
    assert results(run(remembering(tmp_path / "run"), resume=True).path) == results(whole)


@pytest.mark.parametrize("how", ["kill", "term"])
def test_a_signal_leaves_a_resumable_folder(whole, tmp_path, how):
    path = tmp_path / "a run"
    file = tiny_file(tmp_path, **REMEMBERING, run_dir=str(path))
    stopped = command("filterfl", "run", file, env=with_fault(f"server:4:{how}"))
    assert stopped.returncode != 0
    assert "Traceback" not in stopped.stderr
    if how == "term":
        advice = stopped.stderr.partition("To go on: ")[2].splitlines()[0]
        assert "Resuming after round" in command(*shlex.split(advice)).stderr
    else:
        run(remembering(path), resume=True)
    assert results(path) == results(whole)


@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_a_finished_run_can_be_extended(whole, tmp_path, rounds):
    before = run(remembering(tmp_path / "run", comm_round=rounds)).summary()["seconds"]
    folder = run(remembering(tmp_path / "run"), resume=True)
    assert results(folder.path) == results(whole)
    assert folder.summary()["rounds"] == folder.settings()["comm_round"] == 5
    assert folder.table("metrics")["train_seconds"].iloc[-1] > before["train"]


def test_a_run_killed_while_writing_its_results_is_completed(whole, copy):
    (copy / "summary.json").unlink()
    (copy / "decisions.csv").write_text("round,cli")
    assert run(remembering(copy), resume=True).summary()["rounds"] == 5
    assert results(copy) == results(whole)


def test_a_finished_run_is_left_alone(whole, copy):
    run(remembering(copy, gpu_id=1), resume=True)
    assert contents(copy) == contents(whole)


def test_without_run_dir_the_matching_run_is_found(whole, monkeypatch):
    first = run(remembering(None, comm_round=1), resume=True)
    other = run(remembering(None, comm_round=1, random_seed=1), resume=True)
    assert run(remembering(None), resume=True) == first != other
    assert results(first.path) == results(whole)


@pytest.mark.parametrize("change", [{"learning_rate": 0.5}, {"comm_round": 4}, {"random_seed": 1}])
def test_a_changed_config_is_refused(whole, copy, change):
    with pytest.raises(InputError, match=f"cannot resume .*: {next(iter(change))} is"):
        run(remembering(copy, **change), resume=True)
    assert contents(copy) == contents(whole)


@pytest.mark.parametrize(
    ("facts", "message"),
    [({"format_version": 9}, "format version 9"), ({"round": 3}, "damaged"), (None, "damaged")],
)
def test_an_unusable_checkpoint_is_refused(copy, facts, message):
    path = copy / checkpoint.NAME
    with safe_open(path, "pt") as file:
        assert file.metadata()["format_version"] == "2"
    tensors, saved = unpack(path.read_bytes())
    path.write_bytes(pack(tensors, **saved | facts) if facts else path.read_bytes()[:-1])
    before = contents(copy)
    with pytest.raises(InputError, match=message):
        run(remembering(copy, comm_round=6), resume=True)
    assert contents(copy) == before


def test_a_second_run_damages_nothing(whole, copy):
    with pytest.raises(InputError, match="add --resume"):
        run(remembering(copy))
    with claim_folder(remembering(copy)), pytest.raises(InputError, match="another run is using"):
        run(remembering(copy, comm_round=6), resume=True)
    assert contents(copy) == contents(whole)


def test_a_run_that_stored_a_retired_setting_resumes_but_a_config_with_it_is_refused(tmp_path):
    path = run(tiny_config(defense_type="filterfl", comm_round=1, run_dir=tmp_path / "run")).path
    stored = (path / "config.yaml").read_text()
    old = stored.replace("  filterfl_radius:", "  filterfl_threshold: 5.0\n  filterfl_radius:")
    identity = json.loads((path / "identity.json").read_text())
    identity["settings"]["filterfl_threshold"] = 5.0
    (path / "identity.json").write_text(json.dumps(identity))
    for folder in (path, tmp_path):
        (folder / "config.yaml").write_text(old)
    with pytest.raises(InputError, match="filterfl_threshold: gone"):
        load_config(tmp_path)
    longer = load_config(path, {"comm_round": 2, "run_dir": path})
    assert run(longer, resume=True).summary()["rounds"] == 2


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("train_args: {comm_round: 1}")
    with pytest.raises(InputError, match="not empty"):
        run(remembering(tmp_path), resume=True)


def test_a_full_disk_damages_nothing(whole, tmp_path, monkeypatch, capsys):
    path = tmp_path / "run"  # capsys keeps the output in memory, out of the limit's reach
    stop(path, monkeypatch, "client:2")
    saved = (path / checkpoint.NAME).read_bytes()
    with disk_full_at(len(saved) // 2), pytest.raises(RunFailed, match=r"write .*checkpoint"):
        run(remembering(path), resume=True)
    assert not list(path.glob("*.partial"))
    assert (path / checkpoint.NAME).read_bytes() == saved
    assert results(run(remembering(path), resume=True).path) == results(whole)


def test_half_a_row_is_never_left_in_a_table(tmp_path):
    folder = RunFolder(tmp_path)
    folder.append("table.csv", "a,b\n")
    with disk_full_at(6), pytest.raises(RunFailed, match="cannot write"):
        folder.append("table.csv", "1,2\n")
    assert (tmp_path / "table.csv").read_text() == "a,b\n"


def test_more_rounds_may_not_change_the_privacy_noise(tmp_path):
    values = {"ldp_epsilon": 8, "model_norm": "group", "run_dir": tmp_path}
    run(tiny_config(**values, comm_round=2))
    with pytest.raises(InputError, match=r"ldp_turns is \d+, not 2"):
        run(tiny_config(**values, comm_round=9), resume=True)
    assert (
        run(tiny_config(**values, comm_round=3, ldp_turns=2), resume=True).summary()["rounds"] == 3
    )


@given(st.data())
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
def test_any_damage_to_a_checkpoint_is_noticed(whole, copy, data):
    content = bytearray((whole / checkpoint.NAME).read_bytes())
    header = 8 + int.from_bytes(content[:8], "little")
    place = data.draw(st.integers(0, header) | st.integers(0, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    (copy / checkpoint.NAME).write_bytes(content)
    with pytest.raises(InputError, match=checkpoint.NAME):
        checkpoint.read(RunFolder(copy))


def test_another_runs_checkpoint_is_refused(copy):
    other = run(remembering(None, comm_round=1, random_seed=1))
    shutil.copy(other.path / checkpoint.NAME, copy)
    with pytest.raises(InputError, match="another run"):
        run(remembering(copy, comm_round=6), resume=True)


@pytest.mark.parametrize("then", [[], ["comm_round=2"], ["comm_round=3"]])
def test_an_interrupted_extension_keeps_the_finished_results(whole, tmp_path, monkeypatch, then):
    path = run(remembering(tmp_path / "run", comm_round=2)).path
    before = contents(path)
    stop(path, monkeypatch, "server:5")
    assert {name: (path / name).read_bytes() for name in before} == before
    assert invoke("run", path, "--resume", *then).exit_code == 0
    rounds = int(then[0][-1]) if then else 5
    assert results(path) == results(run(remembering(None, comm_round=rounds)).path)


@pytest.mark.parametrize("name", ["config.yaml", "model.safetensors", "summary.json"])
def test_an_extension_cut_short_as_it_replaces_the_results_is_completed(whole, monkeypatch, name):
    path, write = run(remembering("run", comm_round=2)).path, RunFolder.write

    def failing(folder, file, content):
        if (folder.path, file) == (path, name):
            raise KeyboardInterrupt
        write(folder, file, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "write", failing)
        run(remembering(path), resume=True)
    assert invoke("run", path, "--resume").exit_code == 0
    assert results(path) == results(whole)
    assert contents(path).keys() == contents(whole).keys()


def test_a_single_shot_is_extended_only_where_its_round_was_given():
    path = run(tiny_config(attack_type="model_replacement", comm_round=2, attack_epochs=1)).path
    refused = invoke("run", path, "--resume", "comm_round=4")
    assert (refused.exit_code, "set attack_start_round" in refused.stderr) == (2, True)
    assert invoke("run", path, "--resume", "comm_round=3", "attack_start_round=2").exit_code == 0
    assert invoke("run", path, "--resume", "comm_round=4").exit_code == 0
    fresh = {"attack_type": "model_replacement", "attack_start_round": 2, "attack_epochs": 1}
    assert results(path) == results(run(tiny_config(**fresh, comm_round=4)).path)
