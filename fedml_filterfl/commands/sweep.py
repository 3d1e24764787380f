"""``filterfl sweep``."""

import re
import shlex
import sys
from pathlib import Path

import click

from fedml_filterfl.adapter.installed import require_fedml
from fedml_filterfl.cluster.faults import interrupt_on_sigterm
from fedml_filterfl.commands.base import FOLDER, Command
from fedml_filterfl.core.errors import InputError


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
def command(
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
    from fedml_filterfl.studies.study import Run, Stage, expand, locate_study
    from fedml_filterfl.studies.sweep import state, sweep

    if not dry_run:
        require_fedml()
    index, count = _parse_shard(shard)
    path = locate_study(study)
    out = out or Path("runs", path.stem + "-small" * small)

    def plan() -> tuple[list[Run], list[Run]]:
        with downloads(allowed=not dry_run):
            runs = expand(path, out, parse_overrides(overrides), small)
        first = [run for run in runs if run.stage != Stage.RESULT]
        return first, runs[len(first) :][index - 1 :: count]

    first, runs = plan()
    if dry_run:
        for run in first + runs:
            click.echo(f"{state(run):9}{run.name}  {run.case}")
        click.echo(f"{len(first + runs)} runs, into {out}")
        return
    interrupt_on_sigterm()
    try:
        for stage in (Stage.PRETRAINING, Stage.RECORDING, Stage.ATTACK):
            needed = [run for run in first if run.stage == stage]
            if any(state(run) != "finished" for run in needed):
                lacking = sweep(needed, jobs)
                if stage == Stage.PRETRAINING:
                    if len(lacking) == len(needed):
                        sys.exit("The pretraining failed, and the other runs start from its model.")
                    first, runs = plan()
        failed = sweep(runs, jobs)
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
    if runs:
        folders = {run.folder.path.resolve() for run in runs}
        print_table(group_results([r for r in find_results([out]) if r.folder.path in folders]))
        click.echo(f"For tables and figures: filterfl report {shlex.quote(str(out))}")
    if failed:
        sys.exit(f"{len(failed)} of {len(runs)} runs failed.")


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard takes I/N with I from 1 to N, as in 2/8, not '{shard}'")
    return int(match[1]), int(match[2])
