"""Coordinate-wise median and trimmed mean (Yin et al., 2018), and SLSGD (Xie et al., 2019).

They treat BatchNorm statistics like parameters, and ignore sample counts. The median of an even
number of values is the mean of the middle two. FilterFL's "3 extreme values" of 10 is read as 3
on each side. A round that has lost uploads trims no further than to the median.
"""

from functools import cache

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from fedml_filterfl.component import Options
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.defenses.geometry import by_coordinate
from fedml_filterfl.errors import InputError
from fedml_filterfl.registry import register_defense
from fedml_filterfl.updates import weighted_mean


@cache
def _sorting_network(count: int) -> list[tuple[int, int]]:
    """Return the comparisons of Batcher's odd-even merge sort."""
    powers = [1 << bit for bit in range((count - 1).bit_length())]
    return [
        (low, low + gap)
        for run in powers
        for gap in reversed(powers[: run.bit_length()])
        for start in range(gap % run, count - gap, 2 * gap)
        for low in range(start, min(start + gap, count - gap))
        if low // (2 * run) == (low + gap) // (2 * run)
    ]


def trimmed_mean(block: Tensor, trim: int) -> Tensor:
    """Return each column's mean without its ``trim`` lowest and highest. Overwrites ``block``."""
    if block.is_cuda:
        block = block.sort(0).values
    else:  # whole rows compare in vector instructions, where ``sort`` takes a column at a time
        rows, spare = list(block), torch.empty_like(block[0])
        for low, high in _sorting_network(len(rows)):
            torch.minimum(rows[low], rows[high], out=spare)
            torch.maximum(rows[low], rows[high], out=rows[high])
            rows[low], spare = spare, rows[low]
        block = torch.stack(rows)
    middle = block[trim : len(block) - trim]
    return middle.mean(0, dtype=torch.float64).to(block.dtype)


def _trim(round: Round, trim: int) -> Verdict:
    trim = min(trim, (len(round.uploads) - 1) // 2)
    names = round.layout.parameters + round.layout.buffers
    weights = by_coordinate(round.discounted(), names, lambda block: trimmed_mean(block, trim))
    return Verdict(round.previous | weights, [Decision()] * len(round.uploads))


@register_defense("median")
class Median(Defense):
    """Takes the median of each coordinate (COMED)."""

    def aggregate(self, round: Round) -> Verdict:
        """Trim all but the middle."""
        return _trim(round, len(round.uploads))


@register_defense("trimmed_mean")
class TrimmedMean(Defense):
    """Averages each coordinate without its lowest and highest values."""

    class Settings(Options):
        trim: NonNegativeInt | None = None
        """Values dropped on each side, of a round's n. By default ⌊0.3 n⌋."""

    settings: Settings

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        count = setup.clients_per_round
        self._trim = 3 * count // 10 if settings.trim is None else settings.trim
        if 2 * self._trim >= count:
            raise InputError(
                f"trimming {self._trim} values on each side leaves none of {count} clients a "
                f"round: trimmed_mean_trim and slsgd_trim can be at most {(count - 1) // 2}"
            )

    def aggregate(self, round: Round) -> Verdict:
        """Trim and average."""
        return _trim(round, self._trim)


@register_defense("slsgd")
class SLSGD(TrimmedMean):
    """Moves the global model part of the way to the trimmed mean."""

    class Settings(TrimmedMean.Settings):
        rate: float = Field(1.0, gt=0, le=1)
        """α, the trimmed mean's weight against the previous model."""

    settings: Settings

    @classmethod
    def server_rates(cls, settings: Settings) -> tuple[float, float]:
        """α shortens the whole step."""
        return settings.rate, settings.rate

    def aggregate(self, round: Round) -> Verdict:
        """Take the moving average."""
        verdict, rate = super().aggregate(round), self.settings.rate
        weights = weighted_mean([round.previous, verdict.weights], [1 - rate, rate])
        return Verdict(weights, verdict.decisions)
