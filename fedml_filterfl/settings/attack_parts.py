"""From an attack's keys to its two parts, the defaults that they bring, and its rounds."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError, unknown_name
from fedml_filterfl.core.registry import ATTACKS
from fedml_filterfl.settings import Settings
from fedml_filterfl.settings.attack import AttackArgs, SameAs

DEFAULT_TRIGGER = "badnets"
SINGLE_DEFAULTS: Mapping[str, Any] = {
    "attack_scale": "auto",
    "attack_pool_data": True,
    "attack_epochs": 15,
    "attack_learning_rate": 0.02,
    "attack_anneal": True,
}
"""Laid over an attack's ``defaults`` in the single schedule, and under its ``single_defaults``."""

ROUND_KEYS = frozenset(
    {"comm_round", "attack_schedule", "attack_start_round", "attack_stop_round", "attack_per_round"}
)
"""What :func:`fix_rounds` reads."""

FEDML_ONLY = {
    "dlg": "reconstructs training data and poisons nothing",
    "invert_gradient": "reconstructs training data and poisons nothing",
    "revealing_labels": "infers labels and poisons nothing",
    "backdoor": "FedML itself never runs; for a backdoor, try 'badnets'",
    "edge_case": "FedML itself never runs; for a backdoor, try 'badnets'",
}
IN_BOTH = frozenset({"byzantine", "label_flipping", "model_replacement"})
"""The names in the registry that FedML has too."""
FEDML_KEYS = {
    "label_flipping": {
        "original_class_list": "label_flipping_original_classes",
        "target_class_list": "label_flipping_target_classes",
        "ratio_of_poisoned_client": "attack_malicious_fraction",
        "poison_start_round_id": "attack_start_round",
        "poison_end_round_id": "attack_stop_round",
    },
    "byzantine": {"attack_mode": "byzantine_mode", "byzantine_client_num": "attack_per_round"},
}
"""FedML's keys for its own attacks, and ours for the same thing."""


def translate_fedml_keys(
    values: Mapping[str, Any], attack: str, problems: list[str]
) -> dict[str, Any]:
    """Return ``values`` with FedML's keys for ``attack`` also under our names."""
    translated = dict(values)
    for theirs, ours in FEDML_KEYS.get(attack, {}).items():
        if (value := values.get(theirs)) is None:
            continue
        if theirs.endswith("_round_id") and str(value).isdecimal():  # FedML counts from 0
            value = int(value) + 1
        if values.get(ours) is None:
            translated[ours] = value
        # That one is also what a defense assumes, which may well differ from the truth.
        elif theirs != "byzantine_client_num" and str(values[ours]) != str(value):
            problems.append(f"{theirs} and {ours} set the same thing differently; keep one")
    return translated


def choose_parts(settings: Settings) -> tuple[str, str | None]:
    """Return the names of the trigger and the training rule; None is plain training.

    Raises:
        InputError: if the parts do not fit together.
    """
    name = settings.attack_type
    attack = ATTACKS[name]
    if not (getattr(attack, "is_trigger", False) or getattr(attack, "is_rule", False)):
        raise InputError(f"attack_type: '{name}' must be a subclass of Trigger or TrainingRule")
    parts = []
    for key, flag, noun in (
        ("attack_trigger", "is_trigger", "trigger"),
        ("attack_training", "is_rule", "training rule"),
    ):
        chosen = getattr(settings, key)
        if getattr(attack, flag):
            if chosen not in (None, name):
                raise InputError(
                    f"{key}: '{name}' has its own {noun}, so it cannot take '{chosen}'"
                )
            chosen = name
        elif chosen is not None and not _combines(chosen, flag):
            valid = ", ".join(other for other in ATTACKS.names() if _combines(other, flag))
            raise InputError(f"{key}: '{chosen}' is no {noun} that combines. Valid: {valid}.")
        parts.append(chosen)
    return parts[0] or DEFAULT_TRIGGER, parts[1]


def _combines(name: str, flag: str) -> bool:
    part = ATTACKS[name]
    return getattr(part, flag, False) and part.is_trigger != part.is_rule


def unknown_names(settings: Settings) -> dict[str, str]:
    """Describe, by key, each name of an attack's part that there is not."""
    problems = {}
    for key in ("attack_type", "attack_trigger", "attack_training"):
        if (name := getattr(settings, key)) is None or name in ATTACKS.names():
            continue
        if name in FEDML_ONLY:
            why = f"'{name}' is not supported: it is an attack that {FEDML_ONLY[name]}"
        else:
            why = unknown_name("attack", name, ATTACKS.names())
        problems[key] = why
    return problems


def idle_keys(values: Mapping[str, Any], used: Collection[str]) -> tuple[str, ...]:
    """Return a notice for each key of another attack, such as ``badnets_pattern`` under ``dba``."""
    return tuple(
        f"{name}_{field} has no effect: the attack is {' with '.join(used)}"
        for name in ATTACKS.names()
        if used and name not in used and any(key.startswith(f"{name}_") for key in values)
        for field in getattr(ATTACKS[name], "Settings", Options).model_fields
        if f"{name}_{field}" in values
    )


def own_defaults(parts: list[Any], settings: Settings) -> dict[str, Any]:
    """Return the defaults that ``parts`` bring for keys that the user left out. The last wins."""
    defaults = {key: value for part in parts for key, value in part.defaults.items()}
    given = settings.model_dump(include=settings.model_fields_set)
    if (defaults | given).get("attack_schedule") == "single":
        for layer in (SINGLE_DEFAULTS, *(part.single_defaults for part in parts)):
            defaults |= layer
    if unknown := defaults.keys() - AttackArgs.model_fields.keys():
        raise InputError(f"the attack has a default for '{min(unknown)}', which is no attack key")
    return {
        key: getattr(settings, value.key) if isinstance(value, SameAs) else value
        for key, value in defaults.items()
        if key not in given
    }


def fix_rounds(settings: Settings, shots: int) -> Settings:
    """Give the single schedule, whose ``shots`` come in consecutive rounds, its first round.

    Raises:
        InputError: if the attack's rounds do not lie in the run.
    """
    start, stop, rounds = (
        settings.attack_start_round,
        settings.attack_stop_round,
        settings.comm_round,
    )
    single = settings.attack_schedule == "single"
    if single and not start:
        start = max(1, rounds + 1 - max(math.ceil(rounds / 10), shots))
    for limit, what in ((rounds, "the last round"), (stop or rounds, "attack_stop_round")):
        if start > limit:
            raise InputError(
                f"attack_start_round ({start}) is after {what} ({limit}), so nobody would attack"
            )
        if single and start + shots - 1 > limit:
            raise InputError(
                f"the {shots} shots from attack_start_round ({start}) on would go past {what} "
                f"({limit})"
            )
    if single and settings.attack_per_round:
        raise InputError("attack_per_round is for attack_schedule 'multiple'; a shot is one upload")
    return settings.model_copy(update={"attack_start_round": start})
