"""Noticing which files a user's code reads, whatever the process has done before."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from traceback import walk_stack
from typing import Any

from fedml_filterfl.core.sources import is_users

_watch: ContextVar[tuple[set[Path], str] | None] = ContextVar("watch", default=None)


@contextmanager
def files_read(package: str = "") -> Iterator[set[Path]]:
    """Yield a set that fills with the user's files that Python opens for reading alone.

    What a library other than ``package`` reads on import is left out, as it does so only once.
    """
    _listen()
    with _watch.set((found := set[Path](), package)):
        yield found


@cache
def _listen() -> None:
    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and (watch := _watch.get()):
            (found, package), (name, mode, _) = watch, details
            if mode == "r" and isinstance(name, str | Path):
                path = Path(name).absolute()
                if is_users(path) and not _in_import_of_library(package):
                    found.add(path)

    sys.addaudithook(hear)


def _in_import_of_library(package: str) -> bool:
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>":
            top = frame.f_globals.get("__name__", "").partition(".")[0]
            return top not in (package, "__main__") and not is_users(Path(frame.f_code.co_filename))
    return False
