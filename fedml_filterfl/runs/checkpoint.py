"""``checkpoint.safetensors``: all that a run needs to go on after a closed round."""

import time
from dataclasses import dataclass
from typing import Any

from fedml_filterfl.errors import InputError
from fedml_filterfl.packing import pack, unpack
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.updates import State

NAME = "checkpoint.safetensors"
FORMAT_VERSION = 1
TIME_SHARE = 0.02
"""The part of a run's time that may go into checkpoints."""


@dataclass(frozen=True)
class Checkpoint:
    """Tensors, and facts that JSON can hold."""

    tensors: State
    facts: dict[str, Any]


class Checkpoints:
    """Writes a run's checkpoint: after every round while that is cheap, less often when not."""

    def __init__(self, folder: RunFolder, data_fingerprint: str) -> None:
        self._folder, self._data = folder, data_fingerprint
        self._due_at = 0.0

    @property
    def due(self) -> bool:
        """Whether enough time has passed to pay for another."""
        return time.monotonic() >= self._due_at

    def save(self, checkpoint: Checkpoint) -> None:
        """Replace the checkpoint in one step."""
        started = time.monotonic()
        facts = checkpoint.facts | {"format_version": FORMAT_VERSION, "data": self._data}
        self._folder.write(NAME, pack(checkpoint.tensors, **facts))
        self._due_at = started + (time.monotonic() - started) / TIME_SHARE

    def load(self) -> Checkpoint | None:
        """Return the checkpoint, or None if the run stopped before its first."""
        path = self._folder.path / NAME
        if not (path.exists() or self._folder.finished):
            return None
        try:
            tensors, facts = unpack(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot resume from {path}: {error}") from error
        if (version := facts.get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this release reads {FORMAT_VERSION}"
            )
        if facts["data"] != self._data:
            raise InputError(f"cannot resume {self._folder.path}: it was trained on other data")
        return Checkpoint(tensors, facts)
