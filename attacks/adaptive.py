"""An attacker who knows FilterFL's code and settings, but not the server's random draws."""

from dataclasses import replace
from itertools import count
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.attacks.base import AttackTurn, Goal, TrainingRule, Trigger
from fedml_filterfl.attacks.weights import scale_update
from fedml_filterfl.component import Options
from fedml_filterfl.defenses.base import Setup
from fedml_filterfl.defenses.probe import centred, frozen
from fedml_filterfl.defenses.recovery import RecoverySettings, recover
from fedml_filterfl.models.base import first_order
from fedml_filterfl.registry import register_attack
from fedml_filterfl.settings.types import AnyCase
from fedml_filterfl.training import fit
from fedml_filterfl.updates import snapshot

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
        known = goal.defenses.get("filterfl")
        self._search = known if isinstance(known, RecoverySettings) else RecoverySettings()

    def train(self, turn: AttackTurn, trigger: Trigger) -> None:
        """Pursue the aim."""
        if self.settings.aim == "evade":
            self._evade(turn, trigger)
            return
        fit(replace(turn, recipe=turn.honest))
        if self.settings.aim == "frame":
            scale_update(turn, self.settings.boost)
            return
        honest = snapshot(turn.model)
        turn.model.load_state_dict(turn.received)
        fit(turn, prepare=trigger.poisoner(turn))
        step = self.settings.step
        scale_update(replace(turn, received=honest), step, buffers=step)

    def _evade(self, turn: AttackTurn, trigger: Trigger) -> None:
        """Learn the backdoor on real images, and no new response on those that FilterFL makes."""
        goal, model, steps = self.goal, turn.model, count()
        setup = Setup(model, goal.shape, goal.classes, goal.device, 2, lambda _: turn.honest)
        network, old = first_order(model), frozen(model, turn.received)
        samples, triggers = torch.empty(2, 0, *goal.shape, device=goal.device)

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            nonlocal samples, triggers
            if next(steps) % self.settings.refresh == 0:
                with torch.autocast(goal.device.type, enabled=False):
                    found = recover(
                        self._search, setup, turn.received, [snapshot(model)], turn.generator
                    )
                samples = torch.cat([samples, found.old.samples])
                triggers = torch.cat([triggers, found.triggers])
            plain, added = (
                rows[torch.randint(len(rows), (HIDING_SAMPLES,), generator=turn.generator)]
                for rows in (samples, triggers)
            )
            probes = torch.cat([plain, trigger.stamp(plain), (plain + added).clamp(0, 1)])
            model.train()
            error = F.cross_entropy(network(images), labels)
            model.eval()  # as the server will probe it
            change = centred(network(probes) - old(probes)).unflatten(0, (3, -1))
            return error + self.settings.weight * (change[1:] - change[0]).norm(dim=2).mean()

        fit(turn, prepare=trigger.poisoner(turn), loss=loss)
