import json
import os
import re
import statistics

import pytest
from safetensors.torch import load_file

from fedml_filterfl.runs.folder import RunFolder
from tests.support import ROOT, command, invoke, tiny_experiment, tiny_file

# Loaded by every Python process on its path. It records any use of the network, and prevents it.
WATCH = """\
import os, sys
def watch(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        with open(os.environ["CALLS"], "a") as file:
            print(event, args, file=file)
        raise OSError("no network in this test")
sys.addaudithook(watch)
"""
DEFENDED = {"attack_type": "badnets", "defense_type": "filterfl", "comm_round": 5}


def watched(folder):
    (folder / "sitecustomize.py").write_text(WATCH)
    (folder / "home").mkdir()
    paths = {"PYTHONPATH": folder, "CALLS": folder / "calls", "HOME": folder / "home"}
    fresh = {name: value for name, value in os.environ.items() if not name.startswith("FEDML_")}
    return fresh | {name: str(path) for name, path in paths.items()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """One watched ``fedml run``, from a folder that has an ``attacks`` package of its own."""
    folder = tmp_path_factory.mktemp("fedml run")
    (folder / "attacks").mkdir()
    (folder / "attacks" / "__init__.py").write_text("raise SystemExit('the wrong attacks')")
    config = tiny_file(folder, **DEFENDED)
    result = command("fedml", "run", config, "run_dir=<b>é", cwd=folder, env=watched(folder))
    assert result.returncode == 0, result.stderr
    return result, RunFolder(folder / "<b>é")


def test_a_run_contacts_nobody_and_leaves_nothing_of_fedmls_at_home(finished):
    folder = finished[1].path.parent
    assert not (folder / "calls").exists()
    assert not (folder / "home" / ".fedml").exists()


def test_stock_fedml_does_call_out_so_the_watch_works(tmp_path):
    start = "argparse.Namespace(training_type='simulation', backend='sp', rank=0, run_id='0')"
    script = f"import argparse, fedml; fedml.init({start}, should_init_logs=False)"
    command("python", "-c", script, env=watched(tmp_path))
    assert "socket.getaddrinfo" in (tmp_path / "calls").read_text()


def test_the_terminal_shows_progress_and_nothing_else(finished):
    first, *rounds = finished[0].stderr.splitlines()
    assert first.startswith("tiny-badnets-filterfl on cpu")
    assert len(rounds) == 5
    assert all(re.fullmatch(r"round \d/5  MA .* ASR .* excluded \d+ .* left", r) for r in rounds)


def test_the_summary_follows_from_the_tables(finished):
    folder = finished[1]
    summary, metrics, decisions = (
        folder.summary(),
        folder.table("metrics"),
        folder.table("decisions"),
    )
    assert list(metrics)[:3] == ["round", "ma", "asr"]
    assert list(decisions)[:5] == ["round", "client", "malicious", "score", "excluded"]
    assert (summary["rounds"], summary["format_version"], len(decisions)) == (5, 2, 30)
    assert summary["ma"] == pytest.approx(sum(metrics.ma[1:]) / 4, abs=1e-3)
    assert summary["asr"] == pytest.approx(sum(metrics.asr[1:]) / 4, abs=1e-3)
    counts = decisions.groupby("malicious").excluded.mean()
    assert summary["frr"] == pytest.approx(100 * counts[0], abs=1e-3)
    assert summary["far"] == pytest.approx(100 - 100 * counts[1], abs=1e-3)
    assert set(summary["seconds"]) == {"train", "defense", "evaluate", "total"}
    tiny_experiment().task.model.load_state_dict(load_file(folder.path / "model.safetensors"))


def test_the_report_stands_alone(finished):
    page = (finished[1].path / "report.html").read_text()
    assert "Generated samples" in page
    assert "Client scores" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))


def test_the_saved_config_repeats_the_run_exactly_in_a_new_folder(finished, tmp_path):
    first = finished[1].path
    assert invoke("run", "--cf", first / "config.yaml").exit_code == 0
    second = tmp_path / "runs" / "tiny-badnets-filterfl"
    for name in ("model.safetensors", "decisions.csv"):
        assert (first / name).read_bytes() == (second / name).read_bytes()


def test_a_run_never_overwrites_results(finished):
    path = finished[1].path
    before = (path / "summary.json").read_bytes()
    result = invoke("run", path, f"run_dir={path}")
    assert (result.exit_code, (path / "summary.json").read_bytes()) == (2, before)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dmeo"], "Did you mean 'demo'?"),
        (["demo", "defense_type=filterfll"], "Did you mean 'filterfl'?"),
        (["demo", "attack_target=10"], "0 to 9"),
        (["demo", "client_num_in_total=5000"], "1437 training images"),
        (["demo", "plugins=missing.py"], "missing.py"),
    ],
)
def test_bad_input_exits_with_2_before_anything_is_written(tmp_path, words, message):
    result = invoke("run", *words)
    assert result.exit_code == 2
    assert message in result.output
    assert not list(tmp_path.iterdir())


def test_list_shows_names_with_their_settings():
    assert "filterfl_radius: 3.0" in invoke("list").output
    only = invoke("list", "BadNets").output
    assert "badnets" in only and "filterfl_radius" not in only
    assert invoke("list", "defences").exit_code == 2


def test_plugins_come_from_a_file_or_an_entry_point(tmp_path):
    info = tmp_path / "theirs-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fedml_filterfl.plugins]\nx = my_defense\n")
    path = os.pathsep.join([str(tmp_path), str(ROOT / "examples")])
    names = "dataset=bars model=mlp attack_type=corner defense_type=norm_gate norm_gate_limit=1.5"
    words = [
        f"plugins={ROOT / 'examples/my_task.py'}",
        "comm_round=2",
        "run_dir=out",
        *names.split(),
    ]
    result = command("filterfl", "run", "demo", *words, env=os.environ | {"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
    decisions = RunFolder(tmp_path / "out").table("decisions")
    assert decisions.excluded.any()
    assert (decisions.excluded == (decisions.score > 1.5)).all()


def test_the_library_works_without_fedml():
    script = """\
import sys
sys.modules["fedml"] = None
exec(open(sys.argv[1]).read())
"""
    result = command("python", "-c", script, ROOT / "examples/own_loop.py")
    assert result.returncode == 0, result.stderr
    findings = re.findall(r"client (\d) is excluded, suspected class (\d)", result.stdout)
    classes = [suspect for client, suspect in findings if client == "0"]
    assert (len(classes), statistics.mode(classes)) == (5, "7")
    assert len(findings) - len(classes) <= 4  # of 35 honest uploads


def test_the_demo_shows_the_backdoor_and_then_stops_it(tmp_path):
    result = invoke("demo")
    asr = {
        path.parent.name: json.loads(path.read_text())["asr"]
        for path in tmp_path.glob("runs/*/summary.json")
    }
    assert asr["digits-badnets-fedavg"] > 90
    assert asr["digits-badnets-filterfl"] < 1
    assert result.stdout.count("report.html") == 2
