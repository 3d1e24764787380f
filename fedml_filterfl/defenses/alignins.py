"""AlignIns (Xu, Zhang and Hu, 2025), after the official code in JiiahaoXU/AlignIns.

The official code includes BatchNorm statistics in its vectors and always weights by sample count;
here they stay out, and the average follows ``client_weighting``. Two uploads are both kept, as
each would lie exactly one deviation from their median.
"""

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Defense, Round, Verdict, decide
from fedml_filterfl.defenses.common.geometry import ROUNDING, by_coordinate, clipping, median, ratio


def sign_agreement(round: Round, share: float) -> Tensor:
    """Return MPSA: how many of an update's largest coordinates have the majority's sign."""
    layout = round.layout
    votes = by_coordinate(
        [round.previous, *round.uploads],
        layout.parameters,
        lambda block: block[1:].sub_(block[0]).sign_().sum(0).sign_(),
    )
    majority, start = layout.flatten(votes), layout.flatten(round.previous)
    rank = len(start) + 1 - max(1, int(share * len(start)))
    agreements = []
    for upload in round.uploads:
        update = layout.flatten(upload).sub_(start)
        agrees, sizes = update.sign() == majority, update.abs_()
        large = sizes >= _kth_smallest(sizes, rank)
        agreements.append((agrees & large).count_nonzero().double() / large.count_nonzero())
    return torch.stack(agreements).cpu()


def _kth_smallest(values: Tensor, rank: int) -> Tensor | float:
    if values.is_cuda:
        return values.sort().values[rank - 1]
    return float(np.partition(values.numpy(), rank - 1)[rank - 1])  # faster than kthvalue


def median_z_scores(values: Tensor) -> Tensor:
    """Return each value's distance from the median, in population standard deviations."""
    deviation = values.std(correction=0)
    if len(values) < 3 or deviation < ROUNDING:
        return torch.zeros_like(values)
    return (values - median(values)).abs() / deviation


@register_defense("alignins")
class AlignIns(Defense):
    """Drops updates that are unusually aligned with the model, or with the majority's signs."""

    class Settings(Options):
        radius: PositiveFloat = 1.0
        """Keep an upload whose two measures both lie under so many deviations from the median."""
        top: float = Field(0.3, gt=0, le=1)
        """Share of an update's coordinates, the largest, whose signs are inspected."""

    settings: Settings

    def aggregate(self, round: Round) -> Verdict:
        """Filter, and clip to the median norm of those kept. The score is the larger z-score."""
        geometry, norms = round.geometry, round.geometry.norms
        direction = ratio(geometry.along, norms * geometry.origin.sqrt())
        signs = sign_agreement(round, self.settings.top)
        scores = median_z_scores(direction).maximum(median_z_scores(signs))
        accepted = scores < self.settings.radius
        decisions = decide(scores, accepted, "unusual alignment")
        if not accepted.any():
            return Verdict(round.average(decisions), decisions)
        portions = round.portions(accepted)
        factors = portions * clipping(norms, median(norms[accepted]))
        return Verdict(round.combine(factors, portions), decisions)
