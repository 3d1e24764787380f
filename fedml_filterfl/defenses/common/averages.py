"""Robust means that several defenses end in."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.defenses.base import Decision, Round, Verdict
from fedml_filterfl.defenses.common.geometry import by_coordinate, ratio


def clipped_mean(round: Round, factors: Tensor) -> Verdict:
    """Average the updates, each times its factor. An upload's score is its update's norm."""
    decisions = [Decision(norm) for norm in round.geometry.norms.tolist()]
    return Verdict(round.combine(round.portions() * factors, round.portions()), decisions)


def random_groups(round: Round, count: int) -> tuple[Tensor, Tensor]:
    """Return a matrix that turns uploads into ``count`` group means, and each group's weight."""
    order = torch.randperm(len(round.uploads), generator=round.generator)
    members = F.one_hot(order % count).T * round.portions()
    return ratio(members, members.sum(1, keepdim=True)), members.sum(1)


@cache
def _sorting_network(count: int) -> list[tuple[int, int]]:
    """Return the comparisons of Batcher's odd-even merge sort."""
    powers = [1 << bit for bit in range((count - 1).bit_length())]
    return [
        (low, low + gap)
        for run in powers
        for gap in reversed(powers[: run.bit_length()])
        for start in range(gap % run, count - gap, 2 * gap)
        for low in range(start, min(start + gap, count - gap))
        if low // (2 * run) == (low + gap) // (2 * run)
    ]


def trimmed_mean(block: Tensor, trim: int) -> Tensor:
    """Return each column's mean without its ``trim`` lowest and highest. Overwrites ``block``."""
    if block.is_cuda:
        block = block.sort(0).values
    else:  # whole rows compare in vector instructions, where ``sort`` takes a column at a time
        rows, spare = list(block), torch.empty_like(block[0])
        for low, high in _sorting_network(len(rows)):
            torch.minimum(rows[low], rows[high], out=spare)
            torch.maximum(rows[low], rows[high], out=rows[high])
            rows[low], spare = spare, rows[low]
        block = torch.stack(rows)
    middle = block[trim : len(block) - trim]
    return middle.mean(0, dtype=torch.float64).to(block.dtype)


def trim_uploads(round: Round, trim: int) -> Verdict:
    """Take the trimmed mean of each coordinate, or where that leaves nothing the median."""
    trim = min(trim, (len(round.uploads) - 1) // 2)
    names = round.layout.parameters + round.layout.buffers
    weights = by_coordinate(round.discounted(), names, lambda block: trimmed_mean(block, trim))
    return Verdict(round.previous | weights, [Decision()] * len(round.uploads))
