"""``filterfl report``."""

from pathlib import Path

import click

from fedml_filterfl.commands.base import FOLDER, Command


@click.command("report", cls=Command)
@click.argument("folders", nargs=-1, required=True, type=FOLDER, metavar="FOLDER...")
@click.option("--out", type=FOLDER, help="Where to write.  [default: the first FOLDER/report]")
@click.option("--pool", multiple=True, metavar="KEY", help="Average over this setting too.")
def command(folders: tuple[Path, ...], out: Path | None, pool: tuple[str, ...]) -> None:
    """Make tables, figures and a page from the runs in or under the folders.

    Only runs that differ in nothing but their seed are averaged.
    """
    from fedml_filterfl.studies.report import print_table, write_report
    from fedml_filterfl.studies.results import find_results, group_results

    groups = group_results(find_results(folders), [key.lower() for key in pool])
    print_table(groups)
    title = ", ".join(folder.resolve().name for folder in folders[:3])
    click.echo(f"Report: {write_report(groups, title, out or folders[0] / 'report')}")
