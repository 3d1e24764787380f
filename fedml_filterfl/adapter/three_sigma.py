"""FedML's own `3sigma`, which runs through ``stock_defenses.py``.

Despite its name it cuts at half a standard deviation above the mean distance. It cannot take
fewer than three uploads, so those are all kept.
"""

import torch
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import State
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict, decide


@register_defense("3sigma")
class ThreeSigma(Defense):
    """FedML's class: drops uploads whose output layer is far from the last round's average."""

    role = "filters"

    def __init__(self, settings: Options, setup: Setup) -> None:
        super().__init__(settings, setup)
        self._layer, _ = setup.output_layer()
        self._state: State = {}

    def state_dict(self) -> State:
        """Return the mean of the output layers last accepted."""
        return dict(self._state)

    def load_state_dict(self, state: State) -> None:
        """Restore that mean."""
        self._state = {name: tensor.cpu() for name, tensor in state.items()}

    def aggregate(self, round: Round) -> Verdict:
        """Average what FedML's class keeps. The score is the distance that it measures."""
        return self._judge(round, torch.ones(len(round.uploads), dtype=torch.bool))

    def _layers(self, round: Round) -> Tensor:
        return torch.stack([u[self._layer].flatten() for u in round.uploads]).float().cpu()

    def _judge(self, round: Round, suspects: Tensor) -> Verdict:
        """Exclude none but ``suspects`` (a mask). Without any, the mean stays as it is."""
        from fedml_filterfl.adapter.stock_defenses import three_sigma

        decisions = [Decision()] * len(round.uploads)
        if len(round.uploads) >= 3:
            layers, mean = self._layers(round), self._state.get("mean")
            distances, accepted, mean = three_sigma(layers, mean, suspects)
            if suspects.any():
                self._state["mean"] = mean
            decisions = decide(distances, accepted, "its output layer is far from the others")
        return Verdict(round.average(decisions), decisions)
