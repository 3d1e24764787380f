"""A plugin whose result depends on every kind of state, and which fails on request.

FAULT is ``where:round:what``, as in ``client:2:kill``.
"""

import os
import signal
import time
from pathlib import Path

import torch

from fedml_filterfl import Decision, Defense, Verdict, register_defense


def fault(where, round):
    place, _, what = os.environ.get("FAULT", "").rpartition(":")
    if place != f"{where}:{round}":
        return
    if what == "raise":
        raise KeyError("planted fault")
    if what == "hang":
        Path(os.environ["TMPDIR"], "hanging").touch()
        time.sleep(3600)
    os.kill(os.getpid(), getattr(signal, f"SIG{what.upper()}"))
    time.sleep(60)


@register_defense("remembering")
class Remembering(Defense):
    """Averages with server momentum. Clients drift by how often they have trained."""

    velocity = torch.zeros(())

    def state_dict(self):
        return {"velocity": self.velocity}

    def load_state_dict(self, state):
        self.velocity = state["velocity"]

    def train_client(self, local, train):
        fault("client", local.round)
        train(local)
        local.memory["turns"] = local.memory.get("turns", torch.zeros(())) + 1
        with torch.no_grad():
            next(local.model.parameters()).add_(0.01 * local.memory["turns"])

    def aggregate(self, round):
        fault("server", round.number)
        decisions = [Decision(float(norm)) for norm in round.updates.norm(dim=1)]
        self.velocity = 0.5 * self.velocity + round.updates.mean(0)
        vector = round.layout.flatten(round.previous) + self.velocity
        weights = round.average(decisions) | round.layout.unflatten(vector, round.previous)
        pictures = {f"Round {round.number}": (torch.zeros(1, *self.setup.shape), torch.zeros(1))}
        return Verdict(weights, decisions, pictures)
