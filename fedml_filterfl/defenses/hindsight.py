"""Judging the last rounds again once a trigger is confirmed, and undoing what then answers it.

An attack's first uploads meet only the search fitted to them, which is the weaker test.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedml_filterfl.defenses.base import Round, Setup
from fedml_filterfl.defenses.probe import Probe, Probes, frozen
from fedml_filterfl.updates import Layout, State, Weights, nest, to_device, unnest

MOST_UPDATES, MOST_BYTES = 60, 256 << 20


@dataclass(frozen=True)
class Past:
    """A round's accepted uploads. Vectors hold the parameters and then the float buffers."""

    previous: Tensor
    updates: Tensor
    weights: Tensor
    """Each update's weight in the average, or 0 once it has been taken back."""
    clients: Tensor
    samples: Tensor

    def probes(self, setup: Setup, layout: Layout, like: Weights) -> Probes:
        """Rebuild the round's models, on its own samples."""
        base, samples = self.previous.to(self.samples.dtype), self.samples.to(setup.device)
        old, *uploads = (
            Probe(frozen(setup.model, like | _whole(layout).unflatten(vector, like)), samples)
            for vector in (base, *(base + self.updates))
        )
        return Probes(old, uploads)


class Hindsight:
    """The newest rounds that fit whole in ``MOST_UPDATES`` updates and ``MOST_BYTES``."""

    def __init__(self, setup: Setup, state: State | None = None) -> None:
        state = to_device(state or {}, torch.device("cpu"))
        count = sum(key.endswith("/previous") for key in state)
        self._setup = setup
        self._rounds = [Past(**unnest(str(place), state)) for place in range(count)]
        self.taken_back = int(state.get("taken_back", 0))

    def keep(self, round: Round, samples: Tensor, weights: Sequence[float]) -> None:
        """Remember the uploads that got a weight in this round's average."""
        layout, places = _whole(round.layout), [i for i, weight in enumerate(weights) if weight]
        previous = layout.flatten(round.previous)
        room = MOST_BYTES // (len(previous) * torch.bfloat16.itemsize)
        if not 0 < len(places) <= min(MOST_UPDATES, room - 1):
            return
        updates = [(layout.flatten(round.uploads[i]) - previous).bfloat16() for i in places]
        self._rounds.append(
            Past(
                previous.bfloat16().cpu(),
                torch.stack(updates).cpu(),
                torch.tensor(weights)[places],
                torch.tensor(round.clients)[places],
                samples.cpu(),
            )
        )
        while sum(len(past.updates) for past in self._rounds) > min(
            MOST_UPDATES, room - len(self._rounds)
        ):
            del self._rounds[0]

    def forget(self) -> None:
        """Drop all rounds."""
        self._rounds.clear()

    def review(
        self, weights: Weights, layout: Layout, guilty: Callable[[Probes, Tensor], Tensor]
    ) -> Weights:
        """Return ``weights`` less the updates that ``guilty(probes, clients)`` marks.

        Buffers stay, as every round measures them anew.
        """
        parameters = layout.flatten(weights)
        for place, past in enumerate(self._rounds):
            probes = past.probes(self._setup, layout, weights)
            undone = guilty(probes, past.clients.to(self._setup.device)).cpu() & (past.weights > 0)
            step = past.weights[undone] @ past.updates[undone, : len(parameters)].float()
            parameters -= step.to(parameters)
            self._rounds[place] = replace(past, weights=past.weights * ~undone)
            self.taken_back += int(undone.sum())
        return weights | layout.unflatten(parameters, weights)

    def state_dict(self) -> State:
        """Return what the constructor takes."""
        state = {"taken_back": torch.tensor(self.taken_back)}
        for place, past in enumerate(self._rounds):
            state |= nest(str(place), vars(past))
        return state


def _whole(layout: Layout) -> Layout:
    return Layout(layout.parameters + layout.buffers, ())
