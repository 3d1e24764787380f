"""What the recovered triggers say of the uploads: whether a majority has learned one."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fedml_filterfl.defenses.filterfl.probe import mean_responses
from fedml_filterfl.defenses.filterfl.settings import FilterSettings
from fedml_filterfl.defenses.filterfl.trigger_filtering import Recovery


@dataclass(frozen=True)
class CommonTrigger:
    """A trigger that too many uploads answer for them to stand out, and that some ignore."""

    trigger: Tensor
    target: Tensor
    floor: Tensor
    age: Tensor
    """Uploads judged since a round showed that."""


class Answers(NamedTuple):
    """Some triggers tried on some uploads. Each upload's E is divided by its size."""

    responses: Tensor
    """E, shaped (uploads, triggers, classes)."""
    pushes: Tensor
    """E towards each trigger's class."""
    floors: Tensor
    """For each trigger, ‖E‖ of the least affected uploads, plus the old model's own push."""
    contrasts: Tensor
    """The push that the untrusted share reaches, in floors."""


class Responses:
    """A round's triggers, each tried on a random panel of uploads."""

    def __init__(
        self, settings: FilterSettings, found: Recovery, generator: torch.Generator
    ) -> None:
        self._settings, self._found = settings, found
        sizes = torch.stack([upload.distance(found.old) for upload in found.uploads])
        self._sizes = sizes.where((sizes > 0) & sizes.isfinite(), torch.nan)
        panel = torch.randperm(len(sizes), generator=generator)[: settings.samples].tolist()
        self._on_panel = self._try(found.triggers, found.classes, panel)

    def unanimous(self) -> bool:
        """Tell whether the whole panel answers one trigger with its class, more than any other."""
        classes = self._found.classes
        alike = (self._on_panel.responses.argmax(2) == classes).all(0)
        return bool((alike & self._named(classes)).any())

    def common(self, last: CommonTrigger | None) -> tuple[Tensor, CommonTrigger | None]:
        """Return each upload's push on a common trigger, as a multiple of the floor, and which.

        The ``last`` one serves while the round shows none, since a round may have no honest upload.
        """
        settings, found = self._settings, self._found
        best = self._on_panel.contrasts.argmax()
        triggers, classes = found.triggers[best, None], found.classes[best, None]
        if last:
            triggers = torch.cat([triggers, last.trigger[None]])
            classes = torch.cat([classes, last.target[None]])
        _, pushes, floors, contrasts = self._try(triggers, classes, list(range(len(self._sizes))))
        pushes, best = pushes.nan_to_num(0), contrasts.argmax()
        if contrasts[best] > settings.majority_ratio:
            fresh = CommonTrigger(triggers[best], classes[best], floors[best], torch.tensor(0))
            return pushes[:, best] / fresh.floor, fresh
        if last and last.age < settings.history:
            return pushes[:, 1] / last.floor, replace(last, age=last.age + len(pushes))
        return torch.zeros_like(self._sizes), None

    def _try(self, triggers: Tensor, classes: Tensor, places: list[int]) -> Answers:
        settings, found = self._settings, self._found
        responses = mean_responses([found.old, *(found.uploads[p] for p in places)], triggers)
        known, new = responses[0], (responses[1:] - responses[0]) / self._sizes[places, None, None]
        pushes = _pushes(new, classes)
        floors = new.norm(dim=2).nanquantile(1 / settings.samples, 0, interpolation="lower")
        # Honest clients strengthen what the old model takes as a sign of the class.
        floors = floors + _pushes(known, classes).clamp(min=0) / self._sizes.nanmedian()
        contrasts = pushes.nanquantile(settings.trusted, 0, interpolation="lower") / floors
        return Answers(new, pushes, floors, contrasts.nan_to_num(0, 0) * self._named(classes))

    def _named(self, classes: Tensor) -> Tensor:
        """Mark the classes that the own triggers of the untrusted share name.

        Honest clients also move together, as when they repair the model, but towards no one class.
        """
        naming = (self._found.classes[:, None] == classes).float().mean(0)
        return naming >= 1 - self._settings.trusted


def _pushes(responses: Tensor, classes: Tensor) -> Tensor:
    """Pick each trigger's own class from responses shaped (..., triggers, classes)."""
    return responses[..., torch.arange(len(classes), device=classes.device), classes]
