"""The names that a config may use, and how third parties add to them."""

import hashlib
import importlib
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fedml_filterfl.errors import InputError, unknown_name

ENTRY_POINT_GROUP = "fedml_filterfl.plugins"


class Registry:
    """Named things of one kind. Each module of ``package`` registers its own on import.

    A name that ends in a colon stands for a family: ``fedml:`` serves every ``fedml:<name>``.
    """

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self._package = package
        self._entries: dict[str, Any] = {}
        self._loaded = False

    def register[T](self, name: str) -> Callable[[T], T]:
        """Return a decorator that registers its class or function as ``name``."""
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_]*:?", name):
            raise InputError(
                f"a {self.kind}'s name takes lower-case letters, digits and '_', not {name!r}"
            )

        def decorator(entry: T) -> T:
            self._load_builtins()
            if name in self._entries or name == "none":
                raise InputError(f"the {self.kind} name '{name}' is already taken")
            self._entries[name] = entry
            return entry

        return decorator

    def entries(self) -> dict[str, Any]:
        """Return everything registered, by name."""
        self._load_builtins()
        _load_entry_points()
        return dict(sorted(self._entries.items()))

    def __getitem__(self, name: str) -> Any:
        entries = self.entries()
        key = "".join(name.partition(":")[:2])
        if key not in entries:
            raise InputError(unknown_name(self.kind, name, entries))
        return entries[key]

    def _load_builtins(self) -> None:
        if not self._loaded:
            self._loaded = True
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")


DEFENSES = Registry("defense", "fedml_filterfl.defenses")
ATTACKS = Registry("attack", "fedml_filterfl.attacks")
DATASETS = Registry("data set", "fedml_filterfl.data")
MODELS = Registry("model", "fedml_filterfl.models")

register_defense = DEFENSES.register
register_attack = ATTACKS.register
register_dataset = DATASETS.register
register_model = MODELS.register


@cache
def _load_entry_points() -> None:
    for point in entry_points(group=ENTRY_POINT_GROUP):
        point.load()


def load_plugin(plugin: str) -> None:
    """Import a user's ``.py`` file, or an installed module by name, once."""
    try:
        if plugin.endswith(".py"):
            _import_file(Path(plugin).resolve())
        else:
            importlib.import_module(plugin)
    except Exception as error:
        raise InputError(f"plugins: {plugin} failed: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> None:
    name = f"filterfl_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception:
            del sys.modules[name]
            raise
