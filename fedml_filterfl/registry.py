"""The names that a config may use, and how third parties add to them."""

import importlib
import pkgutil
import re
import traceback
from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoints, entry_points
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
        """Return a decorator that registers its class or function as ``name``.

        A user's new definition replaces their earlier one, as when a notebook's cell runs again.
        """
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_]*:?", name):
            raise InputError(
                f"a {self.kind}'s name takes lower-case letters, digits and '_', not {name!r}"
            )

        def decorator(entry: T) -> T:
            self._load_builtins()
            if name == "none" or (name in self._entries and _is_fixed(self._entries[name], entry)):
                raise InputError(f"the {self.kind} name '{name}' is already taken")
            self._entries[name] = entry
            return entry

        return decorator

    def withdraw(self, name: str, entry: Any) -> None:
        """Take a name back, unless something else has since replaced ``entry``."""
        if self._entries.get(name) is entry:
            del self._entries[name]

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
REGISTRIES = (DEFENSES, ATTACKS, DATASETS, MODELS)

register_defense = DEFENSES.register
register_attack = ATTACKS.register
register_dataset = DATASETS.register
register_model = MODELS.register


def is_ours(code: object) -> bool:
    """Tell whether a class, function or instance is of this package."""
    return _package(code) == "fedml_filterfl"


def call_registered(title: str, factory: Callable[..., Any], *arguments: Any) -> Any:
    """Call a registered function. If it is a user's, its failure is a fault of the input."""
    try:
        return factory(*arguments)
    except Exception as error:
        if is_ours(factory) or isinstance(error, InputError):
            raise
        frames = traceback.extract_tb(error.__traceback__)[1:]
        where = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
        raise InputError(f"{title} failed{where}: {type(error).__name__}: {error}") from error


def _package(code: object) -> str:
    return getattr(code, "__module__", "").partition(".")[0]


def _is_fixed(old: object, new: object) -> bool:
    """Our names stay ours, and those of an installed package stay that package's."""
    installed = {point.module.partition(".")[0] for point in _entry_points()}
    return old is not new and (is_ours(old) or _package(new) != _package(old) in installed)


@cache
def _entry_points() -> EntryPoints:
    return entry_points(group=ENTRY_POINT_GROUP)


@cache
def _load_entry_points() -> None:
    for point in _entry_points():
        point.load()
