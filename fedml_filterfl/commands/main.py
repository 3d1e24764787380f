"""The ``filterfl`` command. Heavy imports wait until a command needs them."""

import click

import fedml_filterfl
from fedml_filterfl.commands import demo, inspect, listing, replay, report, run, sweep


@click.group(
    commands=[module.command for module in (demo, inspect, listing, replay, report, run, sweep)],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(fedml_filterfl.__version__, prog_name="fedml-filterfl")
def main() -> None:
    """Backdoor attacks and defenses in federated learning, on FedML."""
