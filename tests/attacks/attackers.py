"""Ways to build an attack and to play its turns on the tiny task."""

from functools import cache

import torch

from fedml_filterfl.attacks.base import Goal
from fedml_filterfl.core.registry import ATTACKS
from fedml_filterfl.core.updates import Layout, snapshot, weighted_mean
from fedml_filterfl.rounds.client import Assignment
from tests.support import tiny_experiment

ATTACKERS = (3, 8, 11, 12, 16)


def part(name, shape=(3, 28, 28), targets=(1,), slot=0, rate=0.3, seed=0, **settings):
    generator = torch.Generator().manual_seed(seed + slot)
    goal = Goal(targets, slot, rate, ATTACKERS, shape, 10, torch.device("cpu"), generator)
    return ATTACKS[name](ATTACKS[name].Settings(**settings), goal)


def noise(count=4, shape=(3, 28, 28), seed=0):
    """Pixels strictly between black and white, so that any stamp shows."""
    return 0.1 + 0.8 * torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))


def changed(before, after):
    """The (row, column) positions that differ in any image."""
    return set(map(tuple, (before != after).any(0).any(0).nonzero().tolist()))


@cache
def trained():
    """Weights that classify the tiny task. Do not change them."""
    experiment = tiny_experiment(client_num_in_total=1, client_num_per_round=1, epochs=8)
    return experiment.worker().play(Assignment(1, 0), snapshot(experiment.task.model), None).weights


def attack(name, **values):
    return tiny_experiment(**{"attack_type": name, "partition_method": "homo"} | values)


def begin(experiment, client=None, round=1):
    """An attacker's local round with the honest recipe, from the trained model."""
    client = experiment.adversary.malicious[0] if client is None else client
    return experiment.worker().begin(Assignment(round, client), trained())


def open_round(experiment, round, weights, sampled):
    adversary, planner = experiment.adversary, experiment.worker()
    clients = adversary.enlist(round, sampled)
    attackers = [client for client in clients if adversary.poisons(round, client)]
    adversary.prepare(
        round, attackers, lambda c: planner.begin(Assignment(round, c), weights, "plan")
    )
    return clients, attackers


def upload(name, **values):
    """The first attacker's upload in round 1 of six clients, from the trained model."""
    experiment = attack(name, **values)
    adversary = experiment.adversary
    honest = [c for c in range(10) if c not in adversary.malicious][:5]
    _, [client] = open_round(experiment, 1, trained(), [adversary.malicious[0], *honest])
    assignment = Assignment(1, client, {}, adversary.state_dict())
    return experiment.worker().play(assignment, trained(), adversary).weights


def play(experiment, rounds, weights=None, memories=None, remote=None):
    """Average all ten clients' uploads in each round. ``remote`` plays them, if it is given."""
    weights, memories = weights or trained(), {} if memories is None else memories
    remote = remote or experiment
    worker = remote.worker()
    for round in rounds:
        clients, attackers = open_round(experiment, round, weights, range(10))
        states = dict.fromkeys(attackers, experiment.adversary.state_dict())
        turns = [Assignment(round, c, memories.get(c, {}), states.get(c)) for c in clients]
        uploads = [worker.play(local, weights, remote.adversary) for local in turns]
        memories |= {u.client: u.memory for u in uploads}
        weights = weighted_mean([u.weights for u in uploads], [1] * len(uploads))
    return weights


def figures(experiment, weights):
    model = experiment.worker().model
    model.load_state_dict(weights)
    return experiment.adversary.evaluate(model)


@cache
def _layout():
    return Layout.of(tiny_experiment().task.model)


def update(weights):
    return _layout().flatten(weights) - _layout().flatten(trained())


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
