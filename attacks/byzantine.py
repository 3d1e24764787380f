"""FedML's Byzantine attack, sent by the malicious clients and not by random slots on the server."""

from typing import Annotated, Literal

import torch

from fedml_filterfl.attacks.base import AttackTurn, Trigger, Untargeted
from fedml_filterfl.attacks.weights import scale_update
from fedml_filterfl.component import Options
from fedml_filterfl.registry import register_attack
from fedml_filterfl.settings.types import AnyCase
from fedml_filterfl.training import fit
from fedml_filterfl.updates import trainable


@register_attack("byzantine")
class Byzantine(Untargeted):
    """Uploads zeros, noise or the opposite of an honest update. No trigger, so no ASR."""

    class Settings(Options):
        mode: Annotated[Literal["zero", "random", "flip"], AnyCase] = "random"
        """Parameters of 0, uniform in [−1, 1], or G − Δ; FedML's `attack_mode`."""

    settings: Settings

    def train(self, turn: AttackTurn, trigger: Trigger) -> None:
        """Spoil the parameters. Buffers stay valid."""
        if not self.goal.poison_rate:
            fit(turn)
            return
        if self.settings.mode == "flip":
            fit(turn)
            scale_update(turn, -1)
            return
        for parameter in trainable(turn.model).values():
            if self.settings.mode == "zero":
                parameter.detach().zero_()
            else:
                parameter.detach().copy_(
                    2 * torch.rand(parameter.shape, generator=turn.generator) - 1
                )
