"""``defaults: fedml``: what stock FedML 0.9.6 makes of a config, put as settings of ours.

A config that has been through :func:`apply` comes out of it unchanged, so a run folder's reads back
as it was stored.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from fedml_filterfl.settings.types import listed

EVERYWHERE: Mapping[str, Any] = {
    "momentum": 0,
    "weight_decay": 0,
    "lr_decay": 1,
    "client_weighting": "samples",
    "client_sampling": "fedml",
    "first_test": 1,
}
DATASETS: Mapping[str, Mapping[str, Any]] = {
    "fedml:mnist": {"batch_order": "fixed"},
    "fedml:femnist": {"drop_last": True},
    "fedml:fed_cifar100": {"cutout": 16},
    "fedml:cifar10": {"cutout": 16, "drop_last": True},
    "fedml:cifar100": {"cutout": 16, "drop_last": True},
    "fedml:cinic10": {"drop_last": True},
}
"""What FedML's loader does to each set, beside normalising it."""
OWN_CLIENTS = {"fedml:mnist": 1000, "fedml:femnist": 3400, "fedml:fed_cifar100": 500}
"""The sets whose files define the clients, and how many the published files have."""
FIXED_BATCH_SIZES = {"fedml:femnist": 20, "fedml:fed_cifar100": 20}
MODELS = frozenset(
    f"fedml:{name}"
    for name in "lr cnn cnn_web resnet18_gn resnet20 resnet56 mobilenet mobilenet_v3".split()  # noqa: SIM905
)
SERVER_OPTIMIZERS: Mapping[str, Mapping[str, Any]] = {
    "sgd": {"server_momentum": 0},
    "adam": {"server_formulas": "pytorch", "server_tau": 1e-8},
    "adagrad": {"server_formulas": "pytorch", "server_tau": 1e-10},
}
"""FedML takes PyTorch's classes as they come."""
UNREAD_KEYS = {"lr": "learning_rate", "wd": "weight_decay"}
"""Many of FedML's examples have each beside the key that FedML reads."""
UNSUPPORTED_DATASETS = {
    "shakespeare": "text",
    "fed_shakespeare": "text",
    "stackoverflow_lr": "text",
    "stackoverflow_nwp": "text",
    "reddit": "text",
    "ilsvrc2012": "large images",
    "gld23k": "large images",
    "gld160k": "large images",
}


def apply(given: Mapping[str, Any], problems: list[str]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the values, not yet checked, with FedML's meaning, and notices of what that is."""
    values = dict(given)
    if word(values, "defaults") != "fedml":
        return values, ()
    problems += [
        f"{key}: FedML's image trainers do not read it, nor do we; write {read}"
        for key, read in UNREAD_KEYS.items()
        if values.get(key) is not None and read not in values
    ]
    renamed = _names(values)
    values |= renamed
    added = {key: value for key, value in _defaults(values).items() if key not in values}
    values |= added
    changes = ", ".join(f"{key}={str(value).lower()}" for key, value in (renamed | added).items())
    chosen = f"FedML's defaults apply; for ours, set defaults=filterfl. They give {changes}"
    notices = [chosen] * bool(changes) + _overrule(values)
    return values, tuple(notices)


def word(values: Mapping[str, Any], key: str, default: str = "") -> str:
    """Return an unchecked value as lower-case text."""
    return str(values.get(key, default)).strip().lower()


def _count(values: Mapping[str, Any], key: str) -> int | None:
    with suppress(ValidationError):
        return TypeAdapter(PositiveInt).validate_python(values.get(key))
    return None


def _names(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return our names for what FedML means by the config's."""
    names = {}
    for key, default, known in (("dataset", "mnist", DATASETS), ("model", "cnn", MODELS)):
        if (name := f"fedml:{word(values, key, default)}") in known:
            names[key] = name
    if word(values, "client_optimizer") == "adam":
        names["client_optimizer"] = "amsgrad"
    return names


def _defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults, dataset = dict(EVERYWHERE), word(values, "dataset")
    if dataset in DATASETS:
        defaults |= {"normalisation": "fedml", **DATASETS[dataset]}
    if dataset in FIXED_BATCH_SIZES:
        defaults["batch_size"] = FIXED_BATCH_SIZES[dataset]
    if word(values, "federated_optimizer") == "fedopt":
        defaults |= SERVER_OPTIMIZERS.get(word(values, "server_optimizer", "sgd"), {})
    defenses = [str(name).lower() for name in listed(values.get("defense_type"))]
    if "multikrum" in defenses and values.get("krum_param_m") is None:
        defaults["multikrum_keep"] = 1
    if word(values, "attack_type") == "byzantine":
        spoilt = _count(values, "attack_per_round") or _count(values, "byzantine_client_num")
        if spoilt and (sampled := _count(values, "client_num_per_round")):
            defaults["attack_malicious_fraction"] = min(1, spoilt / sampled)
    return defaults


def _overrule(values: dict[str, Any]) -> list[str]:
    """Replace, in place, each value that FedML does not obey. Return a notice for each."""
    notices = []

    def overrule(key: str, value: Any, why: str) -> None:
        notices.append(f"{key} is {value}, not {word(values, key)}: {why}")
        values[key] = value

    if word(values, "client_optimizer", "sgd") == "sgd":
        with suppress(ValueError):  # what is no number, or is negative, gets its own error
            if 0 < float(word(values, "weight_decay")) < float("inf"):
                overrule("weight_decay", 0, "FedML's SGD has none")
    size = FIXED_BATCH_SIZES.get(word(values, "dataset"))
    if size and _count(values, "batch_size") not in (None, size):
        overrule("batch_size", size, "FedML's loader has no other for this data set")
    clients = OWN_CLIENTS.get(word(values, "dataset"))
    one_silo = (word(values, "training_type"), _count(values, "client_num_in_total"))
    if clients and one_silo == ("cross_silo", 1):  # on other platforms, 1 pools all the clients
        overrule("client_num_in_total", clients, "FedML's silos take the data set's clients")
    if word(values, "using_gpu") in ("true", "yes", "on", "1"):
        overrule("using_gpu", "auto", "FedML takes the CPU where there is no GPU")
    if unread := [key for key in UNREAD_KEYS if values.pop(key, None) is not None]:
        notices.append(f"FedML's image trainers do not read {' or '.join(unread)}, nor do we")
    return notices
