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
UNLEARNING_WEIGHT = 10
"""Among honest uploads, unlearning varies about so many times less than novelty."""


@register_attack("adaptive")
class Adaptive(TrainingRule):
    """Trains against FilterFL's score, creeps in under it, or turns it on honest clients."""

    revision = 2

    class Settings(Options):
        aim: Annotated[Literal["evade", "creep", "frame"], AnyCase] = "evade"
        """`evade` trains against all its evidence, `creep` plants it in small steps, and
        `frame` tries to get honest clients rejected."""
        weight: NonNegativeFloat = 0.3
        """For `evade`, the weight of the new response to the true and the recovered triggers."""
        novelty_weight: NonNegativeFloat = 0.1
        """For `evade`, the weight of novelty and unlearning beyond those of its honest upload."""
        refresh: PositiveInt = 20
        """For `evade`, the batches between two runs of FilterFL against itself."""
        step: float = Field(0.3, gt=0, le=1)
        """For `creep`, how far to go from the honest upload towards the poisoned one."""
        boost: NonNegativeFloat = 5.0
        """For `frame`, multiplies an honest update. A large one makes honest features pass for
        triggers, and a small one shrinks the references."""

    settings: Settings

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        defense = DEFENSES["filterfl"]
        self._rehearse = partial(
            defense.Rehearsal, goal.defenses.get("filterfl") or defense.Settings()
        )

    def train(self, local: AttackRound, trigger: Trigger) -> None:
        """Pursue the aim."""
        fit(replace(local, recipe=local.honest))
        if self.settings.aim == "evade":
            self._evade(local, trigger)
            return
        if self.settings.aim == "frame":
            scale_update(local, self.settings.boost)
            return
        honest = snapshot(local.model)
        local.model.load_state_dict(local.received)
        fit(local, prepare=trigger.poisoner(local))
        step = self.settings.step
        scale_update(replace(local, received=honest), step, buffers=step)

    def _evade(self, local: AttackRound, trigger: Trigger) -> None:
        """From the honest upload, learn the backdoor on real images and show FilterFL nothing."""
        goal, model, steps = self.goal, local.model, count()
        honest, rehearsals = snapshot(model), []
        network, old = first_order(model), frozen(model, local.received)

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            with torch.autocast(goal.device.type, enabled=False):
                if next(steps) % self.settings.refresh == 0:
                    rehearsals.append(self._rehearse(local, goal.shape, goal.classes, honest))
                novelty, unlearning = rehearsals[-1].excess()
            samples = torch.cat([rehearsal.samples for rehearsal in rehearsals])
            triggers = torch.cat([rehearsal.triggers for rehearsal in rehearsals])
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
            response = (change[1:] - change[0]).norm(dim=2).mean()
            shown = novelty + UNLEARNING_WEIGHT * unlearning
            return error + self.settings.weight * response + self.settings.novelty_weight * shown

        fit(local, prepare=trigger.poisoner(local), loss=loss)
