"""CPU seconds of each attack, each defense, loading, a checkpoint and the report, on one thread.

    python benchmarks/parts.py PRESET [key=value ...] [--skip NAME]...

An attack is one attacker's search and local round. A defense is its work in the second round, on
the server and on the clients. The costly defenses have the budgets of the ``defenses_mnist`` study.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch

from fedml_filterfl import InputError, load_config
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.core.updates import Layout, snapshot, weighted_mean
from fedml_filterfl.defenses.base import Defense, Round
from fedml_filterfl.learning.task import load_task
from fedml_filterfl.rounds.client import Assignment, Upload
from fedml_filterfl.rounds.experiment import Experiment
from fedml_filterfl.runs.checkpoint import Checkpoint, Checkpoints
from fedml_filterfl.settings.files import read_yaml
from fedml_filterfl.studies.study import study_presets


def timed(title: str, work: Callable[[], object], less: float = 0) -> float:
    """Print a row of the table, and return its seconds."""
    started = time.process_time()
    work()
    seconds = time.process_time() - started - less
    print(f"| {title} | {seconds:.2f} |", flush=True)
    return seconds


def attack(experiment: Experiment, weights: dict) -> None:
    """Play the attacker with the median amount of data."""
    adversary, worker, clients = experiment.adversary, experiment.worker(), experiment.task.clients
    client = sorted(adversary.malicious, key=lambda c: len(clients[c]))[
        len(adversary.malicious) // 2
    ]
    adversary.enlist(1, [client])
    adversary.prepare(1, [client], lambda c: worker.begin(Assignment(1, c), weights))
    worker.play(Assignment(1, client, {}, adversary.state_dict()), weights, adversary)


def defend(experiment: Experiment, round: Round) -> None:
    """Do the defense's share of a round."""
    defense = experiment.defense
    defense.before_broadcast(round.previous, round.number, round.generator)
    if type(defense).train_client is not Defense.train_client:
        for client in round.clients:
            experiment.worker().play(Assignment(round.number, client), round.previous, None)
    defense.aggregate(round)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("preset")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--skip", action="append", default=["ideal"])
    options = parser.parse_args()
    torch.set_num_threads(1)

    def config(**values):
        plain = {"attack_type": "none", "defense_type": "none", "attack_floor": False} | values
        return load_config(
            options.preset, [*options.overrides, *(f"{k}={v}" for k, v in plain.items())]
        )

    print("| Part | CPU seconds |\n|---|--:|")
    task = load_task(config().settings)
    timed("loading the data and the model", lambda: load_task(config().settings))
    worker, clients, uploads = Experiment.build(config(), task).worker(), range(10), []

    def train(weights: dict) -> None:
        uploads[:] = [worker.play(Assignment(1, c), weights, None).weights for c in clients]

    train(snapshot(task.model))
    previous = weighted_mean(uploads, [1] * 10)
    honest = timed("10 honest local rounds", partial(train, previous))
    with (
        tempfile.TemporaryDirectory() as scratch,
        Experiment.build(config(run_dir=scratch, comm_round=1), task).serve() as (server, folder),
    ):
        server.open_round()
        server.aggregate([Upload(0, previous, 1)])
        timed("a test", partial(server.close_round, previous))
        timed("a checkpoint", partial(Checkpoints(folder, "").save, Checkpoint(previous, {})))
        timed("the final model and the report", server.finish)
        server.finish = lambda: None

    for name in sorted(ATTACKS.entries().keys() - set(options.skip)):
        timed(
            f"attack `{name}`",
            partial(attack, Experiment.build(config(attack_type=name), task), previous),
        )
    cases = read_yaml(study_presets()["defenses_mnist"])["grid"]["defense_type"]
    budgets = {case["defense_type"]: case for case in cases if isinstance(case, dict)}
    for name in sorted(DEFENSES.entries().keys() - set(options.skip)):
        try:
            experiment = Experiment.build(config(**budgets.get(name, {"defense_type": name})), task)
        except InputError as error:
            print(f"| defense `{name}` | {error} |")
            continue
        round = Round(
            2, previous, uploads, clients, [1] * 10, Layout.of(task.model), torch.Generator()
        )
        timed(f"defense `{name}`", partial(defend, experiment, round), honest * (name == "flip"))


if __name__ == "__main__":
    main()
