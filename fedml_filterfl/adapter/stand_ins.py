"""What FedML 0.9.6 needs in order to load beside today's libraries.

Each stand-in applies to one module of FedML's, as that is imported. No other code sees it.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

Execute = Callable[[ModuleType], None]
"""Runs FedML's own source in a module."""


def _without_pkg_resources(module: ModuleType, execute: Execute) -> None:
    """Lend it ``pkg_resources.parse_version``, which setuptools has removed."""
    from packaging.version import parse

    stand_in = ModuleType("pkg_resources")
    vars(stand_in)["parse_version"] = parse
    in_place = sys.modules.setdefault("pkg_resources", stand_in)
    try:
        execute(module)
    finally:
        if in_place is stand_in:
            del sys.modules["pkg_resources"]


def _without_old_wandb(module: ModuleType, execute: Execute) -> None:
    """Replace the monitor for FedML's cloud, which is built on private parts of wandb 0.13."""

    def refuse(process_id: int | None = None) -> None:
        raise RuntimeError("FedML's system monitor needs wandb 0.13; set sys_perf_profiling: false")

    vars(module)["SysStats"] = refuse


def _without_old_protobuf(module: ModuleType, execute: Execute) -> None:
    """Define FedML's two gRPC messages anew: protobuf 4 and later refuse its generated code."""
    from google.protobuf import descriptor_pb2, message_factory

    file, kinds = descriptor_pb2.FileDescriptorProto(), descriptor_pb2.FieldDescriptorProto
    file.name, file.syntax = "grpc_comm_manager.proto", "proto3"
    for name in ("CommRequest", "CommResponse"):
        fields = file.message_type.add(name=name).field
        fields.add(name="client_id", number=1, type=kinds.TYPE_INT32)
        fields.add(name="message", number=2, type=kinds.TYPE_BYTES)
    vars(module).update(message_factory.GetMessages([file]))


def _with_our_help(module: ModuleType, execute: Execute) -> None:
    execute(module)
    module.fedml_run.help += (
        "\n\n'fedml run CONFIG [key=value ...]' runs a fedml-filterfl experiment here."
    )


CHANGES: dict[str, Callable[[ModuleType, Execute], None]] = {
    "fedml.computing.scheduler.comm_utils.sys_utils": _without_pkg_resources,
    "fedml.core.mlops.system_stats": _without_old_wandb,
    "fedml.core.distributed.communication.grpc.grpc_comm_manager_pb2": _without_old_protobuf,
    "fedml.cli.modules.run": _with_our_help,
}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        CHANGES[self.name](module, super().exec_module)


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """Find a module of FedML's that needs a change. Python finds the others."""
    if name == "fedml":  # nobody can act on warnings about FedML's source
        warnings.filterwarnings("ignore", module=r"fedml(\.|$)")
        warnings.filterwarnings("ignore", category=SyntaxWarning, module=r".*[/\\]fedml[/\\]")
    spec = PathFinder.find_spec(name, path) if name in CHANGES else None
    if spec and spec.origin:
        spec.loader = _Loader(name, spec.origin)
    return spec
