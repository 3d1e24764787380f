"""``uploads/``: each round's global model and uploads, as the defense was given them."""

import os
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.serialisation import seal, unseal
from fedml_filterfl.core.updates import Weights, nest, nest_all, unnest
from fedml_filterfl.learning.task import Task
from fedml_filterfl.runs.folder import DEFAULT_PARENT, RunFolder, writing
from fedml_filterfl.settings import Settings

UPLOADS = "uploads"
FORMAT_VERSION = 1
NAME_BYTES = 256
"""Allowed in a file's header for each tensor."""


@dataclass(frozen=True)
class RecordedRound:
    """One round. Its mappings are by client."""

    number: int
    previous: Weights
    uploads: Mapping[int, Weights]
    samples: Mapping[int, int]
    faults: Mapping[int, str]
    """Why screening removed an upload, which is then not stored."""
    poisoned: Collection[int]
    about: Mapping[str, Any] = field(default_factory=dict)
    """What a replay needs in place of the data: see :func:`describe`."""


def describe(task: Task, cautions: list[str]) -> dict[str, Any]:
    """Return what rebuilds the model with no data, and what a reader must know of the uploads."""
    model: Any = task.model
    return {
        "shape": task.shape,
        "classes": task.classes,
        "mean": model.pixel_mean.squeeze((0, 2, 3)).tolist(),
        "std": model.pixel_std.squeeze((0, 2, 3)).tolist(),
        "samples_per_client": round(sum(map(len, task.clients)) / len(task.clients)),
        "cautions": cautions,
    }


class Recording:
    """The rounds in a run folder, a file for each. Only one is in memory at a time."""

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path / UPLOADS
        self._last: RecordedRound | None = None

    def first_missing(self, rounds: int) -> int | None:
        """Return the first of so many rounds that is not there."""
        return next((n for n in range(1, rounds + 1) if not self._file(n).is_file()), None)

    def write(self, round: RecordedRound, source: Recording | None = None) -> None:
        """Store a round. What it shares with the one last read from ``source`` is only linked."""
        file, shared = self._file(round.number), source and source._last
        own, previous = dict(round.uploads), round.previous
        with writing(file):
            self.path.mkdir(exist_ok=True)
            if source and shared:
                self._file(round.number, ".shared").unlink(missing_ok=True)
                link(source._file(round.number), self._file(round.number, ".shared"))
                own = {c: w for c, w in own.items() if not _same(w, shared, c)}
                previous = {}
        content = seal(
            nest("global", previous) | nest_all({f"upload/{c}": w for c, w in own.items()}),
            format_version=FORMAT_VERSION,
            round=round.number,
            samples=list(round.samples.items()),
            faults=list(round.faults.items()),
            poisoned=sorted(round.poisoned),
            about=round.about,
            linked=bool(shared),
        )
        RunFolder(self.path).write(file.name, content)

    def read(self, number: int) -> RecordedRound:
        """Return a round, on the CPU. Refuse one that is damaged."""
        tensors, facts = _read(self._file(number), number)
        if facts["linked"]:
            tensors = _read(self._file(number, ".shared"), number)[0] | tensors
        samples = dict(facts["samples"])
        round = RecordedRound(
            number,
            unnest("global", tensors),
            {client: unnest(f"upload/{client}", tensors) for client in samples},
            samples,
            dict(facts["faults"]),
            facts["poisoned"],
            facts["about"],
        )
        self._last = None if facts["linked"] else round
        return round

    def _file(self, number: int, kind: str = "") -> Path:
        return self.path / f"round-{number:05d}{kind}.safetensors"


def link(old: str | Path, new: str | Path) -> None:
    """Give a file a second name. It takes no room, except where the disk has no hard links."""
    try:
        os.link(old, new)
    except OSError:
        shutil.copyfile(old, new)


def check_room(settings: Settings, task: Task) -> str:
    """Refuse a recording that the disk cannot hold; otherwise say how much it needs."""
    model = sum(tensor.nbytes + NAME_BYTES for tensor in task.model.state_dict().values())
    needed = settings.comm_round * (settings.client_num_per_round + 1) * model
    place = (settings.run_dir or DEFAULT_PARENT / "new").absolute() / UPLOADS
    stored = sum(file.stat().st_size for file in place.glob("*.safetensors"))
    free = shutil.disk_usage(next(filter(Path.exists, place.parents))).free + stored
    size = f"record_uploads needs {_size(needed)} of disk"
    if needed > free:
        raise InputError(
            f"{size}, and {_size(free)} is free. Lower comm_round, or choose a run_dir elsewhere"
        )
    return f"{size}, of {_size(free)} free"


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _same(upload: Weights, shared: RecordedRound, client: int) -> bool:
    old = shared.uploads.get(client)
    return old is not None and all(tensor.cpu().equal(old[name]) for name, tensor in upload.items())


def _read(path: Path, number: int) -> tuple[Weights, dict[str, Any]]:
    try:
        tensors, facts = unseal(path.read_bytes())
        if facts["round"] != number:
            raise ValueError(f"it holds round {facts['round']}")
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"cannot read {path}, which may be damaged: {error}") from error
    if facts["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer fedml-filterfl: upgrade to read it")
    return tensors, facts
