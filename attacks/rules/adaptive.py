"""An attacker who knows FilterFL's code and settings, but not the server's random draws."""

from dataclasses import replace
from functools import partial
from itertools import count
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.attacks.base import AttackRound, Goal, TrainingRule, Trigger
from fedml_filterfl.attacks.common.weights import scale_update
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import DEFENSES, register_attack
from fedml_filterfl.core.updates import snapshot
from fedml_filterfl.learning.training import fit
from fedml_filterfl.models.base import first_order, frozen
from fedml_filterfl.settings.types import AnyCase

HIDING_SAMPLES = 8


@register_attack("adaptive")
class Adaptive(TrainingRule):
    """Trains against FilterFL's score, creeps in under it, or turns it on honest clients."""

    class Settings(Options):
        aim: Annotated[Literal["evade", "creep", "frame"], AnyCase] = "evade"
        """`evade` hides the backdoor from the search, `creep` plants it in small steps, and
        `frame` tries to get honest clients rejected."""
        weight: NonNegativeFloat = 0.3
        """For `evade`, the weight of the new response to the true and the recovered triggers."""
        refresh: PositiveInt = 20
        """For `evade`, the batches between two runs of FilterFL's search against itself."""
        step: float = Field(0.3, gt=0, le=1)
        """For `creep`, how far to go from the honest upload towards the poisoned one."""
        boost: NonNegativeFloat = 5.0
        """For `frame`, multiplies an honest update. A large one makes honest features pass for
        triggers, and a small one shrinks the references."""

    settings: Settings

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        defense = DEFENSES["filterfl"]
        self._search = partial(
            defense.rehearse, goal.defenses.get("filterfl") or defense.Settings()
        )

    def train(self, local: AttackRound, trigger: Trigger) -> None:
        """Pursue the aim."""
        if self.settings.aim == "evade":
            self._evade(local, trigger)
            return
        fit(replace(local, recipe=local.honest))
        if self.settings.aim == "frame":
            scale_update(local, self.settings.boost)
            return
        honest = snapshot(local.model)
        local.model.load_state_dict(local.received)
        fit(local, prepare=trigger.poisoner(local))
        step = self.settings.step
        scale_update(replace(local, received=honest), step, buffers=step)

    def _evade(self, local: AttackRound, trigger: Trigger) -> None:
        """Learn the backdoor on real images, and no new response on those that FilterFL makes."""
        goal, model, steps = self.goal, local.model, count()
        network, old = first_order(model), frozen(model, local.received)
        samples, triggers = torch.empty(2, 0, *goal.shape, device=goal.device)

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            nonlocal samples, triggers
            if next(steps) % self.settings.refresh == 0:
                with torch.autocast(goal.device.type, enabled=False):
                    more, found = self._search(local, goal.shape, goal.classes)
                samples, triggers = torch.cat([samples, more]), torch.cat([triggers, found])
            plain, added = (
                rows[torch.randint(len(rows), (HIDING_SAMPLES,), generator=local.generator)]
                for rows in (samples, triggers)
            )
            probes = torch.cat([plain, trigger.stamp(plain), (plain + added).clamp(0, 1)])
            model.train()
            error = F.cross_entropy(network(images), labels)
            model.eval()  # as the server will probe it
            change = network(probes) - old(probes)
            change = (change - change.mean(-1, keepdim=True)).unflatten(0, (3, -1))
            return error + self.settings.weight * (change[1:] - change[0]).norm(dim=2).mean()

        fit(local, prepare=trigger.poisoner(local), loss=loss)
