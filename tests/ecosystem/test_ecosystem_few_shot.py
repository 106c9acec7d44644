"""`FewShotClassifier` wherever a classifier of rows is taken."""

import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.inspection import permutation_importance
from sklearn.model_selection import KFold, cross_val_score
from toys import ESTIMATORS, blob_tasks, quick

from skmeta import FewShotClassifier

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
