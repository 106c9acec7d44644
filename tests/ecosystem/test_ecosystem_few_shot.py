"""`FewShotClassifier` wherever a classifier of rows is taken."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from mapie.classification import CrossConformalClassifier, SplitConformalClassifier
from sklearn import config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import VotingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.inspection import permutation_importance
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from toys import ESTIMATORS, blob_tasks, line_pairs, quick

from skmeta import FewShotClassifier, certify, make_task_pipeline, tasks_from_groups

CODES = np.arange(360) % 3
X = np.random.default_rng(0).normal(size=(360, 4)) * 0.3 + np.outer(CODES - 1, [1.5, 0, 0, 0])
Y = np.array(["zebra", "apple", "mango"])[CODES]


@pytest.fixture(scope="module", params=ESTIMATORS)
def est(request):
    return quick(request.param, max_epochs=1).fit(blob_tasks(12))


def test_clones_in_cross_validation_keep_the_meta_training(est):
    scores = cross_val_score(FewShotClassifier(est), X[:60], Y[:60], cv=KFold(2))
    assert scores[1] == est.adapt(X[:30], Y[:30]).score(X[30:60], Y[30:60]) > 0.8


def test_an_unfitted_estimator_is_refused(est):
    with pytest.raises(NotFittedError):
        FewShotClassifier(type(est)()).fit(X, Y)


def test_it_can_be_calibrated(est):
    calibrated = CalibratedClassifierCV(FewShotClassifier(est), cv=2).fit(X[:60], Y[:60])
    np.testing.assert_allclose(calibrated.predict_proba(X[60:]).sum(1), 1)
    assert calibrated.score(X[60:], Y[60:]) > 0.8


def test_permutation_importance_finds_the_feature_that_matters(est):
    adapted = est.adapt(X[:30], Y[:30])
    result = permutation_importance(adapted, X[30:], Y[30:], n_repeats=2, random_state=0)
    assert result.importances_mean[0] > 0.4 > 4 * result.importances_mean[1:].max()


@pytest.mark.parametrize("prefit", [True, False])
def test_mapie_gives_prediction_sets_that_cover(est, prefit):
    model = est.adapt(X[:30], Y[:30]) if prefit else FewShotClassifier(est)
    conformal = SplitConformalClassifier(model, confidence_level=0.9, prefit=prefit)
    if not prefit:
        conformal.fit(X[:30], Y[:30])
    _, sets = conformal.conformalize(X[30:180], Y[30:180]).predict_set(X[180:])
    assert sets[np.arange(180), np.unique(Y).searchsorted(Y[180:]), 0].mean() > 0.8
    assert sets.sum(1).mean() < 1.5


@cache
def with_shared_labels(labels):
    pairs = [(X, np.array(labels)[y]) for X, y in line_pairs(16)]
    return quick(label_space="shared", lr=0.05, batch_size=4).fit(pairs)


def answers_of_tools(labels):
    rows, codes = line_pairs(1, rows=90, seed=1)[0]
    model, y = FewShotClassifier(with_shared_labels(labels)), np.array(labels)[codes]
    tools = VotingClassifier([("a", model)]), CalibratedClassifierCV(model, cv=2, ensemble=False)
    found = [tool.fit(rows, y).predict(rows) == y for tool in tools]
    found.append(cross_val_predict(model, rows, y, cv=2, method="predict_proba"))
    conformal = CrossConformalClassifier(model, cv=2, random_state=0).fit_conformalize(rows, y)
    return [*found, conformal.predict_set(rows)[1]]


@pytest.mark.parametrize("labels", [(1, 2), ("no", "yes")])
def test_tools_that_renumber_the_labels_give_what_they_give_for_0_and_1(labels):
    expected = answers_of_tools((0, 1))
    assert expected[0].mean() > 0.8
    for found, wanted in zip(answers_of_tools(labels), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_numbers_stand_for_labels_only_if_all_are_there_and_never_in_adapt():
    estimator, (rows, codes) = with_shared_labels(("no", "yes")), line_pairs(1)[0]
    with pytest.raises(ValueError, match=r"\[0, 1\] are not among the model's labels"):
        estimator.adapt(rows, codes)
    with pytest.raises(ValueError, match="renumbers y needs rows of every class"):
        FewShotClassifier(estimator).fit(rows, 0 * codes)


@pytest.mark.parametrize("has_text", [False, True])
def test_mapie_takes_a_pipeline_over_named_columns(has_text):
    table = pd.DataFrame(X, columns=list("abcd"))
    parts = [(StandardScaler(), ["a", "b"])]
    if has_text:
        table["c"] = np.where(table["c"] > 0, "high", "low")
        parts.append((OneHotEncoder(), ["c"]))
    tasks = tasks_from_groups(table, Y, np.arange(360) // 30)
    pipeline = make_task_pipeline(make_column_transformer(*parts), quick()).fit(tasks)
    conformal = SplitConformalClassifier(FewShotClassifier(pipeline).fit(table[:15], Y[:15]))
    _, sets = conformal.conformalize(table[30:180], Y[30:180]).predict_set(table[180:])
    assert sets[np.arange(180), np.unique(Y).searchsorted(Y[180:]), 0].mean() > 0.8


def test_workers_of_certify_have_scikit_learns_configuration():
    step = make_column_transformer((StandardScaler(), ["x0"]))  # Only pandas output has that name.
    model = make_pipeline(StandardScaler(), step, DummyClassifier())
    with config_context(transform_output="pandas"), parallel_config(backend="threading"):
        assert certify(model, blob_tasks(4), n_jobs=2) == certify(model, blob_tasks(4))
