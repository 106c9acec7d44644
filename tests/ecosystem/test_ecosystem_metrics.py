"""Undefined metrics, routed weights, and choosing a candidate by its certificate."""

import numpy as np
import pytest
import sklearn
from sklearn import metrics
from sklearn.model_selection import GridSearchCV, cross_validate
from toys import line_pairs, quick

from skmeta import Task, TaskKFold, get_certificate
from skmeta.metrics import certificate_scorer, prefer_certified, task_scorer

PAIRS = line_pairs(16)
SCORING = {"accuracy": task_scorer(metrics.accuracy_score), "certificate": certificate_scorer()}


@pytest.fixture(scope="module")
def perfect():
    """A model without errors, on tasks of which three in four have no positives."""
    rng = np.random.default_rng(0)
    tasks = []
    for number in range(24):
        y = np.tile([0, 1], 6) * (number % 4 == 0)
        X = rng.normal(size=(12, 2)) + 20 * y[:, None]
        tasks.append(Task(X[:6], y[:6], X[6:], y[6:]))
    estimator = quick(label_space="shared", max_epochs=20).fit(tasks)
    assert estimator.score(tasks) == 1
    return estimator, tasks


@pytest.mark.parametrize(
    "name", ["recall_score", "precision_score", "f1_score", "jaccard_score", "matthews_corrcoef"]
)
def test_a_perfect_model_scores_one_though_most_tasks_have_no_positives(perfect, name):
    with pytest.warns(UserWarning, match="undefined for 18 of 24 tasks"):
        assert task_scorer(getattr(metrics, name))(*perfect) == 1


def test_a_given_zero_division_is_kept(perfect):
    assert task_scorer(metrics.recall_score, zero_division=0)(*perfect) == 0.25


@pytest.mark.parametrize("name", ["sample_weight", "importance"])
def test_routed_weights_reach_the_scorer(name):
    weights = np.arange(16.0) ** 2
    scorer = task_scorer(metrics.accuracy_score)
    routed = scorer if name == "sample_weight" else scorer.set_score_request(sample_weight=name)
    with sklearn.config_context(enable_metadata_routing=True):
        results = cross_validate(
            quick(max_epochs=0),
            PAIRS,
            cv=[(np.arange(8), np.arange(8, 16))],
            scoring=SCORING | {"accuracy": routed},
            params={name: weights},
            return_estimator=True,
        )
    (estimator,) = results["estimator"]
    weighted = estimator.score(PAIRS[8:], sample_weight=weights[8:])
    assert results["test_accuracy"] == pytest.approx([weighted])
    assert weighted != pytest.approx(estimator.score(PAIRS[8:]))


def results_of(params=None, **scores):
    results = {"params": params}
    for name, folds in scores.items():
        results |= {f"split{i}_test_{name}": fold for i, fold in enumerate(np.transpose(folds))}
        results |= {f"mean_test_{name}": np.mean(folds, 1), f"std_test_{name}": np.std(folds, 1)}
    return results


# The best has a mean of 0.9 and a standard error of 0.01.
SCORES = [[0.89, 0.91], [0.891, 0.891], [0.889, 0.889], [np.nan, np.nan], [0.895, 0.895]]


def test_the_tightest_certificate_within_a_standard_error_wins():
    certificates = -np.array([[0.4], [0.2], [0.1], [0.05], [np.nan]]).repeat(2, axis=1)
    assert prefer_certified(results_of(certificate=certificates, accuracy=SCORES)) == 1
    assert prefer_certified(results_of(certificate=certificates)) == 3


def test_with_one_score_the_largest_kl_weight_stands_in():
    params = [{"step__kl_weight": weight} for weight in (0.001, 1, np.inf, 5, 1)]
    assert prefer_certified(results_of(params, score=SCORES)) == 4
    with pytest.raises(ValueError, match="named 'certificate'"):
        prefer_certified(results_of([{"lr": 0.1}] * 5, score=SCORES))
    with pytest.raises(ValueError, match="named 'certificate'"):
        prefer_certified(results_of(params, score=SCORES, bound=SCORES))
    with pytest.raises(ValueError, match="No candidate"):
        prefer_certified(results_of(params[:1], score=[[np.nan, np.nan]]))


def test_a_search_that_pays_mostly_for_its_kl_is_pointed_to_prefer_certified():
    def certificate(**options):
        estimator = quick(max_epochs=6, lr=0.2, prior_size=0.5, prior_std=1e-4, batch_size=64)
        grid = {"kl_weight": [0, 100]}  # So narrow a prior leaves the two scores equal.
        search = GridSearchCV(estimator, grid, cv=TaskKFold(2), **options)
        return get_certificate(search.fit(line_pairs(200)))

    by_score = certificate()
    preferred = certificate(scoring=SCORING, refit=prefer_certified)
    assert preferred < by_score
    assert "prefer_certified" in str(by_score)
    assert "prefer_certified" not in str(preferred)
