"""What FilterFL remembers between rounds: triggers and strikes, both bounded."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedml_filterfl.core.updates import State
from fedml_filterfl.data.base import Shape

FADE = 0.97
"""What is left of a trigger's priority after a round."""
UNITS_APART = 2.5
"""About how many times a push scores more in the independent unit than in the fitted one."""
PER_CLASS = 3
"""Triggers kept for one class, so that one target cannot crowd out the others."""
BAR, MOST_STRIKES, MOST_CLIENTS = 1.5, 10.0, 10_000


@dataclass(frozen=True)
class Suspects:
    """Triggers that an upload has answered. Each field has a row for each."""

    triggers: Tensor
    classes: Tensor
    priority: Tensor
    """The best recent score, in the fitted unit."""
    finders: Tensor
    """The client that it was fitted to."""
    units: Tensor
    """The independent unit of recent rounds, for an upload of size 1. NaN: not yet measured."""

    @classmethod
    def none(cls, shape: Shape) -> Suspects:
        """Return an empty set."""
        whole, real = torch.empty(0, dtype=torch.long), torch.empty(0)
        return cls(torch.empty(0, *shape), whole, real, whole, real)

    def joined(self, new: Suspects, least: float, count: int) -> Suspects:
        """Add those of ``new`` with a priority over ``least``, and keep the best ``count``."""
        new = new._select((new.priority > least) & new.priority.isfinite())
        both = Suspects(*map(torch.cat, zip(vars(self).values(), vars(new).values(), strict=True)))
        both = both._select(both.priority.argsort(descending=True, stable=True))
        place_in_class = (both.classes[:, None] == both.classes).tril().sum(1)
        return both._select(place_in_class <= PER_CLASS)._select(slice(count))

    def after(self, best_scores: Tensor, units: Tensor) -> Suspects:
        """Return them after a round in which they got these independent scores and units."""
        priority = (FADE * self.priority).maximum(best_scores / UNITS_APART)
        return replace(self, priority=priority, units=units)

    def classes_over(self, priority: float) -> set[int]:
        """Return the classes that have a trigger of a higher priority."""
        return set(self.classes[self.priority > priority].tolist())

    def _select(self, rows: Tensor | slice) -> Suspects:
        return Suspects(*(field[rows] for field in vars(self).values()))


class Strikes:
    """Evidence against each client, added up over its uploads (Page's cumulative sum).

    An upload adds its score as a multiple of the threshold, less 1. So an ordinary one pays some
    off, and a narrow false alarm does not bar its client.
    """

    def __init__(self, state: State | None = None) -> None:
        pairs = (
            zip(state["clients"].tolist(), state["counts"].tolist(), strict=True) if state else ()
        )
        self._counts: dict[int, float] = dict(pairs)

    def bars(self, client: int) -> bool:
        """Tell whether ``client`` stays out whatever it uploads."""
        return self._counts.get(client, 0) > BAR

    def add(self, client: int, multiple: float) -> None:
        """Count an upload. When the list is full, the client seen longest ago is forgotten."""
        count = min(MOST_STRIKES, self._counts.pop(client, 0) + max(multiple, 0) - 1)
        if count > 0:
            self._counts[client] = count
        if len(self._counts) > MOST_CLIENTS:
            del self._counts[next(iter(self._counts))]

    def state_dict(self) -> State:
        """Return what the constructor takes."""
        return {
            "clients": torch.tensor(list(self._counts), dtype=torch.long),
            "counts": torch.tensor(list(self._counts.values()), dtype=torch.float64),
        }
