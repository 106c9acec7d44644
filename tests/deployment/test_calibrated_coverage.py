"""Each claim of `calibrate` holds at its rate, and a broken variant of it is caught.

The population is a finite table, so the true rates are exact. Calibration rows are drawn from it
with replacement.
"""

import numpy as np
import pytest
from scipy import stats
from toys import blob_tasks, quick

from skmeta.estimators import held_out_rows
from skmeta.estimators.few_shot import adapted_of
from skmeta.estimators.held_out_rows import RowThresholds
from skmeta.evidence.thresholds import prediction_sets
from skmeta.tasks.predictions import Predicted

pytestmark = pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")
N_TRIALS = 120
DELTA = 0.1


class Study:
    def __init__(self):
        estimator = quick(module_params={"hidden": 4}).fit(blob_tasks(4, width=3))
        (task,) = blob_tasks(1, ways=4, shots=3, queries=1000, width=3, noise=0.7, seed=3)
        self.model = estimator.adapt(task.X_support, task.y_support)
        self.X, self.y = task.X_query, task.y_query
        self.is_wrong = self.model.predict(self.X) != self.y

    def rates(self, measure, n_rows):
        rng = np.random.default_rng(0)
        draws = rng.integers(len(self.y), size=(N_TRIALS, n_rows))
        return np.array([measure(self.model.calibrate(self.X[i], self.y[i])) for i in draws])

    def missed(self, sets):
        return ~sets[np.arange(len(self.y)), self.y]


@pytest.fixture(scope="module")
def study():
    return Study()


def fails_too_often(failures):
    return stats.binom.sf(failures.sum() - 1, len(failures), DELTA) < 0.005


def is_above(rates, alpha):
    return stats.ttest_1samp(rates, alpha, alternative="greater").pvalue < 0.005


def plain_quantile(self, scores, alpha, delta):
    return float(np.quantile(scores, 1 - alpha)) if len(scores) else np.inf


def test_the_certificate_covers_the_error_and_the_measured_error_does_not(study):
    def measure(model):
        certificate = model.certificate_(DELTA)
        return certificate, certificate.empirical

    bounds, measured = (study.rates(measure, 100) < study.is_wrong.mean()).T
    assert not fails_too_often(bounds) and fails_too_often(measured)


@pytest.mark.parametrize("is_broken", [False, True])
def test_sets_and_strangers_keep_their_rates(study, is_broken, monkeypatch):
    if is_broken:
        monkeypatch.setattr(RowThresholds, "_largest_score", plain_quantile)
    scores = study.model.score_samples(study.X)
    predicted = Predicted.of_rows(study.model.predict_proba(study.X), study.model.classes_)

    def measure(model):  # The public calls are these rules, after a pass over all rows each.
        thresholds = adapted_of(model).row_thresholds(1)
        by_class = study.missed(prediction_sets(thresholds, predicted, 0.25, None, by_class=True))
        sets = [prediction_sets(thresholds, predicted, 0.1, d, False) for d in (None, DELTA)]
        return [
            *(study.missed(each).mean() for each in sets),
            *((scores < thresholds.least_familiarity(0.1, d)).mean() for d in (None, DELTA)),
            *(by_class[study.y == label].mean() for label in range(4)),
        ]

    sets, sure_sets, known, sure_known, *by_class = study.rates(measure, 29).T
    assert is_above(sets, 0.1) == is_above(known, 0.1) == is_broken
    assert fails_too_often(sure_sets > 0.1) == fails_too_often(sure_known > 0.1) == is_broken
    assert any(is_above(rates, 0.25) for rates in by_class) == is_broken
    if not is_broken:  # With 29 rows the rate is exactly 3 in 30.
        assert min(sets.mean(), known.mean()) > 0.085


@pytest.mark.parametrize("is_broken", [False, True])
def test_answered_rows_keep_their_error(study, is_broken, monkeypatch):
    if is_broken:
        monkeypatch.setattr(held_out_rows, "binomial_bound", lambda wrong, n, delta: wrong / n)
    most = 0.85 * study.is_wrong.mean()

    def measure(model):
        is_answered = model.can_answer(study.X, most, DELTA)
        return study.is_wrong[is_answered].sum() / max(1, is_answered.sum()), is_answered.mean()

    errors, answered = study.rates(measure, 300).T
    assert fails_too_often(errors > most) == is_broken
    assert answered.mean() > 0.4
