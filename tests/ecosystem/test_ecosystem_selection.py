"""Searches, cross-validation, scorers, and what a choice costs."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import sklearn
from scipy.stats import loguniform
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score, log_loss, make_scorer, roc_auc_score
from sklearn.model_selection import (
    GridSearchCV,
    HalvingGridSearchCV,
    RandomizedSearchCV,
    cross_val_predict,
    cross_validate,
    learning_curve,
)
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from toys import ESTIMATORS, assert_same, blob_tasks, line_pairs, quick, ragged_tasks

from skmeta import (
    MetaAdaptClassifier,
    TaskKFold,
    TaskTransformer,
    get_certificate,
    make_task_pipeline,
)
from skmeta.metrics import certificate_scorer, task_scorer

both = pytest.mark.parametrize("kind", ESTIMATORS)
TASKS, CV = blob_tasks(12, noise=0.8), TaskKFold(2)
EVERY_TASK = [(np.arange(12), np.arange(12))]


def untrained(*kind, **params):
    return quick(*kind, max_epochs=0, **params)


@both
def test_a_search_reaches_nested_parameters_through_a_pipeline(kind):
    name = kind.__name__.lower()
    grid = {"pca__n_components": [2], f"{name}__module__hidden": [3, 5]}
    grid[f"{name}__optimizer__lr"] = [0.123]
    search = GridSearchCV(make_task_pipeline(PCA(), quick(kind, max_epochs=1)), grid, cv=CV).fit(
        TASKS
    )
    best, hidden = search.best_estimator_[-1], search.best_params_[f"{name}__module__hidden"]
    layers = [m for m in best.net_.module_.modules() if hasattr(m, "out_features")]
    assert [(m.in_features, m.out_features) for m in layers] == [(2, hidden)]
    assert best.net_.optimizer_.param_groups[0]["lr"] == 0.123
    assert get_certificate(search).n_candidates == 2


def test_workers_give_the_same_scores():
    pipe = make_task_pipeline(StandardScaler(), quick(max_epochs=1))
    scoring = {"accuracy": task_scorer(accuracy_score), "bound": certificate_scorer()}
    one, two = (cross_validate(pipe, TASKS, cv=CV, scoring=scoring, n_jobs=n) for n in (1, 2))
    for name in ("test_accuracy", "test_bound"):
        np.testing.assert_allclose(one[name], two[name], equal_nan=False)


@both
def test_halving_works_once_it_is_given_min_resources(kind):
    grid = {"inner_steps": [1, 2, 3]}
    with pytest.raises(ValueError):
        HalvingGridSearchCV(untrained(kind), grid, cv=CV).fit(TASKS)
    search = HalvingGridSearchCV(untrained(kind), grid, cv=CV, min_resources=4, random_state=0)
    assert get_certificate(search.fit(TASKS)).n_candidates == 3
    assert search.n_resources_ == [4, 12]


@both
@pytest.mark.parametrize("method", ["predict", "predict_proba"])
@pytest.mark.filterwarnings("ignore:The fitted certificate does not cover")
def test_cross_val_predict_gives_one_entry_per_ragged_task(kind, method):
    tasks = ragged_tasks()
    answers = cross_val_predict(untrained(kind), tasks, cv=CV, method=method)
    expected = getattr(untrained(kind).fit(tasks[1::2]), method)(tasks[::2])
    assert answers.shape == (6,)
    assert_same(answers[::2], expected)


@both
def test_a_learning_curve_runs_over_pairs(kind):
    sizes, _, scores = learning_curve(
        untrained(kind), line_pairs(12), None, cv=2, train_sizes=[3, 6], error_score="raise"
    )
    assert sizes.tolist() == [3, 6]
    assert scores.min() > 0.5


@both
@pytest.mark.parametrize("routing", [False, True])
def test_a_row_scorer_gives_nan_on_tasks_and_task_scorer_is_the_remedy(kind, routing):
    def scores(scoring):
        search = GridSearchCV(untrained(kind), {}, cv=CV, scoring=scoring, refit=False)
        with sklearn.config_context(enable_metadata_routing=routing):
            return search.fit(TASKS).cv_results_["mean_test_score"]

    with pytest.warns(UserWarning):
        assert np.isnan(scores("accuracy")).all()
    assert scores(task_scorer(accuracy_score)) == pytest.approx(scores(None))


@both
def test_task_scorer_applies_a_metric_to_each_task_and_averages_over_groups(kind):
    est = untrained(kind).fit(TASKS)
    tasks = blob_tasks(3, ways=2, noise=1.5, seed=1)
    tasks = [replace(task, group=group) for task, group in zip(tasks, "aab", strict=True)]
    labels, chances = est.predict(tasks), [p[:, 1] for p in est.predict_proba(tasks)]
    proba = {"response_method": "predict_proba"}
    for metric, answers, options, sign in [
        (f1_score, labels, {}, 1),
        (roc_auc_score, chances, proba, 1),
        (log_loss, chances, proba | {"greater_is_better": False}, -1),
    ]:
        each = [metric(task.y_query, a) for task, a in zip(tasks, answers, strict=True)]
        scorer = pickle.loads(pickle.dumps(task_scorer(metric, **options)))
        assert scorer(est, tasks) == pytest.approx(sign * np.average(each, weights=[1, 1, 2]))


@both
def test_task_scorer_leaves_out_the_support_of_a_pair_and_allows_for_unseen_labels(kind):
    est = untrained(kind, support_size=5, label_space="per_task").fit(line_pairs(6))
    assert task_scorer(lambda truth, _: len(truth))(est, line_pairs(2)) == 19
    X, y = line_pairs(1)[0]
    assert task_scorer(log_loss, response_method="predict_proba")(est, [(X, y, X, y + 1)]) > 5


def test_scorers_refuse_what_they_cannot_use():
    for metric in ("accuracy", make_scorer(accuracy_score)):
        with pytest.raises(TypeError, match="must be a function"):
            task_scorer(metric)
    with pytest.raises(ValueError, match="response_method"):
        task_scorer(accuracy_score, response_method="decision_function")
    with pytest.raises(TypeError, match="make_scorer"):
        task_scorer(accuracy_score)(untrained().fit(TASKS), np.eye(4), np.arange(4))
    with pytest.raises(ValueError, match="delta"):
        certificate_scorer(1.5)


@both
def test_certificate_scorer_is_minus_the_certificate(kind):
    est = untrained(kind).fit(TASKS)
    assert certificate_scorer(0.2)(est, TASKS) == -est.certificate_(0.2)


@pytest.mark.parametrize(
    ("grid", "cv", "count"),
    [
        ({"kl_weight": [0.1, 1], "stability_weight": [0, 0.1]}, CV, 1),
        ({"kl_weight": [0.1, 1], "lr": [0.1, 0.01]}, 2, 2),
        ({"kl_weight": [0.1, 1, np.inf]}, CV, 2),
        ({"kl_weight": [0.1, 1, "auto"]}, CV, 2),
        ({"stability_weight": [0, 0.1]}, CV, 2),
        ({"max_epochs": [0, 1, 0]}, CV, 2),
        ({"kl_weight": [0.1, 1]}, list(CV.split(TASKS)), 1),
        ({"kl_weight": [0.1, 1]}, EVERY_TASK, 2),
    ],
)
def test_only_finite_posterior_weights_are_free_to_choose(grid, cv, count):
    search = GridSearchCV(untrained(), grid, cv=cv).fit(TASKS)
    certificate = get_certificate(search, 0.1)
    assert certificate.n_candidates == count
    assert certificate == search.best_estimator_.certificate_(0.1, n_candidates=count)
    assert get_certificate(search, n_candidates=3).n_candidates == 3 * count


def test_every_setting_of_meta_adapt_counts():
    search = GridSearchCV(untrained(MetaAdaptClassifier), {"kl_weight": [0.1, 1]}, cv=CV)
    assert get_certificate(search.fit(TASKS)).n_candidates == 2


@pytest.mark.parametrize(("name", "count"), [("kl_weight", 1), ("lr", 3)])
def test_a_randomized_search_inside_a_pipeline_is_counted(name, count):
    space = {name: loguniform(0.01, 1)}
    search = RandomizedSearchCV(untrained(), space, n_iter=3, cv=CV, random_state=0)
    assert get_certificate(make_task_pipeline(PCA(), search).fit(TASKS)).n_candidates == count


def test_nothing_is_free_if_the_search_swaps_the_estimator():
    pipe, other = Pipeline([("last", untrained())]), untrained(MetaAdaptClassifier)
    for swap in ({"last": [other]}, {"steps": [[("last", other)]]}):
        search = GridSearchCV(pipe, swap | {"last__kl_weight": [0.1, 1]}, cv=CV).fit(TASKS)
        assert get_certificate(search).n_candidates == 2


def test_nested_searches_multiply_or_are_refused():
    inner = GridSearchCV(untrained(), {"kl_weight": [0.1, 1]}, cv=CV)
    outer = GridSearchCV(inner, {"estimator__lr": [0.1, 0.01]}, cv=CV)
    assert get_certificate(outer.fit(TASKS)).n_candidates == 4
    changed = GridSearchCV(inner, {"param_grid": [{"lr": [0.1]}]}, cv=CV)
    pipe, steps = Pipeline([("last", untrained())]), {"last": [untrained(), inner]}
    search_lost = GridSearchCV(pipe, steps, cv=CV, refit=lambda results: 0)
    for search in (changed, search_lost):
        with pytest.raises(ValueError, match="cannot be counted"):
            get_certificate(search.fit(TASKS))


def test_get_certificate_refuses_what_it_cannot_vouch_for():
    class CleverSearch(GridSearchCV):
        pass

    with pytest.raises(ValueError, match="CleverSearch may pick candidates by earlier scores"):
        get_certificate(CleverSearch(untrained(), {}, cv=CV).fit(TASKS))
    with pytest.raises(ValueError, match="refit=True"):
        get_certificate(GridSearchCV(untrained(), {}, cv=CV, refit=False).fit(TASKS))
    with pytest.raises(TypeError, match="got LogisticRegression"):
        get_certificate(LogisticRegression())
    with pytest.raises(ValueError, match="not its mean"):
        get_certificate(untrained(predictor="mean").fit(TASKS))
    steps = TaskTransformer(StandardScaler()), FunctionTransformer(), untrained()
    with pytest.raises(ValueError, match="could drop the marks"):
        get_certificate(Pipeline(list(zip("abc", steps, strict=True))).fit(TASKS))


@both
def test_an_unfitted_model_has_no_certificate(kind):
    with pytest.raises(NotFittedError):
        kind().certificate_()
    for model in (kind(), make_task_pipeline(PCA(), kind()), GridSearchCV(kind(), {})):
        with pytest.raises(NotFittedError):
            get_certificate(model)
