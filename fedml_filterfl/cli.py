"""The ``filterfl`` command. Heavy imports wait until a command needs them."""

import click

import fedml_filterfl
from fedml_filterfl.command import Command
from fedml_filterfl.errors import InputError
from fedml_filterfl.faults import interrupt_on_sigterm
from fedml_filterfl.inspection import inspect_command
from fedml_filterfl.preflight import preflight
from fedml_filterfl.studies.commands import COMMANDS


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(fedml_filterfl.__version__, prog_name="fedml-filterfl")
def main() -> None:
    """Backdoor attacks and defenses in federated learning, on FedML."""


@main.command("run", cls=Command)
@click.argument("words", nargs=-1, metavar="CONFIG [KEY=VALUE]...")
@click.option("--cf", "--yaml_config_file", "config", metavar="CONFIG", help="FedML's spelling.")
@click.option("--resume", is_flag=True, help="Go on with a stopped run, or extend a finished one.")
@click.option("--rank", metavar="N", help="Over gRPC, be only the server (0) or one silo.")
@click.option("--role", metavar="server|client", help="FedML's word for that; optional.")
def run_command(
    words: tuple[str, ...], config: str | None, resume: bool, **place: str | None
) -> None:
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
    preflight(lambda: fedml_filterfl.load_config(config, words))
    checked = fedml_filterfl.load_config(config, words)

    from fedml_filterfl.launch import run
    from fedml_filterfl.terminal import show_results

    interrupt_on_sigterm()
    show_results([run(checked, resume)])


@main.command("demo", cls=Command)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def demo_command(overrides: tuple[str, ...]) -> None:
    """Run one attack on 'digits' without and with FilterFL. Nothing is downloaded."""
    from fedml_filterfl.launch import run
    from fedml_filterfl.settings.config import load_config
    from fedml_filterfl.terminal import show_results

    configs = [load_config("demo", [*overrides, f"defense_type={d}"]) for d in ("none", "filterfl")]
    if configs[0].settings.run_dir:
        raise InputError("the demo makes two run folders under runs/, so it takes no run_dir")
    interrupt_on_sigterm()
    show_results([run(config) for config in configs])


@main.command("list", cls=Command)
@click.argument("names", nargs=-1)
@click.option("--plugin", "plugins", multiple=True, metavar="FILE", help="Load your file first.")
def list_command(names: tuple[str, ...], plugins: tuple[str, ...]) -> None:
    """Show every defense, attack, data set, model and preset, with its settings.

    NAMES narrows the list, as in 'filterfl list defenses' or 'filterfl list badnets'.
    'filterfl list settings' shows the keys that all runs share.
    """

    def show() -> None:
        from fedml_filterfl.plugins import load_plugins
        from fedml_filterfl.terminal import show_catalogue

        load_plugins(plugins)
        show_catalogue(names)

    if not preflight(show):
        show()


for command in (*COMMANDS, inspect_command):
    main.add_command(command)
