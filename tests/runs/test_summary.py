import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from fedml_filterfl.runs.summary import measure


def figures(rows):
    return measure(None, pd.DataFrame(rows, columns=["malicious", "score", "excluded", "reason"]))


@given(*(st.lists(st.integers(0, 30), min_size=1, max_size=size) for size in (20, 350)))
def test_auc_and_the_catch_agree_with_scikit_learn(poisoned, honest):
    truth, scores = [1] * len(poisoned) + [0] * len(honest), poisoned + honest
    found = figures([(kind, score, 0, "") for kind, score in zip(truth, scores, strict=True)])
    false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
    assert found["auc"] == pytest.approx(100 * roc_auc_score(truth, scores), abs=1e-3)
    assert found["tpr_at_1"] == pytest.approx(100 * true[false <= 0.01].max(), abs=1e-3)


def test_one_false_alarm_in_a_hundred_is_allowed():
    honest = [(0, score, 0, "") for score in range(100)]
    assert figures([*honest, (1, 98.5, 0, ""), (1, 98, 0, "")])["tpr_at_1"] == 50


def test_an_upload_with_no_score_ranks_by_its_decision_and_a_screened_one_not_at_all():
    rows = [(0, 5, 0, ""), (1, None, 1, "banned"), (1, None, 0, ""), (0, None, 1, "screened: NaN")]
    assert (figures(rows)["auc"], figures(rows)["tpr_at_1"]) == (50, 50)
    assert figures([(0, None, 0, ""), (1, None, 1, "")])["auc"] is None
    assert figures([(0, 1, 0, "")])["auc"] is None
