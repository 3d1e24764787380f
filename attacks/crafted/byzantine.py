"""FedML's Byzantine attack, sent by the malicious clients and not by random slots on the server."""

from typing import Annotated, Literal

import torch

from fedml_filterfl.attacks.base import AttackRound, Trigger, Untargeted
from fedml_filterfl.attacks.common.weights import scale_update
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.core.updates import trainable
from fedml_filterfl.learning.training import fit
from fedml_filterfl.settings.types import AnyCase


@register_attack("byzantine")
class Byzantine(Untargeted):
    """Uploads zeros, noise or the opposite of an honest update. No trigger, so no ASR."""

    class Settings(Options):
        mode: Annotated[Literal["zero", "random", "flip"], AnyCase] = "random"
        """Parameters of 0, uniform in [−1, 1], or G − Δ; FedML's `attack_mode`."""

    settings: Settings

    def train(self, local: AttackRound, trigger: Trigger) -> None:
        """Spoil the parameters. Buffers stay valid."""
        if not self.goal.poison_rate:
            fit(local)
            return
        if self.settings.mode == "flip":
            fit(local)
            scale_update(local, -1)
            return
        for parameter in trainable(local.model).values():
            if self.settings.mode == "zero":
                parameter.detach().zero_()
            else:
                parameter.detach().copy_(
                    2 * torch.rand(parameter.shape, generator=local.generator) - 1
                )
