"""The manual's commands, examples and links work, its tables are current, and it builds."""

import json
import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path
from statistics import mean

import pytest

import fedml_filterfl
from fedml_filterfl.settings.files import presets
from fedml_filterfl.studies.study import study_presets
from tests.support import ROOT, command, invoke

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
WALKTHROUGHS = [
    DOCS / f"{name}.md" for name in ("getting-started", "studies", "replay", "extending", "data")
]
TABLES = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
# The commands get a process of their own, so that their plugins' names stay out of other tests.
PLAYER = """\
import shlex, sys
from tests.support import invoke
for line in sys.argv[1:]:
    result = invoke(*shlex.split(line))
    assert result.exit_code == 0, (line, result.output)
"""


def text(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(page), re.DOTALL | re.MULTILINE)


def commands(page):
    """Return the arguments of each whole command, in a block or in a sentence."""
    lines = re.findall(r"^(?:filterfl|fedml) (\w.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    lines += re.findall(r"`(?:filterfl|fedml) ((?:run|sweep) [^`]+)`", text(page))
    return [shlex.split(line, comments=True) for line in lines]


def test_the_walkthroughs_run_from_their_own_text(monkeypatch):
    lines = []
    for page in WALKTHROUGHS:
        for block in blocks(page, "(?:python|yaml)"):
            Path(block.split()[1]).write_text(block)  # its first line is a comment with its name
        assert commands(page), page
        for words in commands(page):
            lines.append(shlex.join(words + ["comm_round=1"] * (words[0] in ("run", "sweep"))))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = command("python", "-c", PLAYER, *lines)
    assert result.returncode == 0, result.stderr
    (summary,) = Path("runs").glob("*corner*/summary.json")
    assert json.loads(text(summary))["uploads"]["poisoned"] == 2  # so the training rule has run


def test_every_other_command_on_a_preset_or_study_is_valid():
    checked = 0
    for verb, *words in (w for page in PAGES if page not in WALKTHROUGHS for w in commands(page)):
        if verb == "sweep":
            assert words[0] in study_presets()
            assert invoke(verb, *words, "--dry-run").exit_code == 0, words
        elif verb == "run" and words[0] in presets():
            fedml_filterfl.load_config(words[0], [w for w in words[1:] if re.match(r"\w+=", w)])
        else:
            continue
        checked += 1
    assert checked > 10


def test_the_loop_in_the_manual_is_that_of_the_tested_example():
    (block,) = blocks(DOCS / "library.md", "python")
    example = text(ROOT / "examples" / "own_loop.py")
    assert all(part in example for part in block.split("\n\n"))


def test_the_config_reference_says_nothing_outdated():
    """A new algorithm may be missing from it, so that adding one takes no other edit."""
    generated = command("python", "-m", "fedml_filterfl.commands.reference").stdout.splitlines()
    assert [line for line in text(DOCS / "config.md").splitlines() if line not in generated] == []


def test_the_result_tables_are_those_of_the_csv_files():
    page = text(DOCS / "results.md")
    assert TABLES["filled"](page) == page, "run python benchmarks/tables.py"
    assert sorted(TABLES["PLACE"].findall(page)) == sorted(p.name for p in DOCS.glob("results/*"))
    assert not re.search(r"^\|", TABLES["PLACE"].sub("", page), re.MULTILINE)


def test_only_a_figure_beyond_its_aim_is_bold():
    header = ["Case", "ASR", "ASR over `ideal`", "Aim"]
    row = ["α = 9", "9.5", "-9, 1.00, 1.01", "100 classes"]
    assert TABLES["marked"](header, row) == ["α = 9", "9.5", "-9, 1.00, **1.01**"]


@pytest.mark.parametrize(("defense", "label"), [("none", "no defense"), ("`filterfl`",) * 2])
def test_the_readme_has_the_measured_headline(defense, label):
    rows = [row for row in TABLES["read"]("mnist.csv") if row[:2] == ["BadNets", defense]]
    ma, asr = (mean(float(row[column]) for row in rows) for column in (3, 4))
    assert f"| {label} | {ma:.1f} % | {asr:.1f} % |" in text(ROOT / "README.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", text(path).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor
    for name in re.findall(r"\b(?:examples|benchmarks)/\w+\.\w+", text(page)):
        assert (ROOT / name).exists(), name


def test_the_site_builds_without_a_warning_and_can_be_searched():
    shutil.copytree(DOCS, "docs")
    config = Path(shutil.copy(ROOT / "zensical.toml", "."))
    result = command("zensical", "build", "--strict")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "partition_alpha" in text(Path("site/search.json"))
    listed = re.findall(r"[\w-]+\.md", str(tomllib.loads(text(config))["project"]["nav"]))
    assert sorted(listed) == sorted(page.name for page in DOCS.glob("*.md"))
