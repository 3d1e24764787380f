"""The manual's commands, examples and links work."""

import re
import shlex
from pathlib import Path

import pytest

from fedml_filterfl import load_config
from fedml_filterfl.settings.files import presets
from fedml_filterfl.studies.study import study_presets
from tests.support import ROOT, command, invoke

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Plays a page's commands in one process of their own, as plugins register names for good.
PLAYER = """\
import shlex, sys
from tests.support import invoke
for line in sys.argv[1:]:
    result = invoke(*shlex.split(line))
    assert result.exit_code == 0, (line, result.output)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    text = "".join(blocks(page, "(?:sh|bash|console)")).replace("\\\n", " ")
    lines = re.findall(r"^(?:filterfl|fedml|\./run\.sh) (\w.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("name", ["getting-started", "extending", "studies"])
def test_a_tutorial_runs_from_its_own_text(name, monkeypatch):
    page = ROOT / "docs" / f"{name}.md"
    for block in blocks(ROOT / "docs/extending.md", "python") + blocks(page, "yaml"):
        Path(block.split()[1]).write_text(block)  # its first line is a comment with its name
    lines = []
    for words in commands(page):
        if words[0] == "run":
            words += ["comm_round=1"]
        elif words[0] == "sweep" and words[1] in study_presets():
            words += ["--dry-run"]
        lines.append(shlex.join(words))
    assert lines
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = command("python", "-c", PLAYER, *lines)
    assert result.returncode == 0, result.stderr


def test_every_other_command_on_a_preset_or_study_is_valid():
    checked = 0
    for verb, *words in (words for page in PAGES for words in commands(page)):
        if verb == "sweep" and words[0] in study_presets():
            assert invoke(verb, *words, "--dry-run").exit_code == 0, words
        elif verb == "run" and words[0] in presets() and "plugins=" not in str(words):
            load_config(words[0], [word for word in words[1:] if re.match(r"\w+=", word)])
        else:
            continue
        checked += 1
    assert checked > 10


@pytest.mark.parametrize("name", ["extending", "library"])
def test_python_in_the_manual_is_that_of_the_tested_examples(name):
    examples = "".join(path.read_text() for path in (ROOT / "examples").glob("*.py"))
    for block in blocks(ROOT / "docs" / f"{name}.md", "python"):
        assert re.sub(r"\A(# .*\n|from .*\n\n)", "", block) in examples


def test_the_config_reference_is_current():
    generated = command("python", "-m", "fedml_filterfl.reference").stdout
    assert (ROOT / "docs/config.md").read_text() == generated


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor
