"""The coordinate-wise trimmed mean (Yin et al., 2018).

It treats BatchNorm statistics like parameters, and ignores sample counts. FilterFL's "3 extreme
values" of 10 is read as 3 on each side. A round that has lost uploads trims only to the median.
"""

from pydantic import NonNegativeInt

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Defense, Round, Setup, Verdict
from fedml_filterfl.defenses.common.averages import trim_uploads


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
        return trim_uploads(round, self._trim)
