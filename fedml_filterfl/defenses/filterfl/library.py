"""FilterFL for a training loop of your own. It needs no FedML."""

import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from fedml_filterfl.core import seeds
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.screening import find_fault
from fedml_filterfl.core.updates import Layout, State, Weights, to_device, trainable
from fedml_filterfl.data.base import Shape
from fedml_filterfl.defenses.base import Decision, Round, Setup
from fedml_filterfl.defenses.filterfl.defense import FilterFL
from fedml_filterfl.learning.training import Recipe
from fedml_filterfl.models.base import fastest_layout, take_pixels, unwrapped
from fedml_filterfl.models.weights import adapted, renamed
from fedml_filterfl.settings.keys import retired_keys


@dataclass(frozen=True)
class Outcome:
    """A filtered round. The lists follow the order of the uploads."""

    weights: Weights
    """The next global model: the accepted uploads' mean, or a shorter step towards it."""
    decisions: list[Decision]
    triggers: list[Tensor | None]
    """The trigger fitted to each upload, as a change to pixels; None for a malformed upload."""

    @property
    def scores(self) -> list[float | None]:
        """Each upload's score; None for a malformed one."""
        return [decision.score for decision in self.decisions]

    @property
    def excluded(self) -> list[bool]:
        """Whether each upload was left out."""
        return [decision.excluded for decision in self.decisions]


class Filter:
    """The ``filterfl`` defense. Keep one object for a whole run: it remembers recent uploads.

    Args:
        model: the architecture; it is copied, and its weights are not used. It returns logits.
        shape: an input's (channels, height, width).
        mean: with ``std``, how your loop normalises pixels in [0, 1] for the model.
        std: use ``mean=0, std=1`` for a model that takes the pixels as they are.
        device: where the networks run. By default, the GPU where there is one.
        seed: makes the result repeatable.
        settings: ``filterfl``'s settings without their prefix, such as ``false_alarm_rate=0.01``.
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
        if problems := retired_keys(settings, "filterfl_"):
            raise InputError(*problems)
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
        model = unwrapped(copy.deepcopy(model)).float()
        if not trainable(model):  # a copy for inference, which says nothing of how clients train
            model.requires_grad_()
        model = take_pixels(model, means, stds).to(device)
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
        ``clients`` names each upload's sender; without it, a client's earlier uploads vouch for it.

        Raises:
            InputError: if no upload fits the model. One that does not is otherwise excluded.
        """
        model, given = self._defense.setup.model, previous
        layout, previous = Layout.of(model), adapted(previous, model)
        if fault := find_fault(previous, model.state_dict()):
            raise InputError(f"the previous weights do not fit the model: {fault}")
        if len(uploads) < 2:
            raise InputError("FilterFL compares uploads with each other, so it needs at least 2")
        if clients is None:
            clients = [f"stranger {self._round}/{index}" for index in range(len(uploads))]
        ids = [seeds.derive_seed(0, str(client)) for client in clients]
        if not len(uploads) == len(ids) == len(set(ids)):
            raise InputError(f"clients must be {len(uploads)} different names, one for each upload")
        models = [adapted(upload, model) for upload in uploads]
        faults = [find_fault(upload, previous) for upload in models]
        if not (sound := [index for index, fault in enumerate(faults) if fault is None]):
            raise InputError(*(f"no upload is usable: {fault}" for fault in dict.fromkeys(faults)))
        key = layout.parameters[0]
        if all(models[index][key].data_ptr() == previous[key].data_ptr() for index in sound):
            raise InputError(
                "the uploads and the previous weights are the same tensors. A state_dict() follows "
                "its module, so pass copies"
            )
        self._round += 1
        home = previous[key].device
        round = Round(
            self._round,
            previous,
            [layout.conform(to_device(models[index], home), previous) for index in sound],
            [ids[index] for index in sound],
            [1] * len(sound),
            layout,
            seeds.generator(self._seed, "defense", self._round),
        )
        with torch.enable_grad():
            verdict = self._defense.aggregate(round)
        decisions = [Decision.screened(fault) if fault else Decision() for fault in faults]
        triggers: list[Tensor | None] = [None] * len(uploads)
        for place, index in enumerate(sound):
            decisions[index] = verdict.decisions[place]
            triggers[index] = self._defense.evidence[place].cpu()
        weights = layout.conform(verdict.weights, previous, round.uploads)
        return Outcome(_like(given, weights, previous), decisions, triggers)

    def state_dict(self) -> State:
        """Return what to save with your own checkpoint."""
        return self._defense.state_dict() | {"round": torch.tensor(self._round)}

    def load_state_dict(self, state: State) -> None:
        """Go on from a result of :meth:`state_dict`."""
        self._round = int(state["round"])
        self._defense.load_state_dict({k: t for k, t in state.items() if k != "round"})


def _like(given: Mapping[str, Tensor], weights: Weights, previous: Weights) -> Weights:
    """Return ``weights`` under the names, and with the types, of the user's own ``state_dict``."""
    weights, previous = renamed(weights, given), renamed(previous, given)
    result = OrderedDict()
    for name, own in given.items():
        own = torch.as_tensor(own)  # what has not changed is not rounded
        new = own if weights[name] is previous[name] else weights[name].to(own.dtype)
        result[name] = new.detach().contiguous()
    return result


def _unknown_recipe(round: int) -> Recipe:
    raise InputError("the library does not know how your clients train")
