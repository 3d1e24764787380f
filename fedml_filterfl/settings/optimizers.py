"""Settings of the federated algorithm: FedAvg, FedOpt or FedProx."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from fedml_filterfl.core.component import Options
from fedml_filterfl.settings.types import AnyCase

OWN_KEYS = {
    "FedAvg": (),
    "FedOpt": ("server_optimizer", "server_lr", "server_momentum", "server_tau", "server_formulas"),
    "FedProx": ("fedprox_mu",),
}
_AS_FEDML_SPELLS = BeforeValidator(
    lambda value: next((n for n in OWN_KEYS if n.lower() == str(value).strip().lower()), value)
)


class OptimizerArgs(Options):
    """The federated algorithm. FedML keeps these keys in `train_args`."""

    federated_optimizer: Annotated[Literal["FedAvg", "FedOpt", "FedProx"], _AS_FEDML_SPELLS] = (
        "FedAvg"
    )
    """`FedAvg`, `FedOpt` with an optimiser on the server, or `FedProx` with a proximal term."""
    server_optimizer: Annotated[Literal["sgd", "adam", "adagrad", "yogi"], AnyCase] = "sgd"
    """FedOpt's rule: `sgd`, `adam`, `adagrad` or `yogi`."""
    server_lr: PositiveFloat | None = None
    """FedOpt's rate. By default 1 for `sgd`, and otherwise 0.01."""
    server_momentum: float = Field(0.9, ge=0, lt=1)
    """The momentum of `sgd`, or β₁ of `adam` and `yogi`."""
    server_tau: PositiveFloat = 0.001
    """What the adaptive rules add to √v."""
    server_formulas: Annotated[Literal["paper", "pytorch"], AnyCase] = "paper"
    """The adaptive rules as Reddi et al. give them, or with `pytorch` as FedML has them."""
    fedprox_mu: NonNegativeFloat = 0.01
    """FedProx adds μ/2 · ‖w − G‖² to each client's loss."""

    def server_rate(self) -> float:
        """Return the number by which the server multiplies a round's step, where there is one."""
        linear = (self.federated_optimizer, self.server_optimizer) == ("FedOpt", "sgd")
        return self.resolved_server_lr() if linear else 1.0

    def resolved_server_lr(self) -> float:
        """Return ``server_lr``, or its default for the rule."""
        return self.server_lr or (1.0 if self.server_optimizer == "sgd" else 0.01)


def unread_keys(algorithm: str, rule: str) -> list[str]:
    """Return those of the keys above that cannot change this algorithm's result."""
    unread = [key for name, keys in OWN_KEYS.items() if name != algorithm for key in keys]
    if algorithm == "FedOpt":
        by_rule = {"sgd": ["server_tau", "server_formulas"], "adagrad": ["server_momentum"]}
        unread += by_rule.get(rule, [])
    return unread


def idle_keys(settings: OptimizerArgs) -> tuple[str, ...]:
    """Return a notice if any of those keys is not at its default."""
    algorithm, rule = settings.federated_optimizer, settings.server_optimizer
    fields, used = OptimizerArgs.model_fields, algorithm + f" with {rule}" * (algorithm == "FedOpt")
    idle = [k for k in unread_keys(algorithm, rule) if getattr(settings, k) != fields[k].default]
    return (f"{used} does not read {', '.join(idle)}",) * bool(idle)
