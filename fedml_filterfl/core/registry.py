"""The names that a config may use, and how third parties add to them."""

import importlib
import re
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any

from fedml_filterfl.core.errors import InputError, unknown_name

ENTRY_POINT_GROUP = "fedml_filterfl.plugins"
_DECORATOR = re.compile(r'^@register_(\w+)\("([^"]+)"\)', re.MULTILINE)


class Registry:
    """Named things of one kind.

    Ours are found by their decorators in the source, and imported when first used. So a new one
    needs no list, and a wrong name is told at once.

    A name that ends in a colon stands for a family: ``fedml:`` serves every ``fedml:<name>``.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, Any] = {}

    def register[T](self, name: str) -> Callable[[T], T]:
        """Return a decorator that registers its class or function as ``name``.

        A user's new definition replaces their earlier one, as when a notebook's cell runs again.
        """
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_]*:?", name):
            raise InputError(
                f"a {self.kind}'s name takes lower-case letters, digits and '_', not {name!r}"
            )

        def decorator(entry: T) -> T:
            reserved = name == "none" or (name in self._built_in and not is_ours(entry))
            if reserved or (name in self._entries and _is_fixed(self._entries[name], entry)):
                raise InputError(f"the {self.kind} name '{name}' is already taken")
            self._entries[name] = entry
            return entry

        return decorator

    def withdraw(self, name: str, entry: Any) -> None:
        """Take a name back, unless something else has since replaced ``entry``."""
        if self._entries.get(name) is entry:
            del self._entries[name]

    def names(self) -> list[str]:
        """Return every name, in order. This imports nothing of ours."""
        _load_entry_points()
        return sorted({*self._built_in, *self._entries})

    def has(self, name: str) -> bool:
        """Tell whether ``name`` is registered, itself or by its family."""
        return _family(name) in self.names()

    def check(self, name: str) -> str:
        """Return the name under which ``name`` is registered, or refuse it."""
        if not self.has(name):
            raise InputError(unknown_name(self.kind, name, self.names()))
        return _family(name)

    def foreign(self) -> dict[str, Any]:
        """Return what users and other packages have registered, by name."""
        return {name: self[name] for name in self.names() if name not in self._built_in}

    def entries(self) -> dict[str, Any]:
        """Return everything, by name."""
        return {name: self[name] for name in self.names()}

    def __getitem__(self, name: str) -> Any:
        if (key := self.check(name)) not in self._entries:
            importlib.import_module(self._built_in[key])
        return self._entries[key]

    @property
    def _built_in(self) -> dict[str, str]:
        return _index()[self.kind.replace(" ", "")]


DEFENSES = Registry("defense")
ATTACKS = Registry("attack")
DATASETS = Registry("data set")
MODELS = Registry("model")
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


def _family(name: str) -> str:
    return "".join(name.partition(":")[:2])


def _package(code: object) -> str:
    return getattr(code, "__module__", "").partition(".")[0]


def _is_fixed(old: object, new: object) -> bool:
    """Our names stay ours, and those of an installed package stay that package's."""
    installed = {point.module.partition(".")[0] for point in _entry_points()}
    return old is not new and (is_ours(old) or _package(new) != _package(old) in installed)


@cache
def _index() -> dict[str, dict[str, str]]:
    """Return the module of each built-in name, by kind."""
    index: dict[str, dict[str, str]] = defaultdict(dict)
    root = Path(__file__).parents[1]
    for folder, _, names in root.walk(follow_symlinks=True):
        for path in (folder / name for name in names if name.endswith(".py")):
            module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            for kind, name in _DECORATOR.findall(path.read_text(encoding="utf-8")):
                index[kind][name] = module
    return index


@cache
def _entry_points() -> EntryPoints:
    return entry_points(group=ENTRY_POINT_GROUP)


@cache
def _load_entry_points() -> None:
    for point in _entry_points():
        point.load()
