"""What release 0.4.0 stored: a sweep of four tiny runs, the last stopped after round 2 of 3."""

import csv
import tarfile
from pathlib import Path

import pytest

from fedml_filterfl.runs.folder import RunFolder
from tests.support import ROOT, command, invoke


@pytest.fixture
def sweep():
    with tarfile.open(ROOT / "tests/runs/sweep-0.4.0.tar.xz") as archive:
        archive.extractall()
    return Path("sweep")


def test_its_runs_are_reported(sweep):
    assert invoke("report", sweep).exit_code == 0
    rows = csv.DictReader((sweep / "report/table.csv").read_text().splitlines())
    assert [(row["defense_type"], row["seeds"], row["missing"]) for row in rows] == [
        ("none", "2", "0"),
        ("filterfl", "1", "1"),
    ]


@pytest.mark.parametrize(("seed", "played", "rounds"), [(0, 3, 4), (1, 2, 3)])
def test_its_checkpoints_resume(sweep, seed, played, rounds):
    [path] = sweep.glob(f"*-filterfl-seed{seed}-*")
    path = path.rename("alone")
    before = (path / "decisions.csv").read_text().splitlines()
    result = invoke("run", path, "--resume", f"comm_round={rounds}")
    assert f"Resuming after round {played}" in result.stderr
    assert RunFolder(path).summary()["rounds"] == rounds
    assert f"changed in round {played + 1}" in " ".join(RunFolder(path).summary()["cautions"])
    after = (path / "decisions.csv").read_text().splitlines()
    assert all(new.startswith(old) for old, new in zip(before, after[: len(before)], strict=True))


def test_its_sweep_goes_on(sweep):
    listing = invoke("sweep", "study.yaml", "--out", sweep, "--dry-run").stdout.splitlines()
    assert [line.split()[0] for line in listing[:-1]] == ["finished"] * 2 + ["new"] * 2
    result = command("filterfl", "sweep", "study.yaml", "--out", sweep, "random_seed=[0,1,2]")
    assert "2 of them are from a release before 0.5" in result.stderr
    assert invoke("report", sweep).exit_code == 0
    rows = list(csv.DictReader((sweep / "report/table.csv").read_text().splitlines()))
    undefended, defended = [("", "1"), ("unrecorded", "2")], [("", "3"), ("unrecorded", "1")]
    assert [(row["identity"], row["seeds"]) for row in rows] == undefended + defended
    assert all(("recorded no identity" in row["notes"]) == bool(row["identity"]) for row in rows)


def test_its_damaged_checkpoint_is_refused(sweep):
    [path] = sweep.glob("*-fedavg-seed0-*/checkpoint.safetensors")
    content = bytearray(path.read_bytes())
    content[3000:3100] = bytes(100)
    path.write_bytes(content)
    result = invoke("run", path.parent, "--resume", "comm_round=4")
    assert (result.exit_code, "damaged" in result.stderr) == (2, True)
