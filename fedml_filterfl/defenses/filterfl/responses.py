"""What the recovered triggers say of the uploads: whether a majority has learned one."""

from dataclasses import dataclass, replace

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
    """‖E‖ of the least affected uploads, for their size."""
    age: Tensor
    """Uploads judged since a round showed that."""


class Responses:
    """A round's triggers, each tried on a random panel of uploads."""

    def __init__(
        self, settings: FilterSettings, found: Recovery, generator: torch.Generator
    ) -> None:
        self._settings, self._found = settings, found
        old, uploads, triggers = found.old, found.uploads, found.triggers
        sizes = torch.stack([upload.distance(old) for upload in uploads])
        self._sizes = sizes.where((sizes > 0) & sizes.isfinite(), torch.nan)
        panel = torch.randperm(len(uploads), generator=generator)[: settings.samples].tolist()
        responses = mean_responses([old, *(uploads[place] for place in panel)], triggers)
        self._on_panel = (responses[1:] - responses[0]) / self._sizes[panel, None, None]

    def unanimous(self) -> bool:
        """Tell whether the whole panel answers one trigger with its class, more than any other."""
        classes = self._found.classes
        return bool(((self._on_panel.argmax(2) == classes).all(0) & self._named(classes)).any())

    def common(self, last: CommonTrigger | None) -> tuple[Tensor, CommonTrigger | None]:
        """Return each upload's push on a common trigger, as a multiple of the floor, and which.

        The ``last`` one serves while the round shows none, since a round may have no honest upload.
        """
        settings, found = self._settings, self._found
        best = self._contrast(self._on_panel, found.classes)[0].nan_to_num(0).argmax()
        triggers, classes = found.triggers[best, None], found.classes[best, None]
        if last:
            triggers = torch.cat([triggers, last.trigger[None]])
            classes = torch.cat([classes, last.target[None]])
        responses = mean_responses([found.old, *found.uploads], triggers)
        responses = (responses[1:] - responses[0]) / self._sizes[:, None, None]
        contrasts, floors = self._contrast(responses, classes)
        pushes, best = _pushes(responses, classes).nan_to_num(0), contrasts.nan_to_num(0).argmax()
        if contrasts[best] > settings.majority_ratio:
            fresh = CommonTrigger(triggers[best], classes[best], floors[best], torch.tensor(0))
            return pushes[:, best] / fresh.floor, fresh
        if last and last.age < settings.history:
            return pushes[:, 1] / last.floor, replace(last, age=last.age + len(pushes))
        return torch.zeros_like(self._sizes), None

    def _contrast(self, responses: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the push that the untrusted share reaches, over the floor, and that floor."""
        settings = self._settings
        low = responses.norm(dim=2).nanquantile(1 / settings.samples, 0, interpolation="lower")
        high = _pushes(responses, classes).nanquantile(settings.trusted, 0, interpolation="lower")
        return (high / low).where(self._named(classes), 0), low

    def _named(self, classes: Tensor) -> Tensor:
        """Mark the classes that the own triggers of the untrusted share name.

        Honest clients also move together, as when they repair the model, but towards no one class.
        """
        naming = (self._found.classes[:, None] == classes).float().mean(0)
        return naming >= 1 - self._settings.trusted


def _pushes(responses: Tensor, classes: Tensor) -> Tensor:
    """Pick each trigger's own class from responses shaped (..., triggers, classes)."""
    return responses[..., torch.arange(len(classes), device=classes.device), classes]
