"""``filterfl replay``."""

from pathlib import Path

import click

from fedml_filterfl.commands.base import FOLDER, Command


@click.command("replay", cls=Command)
@click.argument("run", type=FOLDER)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(run: Path, overrides: tuple[str, ...]) -> None:
    """Score a defense on recorded rounds, with no training.

    RUN is the folder of a run with record_uploads: true. Name the defense and its settings, as in
    defense_type=flame. A run that had no attack also takes one: only its attackers then train.
    """
    from fedml_filterfl.runs.folder import RunFolder
    from fedml_filterfl.runs.replayable import load_replay
    from fedml_filterfl.runs.terminal import show_results
    from fedml_filterfl.settings.files import parse_overrides
    from fedml_filterfl.studies.replay import replay

    show_results([replay(load_replay(run, parse_overrides(overrides)), RunFolder(run))])
