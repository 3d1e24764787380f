"""A sweep with a failing defense, killed once and started again; then its report."""

import csv
import json
import re
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import pytest

from fedml_filterfl import InputError
from fedml_filterfl.studies.results import differing_keys, find_results, group_results
from tests.support import BIN, ROOT, command, invoke, tiny_file

PLUGIN = """\
import pathlib, time
from fedml_filterfl import Defense, register_defense
from fedml_filterfl.defenses.base import FedAvg

@register_defense("broken")
class Broken(Defense):
    def aggregate(self, round):
        raise ValueError("=<b>50% of $x_1 & more</b> | é")

@register_defense("stalling")
class Stalling(FedAvg):
    def aggregate(self, round):
        flag = pathlib.Path("stalled")
        if round.number == 2 and not flag.exists():
            flag.touch()
            time.sleep(600)
        return super().aggregate(round)
"""
STUDY = f"""\
base: tiny.yaml
settings: {{attack_type: badnets, plugins: ['{ROOT / "tests/tiny.py"}', faulty.py]}}
grid:
  defense_type: [broken, none, stalling, ideal]
  random_seed: [0, 1]
"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a stüdy")
    tiny_file(folder)
    (folder / "faulty.py").write_text(PLUGIN, encoding="utf-8")
    (folder / "s.yaml").write_text(STUDY)
    (folder / "s.csv").write_text("defense_type,ma,asr\nideal,12.5,3.25\n")
    words = ["sweep", "s.yaml", "--jobs", "1"]
    first = subprocess.Popen([BIN / "filterfl", *words], cwd=folder, stderr=subprocess.DEVNULL)
    while not (folder / "stalled").exists() and first.poll() is None:
        time.sleep(0.1)
    first.kill()
    first.wait()
    stamps = {path: path.stat().st_mtime_ns for path in folder.glob("runs/s/*/summary.json")}
    return folder / "runs/s", stamps, command("filterfl", *words[:-1], 2, cwd=folder)


@pytest.fixture(scope="module")
def report(swept):
    assert invoke("report", swept[0]).exit_code == 0
    return swept[0] / "report"


def test_finished_runs_are_skipped_and_the_interrupted_one_resumes(swept):
    out, stamps, _ = swept
    assert len(stamps) == 2
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in stamps.items())
    [plain], [resumed] = (out.glob(f"*-{name}-seed0-*") for name in ("fedavg", "stalling"))
    assert (plain / "model.safetensors").read_bytes() == (
        resumed / "model.safetensors"
    ).read_bytes()


def test_a_failure_stops_nothing_else_but_shows(swept):
    out, _, result = swept
    assert len(list(out.glob("*/summary.json"))) == 6
    assert result.returncode == 1
    assert "2 of 8 runs failed" in result.stderr
    assert re.search(r"broken .* 0 \(2 failed\)", result.stdout)


def test_the_table_has_mean_deviation_count_and_published_figures(swept, report):
    rows = {r["defense_type"]: r for r in csv.DictReader((report / "table.csv").open())}
    values = [json.loads(p.read_text())["ma"] for p in swept[0].glob("*-ideal-*/summary.json")]
    assert float(rows["ideal"]["ma_mean"]) == pytest.approx(statistics.mean(values), abs=1e-3)
    assert float(rows["ideal"]["ma_std"]) == pytest.approx(statistics.stdev(values), abs=1e-3)
    assert (rows["ideal"]["seeds"], rows["ideal"]["paper_asr"]) == ("2", "3.25")
    assert "yardstick" in rows["ideal"]["notes"]
    assert (rows["broken"]["ma_mean"], rows["broken"]["missing"]) == ("", "2")


def test_every_figure_is_drawn_and_text_stays_text(report):
    for name in ("heatmap", "curves", "scores", "roc", "labels"):
        assert (report / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (report / f"{name}.png").is_file()
    page = (report / "index.html").read_text()
    assert "&lt;b&gt;50%" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert r"\<b\>50% of $x_1 \& more\</b\> \|" in (report / "table.md").read_text()
    assert r"50\% of \$x\_1 \& more" in (report / "table.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_table_compiles(report):
    shutil.copy(report / "table.tex", ".")
    body = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    Path("paper.tex").write_text(body)
    result = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, input=b"")
    assert result.returncode == 0, result.stdout


def copy_run(swept, name, old="", new=""):
    [source] = swept[0].glob("*-ideal-seed1-*")
    identity = shutil.copytree(source, Path(name)) / "identity.json"
    assert old in identity.read_text()
    identity.write_text(identity.read_text().replace(old, new))
    return Path(name)


def test_runs_whose_settings_differ_are_never_averaged(swept):
    other = copy_run(swept, "other", '"epochs": 1', '"epochs": 9')
    results = find_results([other, *swept[0].glob("*-ideal-seed0-*")])
    groups = group_results(results)
    assert ([len(group.results) for group in groups], differing_keys(groups)) == (
        [1, 1],
        ["epochs"],
    )
    assert len(group_results(results, ["epochs"])) == 1


def test_a_difference_is_shown_even_where_the_defense_differs_too(swept):
    other = copy_run(swept, "other", '_poison_rate": 0.3', '_poison_rate": 0.1')
    groups = group_results(find_results([other, *swept[0].glob("*-fedavg-*")]))
    assert differing_keys(groups) == ["defense_type", "attack_poison_rate"]


def test_one_seed_is_never_counted_twice(swept):
    with pytest.raises(InputError, match="same settings and seed"):
        group_results(find_results([copy_run(swept, "one"), copy_run(swept, "twin")]))


def test_a_report_replaces_only_a_report(swept):
    Path("mine").mkdir()
    Path("mine/table.csv").write_text("precious")
    assert invoke("report", swept[0], "--out", "mine").exit_code == 2
    assert Path("mine/table.csv").read_text() == "precious"


def test_an_edited_plugin_gets_new_runs_and_the_others_stay_finished(swept):
    folder = swept[0].parents[1]
    (folder / "faulty.py").write_text(PLUGIN + "# edited\n", encoding="utf-8")
    listing = command("filterfl", "sweep", "s.yaml", "--dry-run", cwd=folder).stdout.splitlines()
    assert [line.split()[0] for line in listing[:-1]] == ["new", "new", "finished", "finished"] * 2
