"""Finding each planned run its folder in a study's: the one that it already has, or a new one."""

import itertools
import re
from contextlib import suppress
from pathlib import Path

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.runs import checkpoint
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.runs.identity import Identity
from fedml_filterfl.runs.inputs import Identifier, changed_since, fingerprint, plain_task
from fedml_filterfl.runs.replayable import replay_identity
from fedml_filterfl.settings import files
from fedml_filterfl.settings.config import Config


class Places:
    """The runs in a study's folder, by identity. A folder's name alone proves nothing."""

    def __init__(self, out: Path) -> None:
        self._out, self._identify = out, Identifier()
        started = [RunFolder(path.parent) for path in sorted(out.glob("[!.]*/config.yaml"))]
        self._folders: dict[str, list[RunFolder]] = {}
        for folder in sorted(started, key=lambda folder: not folder.finished):
            self._folders.setdefault(folder.identity().digest(), []).append(folder)
        self._taken = {folder.path.name for folder in started}

    def place(self, config: Config, label: str, source: Identity | None) -> tuple[Config, Identity]:
        """Return ``config`` with its ``run_dir``, and the identity of that run or replay."""
        config = self._identify.with_clients(config)
        identity = (
            replay_identity(config, source, self._identify) if source else self._identify(config)
        )
        if folders := self._folders.get(identity.digest()):
            return config.updated(run_dir=folders[0].path), identity
        unset = files.EARLIER_DEFAULTS.keys() - config.settings.model_fields_set
        earlier = config.updated(**{key: files.EARLIER_DEFAULTS[key] for key in unset})
        unrecorded = Identity.unrecorded(files.flatten(earlier.document()))
        for folder in self._folders.get(unrecorded.digest(), ()):
            if not source and _seems_current(folder, earlier):
                return earlier.updated(run_dir=folder.path), unrecorded
        label = re.sub(r"[^\w+-]", "_", label)
        stem = f"{label}-seed{config.settings.random_seed}-{identity.digest()[:8]}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(itertools.filterfalse(self._taken.__contains__, names))
        return config.updated(run_dir=self._out / name), identity


def _seems_current(folder: RunFolder, config: Config) -> bool:
    """Look for any sign that the inputs of a run with no identity have changed since it began."""
    if changed_since(config, (folder.path / "config.yaml").stat().st_mtime):
        return False
    with suppress(InputError):  # no sign either way
        if saved := checkpoint.read(folder):
            return saved.facts["data"] == fingerprint(folder.identity(), plain_task(config))
    return True
