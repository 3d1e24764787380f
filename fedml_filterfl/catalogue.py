"""Every name and setting, described from the code itself."""

import inspect
import json
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from fedml_filterfl.component import Options
from fedml_filterfl.registry import ATTACKS, DATASETS, DEFENSES, MODELS
from fedml_filterfl.settings import SECTIONS, files
from fedml_filterfl.settings.attack import SameAs
from fedml_filterfl.studies.study import study_presets


@dataclass(frozen=True)
class Entry:
    """A name, one line about it, and its settings as (key, default, description)."""

    name: str
    about: str
    settings: tuple[tuple[str, str, str], ...] = ()


def catalogue() -> dict[str, list[Entry]]:
    """Return the entries of each kind."""
    registries = {"defenses": DEFENSES, "attacks": ATTACKS, "datasets": DATASETS, "models": MODELS}
    kinds = {
        kind: [
            Entry(name, _about(item), _own_settings(name, item))
            for name, item in registry.entries().items()
        ]
        for kind, registry in registries.items()
    }
    for kind, paths in (("presets", files.presets()), ("studies", study_presets())):
        kinds[kind] = [
            Entry(name, path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# "))
            for name, path in paths.items()
        ]
    kinds["settings"] = [
        Entry(name, _about(section), _settings(section, "")) for name, section in SECTIONS.items()
    ]
    return kinds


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
