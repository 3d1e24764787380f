"""FedOpt: the server's step from the global model G, given the defended aggregate G + Δ.

The rules are FedAvgM (Hsu et al., 2019), and FedAdagrad, FedAdam and FedYogi (Reddi et al., 2021,
"Adaptive Federated Optimization"). They move only the parameters that train; BatchNorm statistics
take the aggregate's values.
"""

import torch
from torch import Tensor

from fedml_filterfl.core.updates import Layout, State, Weights
from fedml_filterfl.settings import Settings

PAPER_BETA2, PYTORCH_BETA2 = 0.99, 0.999


class ServerOptimizer:
    """Under FedAvg and FedProx it adopts the aggregate, and has no state."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        self._settings, self._layout = settings, layout
        self._state: State = {}

    def step(self, previous: Weights, aggregate: Weights) -> Weights:
        """Return the new global model."""
        if self._settings.federated_optimizer != "FedOpt":
            return aggregate
        layout, start = self._layout, self._layout.flatten(previous)
        self._state = {name: tensor.to(start.device) for name, tensor in self._state.items()}
        direction = self._direction(layout.flatten(aggregate) - start)
        rate = self._settings.resolved_server_lr()
        moved = layout.unflatten(start.add_(direction, alpha=rate), previous)
        # Each keeps its memory layout, which decides how a later sum is rounded.
        moved = {name: torch.empty_like(previous[name]).copy_(t) for name, t in moved.items()}
        return layout.conform(aggregate | moved, previous)

    def state_dict(self) -> State:
        """Return the moments and the number of steps taken."""
        return dict(self._state)

    def load_state_dict(self, state: State) -> None:
        """Restore them. An empty state starts afresh."""
        self._state = dict(state)

    def _direction(self, delta: Tensor) -> Tensor:
        settings, state = self._settings, self._state
        rule, beta1 = settings.server_optimizer, settings.server_momentum
        if rule == "sgd":
            state["first"] = delta + beta1 * state.get("first", 0)
            return state["first"]
        tau, square = settings.server_tau, delta.square()
        pytorch = settings.server_formulas == "pytorch"
        beta2 = PYTORCH_BETA2 if pytorch else PAPER_BETA2
        second = state.get("second", 0 if pytorch else tau**2)
        if rule == "adagrad":
            state["second"] = square + second
            return delta / (state["second"].sqrt() + tau)
        state["first"] = (1 - beta1) * delta + beta1 * state.get("first", 0)
        change = square - second
        change = change if rule == "adam" else square * change.sign()
        state["second"] = (1 - beta2) * change + second
        if not pytorch:
            return state["first"] / (state["second"].sqrt() + tau)
        state["steps"] = torch.tensor(steps := int(state.get("steps", 0)) + 1)
        first, second = state["first"] / (1 - beta1**steps), state["second"] / (1 - beta2**steps)
        return first / (second.sqrt() + tau)
