"""Teaches the ``fedml`` command ``fedml run CONFIG``.

FedML's command has no plugin mechanism. ``fedml_filterfl.pth`` imports this module when that
command starts, and at no other time. No file of FedML's changes, so uninstalling leaves it whole.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

RUN_MODULE = "fedml.cli.modules.run"


def extend(group: Any) -> None:
    """Send whatever is not one of FedML's own subcommands or options to ``filterfl run``."""
    from fedml_filterfl.cli import run_command

    group.add_command(run_command, "local")
    group.help += "\n\n'fedml run CONFIG [key=value ...]' runs a fedml-filterfl experiment here."
    parse_args = group.parse_args

    def route(context: Any, args: list[str]) -> list[str]:
        options = (name for option in group.params for name in option.opts)
        if args and args[0].partition("=")[0] not in {*group.commands, *options}:
            args = ["local", *args]
        return parse_args(context, args)

    group.parse_args = route


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        extend(module.fedml_run)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == RUN_MODULE else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
