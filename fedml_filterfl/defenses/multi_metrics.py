"""Multi-Metrics (Huang et al., 2023, "Multi-metrics Adaptively Identifies Backdoors").

This follows the official code, which compares whole models pairwise and does not centre the
features. A pseudo-inverse stands in for the inverse, and the average follows ``client_weighting``
where that code always weights by sample count.
"""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Defense, Round, Verdict, decide
from fedml_filterfl.defenses.common.geometry import blocks, cosine_distances, lowest, ratio


def features(round: Round) -> Tensor:
    """Return each upload's summed squared cosine, Manhattan and length differences to the rest."""
    gram, count = round.geometry.model_gram, len(round.uploads)
    pairs = torch.zeros(count * (count - 1) // 2, dtype=torch.float64, device=round.device)
    for name in round.layout.parameters:
        for block in blocks(round.uploads, name):
            pairs += F.pdist(block.double(), p=1)
    manhattan = torch.zeros_like(gram)
    manhattan[torch.ones_like(gram, dtype=torch.bool).triu(1)] = pairs.cpu()
    lengths = gram.diagonal().clamp(min=0).sqrt()
    parts = cosine_distances(gram).square(), manhattan + manhattan.T, lengths[:, None] - lengths
    return torch.stack(parts, 2).abs().sum(1)


def whitened_lengths(rows: Tensor) -> Tensor:
    """Return xᵀ Σ⁻¹ x for each row x, where Σ is the rows' covariance."""
    if len(rows) < 2:
        return rows.new_zeros(len(rows))
    rows = ratio(rows, rows.std(0))  # changes no score, but the columns differ by many magnitudes
    return (rows @ torch.linalg.pinv(rows.T.cov(), hermitian=True) * rows).sum(1)


@register_defense("multi_metrics")
class MultiMetrics(Defense):
    """Keeps the uploads that differ least from the others in angle, Manhattan distance and norm."""

    class Settings(Options):
        keep: float = Field(0.3, gt=0, le=1)
        """Share of a round's uploads to keep, rounded down, but at least one upload."""

    settings: Settings
    role = "filters"

    def aggregate(self, round: Round) -> Verdict:
        """Average the uploads with the lowest scores."""
        scores = whitened_lengths(features(round))
        count = max(1, int(self.settings.keep * len(scores) + 1e-9))
        decisions = decide(scores, lowest(scores, count), "others differ less from the rest")
        return Verdict(round.average(decisions), decisions)
