"""Noticing which files a user's code reads, whatever the process has done before."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any

from fedml_filterfl.core.sources import is_users


@dataclass
class _Watch:
    package: str
    found: set[Path] = field(default_factory=set)
    callers: set[FrameType] = field(default_factory=lambda: set(_stack()))

    def in_import_of_library(self) -> bool:
        for frame in _stack():
            if frame.f_code.co_name == "<module>" and frame not in self.callers:
                top = frame.f_globals.get("__name__", "").partition(".")[0]
                return top != self.package and not is_users(Path(frame.f_code.co_filename))
        return False


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


@contextmanager
def files_read(package: str = "") -> Iterator[set[Path]]:
    """Yield a set that fills with the user's files that Python opens for reading alone.

    What a library other than ``package`` reads on import is left out, as it does so only once.
    """
    _listen()
    with _watch.set(watch := _Watch(package)):
        yield watch.found


@cache
def _listen() -> None:
    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and (watch := _watch.get()):
            name, mode, _ = details
            if mode == "r" and isinstance(name, str | Path):
                path = Path(name).absolute()
                if is_users(path) and not watch.in_import_of_library():
                    watch.found.add(path)

    sys.addaudithook(hear)


def _stack() -> list[FrameType]:
    return [frame for frame, _ in walk_stack(sys._getframe())]
