"""An attacker's update: its norm, its scaling, and what an honest one would be."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fedml_filterfl.attacks.base import AttackTurn
from fedml_filterfl.training import Turn, fit
from fedml_filterfl.updates import trainable

MIN_VARIANCE = 1e-5


def parameter_pairs(turn: Turn) -> list[tuple[nn.Parameter, Tensor]]:
    """Return each parameter that trains with its value in the global one."""
    return [(now, turn.received[name]) for name, now in trainable(turn.model).items()]


def update_norm(turn: Turn) -> Tensor:
    """Return ‖w − G‖₂ over all parameters. It has a gradient, which is 0 at w = G."""
    norms = [torch.linalg.vector_norm(now - start) for now, start in parameter_pairs(turn)]
    return torch.linalg.vector_norm(torch.stack(norms))


@torch.no_grad()
def scale_update(turn: Turn, factor: float, *, buffers: float = 1) -> None:
    """Make the model G + factor·(w − G), with a factor of their own for float ``buffers``.

    Counters stay, and variances stay positive.
    """
    for now, start in parameter_pairs(turn):
        now.sub_(start).mul_(factor).add_(start)
    for name, buffer in turn.model.named_buffers() if buffers != 1 else ():
        if name in turn.received and buffer.is_floating_point():
            start = turn.received[name]
            buffer.copy_(((buffer - start) * buffers + start).where(start.isfinite(), buffer))
            if name.endswith("running_var"):
                buffer.clamp_(min=MIN_VARIANCE)


def honest_norm(turn: AttackTurn) -> float:
    """Return the norm of the update that this client would honestly send. Call before training."""
    fit(replace(turn, recipe=turn.honest))
    norm = float(update_norm(turn).detach())
    turn.model.load_state_dict(turn.received)
    return norm
