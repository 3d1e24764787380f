"""Starting processes on this machine that never outlive the run."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedml_filterfl.core.errors import InputError, RunFailed
from fedml_filterfl.core.notes import quiet_libraries
from fedml_filterfl.settings import files
from fedml_filterfl.settings.config import Config, check_config

# Reads process groups until its input ends, which happens also if we are killed outright.
_GUARD = """
while read group; do groups="$groups -$group"; done
kill -TERM $groups
for second in 1 2 3 4 5 6 7 8; do
    for group in $groups; do kill -0 $group && sleep 1 && break; done
done
kill -KILL $groups; rm -rf "$0"
"""


class Children:
    """Processes with a private scratch folder. Leaving the block ends them and removes it."""

    def __enter__(self) -> Children:
        self.folder = Path(tempfile.mkdtemp(prefix="filterfl-"))
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._guard = subprocess.Popen(
            ["sh", "-c", _GUARD, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return self

    def __exit__(self, *exception: object) -> None:
        deadline = time.monotonic() + 8
        for process in reversed(self._processes.values()):  # each before those that it relies on
            _signal(process, signal.SIGTERM)
            _signal(process, signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            _signal(process, signal.SIGKILL)
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._guard.kill()  # last, as we may yet be killed ourselves
        self._guard.communicate()

    def start(self, name: str, command: Sequence[Any], **options: Any) -> subprocess.Popen[bytes]:
        """Start a program in a session of its own: Ctrl-C reaches only us, and we stop it."""
        self._processes[name] = process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, start_new_session=True, **options
        )
        assert self._guard.stdin
        self._guard.stdin.write(f"{process.pid}\n".encode())
        self._guard.stdin.flush()
        return process

    def start_quietly(self, name: str, command: Sequence[Any], **options: Any) -> None:
        """Start a program whose output is shown only if it fails."""
        with (self.folder / f"{name}.log").open("wb") as log:
            self.start(name, command, stdout=log, stderr=log, **options)

    def python(self, main: Callable[..., None], config: Config, **arguments: Any) -> list[str]:
        """Return a command that calls ``main(config, **arguments)`` in a new interpreter."""
        job = {"settings": files.flatten(config.document()), "arguments": arguments}
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as file:
            json.dump(job | {"notices": config.notices, "derived": config.derived}, file)
        code = (
            f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import call; "
            f"from {main.__module__} import {main.__name__} as main; call(main, sys.argv[1])"
        )
        # FedML makes a lock on import. Python removes that of a process that we stop, and says so.
        return [sys.executable, "-W", "ignore:resource_tracker", "-c", code, file.name]

    def casualty(self) -> str | None:
        """Say which process has ended in failure, if any."""
        for name, process in list(self._processes.items()):
            if status := process.poll():
                log = self.folder / f"{name}.log"
                output = log.read_text(errors="replace")[-1000:] if log.exists() else ""
                return f"{name} {describe_status(status)}\n{output}".strip()
        return None


def call(main: Callable[..., None], job_file: str) -> None:
    """The whole life of a process from :meth:`Children.python`."""
    quiet_libraries()
    job = json.loads(Path(job_file).read_bytes())
    try:
        config = check_config(job["settings"])
        config = replace(config, notices=tuple(job["notices"]), derived=tuple(job["derived"]))
    except InputError as error:
        print(
            f"Error: {error} Other processes know only what the files in 'plugins' register.",
            file=sys.stderr,
        )
        sys.exit(2)
    try:
        main(config, **job["arguments"])
    except (InputError, RunFailed) as error:
        sys.exit(f"Error: {error}")


def describe_status(status: int) -> str:
    """Put a process's exit status into words."""
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"ended with status {status}"


def find_program(name: str, advice: str) -> str:
    """Find a program beside the interpreter, on ``PATH`` or where Debian puts servers."""
    places = [sysconfig.get_path("scripts"), *os.get_exec_path(), "/usr/sbin"]
    if path := shutil.which(name, path=os.pathsep.join(places)):
        return path
    raise InputError(f"this backend needs the program '{name}': {advice}")


def require_module(name: str, extra: str) -> None:
    """Refuse to start without an optional package."""
    if not find_spec(name):
        raise InputError(f"this backend needs {name}: pip install 'fedml-filterfl[{extra}]'")


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    """Signal its whole group: a launcher that has ended may have left its ranks behind."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
