"""One score for each upload, calibrated on the uploads that look honest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from scipy import special
from torch import Tensor
from torch.nn import functional as F

from fedml_filterfl.defenses.filterfl.history import History
from fedml_filterfl.defenses.filterfl.novelty import novelty
from fedml_filterfl.defenses.filterfl.settings import FilterSettings

SIGNALS = ("novelty", "unlearning", "length")


@dataclass(frozen=True)
class Chance:
    """Student's t: how a further honest upload scores, given how few have set the scale."""

    freedom: float
    scale: float

    @classmethod
    def of(cls, honest: Tensor, prior: float) -> Self:
        """The least spreads count as ``prior`` more uploads."""
        count = max(2, int(honest.sum()))
        return cls(count - 1 + prior, math.sqrt(1 + 1 / count))

    def beyond(self, scores: Tensor) -> Tensor:
        """Return the share of honest uploads that pass each score."""
        return torch.from_numpy(special.stdtr(self.freedom, -scores.double().numpy() / self.scale))

    def limit(self, share: float) -> float:
        """Return the score that a ``share`` of honest uploads pass."""
        return -float(special.stdtrit(self.freedom, share)) * self.scale


@dataclass(frozen=True)
class Scores:
    """In standard deviations of the honest uploads."""

    signals: Tensor
    """Shaped (``SIGNALS``, uploads)."""
    honest: Tensor
    """Marks the uploads that have calibrated them."""
    chance: Chance

    @property
    def total(self) -> Tensor:
        """Each upload's highest signal."""
        return self.signals.amax(0)

    def normal(self) -> Tensor:
        """Return ``total`` on the normal scale, by Šidák's correction for the several signals."""
        tails = self.chance.beyond(self.total).clamp(1e-300, 1 - 1e-5)
        return -torch.special.ndtri(-torch.expm1(len(SIGNALS) * torch.log1p(-tails)))


def score(settings: FilterSettings, history: History, widths: Sequence[int]) -> Scores:
    """Score every upload of ``history``.

    Attackers hide each other's novelty, so an upload's first references are those least like it.
    Its next ones are those that then score lowest. Its witnesses are those most like it.
    """
    strangers = history.clients[:, None] != history.clients
    eligible = history.multiples <= math.sqrt(settings.majority_ratio)
    others, sharing = strangers & eligible, _sharing(history, settings.noise)
    witnesses = _mean(history.moments, (sharing.relu() + 1e-6) * strangers)

    def against(suspicion: Tensor) -> Scores:
        references = _mean(history.moments, _lowest(suspicion, others, settings.trusted).float())
        views = novelty(history.moments, references, witnesses, widths, settings.ridge)
        evidence = torch.cat([views.flatten(0, 1), history.unlearning[None], history.lengths[None]])
        return _calibrate(settings, history, evidence, eligible, sharing)

    scores = against(_likeness(history))
    for _ in range(2):
        scores = against(scores.total.expand_as(others))
    return scores


def _calibrate(
    settings: FilterSettings, history: History, evidence: Tensor, eligible: Tensor, sharing: Tensor
) -> Scores:
    """Standardise the evidence by the honest uploads, which a forward search finds."""
    evidence = evidence - _levels(evidence, history.rounds, eligible, settings.trusted / 2)
    # Bonferroni's bound: a round seldom loses an honest upload from the calibration.
    rate = settings.false_alarm_rate / int((history.rounds == history.rounds[-1]).sum())

    def by(honest: Tensor) -> Scores:
        views = _standard(evidence[:-2], honest, settings.least_spread)
        rows = (settings.sharpness * views).logsumexp(0), *evidence[-2:]
        floors = settings.least_spread, settings.least_unlearning, settings.least_length
        pairs = zip(rows, floors, strict=True)
        signals = torch.stack([_standard(row, honest, floor) for row, floor in pairs])
        chance = Chance.of(honest, settings.prior)
        most = chance.limit(rate)
        learned = signals[:2]  # a direction says nothing of length
        signals[:2] = _standard(learned + learned.clamp(-most, most) @ sharing.T, honest, 1)
        return Scores(signals, honest, chance)

    scores = by(eligible)
    for _ in range(2):
        scores = by(_lowest(scores.total, eligible, settings.trusted))
    for _ in range(len(history)):
        grown = scores.honest | eligible & (scores.total < scores.chance.limit(rate))
        if grown.equal(scores.honest):
            break
        scores = by(grown)
    return scores


def _levels(evidence: Tensor, rounds: Tensor, eligible: Tensor, share: float) -> Tensor:
    """Return what is usual in each upload's round, as the evidence drifts with training."""
    usable = evidence.where(eligible, torch.nan)
    levels = usable.nanquantile(share, 1, keepdim=True).nan_to_num(0).repeat(1, len(rounds))
    for round in rounds.unique():
        members = rounds == round
        if (members & eligible).sum() > 2:
            levels[:, members] = usable[:, members].nanquantile(share, 1, keepdim=True)
    return levels


def _mean(rows: Tensor, weights: Tensor) -> Tensor:
    return F.normalize(weights, p=1, dim=1) @ rows


def _sharing(history: History, noise: float) -> Tensor:
    """Return the matrix that predicts each upload's evidence from other clients' uploads.

    It is kernel ridge regression on the directions, which leaves out one client at a time.
    """
    identity = torch.eye(len(history))
    precision = torch.linalg.inv(history.directions @ history.directions.T + noise * identity)
    own = precision * (history.clients[:, None] == history.clients)
    return identity - torch.linalg.solve(own, precision)


def _likeness(history: History) -> Tensor:
    """Return the cosines of the directions, less the mean of their rounds."""
    together = F.normalize((history.rounds[:, None] == history.rounds).float(), p=1, dim=1)
    directions = F.normalize(history.directions - together @ history.directions)
    return directions @ directions.T


def _lowest(values: Tensor, among: Tensor, share: float) -> Tensor:
    """Mark the lowest ``share`` of the ``values`` that ``among`` marks, in each row."""
    most = values.where(among, torch.nan).nanquantile(share, -1, True, interpolation="higher")
    return among & (values <= most)


def _standard(values: Tensor, honest: Tensor, least: float = 0) -> Tensor:
    """Standardise each row by its ``honest`` columns. One in which they agree says nothing."""
    if honest.sum() < 2:
        return torch.zeros_like(values)
    spread, mean = torch.std_mean(values[..., honest], -1, keepdim=True)
    return (values - mean) / spread.clamp(min=max(least, 1e-5))
