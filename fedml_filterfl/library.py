"""FilterFL for a training loop of your own. It needs no FedML."""

import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from fedml_filterfl import seeds
from fedml_filterfl.data.base import Shape
from fedml_filterfl.defenses.base import Decision, Round, Setup
from fedml_filterfl.defenses.filterfl import FilterFL
from fedml_filterfl.errors import InputError
from fedml_filterfl.models.base import fastest_layout, take_pixels
from fedml_filterfl.screening import find_fault
from fedml_filterfl.training import Recipe
from fedml_filterfl.updates import Layout, State, Weights, to_device


@dataclass(frozen=True)
class Outcome:
    """A filtered round. The lists follow the order of the uploads."""

    weights: Weights
    """The next global model: as a rule, the mean of the accepted uploads."""
    decisions: list[Decision]
    triggers: list[Tensor | None]
    """Each upload's best-scoring trigger, as a change to pixels; None for a malformed upload."""

    @property
    def scores(self) -> list[float | None]:
        """Each upload's score; None for a malformed one."""
        return [decision.score for decision in self.decisions]

    @property
    def excluded(self) -> list[bool]:
        """Whether each upload was left out."""
        return [decision.excluded for decision in self.decisions]


class Filter:
    """The ``filterfl`` defense. Keep one object for a whole run: it remembers triggers.

    Args:
        model: the architecture; it is copied, and its weights are not used. It returns logits.
        shape: an input's (channels, height, width).
        mean: with ``std``, how your loop normalises pixels in [0, 1] for the model.
        std: use ``mean=0, std=1`` for a model that takes the pixels as they are.
        device: where the networks run. By default, the GPU where there is one.
        seed: makes the result repeatable.
        settings: ``filterfl``'s settings without their prefix, such as ``threshold=5``.
    """

    def __init__(
        self,
        model: nn.Module,
        shape: Shape,
        *,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        device: str | torch.device | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        try:
            options = FilterFL.Settings(**settings)
        except ValidationError as error:
            raise InputError(*(f"{e['loc'][0]}: {e['msg']}" for e in error.errors())) from error
        means, stds = (torch.as_tensor(v).flatten().tolist() for v in (mean, std))
        if len(shape) != 3 or not {len(means), len(stds)} <= {1, shape[0]} or min(stds) <= 0:
            raise InputError(
                "shape must be (channels, height, width), and mean and std one value or one for "
                "each channel, with std above 0"
            )
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        model = take_pixels(copy.deepcopy(model), means, stds).to(device)
        model = fastest_layout(model, shape, 2, type(model).__name__)
        with torch.no_grad():
            classes = model(torch.zeros(2, *shape, device=device)).shape[1]
        setup = Setup(model, shape, classes, device, 2, _unknown_recipe)
        self._defense, self._seed, self._round = FilterFL(options, setup), seed, 0

    def __call__(
        self,
        previous: Mapping[str, Tensor],
        uploads: Sequence[Mapping[str, Tensor]],
        clients: Sequence[int | str] | None = None,
    ) -> Outcome:
        """Judge one round. The models are ``state_dict``s, and none is changed.

        ``previous`` is the global model that the clients trained from. Take a copy of it if your
        loop goes on training the same module: a plain ``state_dict()`` follows the module.
        ``clients`` names each upload's sender; without it, no evidence adds up against a client.
        """
        model = self._defense.setup.model
        if fault := find_fault(previous, model.state_dict()):
            raise InputError(f"the previous weights do not fit the model: {fault}")
        if len(uploads) < 2:
            raise InputError("FilterFL compares uploads with each other, so it needs at least 2")
        if clients is None:
            clients = [f"stranger {self._round}/{index}" for index in range(len(uploads))]
        ids = [seeds.derive_seed(0, str(client)) for client in clients]
        if not len(uploads) == len(ids) == len(set(ids)):
            raise InputError(f"clients must be {len(uploads)} different names, one for each upload")
        self._round += 1
        faults = [find_fault(upload, previous) for upload in uploads]
        decisions = [Decision.screened(fault) if fault else Decision() for fault in faults]
        triggers: list[Tensor | None] = [None] * len(uploads)
        weights = dict(previous)
        if sound := [index for index, fault in enumerate(faults) if fault is None]:
            home = next(iter(previous.values())).device
            round = Round(
                self._round,
                weights,
                [to_device(uploads[index], home) for index in sound],
                [ids[index] for index in sound],
                [1] * len(sound),
                Layout.of(model),
                seeds.generator(self._seed, "defense", self._round),
            )
            with torch.enable_grad():
                verdict = self._defense.aggregate(round)
            weights = verdict.weights
            for place, index in enumerate(sound):
                decisions[index] = verdict.decisions[place]
                triggers[index] = self._defense.evidence[place].cpu()
        weights = OrderedDict((name, t.detach().contiguous()) for name, t in weights.items())
        return Outcome(weights, decisions, triggers)

    def state_dict(self) -> State:
        """Return what to save with your own checkpoint."""
        return self._defense.state_dict() | {"round": torch.tensor(self._round)}

    def load_state_dict(self, state: State) -> None:
        """Go on from a result of :meth:`state_dict`."""
        self._round = int(state["round"])
        self._defense.load_state_dict({k: t for k, t in state.items() if k != "round"})


def _unknown_recipe(round: int) -> Recipe:
    raise InputError("the library does not know how your clients train")
