"""Model replacement (Bagdasaryan et al., 2020): upload G + γ·(X − G), so that the average is X.

It is plain poisoned training in the single schedule, which does the scaling. FedML's attack of
this name only scales an honest update, and plants no backdoor.
"""

from typing import ClassVar

from fedml_filterfl.attacks.base import TrainingRule
from fedml_filterfl.core.registry import register_attack


@register_attack("model_replacement")
class ModelReplacement(TrainingRule):
    """One update, scaled so that the attacker's model takes the global model's place."""

    defaults: ClassVar = {"attack_schedule": "single", "attack_scale": "auto"}
