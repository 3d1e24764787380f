"""Running one checked config."""

from fedml_filterfl.experiment import Experiment
from fedml_filterfl.runs.folder import RunFolder, check_vacant
from fedml_filterfl.settings.config import Config
from fedml_filterfl.task import load_task


def run(config: Config) -> RunFolder:
    """Run an experiment on FedML and return its finished folder.

    Raises:
        InputError: for bad data or settings, before any training.
    """
    check_vacant(config.settings.run_dir)
    experiment = Experiment.build(config, load_task(config.settings))

    from fedml_filterfl.adapter.standalone import run_standalone

    return run_standalone(experiment)
