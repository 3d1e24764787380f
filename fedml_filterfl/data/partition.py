"""Sharing a training set among clients. Each image goes to exactly one; none is left empty."""

import numpy as np
import torch
from torch import Tensor

from fedml_filterfl.errors import InputError

MIN_SAMPLES = 10


def partition(labels: Tensor, clients: int, alpha: float | None, seed: int) -> list[Tensor]:
    """Return each client's rows: equal random shares, or Dirichlet(``alpha``) shares of each class.

    A client that the draw leaves under ``MIN_SAMPLES`` images, or under the mean share if that is
    smaller, is topped up from the largest clients.
    """
    if clients > len(labels):
        raise InputError(
            f"client_num_in_total ({clients}) is more than the {len(labels)} training images"
        )
    rng = np.random.default_rng(seed)
    classes = labels.cpu().numpy()
    owner = np.empty(len(classes), dtype=np.int64)
    if alpha is None:
        owner[rng.permutation(len(classes))] = np.arange(len(classes)) % clients
    else:
        for label in np.unique(classes):
            rows = rng.permutation(np.flatnonzero(classes == label))
            cuts = np.rint(rng.dirichlet(np.full(clients, alpha)).cumsum()[:-1] * len(rows))
            owner[rows] = np.searchsorted(cuts, np.arange(len(rows)), side="right")
    sizes = np.bincount(owner, minlength=clients)
    order = rng.permutation(len(owner))
    by_owner = order[np.argsort(owner[order], kind="stable")]
    shares = [rows.tolist() for rows in np.split(by_owner, sizes.cumsum()[:-1])]
    minimum = min(MIN_SAMPLES, len(classes) // clients)
    for client in np.flatnonzero(sizes < minimum):
        while sizes[client] < minimum:
            donor = sizes.argmax()
            shares[client].append(shares[donor].pop())
            sizes[client] += 1
            sizes[donor] -= 1
    return [torch.tensor(sorted(rows)) for rows in shares]
