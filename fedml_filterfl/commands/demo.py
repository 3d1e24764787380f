"""``filterfl demo``."""

import click

from fedml_filterfl.cluster.faults import interrupt_on_sigterm
from fedml_filterfl.commands.base import Command
from fedml_filterfl.core.errors import InputError


@click.command("demo", cls=Command)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(overrides: tuple[str, ...]) -> None:
    """Run one attack on 'digits' without and with FilterFL. Nothing is downloaded."""
    from fedml_filterfl.adapter.launch import run
    from fedml_filterfl.runs.terminal import show_results
    from fedml_filterfl.settings.config import load_config

    configs = [load_config("demo", [*overrides, f"defense_type={d}"]) for d in ("none", "filterfl")]
    if configs[0].settings.run_dir:
        raise InputError("the demo makes two run folders under runs/, so it takes no run_dir")
    interrupt_on_sigterm()
    show_results([run(config) for config in configs])
