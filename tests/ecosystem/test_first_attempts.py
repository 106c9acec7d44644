import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from toys import line_pairs, quick

from skmeta import Task
from skmeta.metrics import task_scorer

PAIRS = line_pairs(8)


def test_a_groupby_or_two_lists_get_the_remedy():
    with pytest.raises(TypeError, match="tasks_from_groups"):
        quick().fit(pd.DataFrame({"id": [1, 2], "x": [0.0, 1.0]}).groupby("id"))
    with pytest.raises(ValueError, match=r"list\(zip\(X, y\)\)"):
        quick().fit([X for X, _ in PAIRS], [y for _, y in PAIRS])


def test_a_delta_that_looks_like_a_confidence_is_pointed_out():
    assert "pass delta=0.05" in str(quick().fit(PAIRS).certificate_(0.95))


@pytest.mark.filterwarnings("ignore:Only one class")
def test_tasks_on_which_a_metric_is_undefined_are_left_out():
    estimator, (X, y) = quick(label_space="shared").fit(PAIRS), line_pairs(1, seed=1)[0]
    tasks = [Task(X, y, X, y), Task(X, y, X, np.ones_like(y))]
    scorer = task_scorer(roc_auc_score, response_method="predict_proba")
    with pytest.warns(UserWarning, match="undefined for 1 of 2 tasks"):
        assert scorer(estimator, tasks) == scorer(estimator, tasks[:1])
