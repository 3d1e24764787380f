"""FilterFL's score: a push towards a trigger's class, in units of what other uploads do.

A real trigger is dormant in honest models, so only its owners score high. The weights in the units
are empirical; their last terms are in logits, for responses too small to mean anything.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

OUTLIER = 3
"""A response counts as ordinary up to this multiple of the typical one."""
SETTLED = 0.7
"""A model is settled while a typical upload is under this multiple of its own size."""
APART, LEAST_SPREAD = 8, 0.1
"""An upload stands apart at so many median deviations of the log sizes, each at least this."""
MOST_ALLOWANCE = 2
"""The most that an upload's own size divides its scores by. An attacker can choose its size."""


def upload_sizes(changes: Tensor) -> Tensor:
    """Return how far each upload has moved, from its change of logits (uploads, samples, classes).

    A change that is the same on all samples is only a bias, which no response shows.
    """
    return (changes - changes.mean(1, keepdim=True)).norm(dim=2).mean(1)


def youth(typical: Tensor, old: Tensor) -> Tensor:
    """Return 0 for a settled model with the logits ``old``, and up to 1 while uploads remake it.

    A young model lacks whole classes, and the honest clients who teach one resemble attackers.
    """
    return (typical / upload_sizes(old[None])[0] - SETTLED).nan_to_num(1).clamp(0, 1)


def stand_apart(sizes: Tensor, panel: Tensor) -> Tensor:
    """Mark the uploads that are far larger than the spread of the ``panel``'s sizes explains."""
    middle = panel.nanmedian()
    spread = (panel / middle).log().abs().nanmedian().clamp(min=LEAST_SPREAD)
    return (sizes / middle).log() > APART * spread


def specific(responses: Tensor, most: float) -> Tensor:
    """Return E less what the trigger's negative also causes, from (..., 2, triggers, classes).

    An honest client's skew raises its response to any pattern of a class's texture, whatever its
    sign, while a backdoor answers one sign. Only the share ``most`` can go, since some triggers
    resemble their own negatives.
    """
    plain, negative = responses.unbind(-3)
    limits = torch.stack([torch.zeros_like(plain), most * plain]).aminmax(dim=0)
    return plain - negative.clamp(*limits)


def pushes(responses: Tensor, classes: Tensor) -> Tensor:
    """Pick each trigger's own class from responses shaped (..., triggers, classes)."""
    return responses[..., torch.arange(len(classes), device=classes.device), classes]


def allowances(sizes: Tensor, typical: Tensor) -> Tensor:
    """Return what to divide each upload's scores by: a larger update answers everything more."""
    return (sizes / typical).nan_to_num(1).sqrt().clamp(1, MOST_ALLOWANCE)


@dataclass(frozen=True)
class Reference:
    """What ordinary uploads make of each trigger."""

    pushes: Tensor
    """Their E[c], shaped (uploads, triggers); NaN where an upload is not ordinary."""
    norm: Tensor
    """The typical ‖E‖."""
    known: Tensor
    """How far the previous model takes it as a sign of its class: R(G)[c], if that is positive.

    An honest client strengthens such features, so a push along one means less.
    """

    @classmethod
    def of(cls, responses: Tensor, old: Tensor, classes: Tensor, quantile: float) -> Reference:
        """Read it from the panel's E, in which NaN leaves an upload out, and the mean R(G)."""
        norms = responses.norm(dim=2)
        # Where most uploads are poisoned, so is the quantile; one honest upload is enough here.
        least = OUTLIER * norms.nanquantile(0, dim=0)
        norm = norms.nanquantile(quantile, dim=0).minimum(least).nan_to_num(0)
        ordinary = pushes(responses, classes).where(norms <= OUTLIER * norm, torch.nan)
        return cls(ordinary, norm, pushes(old, classes).clamp(min=0))

    def fitted_unit(self, youth: Tensor | float = 0) -> Tensor:
        """Return the push that scores 1 for the upload that a trigger was fitted to."""
        spread = self.pushes.square().nanmean(0).sqrt().nan_to_num(0)
        return spread + (0.4 + 0.5 * youth) * self.norm + 0.3 * self.known + 0.02

    def independent_unit(self, youth: Tensor | float = 0) -> Tensor:
        """Return the push that scores 1 for any other client, for whom the test is not rigged."""
        middle = self.pushes.abs().nanquantile(0.5, dim=0).nan_to_num(0)
        return 0.5 * middle + (0.04 + youth) * self.norm + self.known + 0.05
