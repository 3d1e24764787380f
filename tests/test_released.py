"""What release 0.4.0 stored: a sweep of four tiny runs, the last stopped after round 2 of 3."""

import csv
import tarfile
from pathlib import Path

import pytest

from fedml_filterfl.runs.folder import RunFolder
from tests.support import ROOT, invoke


@pytest.fixture
def sweep():
    with tarfile.open(ROOT / "tests/released/sweep-0.4.0.tar.xz") as archive:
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
    before = (path / "decisions.csv").read_text().splitlines()
    result = invoke("run", path, "--resume", f"comm_round={rounds}")
    assert f"Resuming after round {played}" in result.stderr
    assert RunFolder(path).summary()["rounds"] == rounds
    after = (path / "decisions.csv").read_text().splitlines()
    assert all(new.startswith(old) for old, new in zip(before, after[: len(before)], strict=True))


def test_its_sweep_goes_on(sweep):
    listing = invoke("sweep", "study.yaml", "--out", sweep, "--dry-run").stdout.splitlines()
    assert [line.split()[0] for line in listing[:-1]] == ["finished"] * 3 + ["started"]
