"""Settings that choose the defense, and what FedML's own names and keys stand for."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from fedml_filterfl.core.component import Options
from fedml_filterfl.settings.types import Name, Several

ALIASES = {"wise_median": "median", "robust_learning_rate": "rlr", "rfa": "geo_median"}
REFUSED = {
    "3sigma_foolsgold": "keeps history by position, not by client; use '3sigma' or 'foolsgold'",
    "3sigma_geo": "crashes in FedML; use '3sigma' or 'geo_median'",
    "diff_clipping": "is a name that FedML itself cannot run; use 'norm_diff_clipping'",
    "dp": "is a name that FedML itself cannot run; use 'weak_dp'",
}
FEDML_NAMES = frozenset({*ALIASES, *REFUSED})
"""The names of FedML's that are ours to handle although the registry lacks them."""
IN_BOTH = frozenset(
    """
    3sigma anomaly_detection cclip crfl foolsgold geo_median krum multikrum norm_diff_clipping slsgd
    trimmed_mean weak_dp
    """.split()  # noqa: SIM905
)
"""The names in the registry that FedML has too."""

FEDML_KEYS: Mapping[str, Mapping[str, str]] = {
    "byzantine_client_num": {"krum": "attackers", "multikrum": "attackers"},
    "krum_param_m": {"krum": "keep", "multikrum": "keep"},
    "norm_bound": {"norm_diff_clipping": "bound", "weak_dp": "bound"},
    "stddev": {"weak_dp": "stddev"},
    "robust_threshold": {"rlr": "threshold"},
    "beta": {"trimmed_mean": "trim"},
    "trim_param_b": {"slsgd": "trim"},
    "option_type": {"slsgd": "trim"},
    "alpha": {"slsgd": "rate"},
    "batch_num": {"geo_median": "groups"},
    "tau": {"cclip": "radius"},
    "bucket_size": {"cclip": "bucket_size"},
    "clip_threshold": {"crfl": "bound"},
    "sigma": {"crfl": "stddev"},
    "cosine_similarity_bound": {"anomaly_detection": "bound"},
    "bucketing_batch_size": {},
    "pretraining_round_num": {},
    "to_keep_higher_scores": {},
}
"""For each of FedML's keys: the defenses that read it, and their own setting for it."""
AMBIGUOUS_KEYS = ("alpha", "beta", "sigma", "tau")
"""Refused unless their defense is named: `alpha` is more likely meant as `partition_alpha`."""


class DefenseArgs(Options):
    """The defense. Its own keys carry its name, as in `filterfl_history`."""

    enable_defense: bool = False
    """On by default when `defense_type` is given."""
    defense_type: Annotated[tuple[Name, ...], Several, Field(min_length=1)] = ("filterfl",)
    """A name from `filterfl list`, or `none`. Several names form a chain, in that order."""

    @field_validator("defense_type")
    @classmethod
    def _resolve_names(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(ALIASES.get(name, name) for name in given)
        for name in names:
            if name in REFUSED:
                raise ValueError(f"FedML's '{name}' {REFUSED[name]}")
            if names.count(name) > 1:
                raise ValueError(f"a chain can hold '{name}' only once")
        return names


class _FedMLValues(Options):
    byzantine_client_num: NonNegativeInt | None = None
    krum_param_m: PositiveInt | None = None
    norm_bound: PositiveFloat | None = None
    stddev: NonNegativeFloat | None = None
    robust_threshold: NonNegativeInt | None = None
    beta: float | None = Field(None, ge=0, lt=0.5)
    trim_param_b: NonNegativeInt | None = None
    option_type: int | None = Field(None, ge=1, le=2)
    alpha: float | None = Field(None, gt=0, le=1)
    batch_num: PositiveInt | None = None
    tau: PositiveFloat | None = None
    bucket_size: PositiveInt | None = None
    clip_threshold: PositiveFloat | None = None
    sigma: NonNegativeFloat | None = None
    cosine_similarity_bound: float | None = Field(None, ge=-1, le=1)


def check_defenses(
    values: Mapping[str, Any],
    settings: Any,
    defenses: Mapping[str, Any],
    problems: list[str],
    strict: bool,
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Check the chain of ``defenses``, and put FedML's keys under the defenses' own names.

    If ``strict``, one of ``AMBIGUOUS_KEYS`` that no named defense reads is a problem.

    Returns:
        The new values, and a notice for each key of FedML's that nothing reads.
    """
    problems += _chain_problems(defenses)
    given = {key: values[key] for key in FEDML_KEYS if values.get(key) is not None}
    read = {key: value for key, value in given.items() if FEDML_KEYS[key].keys() & defenses}
    translated, notices = dict(values), []
    for key in sorted(given.keys() - read.keys()):
        if key == "byzantine_client_num" and settings.attack_type == "byzantine":
            continue
        readers = " and ".join(f"'{name}'" for name in FEDML_KEYS[key]) or "defenses not run here"
        message = f"{key} has no effect: it is FedML's key for {readers}"
        unnamed = FEDML_KEYS[key].keys().isdisjoint(settings.defense_type)
        if strict and unnamed and key in AMBIGUOUS_KEYS:
            hint = ", or write partition_alpha for the data's skew" if key == "alpha" else ""
            problems.append(f"{message}. Remove it{hint}")
        else:
            notices.append(message)
    try:
        for key, own, value in _translate(read, defenses, settings.client_num_per_round):
            if translated.get(own) not in (None, value):
                problems.append(
                    f"{key} sets {own} to {value}, not {translated[own]}; give just one"
                )
            translated[own] = value
    except ValidationError as error:
        problems += [
            f"{item['loc'][0]}: {item['msg'].removeprefix('Value error, ')}"
            for item in error.errors()
        ]
    return translated, tuple(notices)


def _translate(
    values: Mapping[str, Any], defenses: Mapping[str, Any], per_round: int
) -> list[tuple[str, str, Any]]:
    """Return FedML's key, our key and our value for everything that ``values`` sets."""
    checked = _FedMLValues(**values).model_dump(exclude_none=True)
    if "beta" in checked:  # a fraction of the round, where ours is a count
        checked["beta"] = int(checked["beta"] * per_round + 1e-9)
    if checked.pop("option_type", 2) == 1:  # SLSGD without trimming
        checked.pop("trim_param_b", None)
        checked["option_type"] = 0
    settings = [
        (key, f"{name}_{field}", value)
        for key, value in checked.items()
        for name, field in FEDML_KEYS[key].items()
        if name in defenses
    ]
    return settings + [("stddev", "weak_dp_noise_on", "uploads")] * ("stddev" in checked)


def _chain_problems(defenses: Mapping[str, Any]) -> list[str]:
    if "ideal" in defenses and len(defenses) > 1:
        return ["defense_type: 'ideal' is a yardstick, and cannot be part of a chain"]
    roles = {name: getattr(defense, "role", "aggregates") for name, defense in defenses.items()}
    on_server = [name for name, role in roles.items() if role != "trains"]
    return [
        f"defense_type: '{name}' combines the uploads in its own way, which leaves none for "
        f"'{following}'. A chain can hold one such defense, and only as its last"
        for name, following in pairwise(on_server)
        if roles[name] == "aggregates"
    ]
