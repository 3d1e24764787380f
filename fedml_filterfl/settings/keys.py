"""Telling known keys from unknown ones, importing as few algorithms as possible."""

from collections.abc import Iterable
from difflib import get_close_matches

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import suggest
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.settings import Settings, attack_parts, defense, fedml_keys
from fedml_filterfl.settings.files import RETIRED_KEYS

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


def stray_keys(keys: Iterable[str], together: bool = False) -> list[str]:
    """Describe each key that is not shared, and starts with no algorithm's name either.

    With ``together``, all but the plain misspellings share one line, as the keys of a refused part.
    """
    problems, rest = [], []
    for key in (key for key in _unshared(keys) if not _owners(key)):
        start, _, end = key.partition("_")
        near = get_close_matches(start, _names(), 1, 0.8) if start != "lr" else []  # not 'rlr'
        valid = [*SHARED_KEYS, *(f"{name}_{end}" for name in near)]
        if together and not get_close_matches(key, valid, 1, 0.9):
            rest.append(key)
        else:
            problems.append(f"unknown key '{key}'.{suggest(key, valid)}")
    line = f"unknown keys, which may belong to what is not supported: {', '.join(rest)}"
    return problems + [line] * bool(rest)


def unknown_own_keys(keys: Iterable[str]) -> list[str]:
    """Describe each key that starts with an algorithm's name, but is none of its settings."""
    return [
        f"unknown key '{key}'.{suggest(key, [*SHARED_KEYS, *own])}"
        for key in algorithm_keys(keys)
        if key not in (own := _keys_of(_owners(key)))
    ]


def retired_keys(keys: Iterable[str], prefix: str = "") -> list[str]:
    """Give one upgrade step for all keys that no longer exist. They lack their ``prefix``."""
    if not (gone := [key for key in keys if prefix + key in RETIRED_KEYS]):
        return []
    return [
        f"{', '.join(gone)}: gone in release 0.6, in which 'filterfl' sets its own threshold. "
        f"Delete {'them' if gone[1:] else 'it'}. To make it stricter or milder, set "
        f"{'filterfl_false_alarm_rate'.removeprefix(prefix)}, the share of honest uploads that "
        "you accept to lose"
    ]


def _unshared(keys: Iterable[str]) -> list[str]:
    known = SHARED_KEYS.union(fedml_keys.ALL, RETIRED_KEYS)
    return [key for key in keys if key not in known]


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
