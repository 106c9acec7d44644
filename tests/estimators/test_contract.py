"""What every estimator promises: scikit-learn's checks for rows, and ours for tasks."""

import pickle
from dataclasses import fields, replace

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks
from toys import ESTIMATORS, assert_same, blob_tasks, line_pairs, quick

from skmeta import CertificateWarning, FewShotClassifier, MetaAdaptClassifier, Task
from skmeta.estimators.base import BaseMetaEstimator

TASKS, TESTS = blob_tasks(16), blob_tasks(5, seed=1)
SETTINGS = [
    {},
    {"kl_weight": 1.0, "base_learner": "ridge"},
    {"predictor": "gibbs"},
    {"kind": MetaAdaptClassifier},
    {"kind": MetaAdaptClassifier, "base_learner": "gibbs", "prior_std": 0.01},
]


@parametrize_with_checks([quick(kind, max_epochs=4, lr=0.03) for kind in ESTIMATORS])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module", params=SETTINGS, ids=str)
def fitted(request):
    return quick(**request.param).fit(TASKS)


def test_predictions_are_an_object_array_that_agrees_with_probabilities_and_score(fitted):
    labels, probabilities = fitted.predict(TESTS), fitted.predict_proba(TESTS)
    assert labels.dtype == probabilities.dtype == object and labels.shape == (5,)
    assert_same(labels, [p.argmax(1) for p in probabilities])
    assert_same([p.sum(1) for p in probabilities], np.ones((5, 12)), atol=1e-12)
    accuracies = [np.mean(y == task.y_query) for y, task in zip(labels, TESTS, strict=True)]
    assert fitted.score(TESTS) == pytest.approx(np.mean(accuracies))
    assert fitted.score(TESTS, sample_weight=[0, 0, 2, 0, 0]) == pytest.approx(accuracies[2])
    assert fitted.score(TESTS) > 0.7


def test_predicting_never_reads_query_labels(fitted):
    blind = [replace(task, y_query=object()) for task in TESTS]
    assert_same(fitted.predict_proba(blind), fitted.predict_proba(TESTS))


def test_a_clone_or_a_pickle_gives_the_same_model(fitted):
    for twin in (clone(fitted).fit(TASKS), pickle.loads(pickle.dumps(fitted))):
        assert_same(twin.predict_proba(TESTS), fitted.predict_proba(TESTS))
        assert twin.certificate_().to_dict() == fitted.certificate_().to_dict()


def test_changing_parameters_after_fit_leaves_the_certified_predictor_alone(fitted):
    changed = pickle.loads(pickle.dumps(fitted)).set_params(inner_steps=9, support_size=1)
    pairs = [
        (np.vstack([t.X_support, t.X_query]), np.hstack([t.y_support, t.y_query])) for t in TESTS
    ]
    assert_same(changed.predict_proba(pairs), fitted.predict_proba(pairs))


def test_the_callers_tasks_are_not_changed(fitted):
    before = pickle.dumps(TASKS)
    clone(fitted).fit(TASKS).score(TASKS)
    assert pickle.dumps(TASKS) == before


def test_tasks_unlike_the_certified_ones_warn(fitted):
    for unlike in (blob_tasks(1, shots=1), blob_tasks(1, ways=4)):
        with pytest.warns(CertificateWarning, match="does not cover"):
            fitted.predict(unlike)


def test_an_adapted_classifier_is_an_ordinary_one(fitted):
    task, names = TESTS[0], np.array(["zebra", "apple", "mango"])
    adapted = fitted.adapt(task.X_support, names[task.y_support])
    assert list(adapted.classes_) == ["apple", "mango", "zebra"] and adapted.n_features_in_ == 4
    probabilities = adapted.predict_proba(task.X_query)
    assert list(adapted.classes_[probabilities.argmax(1)]) == list(adapted.predict(task.X_query))
    assert adapted.score(task.X_query, names[task.y_query]) > 0.6
    twin = clone(adapted)
    with pytest.raises(NotFittedError):
        twin.predict(task.X_query)
    for other in (
        twin.fit(task.X_support, names[task.y_support]),
        pickle.loads(pickle.dumps(adapted)),
    ):
        assert_same(other.predict_proba(task.X_query), probabilities)
    for rows, message in ((task.X_query[:, :3], "3 features"), (task.X_query * np.nan, "NaN")):
        with pytest.raises(ValueError, match=message):
            adapted.predict(rows)
        with pytest.raises(ValueError, match=message):
            adapted.fit(rows, task.y_query)
    assert_same(adapted.predict_proba(task.X_query), probabilities)


