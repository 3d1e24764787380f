"""``filterfl list``."""

import click

from fedml_filterfl.commands.base import Command


@click.command("list", cls=Command)
@click.argument("names", nargs=-1)
@click.option("--plugin", "plugins", multiple=True, metavar="FILE", help="Load your file first.")
def command(names: tuple[str, ...], plugins: tuple[str, ...]) -> None:
    """Show every defense, attack, data set, model and preset, with its settings.

    NAMES narrows the list, as in 'filterfl list defenses' or 'filterfl list badnets'.
    'filterfl list settings' shows the keys that all runs share.
    """
    from rich.console import Console
    from rich.table import Table

    from fedml_filterfl.commands.catalogue import catalogue
    from fedml_filterfl.core.plugins import load_plugins

    load_plugins(plugins)
    console = Console(markup=False, highlight=False)
    for kind, entries in catalogue({name.lower() for name in names}).items():
        table = Table(box=None, title=kind.capitalize(), title_justify="left", show_header=False)
        table.add_column(no_wrap=True)
        table.add_column(overflow="fold")
        for entry in entries:
            table.add_row(entry.name, entry.about, style="bold")
            for key, default, description in entry.settings:
                table.add_row(f"  {key}: {default}", description)
        if table.row_count:
            console.print(table, "")
