"""A run's headline figures, from its two tables."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

LAST_EVALUATIONS = 4


def measure(metrics: pd.DataFrame, decisions: pd.DataFrame) -> dict[str, Any]:
    """Return the figures of ``summary.json``, in per cent. One that does not apply is None."""
    last = metrics.tail(LAST_EVALUATIONS)
    poisoned = decisions.excluded[decisions.malicious == 1]
    honest = decisions.excluded[decisions.malicious == 0]
    return {
        "rounds": int(metrics["round"].iloc[-1]),
        **{name: _mean(last[name]) for name in metrics if name.startswith(("ma", "asr"))},
        "far": _mean(100 * (1 - poisoned)),
        "frr": _mean(100 * honest),
        "uploads": {
            "poisoned": len(poisoned),
            "poisoned_accepted": int((poisoned == 0).sum()),
            "honest": len(honest),
            "honest_rejected": int(honest.sum()),
        },
    }


def _mean(values: pd.Series) -> float | None:
    return round(float(values.mean()), 4) if values.count() else None
