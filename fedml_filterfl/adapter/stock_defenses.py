"""Running those of FedML's own defenses that we do not replace."""

from argparse import Namespace

import torch
from fedml.core.security.defense.three_sigma_defense import ThreeSigmaDefense
from torch import Tensor

LARGEST_WEIGHT = 1e12
"""FedML's float32 distances overflow on larger weights, and it then keeps every upload."""


def three_sigma(
    layers: Tensor, mean: Tensor | None, suspects: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run one round of `3sigma` on three or more flat output layers, of which ``suspects`` may go.

    Returns:
        Each layer's distance from ``mean``, a mask of those kept, and the next round's mean.
    """
    stock = ThreeSigmaDefense(Namespace(training_type="simulation", backend="sp", using_gpu=False))
    stock.potential_malicious_client_idxs = suspects.nonzero().flatten().tolist()
    rows = list(layers.clamp(-LARGEST_WEIGHT, LARGEST_WEIGHT))
    stock.average = stock.compute_avg_with_krum(rows) if mean is None else mean
    distances = torch.stack(stock.compute_l2_scores(rows))
    accepted = torch.ones(len(rows), dtype=torch.bool)
    if torch.allclose(distances, distances[0], atol=0):  # FedML's rounding could drop them all
        return distances, accepted, stock.compute_an_average_feature(rows)
    # It reads the last entry but one of each model.
    stock.defend_before_aggregation([(1, {"weight": row, "bias": None}) for row in rows])
    accepted[stock.get_malicious_client_idxs()] = False
    return distances, accepted, stock.average
