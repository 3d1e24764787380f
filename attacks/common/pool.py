"""Several clients' data as one client's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fedml_filterfl.data.base import Batch, ClientData


def join(batches: Sequence[Batch]) -> Batch:
    """Make one batch of several."""
    return torch.cat([batch[0] for batch in batches]), torch.cat([batch[1] for batch in batches])


@dataclass(frozen=True)
class Pool:
    """An epoch is ``count`` images, drawn anew from all the members' images."""

    members: Sequence[ClientData]
    count: int

    def __len__(self) -> int:
        return self.count

    def batches(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        """Yield one shuffled, augmented epoch."""
        owners = torch.repeat_interleave(torch.tensor([len(member) for member in self.members]))
        drawn = owners[torch.randperm(len(owners), generator=generator)[: self.count]]
        shares = zip(self.members, drawn.bincount().tolist(), strict=False)
        images, labels = join([next(data.batches(n, generator)) for data, n in shares if n])
        for rows in torch.randperm(len(labels), generator=generator).to(labels.device).split(size):
            yield images[rows], labels[rows]

    def tensors(self) -> Batch:
        """Return a copy of all the members' images and labels."""
        return join([member.tensors() for member in self.members])
