"""Computing a run's identity, from the contents of everything that it reads."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fedml_filterfl.attacks.adversary.coalition import Adversary
from fedml_filterfl.core import seeds
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.digests import UNREADABLE, digest, file_digest
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.plugins import code_digest, plugin_files
from fedml_filterfl.core.reads import files_read
from fedml_filterfl.core.registry import DATASETS, MODELS, is_ours
from fedml_filterfl.data.cache import cached
from fedml_filterfl.data.loading import DataDigests
from fedml_filterfl.defenses.common.build import build_defense
from fedml_filterfl.learning.privacy import planned_turns
from fedml_filterfl.learning.task import Task, build_network, load_task
from fedml_filterfl.runs.identity import Identity
from fedml_filterfl.settings.config import Config


class Identifier:
    """Gives runs their identities. For many runs, keep one: it reads each input once."""

    def __init__(self) -> None:
        self._data = DataDigests()
        self._known: dict[object, str | None] = {}

    def __call__(self, config: Config, task: Task | None = None) -> Identity:
        """Return the identity of a run of ``config``. With its ``task``, no data is loaded."""
        config = self.with_clients(config, task)
        settings = config.settings
        if settings.ldp_epsilon:  # by default it follows comm_round, and it sets the noise
            config = config.updated(ldp_turns=planned_turns(settings))
        contents = self._digests(task)(settings)
        for key, paths in named_files(config):
            contents[key] = digest(*(self._once(path, _path_digest, path) for path in paths))
            if any(self._known[path] == UNREADABLE for path in paths):
                contents[key] = UNREADABLE
        if code := self._plugin_code(config, contents["data"], task):
            contents["plugin_code"] = code
        return Identity.of(config, contents)

    def with_clients(self, config: Config, task: Task | None = None) -> Config:
        """Return the config with the data set's own number of clients, where that overrules it."""
        settings, given = config.settings, config.settings.client_num_in_total
        if not settings.clients_from_data:
            return config
        found = 1 if given == 1 else self._digests(task).origin(settings).clients
        if found and found < settings.client_num_per_round:
            raise InputError(
                f"client_num_per_round ({settings.client_num_per_round}) is more than the number "
                f"of clients in {settings.dataset} ({found})"
            )
        if found in (None, given):
            return config
        notice = f"client_num_in_total is {found}, not {given}: FedML takes the data set's clients"
        return replace(config.updated(client_num_in_total=found), notices=(*config.notices, notice))

    def _digests(self, task: Task | None) -> DataDigests:
        return DataDigests(task.origin) if task and task.origin else self._data

    def _plugin_code(self, config: Config, data: str, task: Task | None) -> str | None:
        settings = config.settings
        makers = [] if settings.in_script else [DATASETS[settings.dataset], MODELS[settings.model]]
        foreign = {n: (kind, own) for n, kind, own in config.algorithms() if not is_ours(kind)}
        entries = [*(m for m in makers if not is_ours(m)), *(k for k, _ in foreign.values())]
        parts = [code_digest(entries, settings.plugins)]
        if makers and not is_ours(makers[1]):
            key = settings.model, settings.model_width, settings.model_norm, settings.plugins, data
            parts.append(self._once(key, _model_digest, config, task))
        if foreign:
            parts.append(self._once((repr(foreign), data), _digest_of_reads, config, task))
        return digest(parts) if any(parts) else None

    def _once(self, key: object, compute: Any, *arguments: Any) -> str | None:
        if key not in self._known:
            self._known[key] = compute(*arguments)
        return self._known[key]


def named_files(config: Config) -> Iterator[tuple[str, list[Path]]]:
    """Yield each setting that names files or folders to read, but for the data set's."""
    if config.settings.initial_model:
        yield "initial_model", [config.settings.initial_model]
    for name, kind, options in config.algorithms():
        for key, value in options:
            items = value if isinstance(value, tuple | list) else [value]
            if paths := [Path(item) for item in items if _is_path(item, kind)]:
                yield f"{name}_{key}", paths


def changed_since(config: Config, time: float) -> bool:
    """Tell whether a plugin, or a file that a setting names, was written after ``time``."""
    paths = plugin_files(config.settings.plugins)
    paths += [path for _, paths in named_files(config) for path in paths]
    return any(path.exists() and path.stat().st_mtime > time for path in paths)


def _is_path(value: object, kind: type[Options]) -> bool:
    """A plugin's setting may hold a file's name as plain text."""
    if isinstance(value, str) and not is_ours(kind):
        return bool(Path(value).suffix or os.sep in value) and os.path.isfile(value)  # noqa: PTH113
    return isinstance(value, Path)


def _path_digest(path: Path) -> str:
    if not path.is_dir():
        return file_digest(path)
    walk = path.walk(follow_symlinks=True)
    found = sorted(top / n for top, _, names in walk for n in names if not n.startswith("."))
    found = list(filter(Path.is_file, found))

    def read() -> dict[str, torch.Tensor]:
        whole = digest([(str(file.relative_to(path)), file_digest(file)) for file in found])
        return {"digest": torch.tensor(list(bytes.fromhex(whole)), dtype=torch.uint8)}

    return bytes(cached(f"digest {path}", found, read)["digest"].tolist()).hex()


def _model_digest(config: Config, task: Task | None) -> str:
    """Digest the shapes, and the weights that no seed changes: those from a file, however read."""
    with suppress(Exception):  # the run itself will say what is wrong
        task = task or plain_task(config)
        models = []
        for seed in (0, 1):
            with seeds.global_randomness(seeds.generator(seed, "model")):
                settings = config.settings.model_copy(update={"random_seed": seed})
                models.append(build_network(task.shape, task.classes, settings).state_dict())
        return digest(
            [
                (name, first if torch.equal(first, models[1][name]) else first.shape)
                for name, first in models[0].items()
                if not torch.nn.parameter.is_lazy(first)
            ]
        )
    return UNREADABLE


def _digest_of_reads(config: Config, task: Task | None) -> str:
    """Digest the files that a user's attack or defense opens as it is built."""
    read: set[Path] = set()
    with suppress(Exception), seeds.global_randomness(torch.Generator()):
        task = task or plain_task(config)
        with files_read() as read:
            build_defense(config, task, torch.device("cpu"))
            if config.settings.enable_attack:
                Adversary(config, task)
    named = [path for _, paths in named_files(config) for path in paths]
    own = (path for path in read if path.suffix not in (".py", ".pyc") and path.is_file())
    own = (path for path in own if not any(map(path.is_relative_to, named)))
    return digest(sorted(map(file_digest, own)))


def plain_task(config: Config) -> Task:
    """Load the task on the CPU, without any first model, which may not be there yet."""
    return load_task(config.updated(using_gpu=False, initial_model=None).settings)


def fingerprint(identity: Identity, task: Task) -> str:
    """Return what ties a checkpoint to its run; with no identity, the test set and client sizes."""
    if identity.contents is not None:
        chosen = ("random_seed", "dataset", "model", "attack_type", "defense_type")
        return digest(identity.contents, [identity.settings[key] for key in chosen])
    whole = hashlib.sha256(str([len(data) for data in task.clients]).encode())
    for tensor in (task.test_images, task.test_labels):
        whole.update(tensor.cpu().contiguous().numpy().data)
    return whole.hexdigest()
