"""Sharing a training set among clients. Each image goes to exactly one; none is left empty."""

from collections import Counter, defaultdict

import numpy as np
import torch
from torch import Tensor

from fedml_filterfl.core.errors import InputError

MIN_SAMPLES = 10


def partition(
    labels: Tensor, clients: int, alpha: float | None, seed: int, *, same_class: bool = True
) -> list[Tensor]:
    """Return each client's rows: equal random shares, or Dirichlet(``alpha``) shares of each class.

    A client that the draw leaves under ``MIN_SAMPLES`` images, or under the mean share if that is
    smaller, is topped up from the largest clients. Only ``same_class`` keeps the skew in that.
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
            parts = rng.dirichlet(np.full(clients, alpha))
            if not np.isclose(parts.sum(), 1):
                raise InputError(f"partition_alpha ({alpha:g}) is too extreme to draw from")
            cuts = np.rint(parts.cumsum()[:-1] * len(rows))
            owner[rows] = np.searchsorted(cuts, np.arange(len(rows)), side="right")
    sizes = np.bincount(owner, minlength=clients)
    order = rng.permutation(len(owner))
    by_owner = order[np.argsort(owner[order], kind="stable")]
    shares = [rows.tolist() for rows in np.split(by_owner, sizes.cumsum()[:-1])]
    minimum = min(MIN_SAMPLES, len(classes) // clients)
    if sizes.min() < minimum and same_class:
        _top_up_by_class(shares, classes, minimum)
    elif sizes.min() < minimum:
        _top_up(shares, sizes, minimum)
    return [torch.tensor(sorted(rows)) for rows in shares]


def _top_up_by_class(shares: list[list[int]], classes: np.ndarray, minimum: int) -> None:
    """Give each client the class that it has most of, or else the one most to spare."""
    spare: dict[int, list[int]] = defaultdict(list)  # the largest clients' rows come last
    for _, row in sorted(pair for rows in shares for pair in enumerate(rows[minimum:])):
        spare[classes[row]].append(row)
    given: dict[int, int] = {}
    for client, rows in enumerate(shares):
        own, lacking = Counter(classes[rows[:minimum]]), minimum - len(rows)
        for _ in range(lacking):
            label = next((c for c, _ in own.most_common() if spare[c]), None)
            label = max(spare, key=lambda c: len(spare[c])) if label is None else label
            own[label] += 1
            given[spare[label].pop()] = client
    for rows in shares:
        rows[minimum:] = [row for row in rows[minimum:] if row not in given]
    for row, client in given.items():
        shares[client].append(row)


def _top_up(shares: list[list[int]], sizes: np.ndarray, minimum: int) -> None:
    for client in np.flatnonzero(sizes < minimum):
        while sizes[client] < minimum:
            donor = sizes.argmax()
            shares[client].append(shares[donor].pop())
            sizes[client] += 1
            sizes[donor] -= 1
