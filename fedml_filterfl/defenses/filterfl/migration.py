"""Reading the FilterFL state that an earlier release stored."""

from dataclasses import dataclass

import torch

from fedml_filterfl.core.updates import State


@dataclass(frozen=True)
class Origin:
    """What a reader must know of the rounds that an earlier release judged."""

    began_in: int = 0
    """That release's minor number, or 0 for this one."""
    taken_back: int = 0
    """Updates that release 0.3 subtracted from the model after it had accepted them."""

    def state_dict(self) -> State:
        """Return what :func:`migrate` reads."""
        return {name: torch.tensor(value) for name, value in vars(self).items()}

    def cautions(self) -> list[str]:
        """Return it as sentences."""
        cautions = []
        if minor := self.began_in:
            cautions.append(f"The first rounds were judged by the 'filterfl' of release 0.{minor}.")
        if count := self.taken_back:
            cautions.append(
                f"'filterfl' later rejected {count} of the uploads shown as accepted. Their "
                "updates were taken back, unless another defense follows it."
            )
        return cautions


def migrate(state: State) -> tuple[State, Origin]:
    """Return a state with every field of the remembered triggers, and its origin.

    Release 0.1 stored only triggers, classes and priorities. Release 0.2 has ``migrated`` in place
    of ``began_in``, and only 0.3 has keys under ``past/``.
    """
    began_in = int(state.get("began_in", 1 if state.get("migrated", True) else 2))
    origin = Origin(began_in, int(state.get("taken_back", 0)))
    if "past/taken_back" in state:
        origin = Origin(began_in or 3, int(state["past/taken_back"]))
    unknown = {
        "finders": torch.full_like(state["classes"], -1),
        "units": torch.full_like(state["priority"], torch.nan),
    }
    return unknown | state, origin
