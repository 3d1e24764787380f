"""The recent uploads that FilterFL compares a round with."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class History:
    """Each field has a row for each upload, oldest first, on the CPU."""

    rounds: Tensor
    clients: Tensor
    multiples: Tensor
    """Its push on a common trigger, as a multiple of the floor; 0 where there was none."""
    moments: Tensor
    """This and the rest are those of its ``Sketch``."""
    directions: Tensor
    unlearning: Tensor
    lengths: Tensor

    def __len__(self) -> int:
        return len(self.rounds)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(*(field[rows] for field in vars(self).values()))

    def after(self, earlier: Self | None, size: int) -> Self:
        """Return these uploads, after as many ``earlier`` ones as make ``size`` in all."""
        if earlier is None or len(self) >= size:
            return self
        pairs = zip(vars(earlier[len(self) - size :]).values(), vars(self).values(), strict=True)
        return type(self)(*map(torch.cat, pairs))
