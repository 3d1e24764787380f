"""Running one checked config."""

from fedml_filterfl.experiment import Experiment
from fedml_filterfl.runs.folder import RunFolder, check_vacant
from fedml_filterfl.runs.resume import check_resumable, find_run, is_complete
from fedml_filterfl.settings.config import Config


def run(config: Config, resume: bool = False) -> RunFolder:
    """Run an experiment on FedML and return its finished folder.

    With ``resume``, go on with the run in ``run_dir``, or start it if there is none.

    Raises:
        InputError: for bad data or settings, before any training.
    """
    config = find_run(config) if resume else config
    path = config.settings.run_dir
    if resume and path and (folder := RunFolder(path)).started:
        check_resumable(config, folder)
        if is_complete(config, folder):
            return folder
    else:
        check_vacant(path)
    experiment = Experiment.load(config, resume)

    from fedml_filterfl.adapter.standalone import run_standalone

    return run_standalone(experiment)
