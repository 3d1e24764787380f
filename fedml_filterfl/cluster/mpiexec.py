"""Starting the ranks of an MPI run on this machine."""

import json
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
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
    "TTY_COMPATIBLE": "0",  # plain lines: a killed rank could not take a progress bar down
}
# mpiexec.gforker exits at the first byte of output that is not ASCII, such as the dash for no ASR.
# So each rank starts with this, and writes to our own streams instead of to the launcher's pipes.
_TAKE_STREAMS = """
import os, sys
for ours, given in enumerate(map(int, sys.argv[1:3]), 1):
    os.dup2(given, ours)
os.execv(sys.argv[3], sys.argv[3:])
"""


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
    if forking := (local := Path(mpiexec).with_name("mpiexec.gforker")).is_file():
        launcher: list[object] = [local]
    else:
        launcher = [mpiexec, "-host", f"localhost:{ranks}"]
        warnings.warn(
            f"{mpiexec} may listen on every interface; the extra [mpi] has one that does not",
            Note,
            2,
        )
    with Children() as children, ExitStack() as stack:
        note = children.folder / "note.json"
        note.write_text("{}")
        rank = children.python(be_rank, config, resume=resume, note=str(note))
        streams = [os.dup(1), os.dup(2)] if forking else []
        for stream in streams:
            stack.callback(os.close, stream)
        direct = [sys.executable, "-I", "-S", "-c", _TAKE_STREAMS, *streams] * forking
        status = children.start(
            "mpiexec",
            [*launcher, "-n", ranks, *direct, *rank],
            pass_fds=streams,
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
