"""Telling a config that was written for stock FedML from one that was written for us."""

from collections.abc import Mapping, Set
from typing import Any

from fedml_filterfl.core.registry import ATTACKS, DATASETS, DEFENSES, MODELS
from fedml_filterfl.settings import Settings, attack_parts, defense, fedml_defaults, fedml_keys
from fedml_filterfl.settings.keys import algorithm_keys
from fedml_filterfl.settings.types import listed

NEEDED = frozenset(
    """
    training_type dataset model federated_optimizer client_num_in_total client_num_per_round
    comm_round epochs batch_size client_optimizer learning_rate
    """.split()  # noqa: SIM905
)
"""FedML has no defaults, so its configs have all of these."""
IN_BOTH = NEEDED | frozenset(
    """
    random_seed backend worker_num rank role grpc_ipconfig_path grpc_base_port data_cache_dir
    partition_method partition_alpha momentum weight_decay server_optimizer server_lr
    server_momentum fedprox_mu frequency_of_the_test using_gpu gpu_id enable_attack attack_type
    enable_defense defense_type enable_wandb wandb_project wandb_entity run_name
    """.split()  # noqa: SIM905
)
"""The settings of ours that FedML has too."""
PARTS = frozenset({"training_type", "backend", "federated_optimizer", "dataset", "model"})
"""Each names a part of FedML that can bring keys of its own."""


def with_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Give a file's settings ``defaults: fedml`` if they are plainly FedML's.

    Overrides do not count, so they are added afterwards.
    """
    return ({"defaults": "fedml"} if is_fedmls(values) else {}) | dict(values)


def is_fedmls(values: Mapping[str, Any]) -> bool:
    """Tell whether a file's settings are plainly FedML's.

    They are if they have ``bootstrap``; or another key that only FedML reads, every key that it
    needs, and no key or name that only we have.
    """
    if "bootstrap" in values:
        return True
    complete = values.keys() & fedml_keys.ALL and values.keys() >= NEEDED
    return bool(complete) and not _has_our_keys(values) and not _has_our_names(values)


def doubt(values: Mapping[str, Any]) -> tuple[str, ...]:
    """Return a notice if a config with keys of FedML's gets our defaults without asking."""
    if "defaults" in values or not (keys := values.keys() & fedml_keys.ALL - fedml_keys.SERVICES):
        return ()
    return (
        f"{min(keys)} is FedML's key, but the config is not plainly FedML's, so our defaults "
        "apply. To train as FedML does, set defaults=fedml",
    )


def has_refused_part(values: Mapping[str, Any], bad: Set[str]) -> bool:
    """Tell whether a config of FedML's asks for a part that we lack. ``bad`` keys are refused."""
    if fedml_defaults.word(values, "defaults") != "fedml" and not values.keys() & fedml_keys.ALL:
        return False
    return bool(bad & PARTS or fedml_keys.unsupported(values))


def _has_our_keys(values: Mapping[str, Any]) -> bool:
    return bool(values.keys() & Settings.model_fields.keys() - IN_BOTH or algorithm_keys(values))


def _has_our_names(values: Mapping[str, Any]) -> bool:
    dataset, model = (fedml_defaults.word(values, key) for key in ("dataset", "model"))
    defenses = {str(name).strip().lower() for name in listed(values.get("defense_type"))}
    return bool(
        ":" in dataset + model
        or (dataset in DATASETS.names() and f"fedml:{dataset}" not in fedml_defaults.DATASETS)
        or (model in MODELS.names() and f"fedml:{model}" not in fedml_defaults.MODELS)
        or fedml_defaults.word(values, "attack_type") in {*ATTACKS.names()} - attack_parts.IN_BOTH
        or defenses & {*DEFENSES.names()} - defense.IN_BOTH
    )
