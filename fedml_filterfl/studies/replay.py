"""Giving a run's recorded rounds to another defense.

Every round starts from the recorded global model, so no decision has any effect on a later upload.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fedml_filterfl.core.devices import training_device
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import DEFENSES
from fedml_filterfl.core.screening import find_fault
from fedml_filterfl.data.loading import Origin
from fedml_filterfl.learning.task import Task, build_model, load_task
from fedml_filterfl.rounds.client import Upload
from fedml_filterfl.rounds.client_pool import ClientPool
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.rounds.server import Server
from fedml_filterfl.runs.folder import RunFolder, check_vacant, claim_folder
from fedml_filterfl.runs.identity import Identity
from fedml_filterfl.runs.inputs import Identifier
from fedml_filterfl.runs.recorder import Recorder
from fedml_filterfl.runs.recording import RecordedRound, Recording
from fedml_filterfl.runs.replayable import adds_attack, check_replayable, replay_identity
from fedml_filterfl.settings.config import Config


def replay(config: Config, source: RunFolder, again: bool = False) -> RunFolder:
    """Replay the rounds of ``source`` as ``config`` says, and return the new folder.

    With ``again``, a folder that holds this very replay is taken over.
    """
    check_replayable(config, source)
    recording, recorded = Recording(source), source.identity()
    attacking, first = adds_attack(config, recorded), recording.read(1)
    task = _task(config, recorded, first, attacking)
    identity = replay_identity(config, recorded, lambda own: Identifier()(own, task))
    experiment = Experiment.build(config if attacking else config.without_attack(), task)
    pool = ClientPool(experiment) if attacking else None
    del first

    with claim_folder(config, "-replay") as folder:
        if not (again and folder.started and folder.identity().digest() == identity.digest()):
            check_vacant(folder.path)
        elif folder.finished:
            return folder
        with Recorder(config, identity, folder, experiment.devices) as recorder:
            if config.settings.record_uploads:
                recorder.record_uploads(Recording(folder), recording)
            server = Server(
                config.settings, task, experiment.defense, experiment.adversary, recorder
            )
            for number in range(1, config.settings.comm_round + 1):
                round = recording.read(number)
                server.reopen(round, attacking)
                server.aggregate(_uploads(round, server, pool, experiment))
                server.record()
            server.finish_replay()
    return folder


def _uploads(
    round: RecordedRound, server: Server, pool: ClientPool | None, experiment: Experiment
) -> Sequence[Upload]:
    """Return the recorded uploads. With a ``pool``, train those that an attack has changed."""
    kept = {c: Upload(c, weights, round.samples[c]) for c, weights in round.uploads.items()}
    if not pool:
        return list(kept.values())
    new = [a for a in server.assignments if a.coalition is not None or a.client not in kept]
    kept |= {u.client: u for u in pool.play(new, server.weights, experiment.adversary)}
    return [kept[assignment.client] for assignment in server.assignments]


def _task(config: Config, recorded: Identity, first: RecordedRound, attacking: bool) -> Task:
    """Build the recorded run's task. Its data is loaded only if something trains on it."""
    settings, data = config.updated(initial_model=None).settings, (recorded.contents or {})["data"]
    if attacking or any(DEFENSES[n].clean_samples(own) for n, own in config.defenses.items()):
        task = load_task(settings)
        assert task.origin
        if task.origin.digest != (recorded.contents or {}).get("data_of_seed", data):
            raise InputError("the data has changed since the rounds were recorded")
    else:
        about, device = first.about, training_device(settings.using_gpu, settings.gpu_id)
        shape, classes, nothing = tuple(about["shape"]), about["classes"], torch.empty(0)
        model = build_model(shape, classes, (about["mean"], about["std"]), settings, device)
        sizes: Any = [range(about["samples_per_client"])]  # of a client, only its size is known
        task = Task(sizes, nothing, nothing, model, shape, classes, device, origin=Origin(data, {}))
    if fault := find_fault(first.previous, task.model.state_dict()):
        raise InputError(f"the recorded rounds do not fit the model '{settings.model}': {fault}")
    return task
