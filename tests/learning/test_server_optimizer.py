"""FedOpt and FedProx."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from fedml_filterfl import Decision, Verdict, run
from fedml_filterfl.core.updates import Layout, snapshot
from fedml_filterfl.learning.server_optimizer import ServerOptimizer
from fedml_filterfl.rounds.server import Server
from fedml_filterfl.runs.identity import Identity
from tests.backends import results
from tests.support import play_round, tiny_config, tiny_experiment

FEDOPT = {"federated_optimizer": "FedOpt"}


def steps(deltas, **values):
    """Return how far one weight moves in each round."""
    optimizer = ServerOptimizer(tiny_config(**FEDOPT, **values).settings, Layout(("w",), ()))
    start = {"w": torch.zeros(1, dtype=torch.float64)}
    return [float(optimizer.step(start, {"w": start["w"] + delta})["w"]) for delta in deltas]


@pytest.mark.parametrize(
    ("rule", "deltas", "expected"),
    [
        ("sgd", [1, 1, 1], [1, 1.9, 2.71]),
        # With τ = 2, v starts at 4.
        ("adagrad", [3, -1], [3 / (13**0.5 + 2), -1 / (14**0.5 + 2)]),
        ("adam", [3, -1], [0.3 / (4.05**0.5 + 2), 0.17 / (4.0195**0.5 + 2)]),
        ("yogi", [3, -1], [0.3 / (4.09**0.5 + 2), 0.17 / (4.08**0.5 + 2)]),
    ],
)
def test_the_papers_rules_by_hand(rule, deltas, expected):
    found = steps(deltas, server_optimizer=rule, server_lr=1, server_tau=2)
    assert found == pytest.approx(expected, rel=1e-9)


def test_buffers_take_the_aggregate_and_frozen_and_tied_weights_keep_their_kind():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    optimizer = ServerOptimizer(tiny_config(**FEDOPT, server_lr=3).settings, Layout.of(model))
    start = snapshot(model)
    new = optimizer.step(start, {name: tensor + 1 for name, tensor in start.items()})
    for name, step in {"0.weight": 3, "2.weight": 3, "1.running_var": 1, "2.bias": 0}.items():
        torch.testing.assert_close(new[name], start[name] + step)


def served(**values):
    experiment = tiny_experiment(**values)
    parts = experiment.task, experiment.defense, experiment.adversary
    return experiment, Server(experiment.config.settings, *parts, Mock())


def flat(experiment, weights):
    return Layout.of(experiment.task.model).flatten(weights)


def first_step(**values):
    experiment, server = served(**values)
    start = flat(experiment, server.weights)
    play_round(experiment, server)
    return flat(experiment, server.weights) - start


def test_the_step_is_taken_on_what_the_defense_lets_through():
    values = {"attack_type": "byzantine", "attack_per_round": 1, "defense_type": "krum"}
    plain = first_step(**values)
    assert plain.abs().max() < 0.2  # the attacker's are near 1
    torch.testing.assert_close(first_step(**values, **FEDOPT, server_lr=2), 2 * plain)


def test_a_scaling_attacker_cancels_the_servers_rate():
    values = {"attack_type": "badnets", "attack_scale": "auto", "client_num_per_round": 1}
    values |= {"attack_per_round": 1, "attack_epochs": 1}
    torch.testing.assert_close(first_step(**values, **FEDOPT, server_lr=0.25), first_step(**values))


@pytest.mark.parametrize("restart", [False, True])
def test_a_round_that_uses_no_upload_takes_no_step(restart):
    experiment, server = served(**FEDOPT, comm_round=3)
    first = server.weights
    play_round(experiment, server)
    wanted = first if restart else server.weights
    decision = Decision(weight=0.0) if restart else Decision(excluded=True)
    experiment.defense.aggregate = lambda round: Verdict(wanted, [decision] * len(round.uploads))
    play_round(experiment, server)
    assert flat(experiment, server.weights).equal(flat(experiment, wanted))

    del experiment.defense.aggregate  # with idle clients, only the momentum can move the model
    play_round(experiment, server, lambda uploads: [replace(u, weights=wanted) for u in uploads])
    assert torch.allclose(flat(experiment, server.weights), flat(experiment, wanted)) == restart


@pytest.mark.parametrize("formulas", ["paper", "pytorch"])
def test_the_servers_state_is_in_the_checkpoint(tmp_path, formulas):
    values = FEDOPT | {"server_optimizer": "adam", "server_formulas": formulas}
    whole = run(tiny_config(**values, comm_round=3))
    run(tiny_config(**values, comm_round=2, run_dir="parts"))
    run(tiny_config(**values, comm_round=3, run_dir="parts"), resume=True)
    assert results(tmp_path / "parts") == results(whole.path)
    assert whole.settings()["server_lr"] == 0.01


def test_fedprox_holds_clients_near_the_global_model_and_is_fedavg_at_zero():
    plain = first_step(epochs=3)
    assert first_step(epochs=3, federated_optimizer="fedprox", fedprox_mu=0).equal(plain)
    held = first_step(epochs=3, federated_optimizer="FedProx", fedprox_mu=20)
    assert held.norm() < 0.7 * plain.norm()


def test_keys_of_another_algorithm_get_a_notice_and_leave_the_identity_alone():
    def digest(**values):
        return Identity.of(tiny_config(**values), {}).digest()

    assert digest(server_lr=3, fedprox_mu=1) == digest()
    assert digest(**FEDOPT, server_lr=3) != digest(**FEDOPT) == digest(**FEDOPT, server_lr=1)
    assert tiny_config(server_lr=3).notices == ("FedAvg does not read server_lr",)
