"""How every command reports bad input."""

from typing import Any

import click

from fedml_filterfl.errors import InputError


class Command(click.Command):
    """Reports bad input as one message, with exit status 2."""

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command."""
        try:
            return super().invoke(ctx)
        except InputError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)
