"""``filterfl run``, which ``fedml run`` is too."""

import click

import fedml_filterfl
from fedml_filterfl.cluster.faults import interrupt_on_sigterm
from fedml_filterfl.commands.base import Command


@click.command("run", cls=Command)
@click.argument("words", nargs=-1, metavar="CONFIG [KEY=VALUE]...")
@click.option("--cf", "--yaml_config_file", "config", metavar="CONFIG", help="FedML's spelling.")
@click.option("--resume", is_flag=True, help="Go on with a stopped run, or extend a finished one.")
@click.option("--rank", metavar="N", help="Be only the server (0) or one silo.")
@click.option("--role", metavar="server|client", help="FedML's word for that; optional.")
def command(words: tuple[str, ...], config: str | None, resume: bool, **place: str | None) -> None:
    """Run one experiment.

    CONFIG is a YAML file, a run folder or a preset from 'filterfl list'. Overrides use the bare
    key, as in comm_round=50.
    """
    from fedml_filterfl.runs.folder import RunFolder
    from fedml_filterfl.settings.files import EXTENSION, locate

    if config is None:
        if not words:
            raise click.UsageError("name a config file or a preset; 'filterfl list' shows them")
        config, words = words[0], words[1:]
    if resume and (path := locate(config)).name == "config.yaml" and RunFolder(path.parent).started:
        words = (f"run_dir={path.parent.absolute()}", *words)
        if (longer := RunFolder(path.parent / EXTENSION)).started:
            config = str(longer.path)
    words = (*words, *(f"{key}={value}" for key, value in place.items() if value))
    checked = fedml_filterfl.load_config(config, words)

    from fedml_filterfl.adapter.launch import run
    from fedml_filterfl.runs.terminal import show_results

    interrupt_on_sigterm()
    show_results([run(checked, resume)])
