"""State reaches a worker that has never seen the client, and comes back from a checkpoint."""

from dataclasses import replace

import pytest
import torch

from fedml_filterfl.cluster.packing import pack_orders, pack_uploads, unpack_orders
from fedml_filterfl.core.serialisation import unpack
from fedml_filterfl.core.updates import unnest
from fedml_filterfl.rounds.client import Upload
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.runs import checkpoint
from tests.support import play_round, tiny_config

ROUNDS = 4
CASES = [
    {"attack_type": "a3fl"},
    {"attack_type": "f3ba"},
    {"attack_type": "iba"},
    {"attack_type": "neurotoxin"},
    {"defense_type": "filterfl"},
    {"defense_type": "flip", "flip_warmup_steps": 4, "flip_steps": 4, "flip_refine_steps": 2},
    {"defense_type": "foolsgold"},
    {"defense_type": "fldetector", "fldetector_cold_start": 0, "fldetector_window": 1},
    {"defense_type": "indicator", "indicator_samples": 32, "indicator_epochs": 2},
]


class Stop(Exception):
    """Leaves a run before it writes its report."""


def play_remotely(experiment, server):
    server.open_round()
    uploads = []
    for assignment in server.assignments:
        stranger = Experiment.build(experiment.config, experiment.task)
        [local], weights = unpack_orders(pack_orders([assignment], server.weights))
        upload = stranger.worker().play(local, weights, stranger.adversary)
        tensors, _ = unpack(pack_uploads(local.round, [upload]))
        weights, memory = (
            unnest(f"{part}/{local.client}", tensors) for part in ("model", "memory")
        )
        uploads.append(Upload(local.client, weights, upload.samples, memory))
    server.close_round(server.aggregate(uploads))


def play(config, step, rounds):
    experiment = Experiment.load(config, resume=True)
    with pytest.raises(Stop), replace(experiment, from_config=False).serve() as (server, folder):
        for _ in range(rounds):
            step(experiment, server)
        raise Stop
    state, _ = unpack((folder.path / checkpoint.NAME).read_bytes())
    del state["tables/metrics.csv"]
    return state, folder.table("metrics").filter(regex="^(?!.*seconds)").to_csv()


@pytest.mark.parametrize("case", CASES, ids=lambda case: next(iter(case.values())))
def test_state_follows_the_client_and_survives_a_resume(tmp_path, monkeypatch, case):
    monkeypatch.setattr(checkpoint, "TIME_SHARE", 1e9)
    values = {"attack_type": "badnets", "comm_round": ROUNDS, "attack_epochs": 1} | case
    values |= {"client_num_in_total": 5, "client_num_per_round": 4}
    state, metrics = play(tiny_config(**values, run_dir=tmp_path / "whole"), play_round, ROUNDS)
    for _ in range(ROUNDS):
        moved = play(tiny_config(**values, run_dir=tmp_path / "moved"), play_remotely, 1)
    torch.testing.assert_close(moved[0], state, rtol=0, atol=0, equal_nan=True)
    assert moved[1] == metrics
