"""FedML's `anomaly_detection`: a check across rounds, and then `3sigma` on whom it suspects.

FedML compares an upload with the last one in the same position, which is another client's whenever
clients are sampled. Here it is compared with the same client's.
"""

import torch
from pydantic import Field
from torch import Tensor

from fedml_filterfl.adapter.three_sigma import ThreeSigma
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Round, Verdict


@register_defense("anomaly_detection")
class AnomalyDetection(ThreeSigma):
    """`3sigma`, for uploads whose output layer has turned from their last or the global one."""

    class Settings(Options):
        bound: float = Field(0.5, ge=-1, le=1)
        """A lower cosine with either is suspect. FedML's `cosine_similarity_bound`."""

    settings: Settings

    def aggregate(self, round: Round) -> Verdict:
        """Judge the round. If anyone is suspect, remember the accepted layers, as FedML does."""
        layers, suspects = self._layers(round), self._suspects(round)
        verdict = self._judge(round, suspects)
        for client, layer, decision in zip(round.clients, layers, verdict.decisions, strict=True):
            if suspects.any() and not decision.excluded:
                self._state[f"client/{client}"] = layer.clone()
        return verdict

    def _suspects(self, round: Round) -> Tensor:
        """Return a mask. Until `3sigma` has run once, it holds everyone."""
        layers = self._layers(round).double()
        if "mean" not in self._state:
            return torch.ones(len(layers), dtype=torch.bool)
        start = round.previous[self._layer].flatten().float().cpu()
        last = torch.stack([self._state.get(f"client/{client}", start) for client in round.clients])
        cosines = [torch.cosine_similarity(layers, other.double()) for other in (last, start[None])]
        return torch.minimum(*cosines) < self.settings.bound
