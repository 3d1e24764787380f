"""The coordinate-wise median (Yin et al., 2018).

It treats BatchNorm statistics like parameters, and ignores sample counts. The median of an even
number of values is the mean of the middle two.
"""

from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Defense, Round, Verdict
from fedml_filterfl.defenses.common.averages import trim_uploads


@register_defense("median")
class Median(Defense):
    """Takes the median of each coordinate (COMED)."""

    def aggregate(self, round: Round) -> Verdict:
        """Trim all but the middle."""
        return trim_uploads(round, len(round.uploads))
