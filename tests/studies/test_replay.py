"""Recording a run, and replaying it."""

import csv
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fedml_filterfl import InputError, run
from fedml_filterfl.core.registry import DEFENSES
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.runs.recording import Recording
from fedml_filterfl.runs.replayable import load_replay
from fedml_filterfl.studies.replay import replay
from tests.backends import remembering
from tests.defenses.rounds import SMALL_BUDGETS, built_in
from tests.support import ROOT, command, invoke, tiny_config, tiny_file

RECORDED = {"record_uploads": True, "attack_type": "badnets", "attack_epochs": 1, "comm_round": 3}
FEEDBACK = ["crfl", "flip", "indicator"]


def replayed(source, **overrides):
    return replay(load_replay(source.path, overrides), source)


def decisions(folder):
    return (folder.path / "decisions.csv").read_text()


def files(folder):
    return {path.name: path.read_bytes() for path in (folder.path / "uploads").iterdir()}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return run(tiny_config(**RECORDED, defense_type="ideal", run_dir=tmp_path_factory.mktemp("r")))


@pytest.fixture(autouse=True)
def _no_pages(monkeypatch, request):
    if "name" in request.fixturenames:
        monkeypatch.setattr("fedml_filterfl.runs.report.render_report", lambda *_: "")


@pytest.mark.parametrize(
    "name", [*(n for n in built_in(DEFENSES) if n not in FEEDBACK), "multikrum, cclip"]
)
def test_the_recorded_defense_gives_the_recorded_decisions(name):
    unlike = {"client_dropout": 0.2, "epochs": [1, 2], "client_weighting": "samples"}
    source = run(tiny_config(**RECORDED, **SMALL_BUDGETS, **unlike, defense_type=name))
    assert decisions(replayed(source)) == decisions(source)


def test_screened_uploads_stay_screened():
    source = run(
        tiny_config(**RECORDED, attack_learning_rate=1e30, attack_per_round=1, batch_size=4)
    )
    assert "screened" in decisions(source)
    assert decisions(replayed(source)) == decisions(source)


def test_a_replay_has_detection_figures_only_and_its_own_row(recorded):
    plugin = f"plugins={ROOT / 'examples/my_defense.py'}"
    result = invoke("replay", recorded.path, plugin, "defense_type=norm_gate", "run_dir=gate")
    assert "AUC" in result.stdout and "Accuracy" not in result.stdout
    summary = RunFolder(Path("gate")).summary()
    assert (summary["ma"], summary["asr"], summary["rounds"]) == (None, None, 3)
    assert not {"metrics.csv", "model.safetensors", "uploads"} & {
        p.name for p in Path("gate").iterdir()
    }
    same = replayed(recorded)
    assert invoke("report", recorded.path, same.path, "gate", "--out", "report").exit_code == 0
    rows = list(csv.DictReader(Path("report/table.csv").read_text().splitlines()))
    rows.sort(key=lambda row: (row["defense_type"], row["replay_of"]))
    assert [(r["defense_type"], r["replay_of"][:5], bool(r["ma_mean"])) for r in rows] == [
        ("ideal", "", True),
        ("ideal", "ideal", False),
        ("norm_gate", "ideal", False),
    ]
    assert rows[1]["auc_mean"] == rows[1]["tpr_at_1_mean"] == "100.0"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        *((f"defense_type={name}", f"'{name}' cannot be replayed") for name in FEEDBACK),
        ("learning_rate=1", "learning_rate is 1, not 0.02"),
        ("attack_type=blended", "attack_type is blended"),
        ("badnets_brightness=0.5", "badnets_brightness"),
        ("comm_round=4", "has 3 recorded rounds"),
    ],
)
def test_what_would_have_changed_the_uploads_is_refused(recorded, word, message):
    result = invoke("replay", recorded.path, word)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not Path("runs").exists()


