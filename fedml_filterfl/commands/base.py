"""How every command reports bad input."""

import warnings
from pathlib import Path
from typing import Any

import click

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.notes import quiet_libraries

FOLDER = click.Path(path_type=Path)


class Command(click.Command):
    """Reports bad input as one message, with exit status 2."""

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command."""
        try:
            with warnings.catch_warnings():
                quiet_libraries()
                return super().invoke(ctx)
        except InputError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)
