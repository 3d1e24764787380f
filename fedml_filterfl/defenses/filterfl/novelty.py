"""How far an update's inputs lie outside those of other updates.

A layer's update is a sum of outer products of errors and inputs. Honest clients differ in their
labels, and so in their errors, but a trigger is an input that nobody else has.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def novelty(
    moments: Tensor, references: Tensor, witnesses: Tensor, widths: Sequence[int], ridge: float
) -> Tensor:
    """Return the log of an update's energy over its references', shaped (2, views, uploads).

    The first is along the input on which it exceeds them most: the top generalised eigenvalue.
    The second is along the input on which its witnesses do, which chance cannot raise. Each row of
    ``moments`` goes with the same row of the others. Powers of matrices stand in for eigenvectors.
    """
    sizes, logs = [width**2 for width in widths], []
    parts = (rows.split(sizes, 1) for rows in (moments, references, witnesses))
    for width, *view in zip(widths, *parts, strict=True):
        floor = ridge / width * torch.eye(width, device=moments.device)
        own, usual, similar = (rows.unflatten(1, (width, width)) + floor for rows in view)
        inverse = torch.linalg.inv(usual)
        ratio = inverse @ own
        top, witnessed = _peak(ratio), _peak(inverse @ similar)
        logs.append(torch.stack([(peak * ratio.mT).sum((1, 2)) for peak in (top, witnessed)]).log())
    return torch.stack(logs, 1)


def _peak(ratios: Tensor) -> Tensor:
    """Return matrices of unit trace in which the top eigenvectors outweigh the others."""
    return _unit_trace(torch.linalg.matrix_power(_unit_trace(ratios), 4))


def _unit_trace(matrices: Tensor) -> Tensor:
    return matrices / matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
