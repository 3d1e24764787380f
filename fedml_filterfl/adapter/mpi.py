"""One rank of an MPI job: rank 0 is the server. A failure on any rank ends them all."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from fedml_filterfl.adapter import cross_silo, mpi_simulation
from fedml_filterfl.adapter.patches import start_fedml
from fedml_filterfl.cluster.dispatch import Dispatch, check_capacity, check_same, introduction
from fedml_filterfl.cluster.placement import place_worker
from fedml_filterfl.cluster.watch import Watch, wait_until
from fedml_filterfl.core.errors import InputError, RunFailed
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.runs.inputs import Identifier
from fedml_filterfl.runs.resume import prepare
from fedml_filterfl.settings.config import Config

MESSAGE_LIMIT = 2000 << 20  # before version 4, MPI counts bytes in an int


class _Refused(Exception):
    """Bad input that all ranks know of, so that they can leave in good order."""


def run_rank(
    config: Config, resume: bool, started: Callable[[RunFolder], None] = lambda _: None
) -> RunFolder:
    """Play this rank's part. Only the server returns; the workers exit."""
    world = _world()
    try:
        if world.rank == 0:
            return _serve(world, config, resume, started)
        _work(world, config)
    except _Refused as refusal:
        if world.rank == 0:
            raise InputError(*refusal.args) from None
        sys.exit(2)
    except BaseException as error:
        _abort(world, error)
    sys.exit(0)


def _world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"MPI does not load: pip install 'fedml-filterfl[mpi]', or load your MPI module "
            f"({error})"
        ) from error
    if MPI.COMM_WORLD.size < 2:
        raise InputError(
            "an MPI run needs a server and a worker, but this process is alone. Start at least 2 "
            "ranks, with the mpiexec of the MPI that mpi4py uses, or with srun --mpi=pmi2 or pmix."
        )
    return MPI.COMM_WORLD


def _serve(
    world: Any, config: Config, resume: bool, started: Callable[[RunFolder], None]
) -> RunFolder:
    _neighbours(world)
    timeout = config.settings.start_timeout
    with ExitStack() as stack:
        with _agreement(world, timeout) as said:
            config, complete = prepare(config, resume, Identifier())
            experiment = Experiment.load(config, resume)
            check_capacity(experiment, world.size - 1, MESSAGE_LIMIT)
        with _agreement(world, timeout) as go_on:
            for rank, theirs in enumerate(said[1:], 1):
                check_same(experiment, theirs, f"rank {rank}")
            if complete:
                folder = complete
            else:
                server, folder = stack.enter_context(experiment.serve())
            started(folder)
            go_on.append(not complete and not server.finished)
        if go_on[0]:
            args = start_fedml(config.settings, 0, world.size - 1)
            with Watch(partial(_end_job, world)) as watch:
                dispatch = Dispatch(experiment, server, watch, world.size - 1, "rank")
                _engine(config).serve(args, dispatch)
    return folder


def _work(world: Any, config: Config) -> None:
    index, count = _neighbours(world)
    with _agreement(world, config.settings.start_timeout) as said:
        experiment = Experiment.load(place_worker(config, index, count))
        said.append(introduction(experiment))
    with _agreement(world, config.settings.start_timeout) as go_on:
        pass
    if go_on[0]:
        _engine(config).work(start_fedml(config.settings, world.rank, world.size - 1), experiment)


def _engine(config: Config) -> Any:
    return cross_silo if config.settings.training_type == "cross_silo" else mpi_simulation


def _neighbours(world: Any) -> tuple[int, int]:
    """Return this rank's place among the workers on its machine, and their number."""
    from mpi4py import MPI

    machine = world.Split_type(MPI.COMM_TYPE_SHARED if world.rank else MPI.UNDEFINED)
    return (machine.rank, machine.size) if world.rank else (0, 0)


@contextmanager
def _agreement(world: Any, timeout: float) -> Iterator[list[Any]]:
    """Run a step on all ranks, and refuse on all if any finds bad input.

    A rank may append one value to the list. Afterwards the list holds every rank's.
    """
    values: list[Any] = []
    problems: tuple[str, ...] = ()
    try:
        yield values
    except InputError as error:
        problems = error.problems
    with Watch(partial(_end_job, world)) as watch:
        watch.expect(timeout, "start_timeout", lambda: "a rank that is starting")
        wait_until(world.Ibarrier().Test)  # a blocking call would spin on a core
    answers = world.allgather((problems, values[0] if values else None))
    for rank, (found, _) in enumerate(answers):
        if found:
            raise _Refused(*(f"rank {rank}: {problem}" if rank else problem for problem in found))
    values[:] = [value for _, value in answers]


def _abort(world: Any, error: BaseException) -> NoReturn:
    try:
        if isinstance(error, InputError | RunFailed):
            print(f"Error: {error}", file=sys.stderr)
        elif not isinstance(error, KeyboardInterrupt):
            traceback.print_exception(error)
        sys.stderr.flush()
        # Output takes a moment to arrive, and a worker lets the server close its folder first.
        time.sleep(5 if world.rank else 0.5)
    finally:
        _end_job(world, 1)


def _end_job(world: Any, status: int) -> NoReturn:
    try:
        world.Abort(status)
        time.sleep(5)  # MPICH returns from that, and the launcher's kill comes a moment later
    finally:
        os._exit(status)
