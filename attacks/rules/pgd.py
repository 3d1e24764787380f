"""Projected poisoning (Sun et al., 2019; Wang et al., 2020): stay in a ball around G.

The authors project every 10 batches. Here it is after every step, which costs little.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import PositiveFloat, model_validator

from fedml_filterfl.attacks.base import AttackRound, TrainingRule, Trigger
from fedml_filterfl.attacks.common.weights import (
    honest_norm,
    parameter_pairs,
    scale_update,
    update_norm,
)
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.learning.training import fit
from fedml_filterfl.settings.types import AnyCase


@register_attack("pgd")
class PGD(TrainingRule):
    """Keeps the update within a norm bound, to pass clipping and norm checks."""

    class Settings(Options):
        radius: Annotated[PositiveFloat | Literal["honest"], AnyCase] = 2.0
        """Bounds the upload, after scaling. `honest`: the norm of the client's honest update."""
        norm: Annotated[Literal["l2", "linf"], AnyCase] = "l2"
        """`l2` over all parameters, or `linf` for each."""

        @model_validator(mode="after")
        def _linf_needs_radius(self) -> PGD.Settings:
            if self.norm == "linf" and (
                self.radius == "honest" or "radius" not in self.model_fields_set
            ):
                raise ValueError("pgd_norm 'linf' needs a pgd_radius that is a number")
            return self

    settings: Settings
    defaults: ClassVar = {"attack_epochs": 10, "attack_learning_rate": 0.03, "attack_anneal": True}

    def train(self, local: AttackRound, trigger: Trigger) -> None:
        """Train on poisoned batches, and project after each step."""
        bound = self.settings.radius
        radius = (honest_norm(local) if bound == "honest" else bound) / local.scale

        def project() -> None:
            if self.settings.norm == "linf":
                for now, start in parameter_pairs(local):
                    now.clamp_(start - radius, start + radius)
            elif (norm := float(update_norm(local))) > radius:
                scale_update(local, radius / norm)

        fit(local, prepare=trigger.poisoner(local), after_step=project)
