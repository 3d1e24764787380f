"""FedAvg as a plain PyTorch loop with torchvision's transforms."""

import copy

import job

model, clock = job.network(), job.Clock()
for cohort in job.COHORTS:
    copies = [copy.deepcopy(model) for _ in cohort]
    sizes = [job.train(local, client) for local, client in zip(copies, cohort, strict=True)]
    states = [local.state_dict() for local in copies]
    model.load_state_dict(
        {
            name: sum(n * state[name] for n, state in zip(sizes, states, strict=True)) / sum(sizes)
            for name in states[0]
        }
    )
    clock.round_ended(lambda: job.accuracy(model))
