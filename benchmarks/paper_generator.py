"""Can other generator settings make Algorithm 1 tell poisoned uploads from honest ones?

Every setting scores the same uploads, from a run whose global model is kept clean.
Usage: python benchmarks/paper_generator.py [key=value ...]
"""

import itertools
import sys

import numpy as np
from sklearn.metrics import roc_auc_score

from fedml_filterfl import Round, load_config
from fedml_filterfl.core import seeds
from fedml_filterfl.core.updates import Layout, snapshot, weighted_mean
from fedml_filterfl.defenses.filterfl.paper import FilterFLPaper
from fedml_filterfl.learning.task import load_task
from fedml_filterfl.rounds.client import Assignment
from fedml_filterfl.rounds.experiment import Experiment

ROUNDS, SCORED, ATTACKERS = 16, range(2, 17, 2), 2
GRID = [
    {"generator_rate": rate, "fresh_noise": fresh}
    for rate, fresh in itertools.product((1e-4, 5e-4, 3e-3, 2e-2), (True, False))
]


def main() -> None:
    config = load_config("mnist", ["attack_malicious_fraction=1", *sys.argv[1:]])
    experiment = Experiment.build(config, load_task(config.settings))
    worker, adversary, model = experiment.worker(), experiment.adversary, experiment.task.model
    assert adversary is not None
    defenses = [FilterFLPaper(FilterFLPaper.Settings(**s), experiment.defense.setup) for s in GRID]
    weights, scores = snapshot(model), []
    for number in range(1, ROUNDS + 1):
        clients = [(10 * number + slot) % len(experiment.task.clients) for slot in range(10)]
        coalitions = [adversary.state_dict()] * ATTACKERS + [None] * (10 - ATTACKERS)
        uploads = [
            worker.play(Assignment(number, client, {}, coalition), weights, adversary).weights
            for client, coalition in zip(clients, coalitions, strict=True)
        ]
        if number in SCORED:
            generator = seeds.generator(config.settings.random_seed, "defense", number)
            round = Round(number, weights, uploads, clients, [1] * 10, Layout.of(model), generator)
            scores.append([[d.score for d in each.aggregate(round).decisions] for each in defenses])
        weights = weighted_mean(uploads[ATTACKERS:], [1] * (10 - ATTACKERS))

    print(
        "| Rate | Fresh noise | AUC | FRR / FAR at ρ = 0.3 | at 0.5 | at 0.9 |\n"
        + "| --- " * 6
        + "|"
    )
    for settings, table in zip(GRID, np.array(scores).swapaxes(0, 1), strict=True):
        poisoned, honest = table[:, :ATTACKERS], table[:, ATTACKERS:]
        auc = roc_auc_score(np.tile(np.arange(10) < ATTACKERS, len(table)), table.ravel())
        rates = [
            f"{(honest > r).mean():.0%} / {(poisoned <= r).mean():.0%}" for r in (0.3, 0.5, 0.9)
        ]
        print("|", " | ".join([*map(str, settings.values()), f"{auc:.2f}", *rates]), "|")


if __name__ == "__main__":
    main()