@pytest.mark.parametrize("kind", ESTIMATORS)
class TestEachEstimator:
    def test_unfitted_use_raises(self, kind):
        for call in (
            kind().certificate_,
            lambda: kind().predict(TESTS),
            lambda: FewShotClassifier(kind()).fit([[0.0]], [0]),
        ):
            with pytest.raises(NotFittedError):
                call()

    def test_refitting_forgets_the_old_model_but_adapted_classifiers_keep_it(self, kind):
        pairs = line_pairs(12)
        estimator = quick(kind, label_space="shared").fit(pairs[1:])
        adapted = estimator.adapt(*pairs[0])
        before = adapted.predict_proba(pairs[0][0])
        estimator.set_params(label_space="per_task").fit(TASKS)
        assert not hasattr(estimator, "classes_") and estimator.n_features_in_ == 4
        assert_same(adapted.predict_proba(pairs[0][0]), before)

    def test_a_shared_head_predicts_a_class_that_the_support_lacks(self, kind):
        estimator = quick(kind, support_size=2, max_epochs=20).fit(line_pairs(40))
        task = Task([[1, 0, 0], [2, 0, 0]], [1, 1], [[-3, 0, 0], [3, 0, 0]])
        assert estimator.label_space_ == "shared" and list(estimator.predict([task])[0]) == [0, 1]

    def test_what_auto_chose_is_an_attribute_that_gives_the_same_fit_when_passed(self, kind):
        auto = quick(kind, max_epochs="auto", batch_size=8, module_params={"hidden": 2}).fit(TASKS)
        assert (auto.label_space_, auto.head_init_) == ("per_task", "prototype")
        assert auto.prior_size_ == 0.5 and auto.max_epochs_ == {"prior": len(auto.net_.history)}
        names = ["label_space", "head_init", "prior_size"]
        names.append("inner_lr" if kind is MetaAdaptClassifier else "kl_weight")
        chosen = {name: getattr(auto, f"{name}_") for name in names}
        told = clone(auto).set_params(**chosen, max_epochs=auto.max_epochs_["prior"]).fit(TASKS)
        assert_same(told.predict_proba(TESTS), auto.predict_proba(TESTS))

    def test_a_bad_parameter_is_named_with_a_guess(self, kind):
        with pytest.raises(ValueError, match=r"label_space must be .* Did you mean 'per_task'"):
            kind(label_space="per-task").fit(TASKS)
        for name in set(kind().get_params()) - {"module", "optimizer"}:
            with pytest.raises(ValueError, match=name):
                kind(**{name: -1.5}).fit(TASKS)

    def test_every_parameter_is_documented(self, kind):
        def documented(owner):
            entries = [line for line in owner.__doc__.splitlines() if " : " in line]
            return {n.strip() for line in entries for n in line.split(" : ")[0].split(",")}

        # Those that all estimators share are described once.
        shared = {field.name for field in fields(BaseMetaEstimator)}
        assert shared <= documented(ESTIMATORS[0])
        assert set(kind().get_params()) - shared <= documented(kind)

    def test_the_order_of_plain_rows_does_not_even_change_their_rounding(self, kind):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(43, 3))
        estimator = quick(kind).fit(X, np.arange(43) % 3)
        adapted = estimator.adapt(X, np.arange(43) % 3)
        for order in (rng.permutation(43) for _ in range(20)):
            assert (estimator.predict_proba(X[order]) == estimator.predict_proba(X)[order]).all()
            assert (adapted.predict_proba(X[order]) == adapted.predict_proba(X)[order]).all()

    def test_rows_need_a_support_unless_fit_had_rows(self, kind):
        with pytest.raises(ValueError, match="adapt"):
            quick(kind).fit(TASKS).predict(TASKS[0].X_query)
