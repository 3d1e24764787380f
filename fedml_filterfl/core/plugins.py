"""Loading a user's plugins as Python runs a script: as they are now, with their neighbours."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from fedml_filterfl.core.digests import digest, file_digest
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.reads import files_read
from fedml_filterfl.core.registry import REGISTRIES, Registry
from fedml_filterfl.core.sources import definition_digest, is_users, source_files


@dataclass
class _Plugin:
    """What a plugin consisted of when it was loaded, and the names that it then registered."""

    modules: dict[str, Path]
    digests: dict[Path, str]
    names: dict[tuple[Registry, str], Any] = field(default_factory=dict)

    @property
    def changed(self) -> list[Path]:
        return [path for path, old in self.digests.items() if file_digest(path) != old]


_loaded: dict[str, _Plugin] = {}


def load_plugins(plugins: Sequence[str]) -> None:
    """Put the names of these ``.py`` files and installed modules in force, as they now stand."""
    owners: dict[tuple[Registry, str], tuple[str, Any]] = {}
    for plugin in plugins:
        if plugin not in _loaded or _loaded[plugin].changed:
            try:
                _load(plugin)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise InputError(f"plugins: {plugin} failed: {cause}") from error
        _put_on_path(plugin)
        for (registry, name), entry in _loaded[plugin].names.items():
            owner, first = owners.setdefault((registry, name), (plugin, entry))
            if first is not entry:
                raise InputError(
                    f"plugins: {owner} and {plugin} both register the {registry.kind} '{name}'"
                )
            registry.register(name)(entry)


def plugin_files(plugins: Iterable[str]) -> list[Path]:
    """Return the files that loaded plugins consist of."""
    return [path for plugin in plugins for path in _loaded[plugin].digests]


def code_digest(entries: Sequence[Any], plugins: Sequence[str]) -> str | None:
    """Digest the user's code behind registered ``entries``; None if there is none.

    Of ``plugins``, one that registers nothing counts always: it is there for what else it does.
    """
    parts, rest = set[str](), list(entries)
    for plugin in map(_loaded.__getitem__, plugins):
        own = list(plugin.names.values())
        if not own or any(entry in own for entry in entries):
            parts.update(plugin.digests.values())
            rest = [entry for entry in rest if entry not in own]
    for entry in rest:
        name = getattr(entry, "__module__", "")
        file = name != "__main__" and getattr(sys.modules.get(name), "__file__", None)
        if file:
            parts.update(map(file_digest, source_files(name, Path(file)).values()))
        if not file or "<locals>" in getattr(entry, "__qualname__", ""):
            parts.add(definition_digest(entry))
    return digest(sorted(parts)) if parts else None


def _load(plugin: str) -> None:
    importlib.invalidate_caches()
    if plugin.endswith(".py"):
        name, file = f"filterfl_plugin_{digest(plugin)}", Path(plugin)
    elif (spec := find_spec(plugin)) and spec.origin:
        name, file = plugin, Path(spec.origin)
    else:
        raise ModuleNotFoundError(f"No module named {plugin!r}")
    if old := _loaded.pop(plugin, None):
        _unload(old)
    modules = source_files(name, file)
    for other in _loaded.values():  # another folder's helper of the same name
        for helper, path in other.modules.items():
            if modules.get(helper, path) != path and _file(sys.modules.get(helper)) == path:
                del sys.modules[helper]

    before, present = _registered(), {id(m): m for m in sys.modules.copy().values()}
    with files_read(name.partition(".")[0]) as read:
        _execute(name, file) if plugin.endswith(".py") else importlib.import_module(plugin)
    # By object, as multiprocessing gives the main script a second name.
    late = [(new, _file(m)) for new, m in sys.modules.copy().items() if id(m) not in present]
    modules |= {new: path for new, path in late if path and is_users(path)}
    data = [p for p in read if p.suffix != ".pyc" and p.is_file()]
    names = {
        key: entry
        for key, entry in _registered().items()
        if before.get(key) is not entry or getattr(entry, "__module__", None) in modules
    }
    digests = {path: file_digest(path) for path in (*modules.values(), *data)}
    _loaded[plugin] = _Plugin(modules, digests, names)


def _execute(name: str, file: Path) -> None:
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(file)
    sys.path.insert(0, str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    finally:
        sys.path.remove(str(file.parent))


def _unload(plugin: _Plugin) -> None:
    for path in plugin.changed:  # bytecode knows its source only by size and by the second
        with suppress(OSError):
            Path(cache_from_source(path)).unlink()
    for name in plugin.modules:
        sys.modules.pop(name, None)
    for (registry, name), entry in plugin.names.items():
        registry.withdraw(name, entry)


def _put_on_path(plugin: str) -> None:
    """Keep a file's neighbours importable later on: after the libraries, before other plugins'."""
    if plugin.endswith(".py") and (folder := str(Path(plugin).parent)) not in sys.path:
        others = {str(Path(other).parent) for other in _loaded}
        place = next((i for i, entry in enumerate(sys.path) if entry in others), len(sys.path))
        sys.path.insert(place, folder)


def _registered() -> dict[tuple[Registry, str], Any]:
    return {(r, name): entry for r in REGISTRIES for name, entry in r.foreign().items()}


def _file(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) and Path(file).is_absolute() else None
