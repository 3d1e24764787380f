"""A run's headline figures, from its two tables."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fedml_filterfl.core.screening import SCREENED

if TYPE_CHECKING:
    import pandas as pd

LAST_EVALUATIONS = 4
FAR_APART = 2.0
"""Points between a headline figure and the final model's that a reader must be told of."""


def measure(metrics: pd.DataFrame | None, decisions: pd.DataFrame) -> dict[str, Any]:
    """Return the figures of ``summary.json``, in per cent. One that does not apply is None.

    An upload that screening removed is neither the defense's catch nor its false alarm.
    """
    screened = decisions.reason.astype(str).str.startswith(SCREENED)
    poisoned, honest = (decisions.malicious == kind for kind in (1, 0))
    return {
        **({"ma": None, "asr": None} if metrics is None else _of_the_model(metrics)),
        "far": _mean(100 * (1 - decisions.excluded[poisoned & ~screened])),
        "frr": _mean(100 * decisions.excluded[honest & ~screened]),
        **_of_the_scores(ranked_scores(decisions)),
        "uploads": {
            "poisoned": int(poisoned.sum()),
            "poisoned_screened": int((poisoned & screened).sum()),
            "poisoned_accepted": int((decisions.excluded[poisoned] == 0).sum()),
            "honest": int(honest.sum()),
            "honest_screened": int((honest & screened).sum()),
            "honest_rejected": int(decisions.excluded[honest & ~screened].sum()),
        },
    }


def _of_the_model(metrics: pd.DataFrame) -> dict[str, float | None]:
    last = metrics.tail(LAST_EVALUATIONS)
    means = {name: _mean(last[name]) for name in metrics if name.startswith(("ma", "asr"))}
    return means | {f"final_{name}": _mean(last[name].tail(1)) for name in ("ma", "asr")}


def ranked_scores(decisions: pd.DataFrame) -> pd.DataFrame:
    """Return the uploads that a defense has judged, with their ``rank``; none if it has no scores.

    One with no score, such as a banned client's, ranks last if accepted and first if excluded.
    """
    judged = decisions[~decisions.reason.astype(str).str.startswith(SCREENED)]
    scores = judged.score.astype(float).fillna((judged.excluded - 0.5) * math.inf)
    return judged.assign(rank=scores.rank())[: len(judged) if judged.score.count() else 0]


def _of_the_scores(ranked: pd.DataFrame) -> dict[str, float | None]:
    poisoned, honest = (ranked["rank"][ranked.malicious == kind] for kind in (1, 0))
    if poisoned.empty or honest.empty:
        return {"auc": None, "tpr_at_1": None}
    beaten = poisoned.mean() - (len(poisoned) + 1) / 2  # Mann and Whitney's U, for each
    # Over this lie at most 1 % of the honest uploads. Ties are never split.
    threshold = honest.sort_values(ascending=False).iloc[len(honest) // 100]
    return {
        "auc": round(float(100 * beaten / len(honest)), 4),
        "tpr_at_1": _mean(100 * (poisoned > threshold)),
    }


def still_moving(figures: Mapping[str, Any]) -> bool:
    """Tell whether the mean of the last tests misstates the final model."""
    names = [name for name in ("ma", "asr") if figures.get(name) is not None]
    return any(abs(figures[name] - figures[f"final_{name}"]) > FAR_APART for name in names)


def cautions_on(figures: Mapping[str, Any]) -> list[str]:
    """Say how the result of :func:`measure` could be misread."""
    cautions, uploads = [], figures["uploads"]
    if still_moving(figures):
        cautions.append(
            f"MA and ASR are means of the last {LAST_EVALUATIONS} tests, and were still moving: "
            f"the final model is over {FAR_APART:g} points away (final_ma, final_asr)."
        )
    return cautions + [
        f"{count} of {uploads[kind]} {kind} uploads were malformed, as when training diverges. "
        "They were screened out before the defense, and count in neither FAR nor FRR."
        for kind in ("poisoned", "honest")
        if (count := uploads[f"{kind}_screened"])
    ]


def _mean(values: pd.Series) -> float | None:
    return round(float(values.mean()), 4) if values.count() else None
