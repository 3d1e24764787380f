"""Sharpening triggers against single uploads, by projected ascent on J in pixel space."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedml_filterfl.defenses.filterfl.probe import Probe, objective
from fedml_filterfl.defenses.filterfl.settings import FilterSettings


@torch.enable_grad()
def sharpen(
    settings: FilterSettings, old: Probe, uploads: Sequence[Probe], starts: Tensor, classes: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the best trigger for each upload, and its class, by successive halving.

    ``starts`` has a trigger for every class, and ``classes`` is shaped (uploads, candidates).
    Fewer candidates get more samples, so every step costs the same. The uploads share each pass
    through the old model.
    """
    triggers, steps = starts[classes], settings.sharpen_steps

    def value(triggers: Tensor, step: int) -> Tensor:
        rows = rotating_rows(old.samples, step, max(1, len(old.samples) // classes.shape[1]))
        new = torch.cat([upload(own, rows) for upload, own in zip(uploads, triggers, strict=True)])
        known = old(triggers.flatten(0, 1), rows)
        return objective(new, known, classes.flatten(), settings.penalty).view(classes.shape)

    for step in range(steps):
        values = value(triggers.requires_grad_(), step)
        slope = torch.autograd.grad(values.sum(), triggers)[0].nan_to_num_(0, 0, 0)
        length = settings.radius * (1 - step / steps)
        moved = triggers.detach() + length * slope / _norms(slope).clamp(min=1e-12)
        triggers = project(moved, settings.radius)
        if step:  # before that, the values are those of triggers fitted to the mean upload
            triggers, classes = _top(triggers, classes, values, (classes.shape[1] + 1) // 2)
    if classes.shape[1] > 1:
        triggers, classes = _top(triggers, classes, value(triggers, steps), 1)
    return triggers[:, 0], classes[:, 0]


def rotating_rows(samples: Tensor, step: int, count: int) -> Tensor:
    """Return the ``count`` samples whose turn it is in ``step``."""
    return torch.arange(step * count, (step + 1) * count, device=samples.device) % len(samples)


def project(triggers: Tensor, radius: float) -> Tensor:
    """Shrink each trigger to an L2 norm of at most ``radius``."""
    return triggers * (radius / _norms(triggers).clamp(min=radius))


def _top(triggers: Tensor, classes: Tensor, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    kept = values.argsort(dim=1, descending=True, stable=True)[:, :count]
    return triggers.take_along_dim(kept[..., None, None, None], 1), classes.gather(1, kept)


def _norms(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(-3, -2, -1), keepdim=True)
