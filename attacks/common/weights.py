"""An attacker's update: its norm, its scaling, and what an honest one would be."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fedml_filterfl.attacks.base import AttackRound
from fedml_filterfl.core.updates import trainable
from fedml_filterfl.learning.training import LocalRound, fit

MIN_VARIANCE = 1e-5


def parameter_pairs(local: LocalRound) -> list[tuple[nn.Parameter, Tensor]]:
    """Return each parameter that trains with its value in the global one."""
    return [(now, local.received[name]) for name, now in trainable(local.model).items()]


def update_norm(local: LocalRound) -> Tensor:
    """Return ‖w − G‖₂ over all parameters. It has a gradient, which is 0 at w = G."""
    norms = [torch.linalg.vector_norm(now - start) for now, start in parameter_pairs(local)]
    return torch.linalg.vector_norm(torch.stack(norms))


@torch.no_grad()
def scale_update(local: LocalRound, factor: float, *, buffers: float = 1) -> None:
    """Make the model G + factor·(w − G), with a factor of their own for float ``buffers``.

    Counters stay, and variances stay positive.
    """
    for now, start in parameter_pairs(local):
        now.sub_(start).mul_(factor).add_(start)
    for name, buffer in local.model.named_buffers() if buffers != 1 else ():
        if name in local.received and buffer.is_floating_point():
            start = local.received[name]
            buffer.copy_(((buffer - start) * buffers + start).where(start.isfinite(), buffer))
            if name.endswith("running_var"):
                buffer.clamp_(min=MIN_VARIANCE)


def honest_norm(local: AttackRound) -> float:
    """Return the norm of the update that this client would honestly send. Call before training."""
    fit(replace(local, recipe=local.honest))
    norm = float(update_norm(local).detach())
    local.model.load_state_dict(local.received)
    return norm
