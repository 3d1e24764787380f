"""Keeping libraries' warnings, on which a user cannot act, off the terminal."""

import logging
import sys
import warnings
from pathlib import Path

from fedml_filterfl.core.sources import is_users


class Note(UserWarning):
    """Something that we tell the user. A command prints it as one plain line."""


def quiet_libraries() -> None:
    """Show only our notes and warnings about the user's own code, unless ``-W`` asks for more."""
    if sys.warnoptions:
        return
    stock = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], filename: str, *more: object) -> None:
        if issubclass(category, Note):
            print(f"Note: {message}", file=sys.stderr)
        elif is_users(Path(filename)):
            stock(message, category, filename, *more)  # type: ignore[arg-type]

    warnings.showwarning = show  # type: ignore[assignment]
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
