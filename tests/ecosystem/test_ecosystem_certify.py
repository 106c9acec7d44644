"""What counts as an independent, held-out sample."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from toys import ESTIMATORS, assert_same, blob_tasks, line_pairs, quick

from skmeta import (
    CertificateWarning,
    FewShotClassifier,
    Task,
    TaskTransformer,
    certify,
    get_certificate,
    make_task_pipeline,
    sample_tasks,
    tasks_from_groups,
)

TRAIN = [replace(task, group=f"g{i}") for i, task in enumerate(blob_tasks(12))]
TEST = blob_tasks(20, noise=0.7, seed=1)


@pytest.fixture(scope="module", params=ESTIMATORS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(kind):
    return quick(kind, max_epochs=1).fit(TRAIN)


def test_episodes_that_the_user_cut_from_one_pool_get_a_warning(kind):
    X, y = load_digits(return_X_y=True)
    cut = sample_tasks(X, y, 60, n_queries=4, holdout=0, random_state=0)
    own = [(t.X_support, t.y_support, t.X_query, t.y_query) for t in cut]
    est = quick(kind, max_epochs=0).fit(own[:40])
    with pytest.warns(CertificateWarning, match="this pool only.*sample_tasks"):
        est.certificate_()
    with pytest.warns(CertificateWarning, match="this pool only") as caught:
        certify(est, own[40:])
    assert any("were seen in fit" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_rows_that_repeat_naturally_get_no_warning(kind, data_folder, named, in_pipeline):
    table = pd.read_csv(data_folder / "verbagg.csv")
    X = pd.get_dummies(table[["Anger", "Gender", "btype", "situ", "mode"]]).to_numpy(float)
    tasks = tasks_from_groups(X, table.y, table.id)
    tasks = tasks if named else [(task.X_support, task.y_support) for task in tasks]
    steps = [StandardScaler(), PCA(6)] if in_pipeline else []
    model = make_task_pipeline(*steps, quick(kind, max_epochs=0, support_size=8)).fit(tasks[:200])
    assert get_certificate(model).n == 100
    assert certify(model, tasks[200:]).n == 116


def test_the_same_task_listed_100_times_does_not_count_as_100(kind, fitted):
    tasks = TEST + TEST[:1] * 99
    with pytest.warns(CertificateWarning, match="99 tasks are copies"):
        assert quick(kind, max_epochs=0).fit(tasks).certificate_().n == 10
    for model in (fitted, DecisionTreeClassifier()):
        with pytest.warns(CertificateWarning, match="99 tasks are copies"):
            assert certify(model, tasks).n == 20
    pipe = make_task_pipeline(PCA(3), quick(kind, max_epochs=0)).fit(tasks)
    with pytest.warns(CertificateWarning, match="copies"):
        assert get_certificate(pipe).n <= 10


def test_a_group_with_many_hard_tasks_counts_once(kind, fitted):
    easy = blob_tasks(9, noise=0.001, seed=2)
    hard = [
        replace(task, y_query=(task.y_query + 1) % 3, group="hard")
        for task in blob_tasks(50, noise=0.001, seed=3)
    ]
    certificate = certify(fitted, easy + hard)
    assert fitted.score(easy + hard) == pytest.approx(0.9, abs=0.01)
    assert (certificate.n, certificate.empirical) == (10, pytest.approx(0.1, abs=0.01))
    own = quick(kind, max_epochs=0, prior_size=0).fit(easy + hard).certificate_()
    assert own.n == 10
    assert "each group counting once" in str(own)


def test_certify_bounds_the_measured_error_of_the_certifiable_tasks(fitted):
    certificate = certify(fitted, iter(TEST))
    assert certificate.empirical == pytest.approx(1 - fitted.score(TEST))
    assert certificate.empirical < certificate < certify(fitted, TEST, 0.01)
    assert certify(fitted, TEST, 0.05, n_candidates=5) == pytest.approx(certify(fitted, TEST, 0.01))
    assert certify(fitted, [replace(TEST[0], certifiable=False), *TEST[1:]]).n == 19
    assert certify(FewShotClassifier(fitted), TEST) == certificate


def test_error_above_counts_the_bad_tasks(fitted):
    share = np.mean([1 - fitted.score([task]) > 0.2 for task in TEST])
    certificate = certify(fitted, TEST, error_above=0.2)
    assert 0 < share == pytest.approx(certificate.empirical)
    assert share < certificate < 1
    assert "error above 20%" in str(certificate)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([*TEST, replace(TRAIN[3], group=None)], "task 20 was seen in fit"),
        ([replace(TEST[0], group="g3")], "1 of their groups were seen in fit"),
        ([replace(TEST[0], certifiable=False)], "holdout=1"),
        ([], "no tasks"),
    ],
)
def test_certify_refuses_tasks_that_are_not_held_out(fitted, tasks, message):
    with pytest.raises(ValueError, match=message):
        certify(fitted, tasks)


def test_certify_refuses_tasks_that_a_pipeline_or_only_one_of_its_steps_saw(kind):
    scaler = FrozenEstimator(TaskTransformer(StandardScaler()).fit(TEST))
    pipe = make_pipeline(scaler, quick(kind, max_epochs=0)).fit(TRAIN)
    with pytest.raises(ValueError, match="a step of the pipeline learned"):
        certify(pipe, TEST)
    with pytest.raises(ValueError, match="task 0 was seen in fit"):
        certify(pipe, [replace(TRAIN[0], group=None)])


def test_a_meta_learner_inside_another_classifier_is_not_certified_on_its_own_tasks(fitted):
    adapted = FewShotClassifier(fitted)
    for wrapper in (CalibratedClassifierCV(adapted, cv=2, ensemble=False), make_pipeline(adapted)):
        with pytest.raises(ValueError, match="not held out"):
            certify(wrapper, TRAIN)
    assert certify(make_pipeline(adapted), TEST[:3]) == pytest.approx(certify(fitted, TEST[:3]))


def test_certify_refuses_unfitted_estimators_and_transformers(kind):
    for model in (kind(), GridSearchCV(make_task_pipeline(PCA(), kind()), {})):
        with pytest.raises(NotFittedError):
            certify(model, TEST)
    with pytest.raises(TypeError, match="needs a classifier"):
        certify(StandardScaler(), TEST)


def test_any_classifier_is_refitted_on_each_support():
    model, tasks = LogisticRegression(), TEST[:5]
    certificate = certify(model, tasks)
    assert not hasattr(model, "coef_")
    scores = [model.fit(t.X_support, t.y_support).score(t.X_query, t.y_query) for t in tasks]
    assert certificate.empirical == pytest.approx(1 - np.mean(scores))


def test_certify_leaves_the_tasks_as_they_were():
    tasks = blob_tasks(2)
    certify(make_pipeline(StandardScaler(copy=False), LogisticRegression()), tasks)
    assert_same([t.X_query for t in tasks], [t.X_query for t in blob_tasks(2)])


def test_a_support_of_one_class_is_answered_as_the_classifier_would():
    task = Task([[1.0], [2.0]], [1, 1], [[-3.0], [3.0]], [0, 1])
    frozen = FrozenEstimator(LogisticRegression().fit([[-1], [1]], [0, 1]))
    assert certify(LogisticRegression(), [task]).empirical == 0.5
    assert certify(frozen, [task]).empirical == 0


def test_a_classifier_of_text_can_be_certified():
    y = np.arange(20) % 2
    pairs = [([f"kind{label} word{t}x{i}" for i, label in enumerate(y)], y) for t in range(5)]
    model = make_pipeline(TfidfVectorizer(vocabulary=["kind0", "kind1"]), MultinomialNB(alpha=0.01))
    certificate = certify(model, pairs, support_size=11)
    assert (certificate.n, certificate.empirical) == (5, 0)
    assert "11 labelled rows" in str(certificate)


def test_a_classifier_of_frames_with_text_and_gaps_can_be_certified():
    pairs = []
    for X, y in line_pairs(4):
        age = np.where(X[:, 1] > 1, np.nan, X[:, 1])
        pairs.append((pd.DataFrame({"age": age, "town": np.array(["x", "y"])[y]}), y))
    columns = make_column_transformer(
        (SimpleImputer(), ["age"]), (OneHotEncoder(handle_unknown="ignore"), ["town"])
    )
    certificate = certify(make_pipeline(columns, LogisticRegression(C=100)), pairs, support_size=20)
    assert (certificate.n, certificate.empirical) == (4, 0)


def test_a_classifiers_own_error_names_the_task():
    with pytest.raises(ValueError, match="Negative values") as caught:
        certify(MultinomialNB(), TEST)
    assert caught.value.__notes__ == ["Raised on task 0."]
