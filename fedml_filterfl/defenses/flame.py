"""FLAME (Nguyen et al., 2022, "FLAME: Taming Backdoors in Federated Learning").

There is no official code. The noise has standard deviation λS, as the paper's N(0, σ²) says;
public implementations pass (λS)², which nearly removes it. BatchNorm statistics are averaged over
the accepted uploads and get no noise. Sample counts are ignored.
"""

from typing import Annotated, Literal

import torch
from pydantic import NonNegativeFloat

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Defense, Round, Verdict, decide
from fedml_filterfl.defenses.common.clustering import cluster
from fedml_filterfl.defenses.common.geometry import add_noise, clipping, cosine_distances, median
from fedml_filterfl.settings.types import AnyCase


@register_defense("flame")
class FLAME(Defense):
    """Keeps the majority cluster by cosine distance, clips to the median norm, and adds noise."""

    class Settings(Options):
        noise: NonNegativeFloat = 0.001
        """λ: the noise's standard deviation, in units of the median update norm."""
        compare: Annotated[Literal["models", "updates"], AnyCase] = "models"
        """Take cosines of whole `models`, as the paper does, or of `updates`."""

    settings: Settings

    def aggregate(self, round: Round) -> Verdict:
        """Filter, clip and add noise. The score is the median cosine distance to all uploads."""
        geometry = round.geometry
        whole = self.settings.compare == "models"
        distances = cosine_distances(geometry.model_gram if whole else geometry.gram)
        accepted = cluster(distances, len(distances) // 2 + 1) >= 0
        if not accepted.any():
            accepted = torch.ones_like(accepted)
        decisions = decide(distances.quantile(0.5, dim=1), accepted, "outside the majority cluster")

        bound = median(geometry.norms)  # of all uploads, the rejected ones included
        portions = accepted.double() / accepted.sum()
        weights = round.combine(portions * clipping(geometry.norms, bound), portions)
        verdict, deviation = Verdict(weights, decisions), self.settings.noise * float(bound)
        noisy = add_noise(weights, round.layout.parameters, deviation, round.generator)
        return Verdict(noisy, verdict.decisions)
