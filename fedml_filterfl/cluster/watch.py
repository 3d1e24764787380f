"""Noticing that another process has died or fallen silent. FedML would wait for ever."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from fedml_filterfl.core.errors import RunFailed

GRACE = 10.0
"""Seconds that the main thread gets to stop in good order."""


class _Alarm(BaseException):
    """Not an ``Exception``, which FedML's handlers would swallow."""


class Watch:
    """Runs checks in the background, and raises ``RunFailed`` in the main thread if one fails."""

    def __init__(self, give_up: Callable[[int], Any] = os._exit) -> None:
        """``give_up`` ends the process if the main thread is stuck outside Python."""
        self._give_up = give_up
        self._closed = threading.Event()
        self._failing = threading.Lock()
        self._wait: tuple[float, float, str, Callable[[], str]] | None = None

    def __enter__(self) -> Watch:
        self._cause = ""
        signal.signal(signal.SIGUSR2, self._ring)
        self.keep_checking(self._overdue)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.close()
        if isinstance(error, _Alarm):
            raise RunFailed(self._cause) from None

    def close(self) -> None:
        """Stop all checks."""
        self._closed.set()

    def expect(self, seconds: float, key: str, whom: Callable[[], str]) -> None:
        """Fail unless :meth:`relax` is called within ``seconds``, the value of ``key``."""
        self._wait = time.monotonic(), seconds, key, whom

    def relax(self) -> None:
        """Note that the wait is over."""
        self._wait = None

    def keep_checking(self, check: Callable[[], str | None]) -> None:
        """Call ``check`` every second, until it names a cause of failure."""
        threading.Thread(target=self._loop, args=(check,), daemon=True).start()

    def follow(self, name: str, address: tuple[str, int], needed: Callable[[], bool]) -> None:
        """Fail if a process that has been listening at ``address`` goes while it is ``needed``."""
        misses = 0

        def check() -> str | None:
            nonlocal misses
            misses = 0 if not needed() or listening(address) else misses + 1
            return f"lost {name} at {address[0]}:{address[1]}" if misses >= 3 else None

        self.keep_checking(check)

    def _overdue(self) -> str | None:
        if wait := self._wait:
            since, seconds, key, whom = wait
            if time.monotonic() - since > seconds:
                return f"no answer from {whom()} in {seconds:g} s; {key} sets the limit"
        return None

    def _loop(self, check: Callable[[], str | None]) -> None:
        while not self._closed.wait(1):
            if (cause := check()) and not self._closed.is_set() and self._failing.acquire(False):
                self._cause = cause
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                if not self._closed.wait(GRACE):
                    print(f"Error: {cause}", file=sys.stderr, flush=True)
                    self._give_up(1)

    def _ring(self, *_: Any) -> None:
        if self._cause and not self._closed.is_set():
            raise _Alarm


def listening(address: tuple[str, int]) -> bool:
    """Tell whether something accepts connections at ``address``."""
    try:
        with socket.create_connection(address, timeout=4) as connection:
            return connection.getsockname() != connection.getpeername()  # TCP can meet itself
    except OSError:
        return False


def wait_until(ready: Callable[[], bool]) -> None:
    """Sleep until ``ready``. A :class:`Watch` supplies the time limit."""
    while not ready():
        time.sleep(0.05)
