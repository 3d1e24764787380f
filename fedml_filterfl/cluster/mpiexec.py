"""Starting the ranks of an MPI run on this machine."""

import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from fedml_filterfl.cluster.children import Children, describe_status, find_program
from fedml_filterfl.cluster.placement import local_workers
from fedml_filterfl.core.errors import InputError, RunFailed
from fedml_filterfl.core.notes import Note
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.settings.config import Config

LOCAL_DEFAULTS = {
    "UCX_TLS": "self,sm",  # shared memory, so that no rank opens a network port
    "MPIR_CVAR_SUPPRESS_ABORT_MESSAGE": "1",  # the ranks give the cause themselves
}


def is_rank() -> bool:
    """Tell whether ``mpiexec`` or ``srun`` started this process."""
    launched = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"} & os.environ.keys()
    return bool(launched) or os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"


def run_ranks(be_rank: Callable[..., None], config: Config, resume: bool) -> RunFolder:
    """Run a server and its workers under ``mpiexec``, and wait for them.

    Each calls ``be_rank``. The server leaves a note of its folder, or of bad input.
    """
    mpiexec = find_program("mpiexec", "pip install 'fedml-filterfl[mpi]', or load your MPI module")
    ranks = local_workers(config.settings) + 1
    # MPICH's usual launcher listens on every interface. This one talks to its ranks through pipes.
    if (local := Path(mpiexec).with_name("mpiexec.gforker")).is_file():
        launcher: list[object] = [local]
    else:
        launcher = [mpiexec, "-host", f"localhost:{ranks}"]
        warnings.warn(
            f"{mpiexec} may listen on every interface; the extra [mpi] has one that does not",
            Note,
            2,
        )
    with Children() as children:
        note = children.folder / "note.json"
        note.write_text("{}")
        rank = children.python(be_rank, config, resume=resume, note=str(note))
        status = children.start(
            "mpiexec",
            [*launcher, "-n", ranks, *rank],
            env=LOCAL_DEFAULTS | dict(os.environ),
        ).wait()
        outcome = json.loads(note.read_bytes())
    if "problems" in outcome:
        raise InputError(*outcome["problems"])
    folder = RunFolder(Path(outcome["folder"])) if "folder" in outcome else None
    if status or not (folder and outcome.get("done")):
        advice = f". {folder.advice()}" if folder else ""
        if status == 1:  # the surviving ranks have given the advice, and any cause that they know
            advice = ". If no cause is shown above, a rank was killed, as when memory runs out"
        raise RunFailed(
            f"the MPI job {describe_status(status) if status else 'lost a rank'}{advice}"
        )
    return folder
