"""Extending a finished run without putting its results at risk.

The longer run is played in ``extension/`` inside the folder, and replaces the results only once it
has finished.
"""

import shutil
from pathlib import Path

from fedml_filterfl.runs import checkpoint
from fedml_filterfl.runs.folder import IDENTITY, RunFolder, writing
from fedml_filterfl.runs.recording import UPLOADS, link
from fedml_filterfl.settings.files import EXTENSION, LOCK


def workplace(home: RunFolder, rounds: int) -> RunFolder:
    """Return the folder in which to play up to ``rounds``. Hold the lock of ``home``."""
    if not home.finished:
        return home
    longer = RunFolder(home.path / EXTENSION)
    if not (longer.started and longer.settings()["comm_round"] <= rounds):
        fork(home, longer.path)
    return longer


def fork(home: RunFolder, path: Path) -> None:
    """Make ``path`` an unfinished run that stands where ``home`` does."""
    checkpoint.read(home)
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        for old in (partial, path):
            shutil.rmtree(old, ignore_errors=True)
        partial.mkdir()
        (partial / LOCK).touch()
        for name in (checkpoint.NAME, IDENTITY, "config.yaml"):
            if (home.path / name).exists():
                shutil.copy2(home.path / name, partial)
        if path.parent != home.path and (home.path / UPLOADS).is_dir():
            shutil.copytree(home.path / UPLOADS, partial / UPLOADS, copy_function=link)
        partial.rename(path)


def adopt(home: RunFolder) -> None:
    """Replace the results with those of a finished extension. If cut short, call it again."""
    longer = RunFolder(home.path / EXTENSION)
    if longer.finished:
        (home.path / "summary.json").unlink(missing_ok=True)
        paths = [path for path in longer.path.iterdir() if not path.name.startswith(".")]
        for path in sorted(paths, key=lambda path: path.name == "summary.json"):
            home.write(path.name, path.read_bytes())
        (longer.path / "summary.json").unlink()
        shutil.rmtree(longer.path)
