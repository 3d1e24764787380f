"""Checking a whole config before anything trains.

Names and shared keys come first, which needs no PyTorch and so takes a moment. Only then are the
algorithms imported, to check their own keys. Each step reports all its problems at once.
"""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.plugins import load_plugins
from fedml_filterfl.core.registry import ATTACKS, DATASETS, DEFENSES, MODELS, Registry
from fedml_filterfl.settings import SECTIONS, Settings, attack_parts, fedml_keys, files, optimizers
from fedml_filterfl.settings.defense import check_defenses
from fedml_filterfl.settings.keys import stray_keys, unknown_own_keys


@dataclass(frozen=True)
class Config:
    """A checked config: the shared settings, and those of each algorithm in use, by name."""

    settings: Settings
    attacks: Mapping[str, Options]
    defenses: Mapping[str, Options]
    notices: tuple[str, ...] = ()
    derived: tuple[str, ...] = field(default=(), compare=False)
    """The keys whose values have followed from ``comm_round``."""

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
    values = files.apply_overrides(files.read_settings(path), overrides)
    return check_config(values, Path() if "plugins" in overrides else path.parent)


def check_config(values: Mapping[str, Any], folder: Path = Path()) -> Config:
    """Check flat settings. Plugin files are relative to ``folder``."""
    problems: list[str] = []
    values = _resolve_switches(values)
    attack = str(values.get("attack_type")).strip().lower()
    values = attack_parts.translate_fedml_keys(values, attack, problems)
    settings = _validate(Settings, values, "", problems)
    plugins = tuple(
        str((folder / Path(name).expanduser()).resolve()) if name.endswith(".py") else name
        for name in settings.plugins
    )
    load_plugins(plugins)

    defense_names = settings.defense_type if settings.enable_defense else ()
    problems += stray_keys(values)
    problems += _unknown_names(DATASETS, "dataset", [settings.dataset])
    problems += _unknown_names(MODELS, "model", [settings.model])
    problems += _unknown_names(DEFENSES, "defense_type", defense_names)
    problems += attack_parts.unknown_names(settings) if settings.enable_attack else []
    problems += _contradictions(settings, values)
    if problems:
        raise InputError(*problems)

    problems += unknown_own_keys(values)
    attacks: dict[str, Options] = {}
    start = settings.attack_start_round
    if settings.enable_attack:
        settings, attacks = _check_attack(settings, values, problems)
    defenses = {name: DEFENSES[name] for name in defense_names}
    values, defense_notices = check_defenses(values, settings, defenses, problems)
    options = _own_settings(defenses, values, problems)
    if problems:
        raise InputError(*problems)
    notices = defense_notices + tuple(
        f"{key} is left off: a run contacts nobody"
        for key in fedml_keys.switched_on(values, fedml_keys.CLOUD_SWITCHES)
    )
    notices += attack_parts.idle_keys(values, attacks) + optimizers.idle_keys(settings)
    if settings.federated_optimizer == "FedOpt":
        settings = settings.model_copy(update={"server_lr": settings.resolved_server_lr()})
    derived = ("attack_start_round",) * (settings.attack_start_round != start)
    return Config(settings, attacks, options, notices, derived).updated(plugins=plugins)


def _check_attack(
    settings: Settings, values: Mapping[str, Any], problems: list[str]
) -> tuple[Settings, dict[str, Options]]:
    """Return the settings with the attack's own defaults, and the settings of its parts."""
    try:
        trigger, rule = attack_parts.choose_parts(settings)
        parts = {name: ATTACKS[name] for name in (trigger, rule) if name}
        defaults = attack_parts.own_defaults(list(parts.values()), settings)
        given = {key: getattr(settings, key) for key in settings.model_fields_set}
        settings = _validate(Settings, defaults | given, "", problems)
        options = _own_settings(parts, values, problems)
        return attack_parts.fix_rounds(settings, parts[trigger].roles(options[trigger])), options
    except InputError as error:
        problems += error.problems
        return settings, {}


def _own_settings(
    algorithms: Mapping[str, Any], values: Mapping[str, Any], problems: list[str]
) -> dict[str, Options]:
    return {
        name: _validate(algorithm.Settings, values, f"{name}_", problems)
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
    model: type[OptionsT], values: Mapping[str, Any], prefix: str, problems: list[str]
) -> OptionsT:
    """Build ``model`` from the keys under ``prefix``.

    A bad value is recorded and its default stands in, so that checking can go on.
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
        where = "" if prefix + name == "*" else f"{prefix}{name}: "
        problems.append(f"{where}{'; or '.join(dict.fromkeys(messages))}{given}")
    try:
        return model.model_validate({name: own[name] for name in own.keys() - bad.keys()})
    except ValidationError:
        return cast(OptionsT, model.model_construct())


def _unknown_names(registry: Registry, key: str, names: Iterable[str]) -> list[str]:
    problems = []
    for name in names:
        try:
            registry.check(name)
        except InputError as error:
            problems.append(f"{key}: {error}")
    return problems


def _contradictions(settings: Settings, values: Mapping[str, Any]) -> list[str]:
    problems = [
        f"{key}: this FedML feature is not supported here; switch it off"
        for key in fedml_keys.switched_on(values, fedml_keys.UNSUPPORTED_SWITCHES)
    ]
    if settings.client_num_per_round > settings.client_num_in_total:
        problems.append(
            f"client_num_per_round ({settings.client_num_per_round}) is more than "
            f"client_num_in_total ({settings.client_num_in_total})"
        )
    return problems
