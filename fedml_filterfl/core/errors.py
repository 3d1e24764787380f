"""The errors that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches

import click


class InputError(Exception):
    """A bad config or input file. The command line prints it with no traceback and exits with 2."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return f"{len(self.problems)} problems:" + "".join(f"\n  - {p}" for p in self.problems)


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return `` Did you mean ...?`` with the nearest valid word, or nothing if none is near."""
    return "".join(f" Did you mean '{near}'?" for near in get_close_matches(word, valid, n=1))


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> str:
    """Describe a name that is not among the valid ones."""
    names = sorted(valid)
    return f"unknown {kind} '{name}'.{suggest(name, names)} Valid: {', '.join(names)}."


class RunFailed(click.ClickException):
    """A lost process, a time-out or a full disk. The command prints it and exits with 1."""
