"""Answering at once what needs only the algorithms' names and settings.

Their modules import PyTorch, which takes seconds. A forked child imports them against stand-ins
instead, as documentation tools do. Nothing from the child reaches a run.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

import click

from fedml_filterfl.errors import InputError

HEAVY = ("torch", "torchvision", "safetensors", "numpy", "PIL", "pooch")
DONE, BAD_INPUT, UNDECIDED = 0, 2, 3


def preflight(action: Callable[[], object]) -> bool:
    """Try ``action`` without PyTorch, and tell whether it finished. Bad input ends the command.

    It does not finish if it meets a user's plugin, whose code needs the real libraries.
    """
    if "torch" in sys.modules or not hasattr(os, "fork"):
        return False
    if not (child := os.fork()):
        _attempt(action)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == BAD_INPUT:
        sys.exit(BAD_INPUT)
    return status == DONE


def _attempt(action: Callable[[], object]) -> NoReturn:
    status = UNDECIDED
    try:
        from fedml_filterfl import plugins, registry

        if not registry.entry_points(group=registry.ENTRY_POINT_GROUP):
            plugins._load = lambda plugin: sys.exit()
            sys.meta_path.insert(0, _StandIns)
            action()
            status = DONE
    except InputError as error:
        click.echo(f"Error: {error}", err=True)
        status = BAD_INPUT
    finally:
        os._exit(status)


class _Anything(type):
    """A class that is its own every attribute and result."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        return cls


class _StandIns:
    """Imports each heavy module as an empty package in which every name exists."""

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> ModuleSpec | None:
        heavy = name.partition(".")[0] in HEAVY
        return ModuleSpec(name, cls, is_package=True) if heavy else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: Any) -> None:
        module.__getattr__ = partial(getattr, _Anything("StandIn", (), {}))
