"""Settings that all attacks share. An attack may bring its own defaults for them."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from fedml_filterfl.core.component import Options
from fedml_filterfl.settings.types import AnyCase, Epochs, Fraction, Name, Several


@dataclass(frozen=True)
class SameAs:
    """Among an attack's defaults, stands for the value of another key."""

    key: str


class AttackArgs(Options):
    """Who attacks, when and how."""

    enable_attack: bool = False
    """On by default when `attack_type` is given."""
    attack_type: Name = "badnets"
    """A name from `filterfl list`, or `none`."""
    attack_trigger: Name | None = None
    """The trigger for an `attack_type` that is a training rule. By default, `badnets`."""
    attack_training: Name | None = None
    """The training rule for an `attack_type` that is a trigger. By default, plain training."""
    attack_target: Annotated[tuple[NonNegativeInt, ...], Several, Field(min_length=1)] = (7,)
    """The class that triggered images should get. In a list, each has its own trigger."""
    attack_malicious_fraction: Fraction = 0.1
    """Share of all clients that are malicious, drawn once."""
    attack_poison_rate: Fraction = 0.3
    """Share of an attacker's images that is poisoned, for all targets together. 0: a placebo."""
    attack_pool_data: bool = False
    """Attackers draw each epoch, as long as their own, from all the attackers' images."""
    attack_epochs: Epochs = 6
    """Local epochs of an attacker, or a range as for `epochs`."""
    attack_learning_rate: PositiveFloat = 0.01
    """An attacker's rate in round 1."""
    attack_anneal: bool = False
    """Lower that rate along half a cosine over a local round's epochs."""
    attack_schedule: Annotated[Literal["multiple", "single"], AnyCase] = "multiple"
    """`multiple`: attackers poison whenever they are sampled. `single`: one forced, scaled shot."""
    attack_start_round: NonNegativeInt = 0
    """First round with poisoned uploads. For `single`, 0 is the first of the last tenth."""
    attack_stop_round: PositiveInt | None = None
    """Last round with poisoned uploads. Outside these rounds attackers train honestly."""
    attack_per_round: PositiveInt | None = None
    """For `multiple`: exactly so many attackers in each round, in place of ordinary sampling."""
    attack_scale: Annotated[PositiveFloat | Literal["auto"], AnyCase] = 1.0
    """Multiplies the update. `auto`, the default for `single`, cancels the server's step size."""
    attack_scale_buffers: bool = True
    """Scale BatchNorm statistics too, keeping variances positive."""
    attack_floor: bool = True
    """Measure `asr_floor` for an optimised trigger. It doubles the search."""

    @field_validator("attack_target")
    @classmethod
    def _distinct(cls, targets: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(targets)) < len(targets):
            raise ValueError("names a class twice")
        return targets

    @field_validator("attack_target", "attack_scale", mode="before")
    @classmethod
    def _no_booleans(cls, value: Any) -> Any:
        if any(isinstance(v, bool) for v in (value if isinstance(value, list) else [value])):
            raise ValueError("must be a number")
        return value
