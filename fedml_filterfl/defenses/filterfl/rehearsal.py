"""FilterFL's signals as a client can compute them, for an attacker who knows the defense."""

import torch
from torch import Tensor

from fedml_filterfl.core import seeds
from fedml_filterfl.core.updates import Weights, snapshot, trainable
from fedml_filterfl.data.base import Shape
from fedml_filterfl.defenses.base import Setup
from fedml_filterfl.defenses.filterfl.novelty import novelty
from fedml_filterfl.defenses.filterfl.settings import FilterSettings
from fedml_filterfl.defenses.filterfl.sketch import Sketcher
from fedml_filterfl.defenses.filterfl.trigger_filtering import recover
from fedml_filterfl.learning.training import LocalRound


class Rehearsal:
    """One draw of the defense's randomness, tried on a client's model as it now is."""

    def __init__(
        self,
        settings: FilterSettings,
        local: LocalRound,
        shape: Shape,
        classes: int,
        honest: Weights,
    ) -> None:
        """``honest`` is what the client would have uploaded. It stands in for the references."""
        device = next(local.model.parameters()).device
        setup = Setup(local.model, shape, classes, device, 2, lambda _: local.recipe)
        found = recover(settings, setup, local.received, [snapshot(local.model)], local.generator)
        self.samples, self.triggers = found.old.samples, found.triggers
        self._local, self._ridge = local, settings.ridge
        self._sketcher = Sketcher(setup, settings.width, seeds.draw_seed(local.generator))
        self._honest = self._sketcher(local.received, honest)

    def excess(self) -> tuple[Tensor, Tensor]:
        """Return the model's novelty and unlearning beyond the honest upload's, with gradients."""
        local, honest = self._local, self._honest
        own = self._sketcher(local.received, {**trainable(local.model)})
        both = torch.stack([own.moments, honest.moments])
        witnesses = own.moments.detach().expand_as(both)  # its accomplices will resemble it
        references, widths = honest.moments.expand_as(both), self._sketcher.widths
        views = novelty(both, references, witnesses, widths, self._ridge)
        return (views[..., 0] - views[..., 1]).mean(), (own.unlearning - honest.unlearning).relu()
