"""FilterFL's Step 3: which uploads to exclude, and why."""

from collections.abc import Sequence
from statistics import NormalDist

from fedml_filterfl.defenses.base import Decision
from fedml_filterfl.defenses.filterfl.calibration import SIGNALS, score
from fedml_filterfl.defenses.filterfl.history import History
from fedml_filterfl.defenses.filterfl.settings import FilterSettings


def exclude(
    settings: FilterSettings, history: History, widths: Sequence[int], count: int
) -> list[Decision]:
    """Decide on the last ``count`` uploads. An honest one's score is about standard normal."""
    if len(history) == 1:
        return [Decision(None, True, reason="no other upload to compare it with")]
    scores = score(settings, history, widths)
    threshold = NormalDist().inv_cdf(1 - settings.false_alarm_rate)

    def decide(total: float, signals: list[float], common: bool) -> Decision:
        if common:
            reason = "answers a trigger that many uploads share and others ignore"
            return Decision(threshold + max(total, 1), True, reason=reason)
        if total <= threshold:
            return Decision(total)
        ranked = sorted(zip(signals, SIGNALS, strict=True), reverse=True)
        return Decision(total, True, reason="; ".join(f"{name} {z:.1f}" for z, name in ranked))

    columns = scores.normal(), scores.signals.T, history.multiples > settings.majority_ratio
    rows = zip(*(column[-count:].tolist() for column in columns), strict=True)
    return [decide(*row) for row in rows]
