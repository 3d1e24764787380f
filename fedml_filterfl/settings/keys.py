"""Telling known keys from unknown ones, importing as few algorithms as possible."""

from collections.abc import Iterable
from difflib import get_close_matches

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import suggest
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.settings import Settings, attack_parts, defense, fedml_keys

TRANSLATED_KEYS = frozenset(defense.FEDML_KEYS).union(*attack_parts.FEDML_KEYS.values())
"""FedML's keys for its attacks and defenses, which set ours."""
SHARED_KEYS = TRANSLATED_KEYS.union(Settings.model_fields)
"""Those that have an effect and are no one algorithm's."""


def known_keys() -> set[str]:
    """Return every key that has an effect here. This imports every attack and defense."""
    return {*SHARED_KEYS, *_keys_of(_names())}


def algorithm_keys(keys: Iterable[str]) -> list[str]:
    """Return the keys that are not shared and start with an algorithm's name."""
    return list(filter(_owners, _unshared(keys)))


def stray_keys(keys: Iterable[str]) -> list[str]:
    """Describe each key that is not shared, and starts with no algorithm's name either."""
    problems = []
    for key in _unshared(keys):
        if not _owners(key):
            start, _, rest = key.partition("_")
            near = get_close_matches(start, _names(), 1, 0.8) if start != "lr" else []  # not 'rlr'
            repaired = [f"{name}_{rest}" for name in near]
            problems.append(f"unknown key '{key}'.{suggest(key, [*SHARED_KEYS, *repaired])}")
    return problems


def unknown_own_keys(keys: Iterable[str]) -> list[str]:
    """Describe each key that starts with an algorithm's name, but is none of its settings."""
    return [
        f"unknown key '{key}'.{suggest(key, [*SHARED_KEYS, *own])}"
        for key in algorithm_keys(keys)
        if key not in (own := _keys_of(_owners(key)))
    ]


def _unshared(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key not in SHARED_KEYS and key not in fedml_keys.ALL]


def _names() -> list[str]:
    return [*ATTACKS.names(), *DEFENSES.names()]


def _owners(key: str) -> list[str]:
    return [name for name in _names() if key.startswith(f"{name}_")]


def _keys_of(names: Iterable[str]) -> set[str]:
    return {
        f"{name}_{field}"
        for name in names
        for registry in (ATTACKS, DEFENSES)
        if name in registry.names()
        for field in getattr(registry[name], "Settings", Options).model_fields
    }
