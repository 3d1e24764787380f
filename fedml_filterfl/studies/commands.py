"""``filterfl sweep`` and ``filterfl report``."""

import re
import shlex
import sys
from pathlib import Path

import click

from fedml_filterfl.adapter.installed import require_fedml
from fedml_filterfl.command import Command
from fedml_filterfl.errors import InputError
from fedml_filterfl.faults import interrupt_on_sigterm

FOLDER = click.Path(path_type=Path)


@click.command("sweep", cls=Command)
@click.argument("study")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--out", type=FOLDER, help="The study's folder.  [default: runs/STUDY]")
@click.option(
    "--jobs", "-j", type=click.IntRange(1), help="Runs at once.  [default: GPUs or cores]"
)
@click.option("--small", is_flag=True, help="Run the study's small variant.")
@click.option("--shard", default="1/1", metavar="I/N", help="Take every Nth run, from the Ith.")
@click.option("--dry-run", is_flag=True, help="Check and list the runs; run nothing.")
def sweep_command(
    study: str,
    overrides: tuple[str, ...],
    out: Path | None,
    jobs: int | None,
    small: bool,
    shard: str,
    dry_run: bool,
) -> None:
    """Run every combination in a study.

    STUDY is a YAML file or a name from 'filterfl list studies'. Run it again to go on: finished
    runs are skipped, and interrupted ones resume.
    """
    from fedml_filterfl.data.downloads import downloads
    from fedml_filterfl.settings.files import parse_overrides
    from fedml_filterfl.studies.report import print_table
    from fedml_filterfl.studies.results import find_results, group_results
    from fedml_filterfl.studies.study import Run, expand, locate_study
    from fedml_filterfl.studies.sweep import state, sweep

    if not dry_run:
        require_fedml()
    index, count = _parse_shard(shard)
    path = locate_study(study)
    out = out or Path("runs", path.stem + "-small" * small)

    def plan() -> tuple[list[Run], list[Run]]:
        with downloads(allowed=not dry_run):
            runs = expand(path, out, parse_overrides(overrides), small)
        first = [run for run in runs if run.is_pretraining]
        return first, runs[len(first) :][index - 1 :: count]

    first, runs = plan()
    if dry_run:
        for run in first + runs:
            click.echo(f"{state(run):9}{run.name}  {run.case}")
        click.echo(f"{len(first + runs)} runs, into {out}")
        return
    interrupt_on_sigterm()
    try:
        if any(state(run) != "finished" for run in first):
            if sweep(first, 1):
                sys.exit("The pretraining failed, and the other runs start from its model.")
            _, runs = plan()
        failed = sweep(runs, jobs)
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
    if runs:
        folders = {run.folder.path.resolve() for run in runs}
        print_table(group_results([r for r in find_results([out]) if r.folder.path in folders]))
        click.echo(f"For tables and figures: filterfl report {shlex.quote(str(out))}")
    if failed:
        sys.exit(f"{len(failed)} of {len(runs)} runs failed.")


@click.command("report", cls=Command)
@click.argument("folders", nargs=-1, required=True, type=FOLDER, metavar="FOLDER...")
@click.option("--out", type=FOLDER, help="Where to write.  [default: the first FOLDER/report]")
@click.option("--pool", multiple=True, metavar="KEY", help="Average over this setting too.")
def report_command(folders: tuple[Path, ...], out: Path | None, pool: tuple[str, ...]) -> None:
    """Make tables, figures and a page from the runs in or under the folders.

    Only runs that differ in nothing but their seed are averaged.
    """
    from fedml_filterfl.studies.report import print_table, write_report
    from fedml_filterfl.studies.results import find_results, group_results

    groups = group_results(find_results(folders), [key.lower() for key in pool])
    print_table(groups)
    title = ", ".join(folder.resolve().name for folder in folders[:3])
    click.echo(f"Report: {write_report(groups, title, out or folders[0] / 'report')}")


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard takes I/N with I from 1 to N, as in 2/8, not '{shard}'")
    return int(match[1]), int(match[2])


COMMANDS = (sweep_command, report_command)
