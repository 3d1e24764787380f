"""Running a study's runs side by side, each in a process of its own."""

import json
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import asdict, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from joblib import cpu_count
from rich.console import Console

from fedml_filterfl.cluster.faults import interrupt_on_sigterm
from fedml_filterfl.core.digests import UNREADABLE
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.notes import quiet_libraries
from fedml_filterfl.runs.folder import STATUS_FOLDER, RunFolder
from fedml_filterfl.runs.progress import percent
from fedml_filterfl.runs.recording import Recording
from fedml_filterfl.settings import files
from fedml_filterfl.settings.config import check_config
from fedml_filterfl.studies.results import STATUS_FORMAT, read_status
from fedml_filterfl.studies.study import Run, Stage


def state(run: Run) -> str:
    """Return ``finished``, ``started`` or ``new``."""
    folder = run.folder
    if (
        folder.finished
        and run.config.settings.record_uploads
        and Recording(folder).first_missing(1)
    ):
        raise InputError(f"{folder.path} is finished but not recorded; choose another --out")
    return "finished" if folder.finished else "started" if folder.started else "new"


def sweep(runs: Sequence[Run], jobs: int | None = None) -> list[Run]:
    """Finish every run that can be finished, and return those that failed.

    By default there is one job for each GPU, or without GPUs for each core.
    """
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    on_gpu = any(run.config.settings.using_gpu is not False for run in runs)
    gpus = torch.cuda.device_count() if on_gpu else 0
    jobs = jobs or gpus or cpu_count()
    threads = min(torch.get_num_threads(), max(1, cpu_count() // jobs))
    _forget_stillborn(runs)
    for run in runs:
        _write_status(run, None)
    waiting = [run for run in runs if state(run) != "finished"]
    done = len(runs) - len(waiting)
    console.print(f"{len(runs)} runs, {done} already finished; up to {jobs} at a time")
    if earlier := sum(run.identity.contents is None for run in runs):
        console.print(
            f"Note: {earlier} of them are from a release before 0.5, and recorded no identity. "
            "Nothing shows that their data, files or code have changed, but that cannot be ruled "
            "out: to run them anew, choose another --out."
        )
    # A run gets resolved settings, so its own log cannot tell what was overruled or left unread.
    for notice in dict.fromkeys(notice for run in runs for notice in run.config.notices):
        console.print(f"Note: {notice}")
    if waiting:
        console.print(f"Each run's progress is in its log, in {_log(waiting[0]).parent}")

    # A fork server imports PyTorch and FedML once, which saves every run several seconds.
    context = multiprocessing.get_context("forkserver")
    modules = ("adapter.launch", "adapter.standalone", "runs.report", "studies.replay")
    context.set_forkserver_preload([*(f"fedml_filterfl.{name}" for name in modules), "hdbscan"])
    active: dict[int, tuple[Run, Any]] = {}
    failed: list[Run] = []
    try:
        while waiting or active:
            if waiting and len(active) < jobs:
                run, slot = waiting.pop(0), min(set(range(jobs)) - active.keys())
                values = files.flatten(run.config.document())
                if gpus > 1:
                    values["gpu_id"] = (values["gpu_id"] + slot) % gpus
                source = run.source and run.source.folder
                process = context.Process(
                    target=_work, args=(values, run.config.derived, source, _log(run), threads)
                )
                process.start()
                active[slot] = run, process
                console.print(f"Running {run.name}  {run.case}")
                continue
            ended = wait([process.sentinel for _, process in active.values()])
            for slot in [slot for slot, (_, p) in active.items() if p.sentinel in ended]:
                run, process = active.pop(slot)
                process.join()
                done += 1
                console.print(
                    f"[{done}/{len(runs)}] {run.name}: {_conclude(run, process.exitcode)}"
                )
                if state(run) != "finished":
                    failed.append(run)
    finally:
        for _, process in active.values():
            process.terminate()
        for _, process in active.values():
            process.join()
    return failed


def _conclude(run: Run, status: int) -> str:
    """Describe how a run ended, and record a failure."""
    if state(run) == "finished":
        summary = run.folder.summary()
        if run.source:
            return f"AUC {percent(summary['auc'])}  honest rejected {percent(summary['frr'])}"
        return f"MA {percent(summary['ma'])}  ASR {percent(summary['asr'])}"
    lines = _log(run).read_text(encoding="utf-8", errors="replace").splitlines()
    cause = lines[-1] if status > 0 and lines else f"killed by signal {-status}"
    _write_status(run, cause)
    return f"FAILED: {cause} (see {_log(run)})"


def _work(
    values: dict[str, Any],
    derived: tuple[str, ...],
    source: RunFolder | None,
    log: Path,
    threads: int,
) -> None:
    """The whole life of one run's process."""
    from fedml_filterfl.adapter.launch import run
    from fedml_filterfl.studies.replay import replay

    quiet_libraries()
    os.setpgid(0, 0)  # Ctrl-C goes to the sweep alone, which then stops each run once
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    interrupt_on_sigterm()
    torch.set_num_threads(threads)
    try:
        # Waits for another shard that is doing the same pretraining, or a run still stopping.
        with FileLock(log.with_suffix(".lock")):
            config = replace(check_config(values), derived=derived)
            replay(config, source, again=True) if source else run(config, resume=True)
    except InputError as error:
        sys.exit(" ".join(str(error).split()))
    except Exception as error:
        traceback.print_exc()
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _write_status(run: Run, failure: str | None) -> None:
    """Tell reports that this run belongs in the table, whether or not it finishes."""
    log = _log(run)
    path, identity = log.with_suffix(".json"), run.identity
    if identity.contents is None and path.exists():
        identity = read_status(path)["identity"]  # it may know the plugins' version
    status = {
        "format_version": STATUS_FORMAT,
        "identity": asdict(identity),
        "published": run.published,
        "pretraining": run.stage != Stage.RESULT,
        "failure": failure,
    }
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(log.parent / ".lock"):
            RunFolder(log.parent).write(f"{run.name}.json", json.dumps(status, indent=2))
    except OSError as error:
        raise InputError(f"cannot write the study's folder: {error}") from error


def _forget_stillborn(runs: Sequence[Run]) -> None:
    """Drop from reports the runs that never began, and whose identities no run can now have."""
    for path in _log(runs[0]).parent.glob("*.json") if runs else ():
        if not RunFolder(path.parents[1] / path.stem).started:
            contents = read_status(path)["identity"].contents
            if contents is None or UNREADABLE in contents.values():
                path.unlink(missing_ok=True)


def _log(run: Run) -> Path:
    return run.folder.path.parent / STATUS_FOLDER / f"{run.name}.log"
