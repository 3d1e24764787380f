"""What a replay may change about the run that it replays, and the identity that it then has."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedml_filterfl.core.digests import digest
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.defenses.base import Defense
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.runs.identity import Identity
from fedml_filterfl.runs.recording import Recording
from fedml_filterfl.runs.resume import Identify
from fedml_filterfl.settings import files
from fedml_filterfl.settings.backend import PLACEMENT_KEYS, DeviceArgs
from fedml_filterfl.settings.config import Config, check_config
from fedml_filterfl.settings.training import ValidationArgs
from fedml_filterfl.settings.types import listed

FREE_KEYS = (
    "comm_round",
    "client_weighting",
    "data_cache_dir",
    "plugins",
    *ValidationArgs.model_fields,
)


def load_replay(path: Path, overrides: Mapping[str, Any]) -> Config:
    """Return the config of a replay of the run in ``path``. Its plugins stay, beside any new."""
    if not (source := RunFolder(path)).started:
        raise InputError(f"{path} is no run folder")
    values = files.read_settings(path / "config.yaml")
    values["attack_start_round"] = source.settings()["attack_start_round"]  # whatever comm_round
    values = {
        k: v for k, v in values.items() if k not in PLACEMENT_KEYS - {*DeviceArgs.model_fields}
    }
    targets = tuple(listed(source.settings()["attack_target"]))
    if not values["enable_attack"]:  # a new attack brings its own defaults
        values = {key: value for key, value in values.items() if not key.startswith("attack_")}
    if "defense_type" in overrides:  # the recorded one's plugin need no longer be there
        kept = [str(name).lower() for name in listed(overrides["defense_type"])]
        gone = [name for name in listed(values["defense_type"]) if name not in kept]
        values = {key: value for key, value in values.items() if not _is_of(key, gone)}
    plugins = [name for name in listed(values["plugins"]) if not _is_gone(name)]
    plugins += listed(overrides.get("plugins") or [])
    config = check_config(files.apply_overrides(values, overrides) | {"plugins": plugins})
    if not config.settings.enable_attack and "attack_target" not in overrides:
        config = config.updated(attack_target=targets)  # a defense may be told it
    check_replayable(config, source)
    return config


def _is_gone(plugin: str) -> bool:
    return plugin.endswith(".py") and not Path(plugin).exists()


def check_defenses(config: Config) -> None:
    """Refuse a defense under which the clients would have uploaded something else."""
    hooks = {"train_client": "how clients train", "before_broadcast": "what clients receive"}
    problems = [
        f"'{name}' cannot be replayed: it changes {what}. Judge it in a whole run"
        for name in config.defenses
        for hook, what in hooks.items()
        if getattr(DEFENSES[name], hook) is not getattr(Defense, hook)
    ]
    if problems:
        raise InputError(*problems)


def check_replayable(config: Config, source: RunFolder) -> None:
    """Refuse rounds that were not recorded, and settings that would have changed them."""
    check_defenses(config)
    recorded, rounds = source.settings(), config.settings.comm_round
    if missing := Recording(source).first_missing(rounds):
        raise InputError(
            f"{source.path} has no recorded uploads; run it with record_uploads: true"
            if missing == 1
            else f"{source.path} has {missing - 1} recorded rounds, not {rounds}: resume it, or "
            f"replay with comm_round={missing - 1}"
        )
    old, new = map(Identity.unrecorded, (recorded, files.flatten(config.document())))
    keys = old.labels() | new.labels()
    defenses = ["defense", *config.defenses, *listed(recorded["defense_type"])]
    free = [key for key in keys if _is_of(key, defenses) or key in FREE_KEYS]
    if not recorded["enable_attack"]:
        free += [key for key in keys if _is_of(key, ["attack", *ATTACKS.names()])]
    if changes := old.differences(new, free):
        raise InputError(
            f"a replay trains no honest client, so it cannot change this: {'; '.join(changes)}. "
            "It takes a defense and its keys; a run that had no attack also takes an attack"
        )


def adds_attack(config: Config, source: Identity) -> bool:
    """Tell whether attackers must be trained, as the recorded run had none."""
    return config.settings.enable_attack and not source.settings["enable_attack"]


def replay_identity(config: Config, source: Identity, identify: Identify) -> Identity:
    """Return the identity of a replay. What the recorded run read need no longer be there."""
    read = config.updated(initial_model=None)
    if not adds_attack(config, source):
        read = read.without_attack()
    own, old = identify(read), source.contents or {}
    contents = {**(own.contents or {})} | {k: v for k, v in old.items() if not _is_defenses(k)}
    codes = [found.get("plugin_code") for found in (old, own.contents or {})]
    contents |= {"plugin_code": digest(codes)} if any(codes) else {}
    identity = Identity.of(config, contents)
    kept = {key: value for key, value in source.revisions.items() if not _is_defenses(key)}
    settings = {
        **identity.settings,
        "replay_of": source.settings.get("replay_of") or _judge(source),
    }
    return Identity(settings, contents, {**identity.revisions, **kept})


def _judge(source: Identity) -> str:
    """Name the defense that has shaped the recorded rounds, and tell its settings apart."""
    labels = {key: value for key, value in source.labels().items() if _is_defenses(key)}
    name = labels["defense_type"]
    return name if name == "none" else f"{name} {digest(labels)[:6]}"


def _is_defenses(key: str) -> bool:
    return _is_of(key, ["defense", *DEFENSES.names()])


def _is_of(key: str, names: list[str]) -> bool:
    return key.startswith(tuple(f"{name}_" for name in names))
