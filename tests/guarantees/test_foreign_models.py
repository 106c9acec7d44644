"""`certify`, `compare` and the scorers, on scikit-learn's models and on plain functions."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC
from toys import line_pairs, number_pairs, quick

from skmeta import PACBUSMetaRegressor, Task, bounds, certify, compare
from skmeta.losses import AbsoluteError, Custom, Tolerance
from skmeta.metrics import certificate_scorer, task_scorer

LINES = [Task(X[:10], y[:10], X[10:], y[10:]) for X, y in line_pairs(30)]
NUMBERS = [Task(X[:10], y[:10], X[10:], y[10:]) for X, y in number_pairs(30)]


def support_mean(X, y, queries):
    return np.full(len(queries), np.mean(y))


def sign(X, y, queries):
    return (queries[:, 0] > 0).astype(int)


def test_a_regressor_is_refitted_and_the_sentence_says_so():
    fits = [LinearRegression().fit(t.X_support, t.y_support).predict(t.X_query) for t in NUMBERS]
    errors = [np.minimum(abs(p - t.y_query), 8).mean() for p, t in zip(fits, NUMBERS, strict=True)]
    certificate = certify(LinearRegression(), NUMBERS, loss=AbsoluteError(8))
    assert certificate == pytest.approx(8 * bounds.dirichlet_bound(np.array(errors) / 8, 0.05))
    assert "refitted" in str(certificate) and "FrozenEstimator" in str(certificate.remarks)
    frozen = FrozenEstimator(LinearRegression().fit(*number_pairs(1, seed=5)[0]))
    assert "refitted" not in str(certify(frozen, NUMBERS))


def test_the_groups_that_choose_the_cap_are_not_certified():
    certificate = certify(support_mean, NUMBERS)
    assert certificate.n == 27 and certificate == certify(DummyRegressor(), NUMBERS)
    assert "provided that the function learned from none" in str(certificate)
    assert certify(support_mean, NUMBERS, loss=Tolerance(5)).n == 30
    marked = [Task(*pair, certifiable=False) for pair in number_pairs(2, seed=1)]
    assert certify(support_mean, marked + NUMBERS).n == 30
    with pytest.raises(ValueError, match=r"AbsoluteError\(cap\)"):
        certify(support_mean, NUMBERS[:1])


def test_a_custom_loss_has_its_own_range():
    def profit_lost(truth, answers):
        return 10 * np.mean(truth != answers) - 2

    error = certify(sign, LINES)
    assert certify(sign, LINES, loss=Custom(profit_lost, -2, 8)) == pytest.approx(10 * error - 2)
    with pytest.raises(ValueError, match="outside its stated range"):
        certify(sign, LINES, loss=Custom(profit_lost, 0, 8))
    brier = Custom(metrics.brier_score_loss, 0, 1, response_method="predict_proba")
    by_name = certify(LogisticRegression(), LINES[:8], loss="brier")
    assert certify(LogisticRegression(), LINES[:8], loss=brier) == pytest.approx(by_name)


@pytest.mark.parametrize(
    ("model", "loss", "message"),
    [
        (LinearSVC(), "brier", "no predict_proba"),
        (sign, "1-auc", "needs probabilities of shape"),
        (support_mean, None, "loss='absolute_error'"),
        (lambda X, y, queries: y, None, "there are 14 rows"),
        (lambda X, y, queries: queries[:, 0] * np.nan, Tolerance(1), "NaN"),
        (LinearRegression(), "brier", "is for classes"),
    ],
)
def test_wrong_answers_are_refused(model, loss, message):
    with pytest.raises(ValueError, match=message):
        certify(model, LINES, loss=loss)


def test_a_comparison_is_the_bound_on_paired_losses():
    def wrong_on(counts):
        return lambda X, y, queries: (np.arange(20) < counts[int(X[0, 1]) % 5]).astype(int)

    rng = np.random.default_rng(0)
    tasks = [Task([[rng.random(), i]], [0], rng.random((20, 2)), [0] * 20) for i in range(100)]
    model, baseline = wrong_on([0, 1, 2, 2, 4]), wrong_on([2, 4, 2, 6, 6])
    arrays = [Task(np.array(t.X_support), t.y_support, t.X_query, t.y_query) for t in tasks]
    better = compare(model, baseline, arrays)
    assert better == pytest.approx(-0.075283, abs=1e-6)
    assert better.empirical == pytest.approx(-0.11)
    assert "beats the baseline by at least 7.5 points in the expected error on a" in str(better)
    assert "trails the baseline by at most" in str(compare(baseline, model, arrays))


def test_both_models_get_the_same_rows_of_a_pair():
    model = quick(support_size=6).fit(line_pairs(20, seed=1))

    def twin(X, y, queries):
        assert len(X) == 6
        return model.adapt(X, y).predict(queries)

    for loss in ("error", "1-recall"):
        assert compare(model, twin, line_pairs(12), loss=loss).empirical == pytest.approx(0)
    assert "The baseline is a DummyClassifier" in str(
        compare(model, DummyClassifier(), LINES).remarks
    )
    with pytest.raises(ValueError, match="not held out"):
        compare(sign, model, line_pairs(20, seed=1))
    with pytest.raises(ValueError, match="do not pair"):
        compare(model, sign, LINES, loss="1-precision")
    with pytest.raises(TypeError, match="two classifiers"):
        compare(model, DummyRegressor(), LINES)


def test_regressors_are_compared_under_the_fitted_cap():
    model = quick(PACBUSMetaRegressor).fit(number_pairs(30, seed=1))
    cap = model.certificate_().cap
    own, other = (certify(m, NUMBERS, loss=AbsoluteError(cap)) for m in (model, support_mean))
    gap = compare(model, support_mean, NUMBERS)
    assert gap.n == 30 and gap.empirical == pytest.approx(own.empirical - other.empirical)


def test_scorers_take_what_certify_takes():
    accuracy = np.mean([np.mean(sign(None, None, t.X_query) == t.y_query) for t in LINES])
    assert task_scorer(metrics.accuracy_score)(sign, LINES) == pytest.approx(accuracy)
    assert task_scorer(metrics.r2_score)(LinearRegression(), NUMBERS) > 0.8
    scorer = certificate_scorer(loss="1-recall", pos_label=0)
    assert scorer(sign, LINES) == -certify(sign, LINES, loss="1-recall", pos_label=0)
    model = quick().fit(LINES)
    assert scorer(model, LINES) == -model.certificate_(loss="1-recall", pos_label=0)
