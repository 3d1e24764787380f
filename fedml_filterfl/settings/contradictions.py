"""Shared settings that are each valid, but cannot hold together."""

from collections.abc import Mapping, Set
from typing import Any

from fedml_filterfl.settings import Settings, fedml_keys
from fedml_filterfl.settings.backend import BACKENDS
from fedml_filterfl.settings.services import MQTT_KEY, S3_KEY


def contradictions(settings: Settings, values: Mapping[str, Any], bad: Set[str]) -> list[str]:
    """Describe each, but for those that rest on a key in ``bad``, which is already refused."""
    problems = fedml_keys.unsupported(values)

    def check(keys: str, broken: object, message: str) -> None:
        if broken and bad.isdisjoint(keys.split()):
            problems.append(message)

    platform, backend, rank = settings.training_type, settings.backend, settings.rank
    sampled, total = settings.client_num_per_round, settings.client_num_in_total
    check(
        "training_type backend",
        backend not in BACKENDS[platform],
        f"training_type {platform} runs on backend {' or '.join(BACKENDS[platform])}, "
        f"not {backend}",
    )
    check(
        "backend",
        rank and backend not in ("GRPC", "MQTT_S3"),
        f"rank is for GRPC and MQTT_S3; on {backend} every process gets its own",
    )
    check(
        "rank",
        rank is not None and backend == "MQTT_S3" and not any(map(values.get, (MQTT_KEY, S3_KEY))),
        f"processes that are started by rank need a broker and a store to meet at: set {MQTT_KEY} "
        f"and {S3_KEY}, or leave rank out to start everything here",
    )
    check(
        "rank",
        settings.role and (settings.role == "client") != bool(rank),
        "role server goes with rank 0, and role client with a rank from 1",
    )
    check(
        "client_num_per_round client_num_in_total defaults dataset",
        sampled > total and not settings.clients_from_data,
        f"client_num_per_round ({sampled}) is more than client_num_in_total ({total})",
    )
    check(
        "dataset",
        settings.normalisation == "fedml" and not settings.dataset.startswith("fedml:"),
        f"normalisation fedml is for the fedml: data sets, not for {settings.dataset}",
    )
    return problems
