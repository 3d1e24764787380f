"""What a reader must know of the rounds that an earlier revision of FilterFL has judged."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from fedml_filterfl.core.updates import State

NOT_YET = -1


@dataclass(frozen=True)
class Origin:
    """Where a run has changed method."""

    changed_in: int = 0
    """The first round that this revision judged, or 0 if it has judged all."""
    taken_back: int = 0
    """Updates that release 0.3 subtracted from the model after it had accepted them."""

    @classmethod
    def of(cls, state: State) -> Self:
        """Read it from the state of any release."""
        taken_back = state.get("past/taken_back", state.get("taken_back", 0))
        return cls(int(state.get("changed_in", NOT_YET)), int(taken_back))

    def judging(self, round: int) -> Self:
        """Return it once this revision has judged ``round``."""
        return replace(self, changed_in=round) if self.changed_in == NOT_YET else self

    def state_dict(self) -> State:
        """Return what :meth:`of` reads."""
        return {name: torch.tensor(value) for name, value in vars(self).items()}

    def cautions(self) -> list[str]:
        """Return it as sentences."""
        cautions = []
        if self.changed_in == NOT_YET:
            cautions.append("Every round was judged by the 'filterfl' of a release before 0.6.")
        elif self.changed_in:
            cautions.append(
                f"The method of 'filterfl' changed in round {self.changed_in}. The rounds before "
                "it were judged by that of a release before 0.6, whose scores have another scale."
            )
        if count := self.taken_back:
            cautions.append(
                f"'filterfl' later rejected {count} of the uploads shown as accepted. Their "
                "updates were taken back, unless another defense follows it."
            )
        return cautions
