"""Checking the names of the data set, the model, the attack and the defenses."""

from collections.abc import Mapping
from typing import Any

from fedml_filterfl.core.errors import unknown_name
from fedml_filterfl.core.registry import ATTACKS, DATASETS, DEFENSES, MODELS, Registry
from fedml_filterfl.settings import Settings, attack_parts, fedml_defaults


def wrong_names(settings: Settings, written: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the key and a description of each. ``written`` is the config as the user gave it."""
    named = [("dataset", DATASETS, settings.dataset), ("model", MODELS, settings.model)]
    wrong = [
        (key, f"'{own}' is both a plugin's and FedML's; rename yours, or write {name}")
        for key, registry, name in named
        if (own := fedml_defaults.word(written, key)) != name and own in registry.foreign()
    ]
    kind = fedml_defaults.UNSUPPORTED_DATASETS.get(settings.dataset)
    if kind and not DATASETS.has(settings.dataset):
        served = ", ".join(name.removeprefix("fedml:") for name in fedml_defaults.DATASETS)
        why = f"FedML's '{settings.dataset}' ({kind}) is not supported. Of its sets, {served} are"
        wrong, named = [("dataset", why)], []  # its model goes with it
    if settings.enable_defense:
        named += [("defense_type", DEFENSES, name) for name in settings.defense_type]
    wrong += [
        (key, _unknown(kind, name, settings)) for key, kind, name in named if not kind.has(name)
    ]
    return wrong + list(attack_parts.unknown_names(settings).items()) * settings.enable_attack


def unknown_prefixes(settings: Settings) -> tuple[str, ...]:
    """Return how the keys would start of an attack or defense that is named, but unknown."""
    attacks = [settings.attack_type, settings.attack_trigger, settings.attack_training]
    named = (
        (ATTACKS, attacks * settings.enable_attack),
        (DEFENSES, settings.defense_type * settings.enable_defense),
    )
    return tuple(f"{n}_" for kind, names in named for n in names if n and not kind.has(n))


def _unknown(registry: Registry, name: str, settings: Settings) -> str:
    in_fedml = {DATASETS: fedml_defaults.DATASETS, MODELS: fedml_defaults.MODELS}.get(registry, ())
    if f"fedml:{name}" in in_fedml:
        return f"'{name}' is FedML's {registry.kind}: write fedml:{name}, or set defaults=fedml"
    bare = [name.removeprefix("fedml:") for name in in_fedml if settings.defaults == "fedml"]
    return unknown_name(registry.kind, name, {*registry.names(), *bare})
