"""Keys of FedML's own that an existing config may hold, and what becomes of them."""

from collections.abc import Mapping
from typing import Any

from fedml_filterfl.settings.fedml_defaults import word
from fedml_filterfl.settings.services import MQTT_KEY, S3_KEY

CLOUD_SWITCHES = frozenset({"using_mlops", "enable_tracking"})
"""Accepted and left off, with a notice: a run contacts nobody."""

UNSUPPORTED_SWITCHES = frozenset(
    {"enable_dp", "enable_fhe", "enable_contribution", "fedprox", "nesterov", "lr_scheduler"}
)
"""Refused when on: ignoring them would give a result that the config does not describe."""

SERVICES = frozenset({MQTT_KEY, S3_KEY, "run_id"})
"""Read by the backend MQTT_S3 alone, and never stored."""

WITHOUT_EFFECT = frozenset(
    """
    bootstrap ci client_id_list clipping_norm config_version contribution_alg cuda_rpc_gpu_mapping
    deeplearning_backend delta
    device_type dp_solution_type edge_id enable_cuda_rpc enable_rdp_accountant env_version epsilon
    global_model_file_path gpu_mapping_file gpu_mapping_key gpu_num_per_server gpu_server_num
    gpu_util_parse is_mobile local_log_output_path local_rank log_file_dir
    log_server_url master_address max_grad_norm mechanism_type mlops_api_key mlops_project_name
    mlops_run_name model_file_cache_folder mqtt_config_path n_node_in_silo n_proc_in_silo
    n_proc_per_node node_rank noise_multiplier rdp_alpha run_device_id
    s3_config_path scenario sensitivity sys_perf_profiling test_size train_size
    trpc_master_config_path wandb_group_id wandb_key wandb_name wandb_only_server
    """.split()  # noqa: SIM905
)
"""Accepted and dropped: they configure parts of FedML that the run does not use."""

ALL = CLOUD_SWITCHES | UNSUPPORTED_SWITCHES | SERVICES | WITHOUT_EFFECT | {"ml_engine"}


def unsupported(values: Mapping[str, Any]) -> list[str]:
    """Describe each feature of FedML's that ``values`` asks for and we lack."""
    problems = [
        f"{key}: this FedML feature is not supported here; switch it off"
        for key in switched_on(values, UNSUPPORTED_SWITCHES)
    ]
    if values.get("ml_engine") is not None and word(values, "ml_engine") != "torch":
        problems.append(f"ml_engine: only torch is supported, not {word(values, 'ml_engine')}")
    if (word(values, "defaults"), word(values, "scenario")) == ("fedml", "hierarchical"):
        problems.append("scenario: FedML's hierarchical silos are not supported")
    return problems


def left_off(values: Mapping[str, Any]) -> tuple[str, ...]:
    """Return a notice for each thing that ``values`` asks of FedML's cloud and its launcher."""
    cloud = switched_on(values, CLOUD_SWITCHES)
    notices = [f"{key} is left off: a run contacts nobody" for key in cloud]
    return (*notices, *["the bootstrap script is not run"] * bool(values.get("bootstrap")))


def switched_on(values: Mapping[str, Any], keys: frozenset[str]) -> list[str]:
    """Return those of ``keys`` that ``values`` turns on."""
    off = ("false", "no", "off", "0", "0.0", "none", "")
    return sorted(key for key in keys if str(values.get(key)).lower() not in off)