def test_a_run_that_was_not_recorded_or_is_damaged_says_so(recorded):
    plain = run(tiny_config(comm_round=1))
    assert "record_uploads: true" in invoke("replay", plain.path).stderr
    longer = invoke("run", plain.path, "--resume", "record_uploads=true", "comm_round=2")
    assert "were not recorded" in longer.stderr
    file = shutil.copytree(recorded.path, Path("copy")) / "uploads/round-00002.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert f"{file}, which may be damaged" in invoke("replay", "copy").stderr


def test_a_replay_needs_no_data_unless_the_defense_does(monkeypatch):
    source = run(tiny_config(**RECORDED))
    monkeypatch.setattr("fedml_filterfl.data.loading.as_image_data", None)
    assert replayed(source, defense_type="krum").summary()["frr"] > 50
    with pytest.raises(TypeError):
        replayed(source, defense_type="fltrust")


def test_a_recording_survives_a_stop_and_an_extension(monkeypatch):
    whole = run(remembering("whole", record_uploads=True))
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setenv("FAULT", "server:3:raise")
        run(remembering("cut", record_uploads=True, comm_round=4))
    run(remembering("cut", comm_round=4), resume=True)
    cut = run(remembering("cut"), resume=True)
    for number in range(1, 6):
        first, second = (Recording(folder).read(number) for folder in (whole, cut))
        torch.testing.assert_close(first.uploads, second.uploads, atol=0, rtol=0)


def test_the_disk_that_is_needed_is_told_first_and_must_be_free(recorded, monkeypatch, tmp_path):
    used = sum(map(len, files(recorded).values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=used - 1))
    refused = invoke("run", tiny_file(tmp_path, **RECORDED))
    assert (refused.exit_code, "of disk" in refused.stderr, Path("runs").exists()) == (
        2,
        True,
        False,
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * used))
    assert "record_uploads needs" in invoke("run", tiny_file(tmp_path, **RECORDED)).stderr


def test_an_attack_on_an_honest_recording_trains_only_the_attackers():
    honest = run(tiny_config(record_uploads=True, comm_round=3))
    attack = {"attack_type": "blended", "attack_target": 1, "attack_malicious_fraction": 0.3}
    attacked = replayed(honest, **attack, record_uploads=True)
    live = run(tiny_config(**attack, record_uploads=True, comm_round=1))
    first, real = (Recording(folder).read(1) for folder in (attacked, live))
    assert first.poisoned == real.poisoned != []
    torch.testing.assert_close(first.uploads, real.uploads, atol=0, rtol=0)
    last, clean = (Recording(folder).read(3) for folder in (attacked, honest))
    for client, upload in last.uploads.items():
        assert upload["0.bias"].equal(clean.uploads[client]["0.bias"]) != (client in last.poisoned)
    shutil.rmtree(honest.path)
    assert replayed(attacked, defense_type="ideal").summary()["far"] == 0


def test_a_study_records_honest_training_once(tmp_path):
    tiny_file(tmp_path, attack_epochs=1, sig_frequency=2)
    grid = "{attack_type: [badnets, sig, none], random_seed: [0, 1]}"
    Path("s.yaml").write_text(f"{{base: tiny.yaml, grid: {grid}, replay: [krum, ideal]}}")
    result = command("filterfl", "sweep", "s.yaml")
    assert result.returncode == 0, result.stderr
    assert len(list(Path("runs/s").glob("*/model.safetensors"))) == 2
    rows = [line.split()[:3] for line in result.stdout.splitlines() if " ideal " in line]
    assert rows == [["none", "ideal", "–"], *([a, "ideal", "100.00"] for a in ("badnets", "sig"))]
    assert "12 runs, 12 already finished" in invoke("sweep", "s.yaml").stderr
    assert "'flip' cannot be" in invoke("sweep", "s.yaml", "defense_type=flip").stderr


def test_only_a_run_folder_is_replayed():
    with pytest.raises(InputError, match="no run folder"):
        load_replay(Path("nowhere"), {})
