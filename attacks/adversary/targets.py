"""Several targets at once: each has its own trigger, and every attacker serves them all."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from fedml_filterfl.attacks.base import Poison, Trigger
from fedml_filterfl.attacks.common.pool import join
from fedml_filterfl.core.updates import State, nest_all, unnest
from fedml_filterfl.data.base import Batch, ClientData
from fedml_filterfl.learning.training import LocalRound


class Triggers(Trigger):
    """The triggers of all targets, as one. They share each batch, and so the poison rate."""

    def __init__(self, members: Sequence[Trigger]) -> None:
        super().__init__(members[0].settings, members[0].goal)
        self.members = members

    def stamp(self, images: Tensor) -> Tensor:
        """Stamp an equal part of the batch with each trigger."""
        parts = zip(self.members, images.tensor_split(len(self.members)), strict=True)
        return torch.cat([member.stamp(part) for member, part in parts if len(part)])

    def poisoner(self, local: LocalRound) -> Poison:
        """Give each trigger a part of every batch. The larger parts go round."""
        poisons = [member.poisoner(local) for member in self.members]
        if len(poisons) == 1:
            return poisons[0]
        batches, size = count(), len(poisons)

        def poison(images: Tensor, labels: Tensor) -> Batch:
            parts = zip(images.tensor_split(size), labels.tensor_split(size), strict=True)
            done = [
                poisons[slot % size](*part)
                for slot, part in enumerate(parts, next(batches))
                if len(part[1])
            ]
            return join(done)

        return poison

    def usable(self, data: ClientData) -> int:
        """Add up what the triggers could poison."""
        return sum(member.usable(data) for member in self.members)

    def cautions(self) -> list[str]:
        """Return every trigger's cautions."""
        return [caution for member in self.members for caution in member.cautions()]

    def state_dict(self) -> State:
        """Return every trigger's state, under its target."""
        return nest_all({str(each.goal.target): each.state_dict() for each in self.members})

    def load_state_dict(self, state: State) -> None:
        """Restore every trigger."""
        for member in self.members:
            member.load_state_dict(unnest(str(member.goal.target), state))
