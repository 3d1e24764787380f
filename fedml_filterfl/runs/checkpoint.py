"""``checkpoint.safetensors``: all that a run needs to go on after a closed round."""

import time
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.serialisation import seal, unpack, unseal
from fedml_filterfl.core.updates import State
from fedml_filterfl.runs.folder import RunFolder

NAME = "checkpoint.safetensors"
FORMAT_VERSION = 2
"""Version 1 has no checksum, and a digest of the test set in place of the run's identity."""
TIME_SHARE = 0.02
"""The part of a run's time that may go into checkpoints."""


@dataclass(frozen=True)
class Checkpoint:
    """Tensors, and facts that JSON can hold."""

    tensors: State
    facts: dict[str, Any]


class Checkpoints:
    """Writes a run's checkpoint: after every round while that is cheap, less often when not."""

    def __init__(self, folder: RunFolder, fingerprint: str) -> None:
        """``fingerprint`` ties it to its run, so that another run's checkpoint is refused."""
        self._folder, self._fingerprint = folder, fingerprint
        self._due_at = 0.0

    @property
    def due(self) -> bool:
        """Whether enough time has passed to pay for another."""
        return time.monotonic() >= self._due_at

    def save(self, checkpoint: Checkpoint) -> None:
        """Replace the checkpoint in one step."""
        started = time.monotonic()
        facts = checkpoint.facts | {"format_version": FORMAT_VERSION, "data": self._fingerprint}
        self._folder.write(NAME, seal(checkpoint.tensors, **facts))
        self._due_at = started + (time.monotonic() - started) / TIME_SHARE

    def load(self) -> Checkpoint | None:
        """Return the checkpoint, or None if the run stopped before its first."""
        checkpoint = read(self._folder)
        if checkpoint and checkpoint.facts["data"] != self._fingerprint:
            raise InputError(
                f"cannot resume from {self._folder.path / NAME}: it is of another run or other data"
            )
        return checkpoint


def read(folder: RunFolder) -> Checkpoint | None:
    """Return a folder's checkpoint, if it has or should have one. Refuse one that is damaged."""
    path = folder.path / NAME
    if not (path.exists() or folder.finished):
        return None
    try:
        tensors, facts = unpack(content := path.read_bytes())
        if (version := facts["format_version"]) not in (1, 2):
            raise InputError(f"{path} has format version {version}, and this release reads 1 and 2")
        if version > 1 or "checksum" in facts:
            unseal(content)
        elif folder.finished:
            final = load_file(folder.path / "model.safetensors")
            if not all(tensors[f"model/{name}"].equal(final[name]) for name in final):
                raise ValueError("its model is not that of model.safetensors")
    except (OSError, ValueError, KeyError, AttributeError, SafetensorError) as error:
        raise InputError(f"cannot resume from {path}, which is damaged: {error}") from error
    return Checkpoint(tensors, facts)
