"""DBA, the distributed backdoor (Xie et al., 2020).

Each attacker trains with one fixed piece of the trigger, and ASR is measured with the whole. The
pieces are equal runs of the trigger's pixels, row by row: four pieces of the default stripe are
the four bars of the authors' MNIST trigger.
"""

from typing import ClassVar

import torch
from pydantic import PositiveInt

from fedml_filterfl.attacks.base import Goal, Stamp
from fedml_filterfl.attacks.triggers.badnets import BadNets, PatchSettings
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_attack


@register_attack("dba")
class DBA(BadNets):
    """Attackers each stamp one piece of the patch; the test stamps all of it."""

    class Settings(PatchSettings):
        pieces: PositiveInt = 4
        """At most one for each attacker. The single schedule has a shot for each."""

    settings: Settings
    defaults: ClassVar = {"attack_epochs": 10, "attack_learning_rate": 0.03, "attack_anneal": True}

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        covered = self.opacity.flatten().nonzero().flatten()
        if settings.pieces > len(covered):
            raise InputError(
                f"dba_pieces is {settings.pieces}, but the trigger has {len(covered)} pixels"
            )
        self._pieces = covered.tensor_split(settings.pieces)

    @classmethod
    def roles(cls, settings: Settings) -> int:
        """Each piece takes an attacker."""
        return settings.pieces

    def training_stamp(self, client: int) -> Stamp:
        """Stamp the piece that goes with the client's rank among the attackers."""
        piece = self._pieces[self.goal.attackers.index(client) % len(self._pieces)]
        opacity = torch.zeros_like(self.opacity).put_(piece, self.opacity.take(piece))
        return lambda images: images.lerp(self.pixels, opacity)
