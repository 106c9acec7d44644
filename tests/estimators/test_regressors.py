import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from toys import assert_same, blob_tasks, number_pairs, quick

import skmeta
from skmeta import FewShotClassifier, MetaAdaptRegressor, PACBUSMetaRegressor, Task
from skmeta.estimators.base import fitted_of
from skmeta.metrics import task_scorer

SETTINGS = [
    {"kind": PACBUSMetaRegressor},
    {"kind": PACBUSMetaRegressor, "base_learner": "ridge", "kl_weight": 1.0},
    {"kind": PACBUSMetaRegressor, "adapt_params": "all", "predictor": "gibbs"},
    {"kind": MetaAdaptRegressor},
    {"kind": MetaAdaptRegressor, "base_learner": "gibbs", "task_bound": "pac-bayes"},
]


def number_tasks(n_tasks, seed=0):
    return [Task(X[:12], y[:12], X[12:], y[12:]) for X, y in number_pairs(n_tasks, seed=seed)]


TASKS = number_tasks(64)
TESTS = number_tasks(20, seed=1)


@parametrize_with_checks(
    [quick(kind, max_epochs=8, lr=0.03) for kind in (PACBUSMetaRegressor, MetaAdaptRegressor)]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module", params=SETTINGS, ids=lambda params: str([*params.values()][1:]))
def fitted(request):
    return quick(max_epochs=15, lr=0.03, **request.param).fit(TASKS)


def test_score_is_r2_over_the_queries_and_beats_ignoring_the_support(fitted):
    truth = np.concatenate([task.y_query for task in TESTS])
    predictions = np.concatenate(fitted.predict(TESTS))
    assert fitted.score(TESTS) == pytest.approx(r2_score(truth, predictions))
    common_line = np.concatenate([100 + 10 * task.X_query[:, 0] for task in TESTS])
    assert fitted.score(TESTS) > r2_score(truth, common_line)
    scorer = task_scorer(mean_absolute_error)
    assert scorer(fitted, TESTS) == pytest.approx(mean_absolute_error(truth, predictions))


def test_the_certificate_is_about_the_capped_error_of_predict_in_the_targets_units(fitted):
    certificate = skmeta.certify(fitted, TESTS)
    errors = np.abs(np.stack(fitted.predict(TESTS)) - [task.y_query for task in TESTS])
    cap = fitted.certificate_().cap
    assert certificate.cap == cap
    assert certificate.empirical == pytest.approx(np.minimum(errors, cap).mean())
    assert certificate.capped_share == pytest.approx((errors > cap).mean())
    assert certificate.empirical < certificate < cap
    assert f"absolute error, capped at {cap:g} for each row," in str(certificate)
    with pytest.raises(ValueError, match="not held out"):
        skmeta.certify(fitted, TASKS[:3])


def test_it_and_its_adapted_regressor_come_back_from_a_file_or_a_pickle(fitted, tmp_path):
    task = TESTS[0]
    adapted = fitted.adapt(task.X_support, task.y_support)
    assert_same(adapted.predict(task.X_query), fitted.predict([task])[0], atol=1e-2)
    for model, X in ((fitted, TESTS), (adapted, task.X_query)):
        skmeta.save(model, tmp_path / "model")
        for twin in (skmeta.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
            assert_same(twin.predict(X), model.predict(X))
            if model is fitted or isinstance(fitted, MetaAdaptRegressor):
                assert twin.certificate_(0.1).to_dict() == model.certificate_(0.1).to_dict()


def test_the_targets_unit_and_offset_change_nothing_else():
    def moved(tasks):
        return [
            replace(t, y_support=1e9 + 1e3 * t.y_support, y_query=1e9 + 1e3 * t.y_query)
            for t in tasks
        ]

    plain = quick(PACBUSMetaRegressor).fit(TASKS)
    scaled = quick(PACBUSMetaRegressor).fit(moved(TASKS))
    assert_same(scaled.predict(moved(TESTS)), 1e9 + 1e3 * plain.predict(TESTS), atol=5)
    assert scaled.certificate_() == pytest.approx(1e3 * plain.certificate_(), rel=1e-3)


@pytest.mark.parametrize("kl_weight", [np.inf, 0.1])
def test_the_cap_owes_nothing_to_the_certified_tasks(kl_weight):
    prior = [replace(task, certifiable=False) for task in TASKS[:32]]
    spoiled = [replace(task, y_query=task.y_query + 50) for task in TASKS[32:]]
    clean, far_off = (
        quick(PACBUSMetaRegressor, kl_weight=kl_weight, prior_size=0.5)
        .fit(prior + rest)
        .certificate_()
        for rest in (TASKS[32:], spoiled)
    )
    assert far_off.cap == clean.cap
    assert far_off.capped_share > 0.9 > clean.capped_share


def test_it_works_in_a_task_pipeline():
    pipeline = skmeta.make_task_pipeline(StandardScaler(), quick(PACBUSMetaRegressor)).fit(TASKS)
    assert skmeta.get_certificate(pipeline).loss == "absolute error"
    task = TESTS[0]
    adapted = skmeta.FewShotRegressor(pipeline).fit(task.X_support, task.y_support)
    assert_same(adapted.predict(task.X_query), pipeline.predict([task])[0], atol=1e-2)


def test_bad_targets_are_named():
    for y, message in ((["a"] * 12, "Task 1: .* text"), ([np.inf] * 12, "Task 1: .* infinity")):
        with pytest.raises(ValueError, match=message):
            quick(PACBUSMetaRegressor).fit([TASKS[0], replace(TASKS[1], y_support=y)])
    with pytest.raises(TypeError, match="cannot adapt a PACBUSMetaRegressor"):
        FewShotClassifier(quick(PACBUSMetaRegressor).fit(TASKS)).fit([[0, 0, 0]], [1])


def test_a_constant_target_is_predicted():
    tasks = [(task.X_support, np.full(12, 0.1)) for task in blob_tasks(8)]
    assert_same(quick(PACBUSMetaRegressor).fit(tasks).predict(tasks), [[0.1] * 12] * 8, atol=1e-3)


@pytest.mark.parametrize(
    "params",
    [{}, {"base_learner": "bayes", "max_epochs": 2}, {"kind": MetaAdaptRegressor}],
    ids=str,
)
def test_a_few_wild_targets_are_named_and_do_not_spoil_the_fit(params):
    settings = {"kind": PACBUSMetaRegressor, "max_epochs": 15, "lr": 0.03} | params
    spoiled = [
        Task(t.X_support, t.y_support, t.X_query, np.append(t.y_query[:-1], 1e7)) for t in TASKS[:4]
    ]
    with pytest.warns(UserWarning, match="such as 1e.07, lie far from the others"):
        estimator = quick(**settings).fit(spoiled + TASKS[4:])
    assert estimator.score(TESTS) > quick(**settings).fit(TASKS).score(TESTS) - 0.05


def wide_pairs(n_tasks, rows, width):
    """Each task's target is noise around a level of its own."""
    rng = np.random.default_rng(0)
    return [
        (rng.normal(size=(rows, width)), rng.normal(rng.normal(), size=rows))
        for _ in range(n_tasks)
    ]


@pytest.fixture(
    scope="module", params=[{}, {"first_order": True}, {"adapt_params": "all"}], ids=str
)
def with_long_steps(request):
    """A regressor whose learned step is 20 times its start, as rows far apart would teach it."""
    params = {"base_learner": "gd", "support_size": 8} | request.param
    estimator = quick(PACBUSMetaRegressor, **params).fit(wide_pairs(16, 16, 200))
    predictor = fitted_of(estimator).predictor
    predictor.model.gaussian.named(predictor.weights)["learner.step"].fill_(np.log(20) / 5)
    return estimator


@pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")  # Of the support's size.
@given(st.integers(1, 300), st.sampled_from([0.0, 0.1, 1.0]), st.booleans(), st.integers(0, 99))
def test_descent_lowers_the_error_however_alike_the_rows_are(
    with_long_steps, n_rows, spread, has_two_sides, seed
):
    rng = np.random.default_rng(seed)
    sides = rng.choice([1, -1 if has_two_sides else 1], n_rows)
    X = sides[:, None] * rng.normal(size=200) + spread * rng.normal(size=(n_rows, 200))
    y = 5 * sides + 0.1 * rng.normal(size=n_rows)
    assert mean_absolute_error(y, with_long_steps.adapt(X, y).predict(X)) < 2.5


def test_the_cap_is_not_set_by_tasks_that_a_family_knows_by_heart():
    rng = np.random.default_rng(0)
    pairs = [(rng.normal(size=(30, 300)), rng.normal(size=30)) for _ in range(30)]
    estimator = quick(MetaAdaptRegressor, module_params={"hidden": (16,)}, support_size=8)
    certificate = estimator.fit(pairs).certificate_()
    # The targets are standard noise, so 95% of a perfect model's errors are below 1.96.
    assert certificate.cap > 1.96 and certificate.capped_share < 0.1


def test_the_cap_follows_the_errors_of_kinds_that_are_real():
    rng = np.random.default_rng(0)
    slopes = rng.normal(size=20) / 4
    pairs = []
    for sign in rng.choice([-1, 1], 60):
        X = rng.normal(size=(33, 20))
        pairs.append((X, sign * X @ slopes + 0.1 * rng.normal(size=33)))
    estimator = quick(MetaAdaptRegressor, module_params={"hidden": (16,)}, support_size=8)
    # One who knows the kind has a cap of 1.5 * 1.96 * 0.1, and one who does not has ten times that.
    assert 0.25 < estimator.fit(pairs).certificate_().cap < 0.6
