"""Ways in which a run stops early through no fault in its code or config."""

import signal

import click


class RunFailed(click.ClickException):
    """A lost process, a time-out or a full disk. The command prints it and exits with 1."""


def interrupt_on_sigterm() -> None:
    """Make SIGTERM unwind the main thread as Ctrl-C does, so that everything is cleaned up."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
