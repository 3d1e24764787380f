"""HDBSCAN as FLAME and DeepSight use it."""

import torch
from torch import Tensor


def cluster(distances: Tensor, smallest: int) -> Tensor:
    """Return each point's cluster, or −1 for noise. All points may form one cluster."""
    from hdbscan import HDBSCAN

    if len(distances) <= max(smallest, 2):  # too few to split; the library refuses one point
        return torch.zeros(len(distances), dtype=torch.long)
    model = HDBSCAN(
        min_cluster_size=smallest, min_samples=1, metric="precomputed", allow_single_cluster=True
    )
    return torch.from_numpy(model.fit_predict(distances.double().contiguous().numpy())).long()
