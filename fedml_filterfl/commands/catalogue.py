"""Every name and setting, described from the code itself."""

import inspect
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError, suggest
from fedml_filterfl.core.registry import ATTACKS, DATASETS, DEFENSES, MODELS
from fedml_filterfl.settings import SECTIONS, files
from fedml_filterfl.settings.attack import SameAs


@dataclass(frozen=True)
class Entry:
    """A name, one line about it, and its settings as (key, default, description)."""

    name: str
    about: str
    settings: tuple[tuple[str, str, str], ...] = ()


def catalogue(wanted: Collection[str] = ()) -> dict[str, list[Entry]]:
    """Return the entries of each kind: all, or those whose name or kind is ``wanted``."""
    registries = {"defenses": DEFENSES, "attacks": ATTACKS, "datasets": DATASETS, "models": MODELS}
    paths = {"presets": files.presets(), "studies": files.presets("studies")}
    names = {kind: registry.names() for kind, registry in registries.items()}
    names |= {kind: list(found) for kind, found in paths.items()} | {"settings": list(SECTIONS)}
    valid = set(names).union(*names.values())
    if unknown := sorted(set(wanted) - valid):
        raise InputError(*(f"nothing is called '{n}'.{suggest(n, valid)}" for n in unknown))

    def entry(kind: str, name: str) -> Entry:
        if kind in registries:
            item = registries[kind][name]
            return Entry(name, _about(item), _own_settings(name, item))
        if kind in paths:
            text = paths[kind][name].read_text(encoding="utf-8")
            return Entry(name, text.partition("\n")[0].lstrip("# "))
        return Entry(name, _about(SECTIONS[name]), _settings(SECTIONS[name], ""))

    return {
        kind: [entry(kind, name) for name in own if not wanted or kind in wanted or name in wanted]
        for kind, own in names.items()
    }


def _about(item: Any) -> str:
    return inspect.cleandoc(item.__doc__ or "").partition("\n")[0]


def _own_settings(name: str, item: Any) -> tuple[tuple[str, str, str], ...]:
    """List an algorithm's keys and, for an attack, its own defaults for the shared ones."""
    return _settings(getattr(item, "Settings", Options), f"{name}_") + tuple(
        (key, f"as {value.key}" if isinstance(value, SameAs) else _as_yaml(value), description)
        for attribute, description in (
            ("defaults", "This attack's default."),
            ("single_defaults", "This attack's default in the single schedule."),
        )
        for key, value in getattr(item, attribute, {}).items()
    )


def _settings(options: type[Options], prefix: str) -> tuple[tuple[str, str, str], ...]:
    return tuple(
        (
            prefix + name,
            "(required)" if field.is_required() else _as_yaml(field.default),
            " ".join((field.description or "").split()),
        )
        for name, field in options.model_fields.items()
    )


def _as_yaml(default: Any) -> str:
    value = to_jsonable_python(default)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, str) else json.dumps(value)
