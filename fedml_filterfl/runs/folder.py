"""The files of one run."""

import itertools
import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from fedml_filterfl.core.errors import InputError, RunFailed
from fedml_filterfl.runs.identity import Identity
from fedml_filterfl.settings import files
from fedml_filterfl.settings.files import IDENTITY, LOCK

if TYPE_CHECKING:
    import pandas as pd

    from fedml_filterfl.settings.config import Config

FORMAT_VERSION = 2
"""Version 1 has no identity and no weights, and counts screened uploads as the defense's."""
STATUS_FOLDER = "status"
DEFAULT_PARENT = Path("runs")


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes a run's files. ``summary.json`` exists only once the run has finished."""

    path: Path

    @property
    def started(self) -> bool:
        """Whether the folder holds a run."""
        return files.holds_run(self.path)

    @property
    def finished(self) -> bool:
        """Whether that run has played all its rounds and written its results."""
        return (self.path / "summary.json").exists()

    @property
    def in_sweep(self) -> bool:
        """Whether it is a run of a sweep."""
        return (self.path.parent / STATUS_FOLDER / f"{self.path.name}.json").is_file()

    def advice(self) -> str:
        """Say how to resume the run."""
        return f"To go on: {shlex.join(['filterfl', 'run', str(self.path), '--resume'])}"

    def begin(self, config: Config, identity: Identity) -> None:
        """Write the identity and the config."""
        stored = {"format_version": FORMAT_VERSION, **asdict(identity), "derived": config.derived}
        self.write(IDENTITY, json.dumps(stored, indent=2) + "\n")
        document = config.document()
        document["tracking_args"]["run_dir"] = None  # so that a repeat gets a folder of its own
        self.write("config.yaml", files.dump_yaml(document))

    def append(self, name: str, text: str) -> None:
        """Add whole lines to a file, or nothing if the disk is full."""
        with writing(self.path / name), (self.path / name).open("ab", buffering=0) as file:
            size, rest = file.tell(), text.encode()
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(size)
                raise

    def write(self, name: str, content: str | bytes) -> None:
        """Replace a file in one step, so that nobody ever sees half of it."""
        partial = self.path / f".{name}.partial"
        try:
            with writing(self.path / name), partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    def settings(self) -> dict[str, Any]:
        """Return the run's settings by bare key."""
        return files.flatten(files.read_yaml(self.path / "config.yaml"))

    def summary(self) -> dict[str, Any]:
        """Return the finished run's results."""
        return read_json(self.path / "summary.json", FORMAT_VERSION)

    def results(self) -> dict[str, Any]:
        """Return the summary, with the figures and cautions that an earlier format lacks."""
        from fedml_filterfl.runs.summary import cautions_on, measure

        summary = self.summary()
        if summary["format_version"] == 1:
            summary |= measure(self.table("metrics"), self.table("decisions"))
            summary["cautions"] += cautions_on(summary) + self.identity().cautions()
        else:
            summary["cautions"] += self.identity().faults()
        return summary

    def identity(self) -> Identity:
        """Return the run's identity, as far as it was recorded."""
        if not (self.path / IDENTITY).exists():
            return Identity.unrecorded(self.settings())
        keys = ("settings", "contents", "revisions")
        stored = read_json(self.path / IDENTITY, FORMAT_VERSION, *keys)
        return Identity(*(stored[key] for key in keys))

    def table(self, name: str) -> pd.DataFrame:
        """Return ``metrics`` or ``decisions``."""
        import pandas as pd

        return pd.read_csv(self.path / f"{name}.csv")


def read_json(path: Path, newest_format: int, *required: str) -> dict[str, Any]:
    """Read a file of ours that has a ``format_version``."""
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > newest_format:
            raise InputError(f"{path} was written by a newer fedml-filterfl: upgrade to read it")
        return content | {key: content[key] for key in required}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from error


def check_vacant(path: Path | None) -> None:
    """Refuse a ``run_dir`` that holds anything."""
    if path and path.exists() and (not path.is_dir() or _occupied(path)):
        raise InputError(
            f"run_dir {path} is not empty, and a run never overwrites results. "
            "Choose another, or set run_dir=null for a new folder under runs/."
            + (" To continue the run in it, add --resume." if RunFolder(path).started else "")
        )


@contextmanager
def claim_folder(config: Config, suffix: str = "") -> Iterator[RunFolder]:
    """Make the run's folder if need be, and keep other runs out of it."""
    path = config.settings.run_dir
    try:
        path = path or _new_folder(DEFAULT_PARENT.absolute(), config.label + suffix)
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / LOCK)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"another run is using {path}") from error
    except OSError as error:
        raise InputError(f"cannot write the run folder: {error}") from error
    try:
        yield RunFolder(path)
    finally:
        lock.release()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk, or any other failure to write ``path``, in one line."""
    try:
        yield
    except OSError as error:
        raise RunFailed(f"cannot write {path}: {error.strerror}") from error


def _occupied(path: Path) -> bool:
    """What a run that was killed as it began has left does not count."""
    names = {entry.name for entry in path.iterdir()}
    left = {LOCK, IDENTITY, f".{IDENTITY}.partial", ".config.yaml.partial"} if LOCK in names else {}
    return bool(names.difference(left))


def _new_folder(parent: Path, label: str) -> Path:
    parent.mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = parent / (label if number == 1 else f"{label}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path
