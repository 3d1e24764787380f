"""Which settings make two runs the same experiment."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedml_filterfl.registry import ATTACKS, DATASETS, DEFENSES, MODELS
from fedml_filterfl.settings import Settings
from fedml_filterfl.settings.backend import PLACEMENT_KEYS
from fedml_filterfl.settings.config import Config

# A key that is newer than a run counts as having had its default.
DEFAULTS = Settings().model_dump(mode="json")


def identity(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return, as text, the settings that can change a run's result."""
    values = {
        key: value for key, value in {**DEFAULTS, **settings}.items() if key not in PLACEMENT_KEYS
    }
    if not values.pop("enable_attack"):
        values = {key: value for key, value in values.items() if not key.startswith("attack_")}
        values["attack_type"] = "none"
    if not values.pop("enable_defense"):
        values["defense_type"] = "none"
    if values.get("ldp_epsilon") is None:
        values = {key: value for key, value in values.items() if not key.startswith("ldp_")}
    elif values["attack_type"] == "none":
        values["ldp_clients"] = "all"  # everyone is honest
    if values["partition_method"] == "homo":
        del values["partition_alpha"]
    return {key: _text(value) for key, value in values.items() if value not in (None, [])}


def plugin_code(config: Config) -> dict[str, str]:
    """Return, as a further setting, a digest of the user's files that define the run's names.

    Without it, a sweep would skip a defense that was edited and show the old one's figures.
    """
    settings = config.settings
    used = [DATASETS[settings.dataset], MODELS[settings.model]]
    used += [DEFENSES[name] for name in config.defenses] + [
        ATTACKS[name] for name in config.attacks
    ]
    modules = {getattr(item, "__module__", "") for item in used}
    files = {
        getattr(sys.modules.get(module), "__file__", None)
        for module in modules
        if module.partition(".")[0] != "fedml_filterfl"
    }
    sources = sorted(Path(file).read_bytes() for file in files if file)
    return {"plugin_code": hashlib.sha256(b"".join(sources)).hexdigest()[:8]} if sources else {}


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
