"""Constrain-and-scale (Bagdasaryan et al., 2020): loss = α·CE + (1 − α)·‖w − G‖₂, then scale."""

from typing import ClassVar

from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.attacks.base import AttackRound, TrainingRule, Trigger
from fedml_filterfl.attacks.common.weights import update_norm
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.learning.training import fit
from fedml_filterfl.models.base import first_order


@register_attack("constrain_and_scale")
class ConstrainAndScale(TrainingRule):
    """Model replacement with a penalty on the distance from the global model."""

    class Settings(Options):
        alpha: float = Field(0.85, gt=0, le=1)
        """The weight of the cross-entropy; the distance has the rest."""
        bound: PositiveFloat | None = None
        """A norm that the defense is thought to allow. The scaled update stays within it."""

    settings: Settings
    defaults: ClassVar = {"attack_schedule": "single", "attack_scale": "auto"}

    def train(self, local: AttackRound, trigger: Trigger) -> None:
        """Train on poisoned batches with the penalty."""
        alpha = self.settings.alpha

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            error = F.cross_entropy(first_order(local.model)(images), labels)
            return alpha * error + (1 - alpha) * update_norm(local)

        fit(local, prepare=trigger.poisoner(local), loss=loss)

    def scale(self, local: AttackRound) -> float:
        """Scale in full, or as far as the bound."""
        if self.settings.bound is None:
            return local.scale
        return min(local.scale, float(self.settings.bound / update_norm(local).detach()))
