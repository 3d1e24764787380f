"""Trigger inversion as in Neural Cleanse (Wang et al., 2019), for several triggers at once.

A trigger is one tensor: a mask channel, then the pattern's channels, all in [0, 1].
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.models.base import Network

PATIENCE, COST_FACTOR = 10, 1.5


def stamp(images: Tensor, triggers: Tensor) -> Tensor:
    """Blend one trigger, or one for each image, into the images."""
    return images.lerp(triggers[..., 1:, :, :], triggers[..., :1, :, :])


def mask_sizes(triggers: Tensor) -> Tensor:
    """Return the masks' L1 norms, in pixels."""
    return triggers[:, 0].sum((1, 2))


@torch.enable_grad()
def invert(
    network: Network,
    images: Tensor,
    owners: Tensor,
    targets: Tensor,
    starts: Tensor,
    *,
    steps: int,
    cost: float,
    success: float,
) -> Tensor:
    """Return, for each target, the smallest trigger found that flips its images; or zeros.

    Args:
        network: the frozen model.
        images: what the triggers are tried on.
        owners: for each image, the index of its trigger.
        targets: for each trigger, the class that it should cause.
        starts: the triggers to start from.
        steps: Adam steps.
        cost: first weight of a mask's size. It rises while a trigger works and falls otherwise.
        success: the share of its images that a trigger must flip.
    """
    raw = (2 * starts.clamp(0.01, 0.99) - 1).atanh().requires_grad_()  # away from tanh's flat ends
    optimizer = torch.optim.Adam([raw], 0.1, (0.5, 0.9), fused=True)
    members = F.one_hot(owners, len(targets)).T.float()
    counts, labels = members.sum(1), targets[owners]
    weights = 1 / counts[owners]
    best, smallest = torch.zeros_like(starts), torch.full_like(counts, math.inf)
    costs, streaks = torch.full_like(counts, cost), torch.zeros_like(counts)
    for _ in range(steps):
        triggers = raw.tanh() / 2 + 0.5
        logits = network(stamp(images, triggers.index_select(0, owners)))
        sizes = mask_sizes(triggers)
        loss = F.cross_entropy(logits, labels, reduction="none") @ weights + costs @ sizes
        [raw.grad] = torch.autograd.grad(loss, raw)
        optimizer.step()
        with torch.no_grad():
            works = members @ (logits.argmax(1) == labels).float() >= success * counts - 1e-4
            better = works & (sizes < smallest)
            best = triggers.where(better[:, None, None, None], best)
            smallest = sizes.where(better, smallest)
            streaks = torch.where(works, streaks.clamp(min=0) + 1, streaks.clamp(max=0) - 1)
            due = streaks.abs() >= PATIENCE
            costs = torch.where(
                due, costs * torch.where(works, COST_FACTOR, COST_FACTOR**-1.5), costs
            )
            streaks = streaks.masked_fill(due, 0)
    return best
