"""Checking a whole config before anything trains.

All problems are reported at once. Names and shared keys need no PyTorch, so a config that has a
wrong one, and nothing for an algorithm's code to check, is refused in a moment.
"""

import reprlib
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.plugins import load_plugins
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.settings import (
    SECTIONS,
    Settings,
    attack_parts,
    fedml_defaults,
    fedml_files,
    fedml_keys,
    files,
    optimizers,
)
from fedml_filterfl.settings.contradictions import contradictions
from fedml_filterfl.settings.defense import check_defenses
from fedml_filterfl.settings.fedml_departures import departures
from fedml_filterfl.settings.keys import (
    TRANSLATED_KEYS,
    algorithm_keys,
    retired_keys,
    stray_keys,
    unknown_own_keys,
)
from fedml_filterfl.settings.names import unknown_prefixes, wrong_names
from fedml_filterfl.settings.services import Access, own_services


@dataclass(frozen=True)
class Config:
    """A checked config: the shared settings, and those of each algorithm in use, by name."""

    settings: Settings
    attacks: Mapping[str, Options]
    defenses: Mapping[str, Options]
    notices: tuple[str, ...] = ()
    derived: tuple[str, ...] = field(default=(), compare=False)
    """The keys whose values have followed from ``comm_round``."""
    services: Access | None = field(default=None, compare=False)
    """The user's own broker and store. They are no part of :meth:`document`."""

    def algorithms(self) -> list[tuple[str, Any, Options]]:
        """Return the name, the class and the settings of each attack and defense in use."""
        kinds = ((ATTACKS, self.attacks), (DEFENSES, self.defenses))
        return [(name, kind[name], own) for kind, used in kinds for name, own in used.items()]

    def updated(self, **changes: Any) -> Config:
        """Return it with other values, which are not checked, for some shared settings."""
        return replace(self, settings=self.settings.model_copy(update=changes))

    def without_attack(self) -> Config:
        """Return it with nobody attacking."""
        return replace(self.updated(enable_attack=False), attacks={})

    @property
    def label(self) -> str:
        """A short description, fit for a folder's name."""
        attack = self.settings.attack_type if self.settings.enable_attack else "clean"
        defense = "+".join(self.defenses) or "fedavg"
        return f"{self.settings.dataset}-{attack}-{defense}".replace(":", "_").replace("/", "_")

    def document(self) -> dict[str, dict[str, Any]]:
        """Return every setting as resolved, in sections, as plain YAML values."""
        values = {
            key: value[0] if isinstance(value, list) and len(value) == 1 else value
            for key, value in self.settings.model_dump(mode="json").items()
        }
        sections = {
            name: {key: values[key] for key in section.model_fields}
            for name, section in SECTIONS.items()
        }
        for section, algorithms in (("attack_args", self.attacks), ("defense_args", self.defenses)):
            for name, options in algorithms.items():
                own = options.model_dump(mode="json")
                sections[section] |= {f"{name}_{key}": value for key, value in own.items()}
        return sections


def load_config(config: str | Path, overrides: Iterable[str] | Mapping[str, Any] = ()) -> Config:
    """Read and check a config file, run folder or preset, with overrides by bare key.

    Raises:
        InputError: with every problem found.
    """
    path = files.locate(config)
    if not isinstance(overrides, Mapping):
        overrides = files.parse_overrides(overrides)
    values = files.apply_overrides(fedml_files.with_defaults(files.read_settings(path)), overrides)
    return check_config(values, Path() if "plugins" in overrides else path.parent)


