"""Settings of client-side differential privacy."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from fedml_filterfl.core.component import Options
from fedml_filterfl.settings.types import AnyCase


def _none_if_infinite(value: Any) -> Any:
    word = value.strip().lower().lstrip("+.") if isinstance(value, str) else value
    return None if word in ("inf", "infinity", "none", math.inf) else value


class PrivacyArgs(Options):
    """Local differential privacy (LDP): a local round is one clipped, noised gradient step."""

    ldp_epsilon: Annotated[float | None, BeforeValidator(_none_if_infinite)] = Field(
        None, ge=0.01, le=400
    )
    """The most that a client spends on one record over the whole run. Unset or `inf`: no LDP."""
    ldp_delta: float = Field(1e-5, ge=1e-12, le=0.1)
    """The δ that goes with it."""
    ldp_clients: Annotated[Literal["honest", "all"], AnyCase] = "honest"
    """With `all`, attackers poison their data and then take the same private step."""
    ldp_clip: PositiveFloat = 10.0
    """The L2 norm to which each record's gradient is clipped."""
    ldp_learning_rate: PositiveFloat = 0.1
    """The private step's rate in round 1; `lr_decay` applies."""
    ldp_turns: PositiveInt | None = None
    """Local rounds that share the budget. By default, enough for all clients in 99 % of runs."""
