"""How far an update's inputs lie outside those of other updates.

A layer's update is a sum of outer products of errors and inputs. Honest clients differ in their
labels, and so in their errors, but a trigger is an input that nobody else has.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def novelty(moments: Tensor, references: Tensor, widths: Sequence[int], ridge: float) -> Tensor:
    """Return the log of the top generalised eigenvalue of each view, shaped (views, uploads).

    Each row of ``moments`` is compared with the same row of ``references``. The eigenvalues'
    8-norm stands in for the largest, as it takes only products of matrices.
    """
    sizes, logs = [width**2 for width in widths], []
    for width, own, others in zip(
        widths, moments.split(sizes, 1), references.split(sizes, 1), strict=True
    ):
        floor = ridge / width * torch.eye(width, device=own.device)
        own, others = own.unflatten(1, (width, width)), others.unflatten(1, (width, width))
        ratio = torch.linalg.solve(others + floor, own + floor)
        trace = ratio.diagonal(dim1=1, dim2=2).sum(1)
        fourth = torch.linalg.matrix_power(ratio / trace[:, None, None], 4)
        logs.append(trace.log() + (fourth * fourth.mT).sum((1, 2)).log() / 8)
    return torch.stack(logs)
