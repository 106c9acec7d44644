"""A classifier as it is deployed: calibrated, told of strangers, added to, saved."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from toys import blob_tasks, line_pairs, quick

import skmeta
from skmeta import CertificateWarning, FewShotClassifier, MetaAdaptClassifier, Task

pytestmark = pytest.mark.filterwarnings("ignore:The fitted certificate does not cover")
WIDTH = 8
CENTRES = np.random.default_rng(0).normal(size=(14, WIDTH))
NAMES = np.array([f"intent {number:02}" for number in range(12)])


def rows(count, seed, classes=range(12), noise=0.6):
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, count)
    return CENTRES[y] + noise * rng.normal(size=(count, WIDTH)), NAMES[y % 12]


SUPPORT = rows(60, 1)
HELD_OUT = rows(500, 2)
NEW = rows(4000, 3)


@pytest.fixture(scope="module")
def estimator():
    return quick().fit(blob_tasks(60, width=WIDTH))


@pytest.fixture
def calibrated(estimator):
    return estimator.adapt(*SUPPORT).calibrate(*HELD_OUT)


def test_the_certificate_is_the_binomial_bound_of_the_rows_that_predict_gets_wrong(calibrated):
    n_wrong = int((calibrated.predict(HELD_OUT[0]) != HELD_OUT[1]).sum())
    certificate = calibrated.certificate_(0.05)
    assert certificate == pytest.approx(stats.beta.ppf(0.95, n_wrong + 1, 500 - n_wrong))
    assert "12 classes" in str(certificate) and "500 calibration rows" in str(certificate)
    assert calibrated.certificate_(0.05, n_candidates=5) == pytest.approx(
        calibrated.certificate_(0.01)
    )


def test_calibrating_changes_no_prediction(estimator, calibrated):
    before = estimator.adapt(*SUPPORT).predict_proba(NEW[0][:50])
    np.testing.assert_array_equal(calibrated.predict_proba(NEW[0][:50]), before)


def test_far_rows_are_strangers_though_their_probabilities_are_high(calibrated):
    far = 4 * rows(200, 4)[0]
    assert np.mean(calibrated.predict_proba(far).max(1) > 0.9) > 0.5
    assert not calibrated.is_known(far).any()
    assert calibrated.is_known(NEW[0]).mean() == pytest.approx(0.95, abs=0.025)


def test_sets_by_class_cover_each_class(calibrated):
    truth = NEW[1][:, None] == calibrated.classes_

    def worst(sets):
        return ((sets & truth).sum(0) / truth.sum(0)).min()

    by_class = calibrated.predict_set(NEW[0], 0.2, by_class=True)
    assert worst(calibrated.predict_set(NEW[0], 0.2)) < 0.6 < worst(by_class)


def test_sets_by_class_come_from_the_fit_where_labels_are_shared():
    *pairs, (X, y) = line_pairs(61)
    estimator = quick(label_space="shared").fit(pairs)
    (expected,) = estimator.predict_set([Task(X[:12], y[:12], X[12:])], by_class=True)
    found = estimator.adapt(X[:12], y[:12]).predict_set(X[12:], by_class=True)
    np.testing.assert_array_equal(found, expected)
    X, y = line_pairs(1, rows=900)[0]
    sets = quick().fit(X[:600], y[:600]).predict_set(X[600:], by_class=True)
    assert min(sets[y[600:] == label, label].mean() for label in (0, 1)) > 0.8


def test_too_few_rows_give_everything_and_say_so(estimator):
    classifier = estimator.adapt(*SUPPORT).calibrate(*rows(8, 5))
    X = NEW[0][:20]
    with pytest.warns(CertificateWarning, match="every class is in every set"):
        assert classifier.predict_set(X, 0.1).all()
    with pytest.warns(CertificateWarning, match="so none is"):
        assert classifier.is_known(100 * X).all()
    with pytest.warns(CertificateWarning, match="No row is answered"):
        assert not classifier.can_answer(X).any()
    assert "No calibration row had" in str(classifier.certificate_().remarks)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (*SUPPORT, "was adapted to 60 of these rows"),
        (*map(np.concatenate, zip(SUPPORT, NEW, strict=True)), "was adapted to 60"),
        (NEW[0][:2], ["intent 00", "other"], r"\['other'\] are not among"),
        (NEW[0][:2], NEW[1][:3], "one label per row"),
        (np.full((1, WIDTH), np.nan), NEW[1][:1], "NaN"),
        (NEW[0][:0], NEW[1][:0], "row"),
    ],
)
def test_bad_calibration_rows_are_refused_and_change_nothing(calibrated, X, y, message):
    before = calibrated.certificate_()
    with pytest.raises(ValueError, match=message):
        calibrated.calibrate(X, y)
    assert calibrated.certificate_() == before


def test_rows_of_meta_training_cannot_calibrate(estimator):
    task = blob_tasks(1, width=WIDTH)[0]
    classifier = estimator.adapt(task.X_support + 0.01, task.y_support)
    with pytest.raises(ValueError, match="saw these rows in fit"):
        classifier.calibrate(task.X_query, task.y_query)


@pytest.mark.parametrize("sizes", [{"ways": 6, "shots": 2}, {"shots": 3}, {"shots": 9}], ids=str)
def test_a_support_of_other_sizes_gets_no_sets_from_the_fit(estimator, sizes):
    usual, other = (blob_tasks(1, width=WIDTH, seed=9, **own)[0] for own in ({}, sizes))
    assert estimator.adapt(usual.X_support, usual.y_support).predict_set(usual.X_query).any()
    assert estimator.predict_set([usual])[0].any()
    classifier = estimator.adapt(other.X_support, other.y_support)
    calls = [classifier.predict_set, classifier.can_answer, classifier.is_known]
    for call in calls:
        with pytest.raises(ValueError, match="calibrate"):
            call(other.X_query)
    with pytest.raises(ValueError, match="calibrate"):
        classifier.certificate_()
    for call in (estimator.predict_set, estimator.can_answer):
        with pytest.raises(ValueError, match=r"A support has \d+ .* calibrate\(X, y\)"):
            call([usual, other])


def test_a_fit_on_many_sizes_calibrates_for_their_mix_and_for_no_single_one():
    X, y = np.random.default_rng(0).normal(size=(3000, 3)), np.arange(3000) % 300
    sizes = {"n_ways": (2, 4), "n_shots": (1, 5), "n_queries": 3, "random_state": 0}
    tasks = skmeta.sample_tasks(X, y, 80, **sizes)
    estimator = quick(max_epochs=1).fit(tasks)
    assert len(estimator.predict_set(tasks[:20])) == 20
    task = next(task for task in tasks if len(task.y_support) in (6, 8, 9))
    with pytest.raises(ValueError, match=r"any one size.*calibrate"):
        estimator.adapt(task.X_support, task.y_support).predict_set(task.X_query)


@pytest.mark.parametrize("novel", ["classes", "rows"])
def test_episodes_draw_their_ways_and_shots_from_the_ranges(novel):
    X, y = np.arange(1200)[:, None], np.arange(1200) % 24
    sizes = {"n_ways": (2, 4), "n_shots": (1, 3), "n_queries": 2, "random_state": 0}
    tasks = skmeta.sample_tasks(X, y, 300, novel=novel, **sizes)
    counts = [np.unique(task.y_support, return_counts=True)[1] for task in tasks]
    assert {(len(c), *set(c)) for c in counts} == {(w, s) for w in (2, 3, 4) for s in (1, 2, 3)}
    owners = {}
    for task in tasks:
        assert not set(task.X_support[:, 0]) & set(task.X_query[:, 0])
        for row in (*task.X_support[:, 0], *task.X_query[:, 0]):
            assert owners.setdefault(row, task.group) == task.group
    for bad in ((3, 2), (0, 2), (1, 2, 3), (1.0, 2)):
        with pytest.raises(ValueError, match=r"n_shots must be .* or a pair"):
            skmeta.sample_tasks(X, y, 5, n_shots=bad)


@pytest.mark.parametrize("kind", [skmeta.PACBUSMetaClassifier, MetaAdaptClassifier])
def test_adding_rows_and_classes_is_adapting_to_all_and_voids_the_calibration(kind):
    estimator = quick(kind).fit(blob_tasks(6, width=WIDTH))
    first, more = rows(20, 6, range(5)), rows(30, 7)
    together = estimator.adapt(*map(np.concatenate, zip(first, more, strict=True)))
    grown = FewShotClassifier(estimator).partial_fit(*first).calibrate(*rows(50, 8, range(5)))
    grown.score_samples(NEW[0][:1])
    estimator.fit(blob_tasks(6, width=WIDTH, seed=1))  # It keeps its own meta-training.
    with pytest.raises(ValueError, match="features"):
        grown.partial_fit(more[0][:, :2], more[1])
    assert grown.certificate_().n == 50
    grown.partial_fit(*more)
    assert grown.classes_.tolist() == together.classes_.tolist()
    for method in ("predict_proba", "score_samples"):
        found, expected = (getattr(model, method)(NEW[0][:40]) for model in (grown, together))
        np.testing.assert_array_equal(found, expected)
    with pytest.raises(ValueError, match="calibrate"):
        grown.is_known(NEW[0][:1])


def test_the_decision_function_follows_the_probabilities(estimator):
    many = estimator.adapt(*SUPPORT)
    X = NEW[0][:30]
    np.testing.assert_allclose(np.exp(many.decision_function(X)), many.predict_proba(X), atol=1e-12)
    two = estimator.adapt(*rows(8, 1, range(2)))
    np.testing.assert_allclose(
        stats.logistic.cdf(two.decision_function(X)), two.predict_proba(X)[:, 1]
    )
    for method in ("decision_function", "score_samples", "is_known"):
        with pytest.raises(NotFittedError):
            getattr(FewShotClassifier(estimator), method)(X)


def tagged(count, seed):
    """Each of six tags adds a direction to a row, which may have none."""
    rng = np.random.default_rng(seed)
    tags = rng.random((count, 6)) < 0.2
    directions = np.random.default_rng(0).normal(size=(6, 130))
    return tags @ directions + 2 * rng.normal(size=(count, 130)), tags.astype(int)


@pytest.fixture(scope="module")
def wide():
    return quick().fit(blob_tasks(10, width=130, noise=2))


def test_a_row_may_have_several_labels_or_none(wide):
    support, (X, y) = tagged(80, 1), tagged(1000, 2)
    classifier = wide.adapt(*support)
    rival = OneVsRestClassifier(LogisticRegression()).fit(*support)
    answers = classifier.predict(X)
    assert {0, 1, 2} <= set(answers.sum(1))
    found, to_beat = (f1_score(y, a, average="micro") for a in (answers, rival.predict(X)))
    assert found > to_beat - 0.01
    with pytest.raises(ValueError, match="calibrate"):
        classifier.predict_set(X)
    certificate = classifier.calibrate(*tagged(500, 3)).certificate_()
    assert 0 < certificate - (1 - classifier.score(X, y)) < 0.08
    assert np.mean((classifier.predict_set(X, 0.1) >= y).all(1)) == pytest.approx(0.9, abs=0.04)


def test_label_columns_go_by_name_and_bad_ones_are_refused(wide):
    import pandas as pd

    X, y = tagged(40, 1)
    table = pd.DataFrame(y, columns=list("fedcba"))
    grown = wide.adapt(X[:30], table[:30]).partial_fit(X[30:], table[30:][list("abcdef")])
    assert grown.classes_.tolist() == list("fedcba")
    expected = wide.adapt(X, sparse.csr_matrix(y)).predict_proba(X)
    np.testing.assert_array_equal(grown.predict_proba(X), expected)
    for bad, message in ((2 * y, "only 0 and 1"), (table.assign(c=0), r"labels \['c'\]")):
        with pytest.raises(ValueError, match=message):
            wide.adapt(X, bad)
    with pytest.raises(ValueError, match="MultiLabelBinarizer"):
        wide.adapt(X[:2], [["a"], ["a", "b"]])
    one_each = wide.adapt(X[:6], np.eye(6))
    np.testing.assert_array_equal(one_each.predict(X[:6]), np.eye(6))
    drawn = quick(label_space="shared", predictor="gibbs").fit(line_pairs(4))
    assert drawn.adapt(X[:, :3], X[:, :3] > 0).score(X[:, :3], X[:, :3] > 0) > 0.8


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_a_calibrated_model_is_whole_after_saving_or_pickling(wide, is_multilabel, tmp_path):
    X, tags = tagged(400, 1)
    X = sparse.csr_matrix(X * (X > 1))
    y = tags if is_multilabel else NAMES[tags.argmax(1)]
    model = wide.adapt(X[:60], y[:60]).calibrate(X[60:300], y[60:300])
    skmeta.save(model, tmp_path / "model.safetensors")
    loaded, unpickled = (
        skmeta.load(tmp_path / "model.safetensors"),
        pickle.loads(pickle.dumps(model)),
    )
    for twin in (loaded, unpickled):
        assert str(twin.certificate_()) == str(model.certificate_())
        for method in ("predict_proba", "predict_set", "is_known"):
            found, expected = (getattr(m, method)(X[300:]) for m in (twin, model))
            np.testing.assert_array_equal(found, expected)
        with pytest.raises(ValueError, match="was adapted to"):
            twin.calibrate(X[:100], y[:100])
        assert twin.calibrate(X[300:], y[300:]).certificate_().n == 100
    with pytest.raises(ValueError, match="without its labelled rows"):
        loaded.partial_fit(X[60:80], y[60:80])
    np.testing.assert_array_equal(
        unpickled.partial_fit(X[60:80], y[60:80]).predict_proba(X),
        wide.adapt(X[:80], y[:80]).predict_proba(X),
    )


def test_a_model_of_an_earlier_release_says_how_to_get_the_new_methods():
    folder = Path(__file__).parents[1] / "storage" / "release_2"
    model = skmeta.load(folder / "few_shot_classifier.safetensors")
    with pytest.raises(ValueError, match="Adapt it again"):
        model.score_samples(np.zeros((1, model.n_features_in_)))


def test_a_support_whose_words_are_all_new_is_an_error():
    words = np.array([f"w{number}" for number in range(300)])
    rng = np.random.default_rng(0)
    texts = [[" ".join(rng.choice(words, 20)) for _ in range(8)] for _ in range(12)]
    tasks = [Task(own[:4], [0, 1, 0, 1], own[4:], [0, 1, 0, 1]) for own in texts]
    pipeline = skmeta.make_task_pipeline(TfidfVectorizer(), quick(label_space="per_task"))
    classifier = FewShotClassifier(pipeline.fit(tasks))
    with pytest.raises(ValueError, match="knows none of their words"):
        classifier.fit(["guten tag", "bis bald"], ["hello", "bye"])
    with pytest.warns(UserWarning, match=r"such as \['bye'\], is all zeros"):
        classifier.fit([texts[0][0], "bis bald"], ["hello", "bye"])


def test_only_the_counts_decide_whether_a_support_is_split():
    estimator = quick(MetaAdaptClassifier, inner_steps=1).fit(blob_tasks(90, ways=2, queries=20))
    shapes = {(2, 4): 0, (2, 49): 0, (2, 50): 50, (3, 49): 0, (3, 50): 75, (1, 99): 0}
    tasks = [blob_tasks(1, ways, shots, seed=1)[0] for ways, shots in shapes]
    adapted = [estimator.adapt(task.X_support, task.y_support) for task in tasks]
    assert [model.adaptation_["scored"].sum() for model in adapted] == list(shapes.values())
    for model, task, together in zip(adapted, tasks, estimator.predict_proba(tasks), strict=True):
        np.testing.assert_allclose(model.predict_proba(task.X_query), together, atol=1e-3)
    assert adapted[0].certificate_().method == "calibrated on held-out tasks"
    assert adapted[2].certificate_().n == 50
    eight_classes = blob_tasks(1, ways=8, shots=1, seed=1)[0]
    for model in (adapted[1], estimator.adapt(eight_classes.X_support, eight_classes.y_support)):
        with pytest.raises(ValueError, match=r"calibrate\(X, y\)"):
            model.certificate_()


@pytest.mark.parametrize("kind", [skmeta.PACBUSMetaClassifier, MetaAdaptClassifier])
def test_many_close_classes_are_told_apart_better_than_by_their_means(kind):
    """A few directions of noise swamp the class means. A discriminative head drops them."""
    rng = np.random.default_rng(0)
    scales = np.r_[np.full(4, 6.0), np.ones(126)]
    y = np.tile(np.arange(20), 30)
    X = 0.6 * rng.normal(size=(20, 130))[y] + scales * rng.normal(size=(600, 130))
    prior = blob_tasks(6, width=130, noise=1)
    means = quick(base_learner="prototype").fit(prior).adapt(X[:200], y[:200])
    ours = quick(kind).fit(prior).adapt(X[:200], y[:200])
    assert ours.score(X[200:], y[200:]) > means.score(X[200:], y[200:]) + 0.05


def test_the_earlier_classes_show_which_directions_of_embeddings_mislead(monkeypatch, tmp_path):
    """All rows vary most along a few axes, so a lone row that lies along them draws others."""
    rng = np.random.default_rng(0)
    y = np.tile(np.arange(80), 20)
    scales = np.r_[np.full(3, 5.0), np.ones(127)]
    X = 0.9 * rng.normal(size=(80, 130))[y] + scales * rng.normal(size=(1600, 130))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    tasks = skmeta.sample_tasks(X[y < 40], y[y < 40], 40, holdout=0, random_state=0)
    skmeta.save(quick(max_epochs=0).fit(tasks), tmp_path / "model")
    estimator = skmeta.load(tmp_path / "model")
    X, y = X[y >= 40], y[y >= 40]
    learned = estimator.adapt(X[:40], y[:40]).score(X[40:], y[40:])
    monkeypatch.setattr("skmeta.learners.closed_form._EVENING", 0)
    assert learned > estimator.adapt(X[:40], y[:40]).score(X[40:], y[40:]) + 0.02


def test_a_default_fit_on_rows_of_words_is_short():
    X, y = sparse.random(600, 200, 0.02, "csr", random_state=0), np.arange(600) % 20
    tasks = skmeta.sample_tasks(X, y, 160, n_ways=2, n_queries=2, holdout=0, random_state=0)
    assert skmeta.PACBUSMetaClassifier(random_state=0).fit(tasks).max_epochs_ == {"prior": 2}
