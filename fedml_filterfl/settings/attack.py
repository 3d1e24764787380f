"""Settings that all attacks share. An attack may bring its own defaults for them."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fedml_filterfl.component import Options
from fedml_filterfl.settings.types import Fraction, Name, Several


class AttackArgs(Options):
    """Who attacks, when and how."""

    enable_attack: bool = False
    """On by default when `attack_type` is given."""
    attack_type: Name = "badnets"
    """A name from `filterfl list`, or `none`."""
    attack_target: Annotated[tuple[NonNegativeInt, ...], Several, Field(min_length=1)] = (7,)
    """The class that triggered images should get."""
    attack_malicious_fraction: Fraction = 0.1
    """Share of all clients that are malicious, drawn once."""
    attack_poison_rate: float = Field(0.3, gt=0, le=1)
    """Share of each of an attacker's batches that is poisoned."""
    attack_epochs: PositiveInt = 6
    """Local epochs of an attacker."""
    attack_learning_rate: PositiveFloat = 0.01
    """An attacker's rate in round 1."""
    attack_start_round: NonNegativeInt = 0
    """First round with poisoned uploads. Until then attackers train honestly."""
    attack_schedule: Name = Field("multiple", pattern="^multiple$")
    """`multiple`: attackers poison whenever they are sampled."""