def check_config(values: Mapping[str, Any], folder: Path = Path()) -> Config:
    """Check flat settings. Plugin files are relative to ``folder``."""
    problems: list[str] = []
    given, notices = fedml_defaults.apply(written := _resolve_switches(values), problems)
    unswitched = written.keys() - values.keys()
    attack = fedml_defaults.word(given, "attack_type")
    values = attack_parts.translate_fedml_keys(given, attack, problems)
    renamed = attack_parts.FEDML_KEYS.get(attack, {}).items()
    spelt = {ours: theirs for theirs, ours in renamed if given.get(ours) is None}
    settings = _validate(Settings, values, "", problems, spelt)
    # A default stands in for each of these, so nothing that follows from it is a problem.
    bad = values.keys() & Settings.model_fields.keys() - settings.model_fields_set
    problems += contradictions(settings, values, bad)
    services = own_services(values, problems) if settings.backend == "MQTT_S3" else None
    plugins = tuple(
        str((folder / Path(name).expanduser()).resolve()) if name.endswith(".py") else name
        for name in settings.plugins
    )
    try:
        load_plugins(plugins)
    except InputError as error:
        problems, bad = [*error.problems, *problems], bad | {"plugins"}
    if bad & {"plugins", "defaults"}:  # there is no telling which names and keys there are
        raise InputError(*problems)

    unknown = wrong_names(settings, written)
    bad |= {key for key, _ in unknown}
    problems += [f"{key}: {why}" for key, why in unknown]
    keys = [key for key in values if not key.startswith(unknown_prefixes(settings))]
    problems += stray_keys(keys, together=fedml_files.has_refused_part(values, bad))
    defense_names = [
        n for n in settings.defense_type if DEFENSES.has(n) and settings.enable_defense
    ]
    if "defense_type" in values.keys() - settings.model_fields_set:
        defense_names = []
    if problems and len(defense_names) < 2 and not _concerns_algorithms(values.keys() - bad):
        raise InputError(*problems)

    problems += retired_keys(values) + unknown_own_keys(values)
    attacks: dict[str, Options] = {}
    start = settings.attack_start_round
    if settings.enable_attack and not bad & {"attack_type", "attack_trigger", "attack_training"}:
        settings, attacks = _check_attack(settings, values, problems, spelt, bad)
    defenses = {name: DEFENSES[name] for name in defense_names}
    told = {spelt.get(key) for key in bad}
    values = {key: value for key, value in values.items() if key not in told}
    strict = settings.defaults != "fedml" and "defense_type" not in bad
    values, defense_notices = check_defenses(values, settings, defenses, problems, strict)
    options = _own_settings(defenses, values, problems)
    if problems:
        raise InputError(*problems)

    notices += fedml_files.doubt(values) + departures(settings, options, unswitched)
    notices += defense_notices + fedml_keys.left_off(values)
    notices += attack_parts.idle_keys(values, attacks) + optimizers.idle_keys(settings)
    derived = ("attack_start_round",) * (settings.attack_start_round != start)
    config = Config(settings, attacks, options, notices, derived, services).updated(plugins=plugins)
    if settings.federated_optimizer == "FedOpt":
        config = config.updated(server_lr=settings.resolved_server_lr())
    return config


def _concerns_algorithms(keys: Set[str]) -> bool:
    """Tell whether it takes an attack's or a defense's code to check any of ``keys``."""
    parts = {"attack_trigger", "attack_training", *attack_parts.ROUND_KEYS} - {"comm_round"}
    return bool(keys & (parts | TRANSLATED_KEYS) or algorithm_keys(keys))


def _check_attack(
    settings: Settings,
    values: Mapping[str, Any],
    problems: list[str],
    spelt: Mapping[str, str],
    bad: Set[str],
) -> tuple[Settings, dict[str, Options]]:
    """Return the settings with the attack's own defaults, and the settings of its parts."""
    try:
        trigger, rule = attack_parts.choose_parts(settings)
        parts = {name: ATTACKS[name] for name in (trigger, rule) if name}
        defaults = attack_parts.own_defaults(list(parts.values()), settings)
        given = {key: getattr(settings, key) for key in settings.model_fields_set}
        settings = _validate(Settings, defaults | given, "", problems)
        options = _own_settings(parts, values, problems, spelt)
        if not bad & attack_parts.ROUND_KEYS:
            settings = attack_parts.fix_rounds(settings, parts[trigger].roles(options[trigger]))
        return settings, options
    except InputError as error:
        problems += error.problems
        return settings, {}


def _own_settings(
    algorithms: Mapping[str, Any],
    values: Mapping[str, Any],
    problems: list[str],
    spelt: Mapping[str, str] | None = None,
) -> dict[str, Options]:
    return {
        name: _validate(algorithm.Settings, values, f"{name}_", problems, spelt)
        for name, algorithm in algorithms.items()
    }


def _resolve_switches(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn on an attack or defense that is named, and off one that is named ``none``."""
    resolved = dict(values)
    for kind in ("attack", "defense"):
        name, switch = f"{kind}_type", f"enable_{kind}"
        if isinstance(values.get(name), str) and values[name].strip().lower() == "none":
            del resolved[name]
            resolved[switch] = False
        elif name in values:
            resolved.setdefault(switch, True)
    return resolved


def _validate[OptionsT: Options](
    model: type[OptionsT],
    values: Mapping[str, Any],
    prefix: str,
    problems: list[str],
    spelt: Mapping[str, str] | None = None,
) -> OptionsT:
    """Build ``model`` from the keys under ``prefix``.

    A bad value is recorded and its default stands in, so that checking can go on.
    ``spelt`` has the key that the user wrote, where that is FedML's.
    """
    own = {name: values[prefix + name] for name in model.model_fields if prefix + name in values}
    try:
        return model.model_validate(own)
    except ValidationError as error:
        bad: dict[str, list[str]] = {}
        for item in error.errors():
            name = str(item["loc"][0]) if item["loc"] else "*"
            bad.setdefault(name, []).append(item["msg"].removeprefix("Value error, "))
    for name, messages in bad.items():
        given = f" (got {reprlib.repr(own[name])})" if name in own else ""
        key = (spelt or {}).get(prefix + name, prefix + name)
        where = "" if key == "*" else f"{key}: "
        problems.append(f"{where}{'; or '.join(dict.fromkeys(messages))}{given}")
    try:
        return model.model_validate({name: own[name] for name in own.keys() - bad.keys()})
    except ValidationError:
        return cast(OptionsT, model.model_construct())
