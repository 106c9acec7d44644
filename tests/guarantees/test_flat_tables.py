"""Other losses, sets and the monitor, on the estimators of flat tables."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from skmeta import (
    CertificateWarning,
    GroupedClassifier,
    GroupedRegressor,
    Monitor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
    certify,
    compare,
    get_certificate,
    load,
    plot,
    save,
)


def table(ids, n_rows, seed):
    """Each id has a height of its own, which takes a few rows to learn."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"id": np.repeat(ids, n_rows)}).assign(x=lambda t: rng.normal(size=len(t)))
    heights = 3 * np.random.default_rng(0).normal(size=2000)
    return X, heights[X["id"]] + X["x"].to_numpy() + 0.7 * rng.normal(size=len(X))


@pytest.fixture(scope="module")
def models():
    X, y = table(np.arange(300), 12, 1)
    settings = {"base_learner": "bayes", "kl_weight": np.inf, "max_epochs": 4, "random_state": 0}
    return (
        GroupedClassifier("id", PACBUSMetaClassifier(**settings), support_size=3).fit(X, y > 0),
        GroupedRegressor("id", PACBUSMetaRegressor(**settings), support_size=3).fit(X, y),
    )


def copy_of(model):
    return pickle.loads(pickle.dumps(model))


def test_each_support_size_has_every_loss(models):
    model = models[0]
    X, y = table(np.arange(300, 600), 12, 2)
    for size in (0, 3):
        options = {"loss": "1-recall", "pos_label": True}
        fitted = model.certificate_(support_size=size, **options)
        assert fitted == get_certificate(model, support_size=size, **options)
        held_out = certify(model, model.make_tasks(X, y > 0, support_size=size), **options)
        assert fitted.empirical == pytest.approx(held_out.empirical, abs=0.1)
    assert "recall of True on a new id with 3 labelled rows" in str(fitted)


def test_tasks_cut_from_two_tables_keep_their_own_rows(models):
    parts = [models[1].make_tasks(*table(np.arange(20) + i, 6, i)) for i in (300, 400)]
    together = certify(models[1], parts[0] + parts[1]).empirical
    assert together == pytest.approx(np.mean([certify(models[1], p).empirical for p in parts]))


def test_each_id_gets_the_threshold_of_its_own_support_size(models):
    ids = np.arange(300, 900)
    known, known_y = table(ids[::2], 3, 2)
    X, y = table(ids, 4, 3)
    has_rows = X["id"].to_numpy() % 2 == 0
    sets = copy_of(models[0]).update(known, known_y > 0).predict_set(X)
    regressor = copy_of(models[1]).update(known, known_y)
    low, high = regressor.predict_interval(X).T
    np.testing.assert_allclose((low + high) / 2, regressor.predict(X), rtol=1e-6)  # float32
    for rows in (has_rows, ~has_rows):
        assert 0.84 < sets[np.arange(len(y)), (y > 0).astype(int)][rows].mean() < 0.96
        assert 0.84 < ((low <= y) & (y <= high))[rows].mean() < 0.96
    assert (high - low)[has_rows].mean() < 0.6 * (high - low)[~has_rows].mean()


def test_only_ids_with_labelled_rows_can_be_answered(models):
    known, known_y = table(np.arange(300, 360), 3, 1)
    model = copy_of(models[0]).update(known, known_y > 0)
    X, y = table(np.arange(300, 380), 5, 2)
    with pytest.warns(CertificateWarning, match="no row is answered"):
        is_answered = model.can_answer(X, 0.15)
    assert not is_answered[300:].any() and is_answered[:300].mean() > 0.5
    assert np.mean((model.predict(X) != (y > 0))[is_answered]) < 0.15
    with pytest.warns(CertificateWarning, match="certified only for new ids"):
        assert not model.can_answer(table(np.arange(20), 2, 3)[0], 0.15).any()


def test_a_model_in_production_is_compared_on_raw_rows(models):
    X, y = table(np.arange(300), 12, 1)
    production = make_pipeline(
        make_column_transformer(("passthrough", ["x"])), LogisticRegression()
    )
    X_new, y_new = table(np.arange(300, 400), 12, 2)
    tasks = models[0].make_tasks(X_new, y_new > 0)
    assert compare(models[0], FrozenEstimator(production.fit(X, y > 0)), tasks) < 0
    pytest.importorskip("matplotlib")
    assert 0.8 < plot.plot_coverage(models[0], tasks, [0.1]).data_["coverage"][0] < 0.97


def test_a_monitor_scores_later_rows_as_predict_does(models, tmp_path):
    model = copy_of(models[0])
    monitor = Monitor(model)
    X, y = table(np.arange(200, 400), 4, 2)
    accuracy = model.score(X, y > 0)
    certificate = monitor.update(X, y > 0).certificate_()
    assert certificate.empirical == pytest.approx(1 - accuracy)
    assert "200 tasks of the stream so far" in str(certificate)
    model.update(X, y > 0)
    with pytest.warns(CertificateWarning, match="copies of a labelled row"):
        Monitor(model).update(X, y > 0)
    X, y = table(np.arange(200, 400), 4, 3)
    save(monitor, tmp_path / "monitor")
    alarms = {
        twin.update(X, y < 0).alarm_ for twin in (copy_of(monitor), load(tmp_path / "monitor"))
    }
    assert monitor.alarm_ is None and len(alarms) == 1 and 200 < alarms.pop() < 230


@pytest.mark.parametrize("kind", [0, 1])
def test_ids_without_labelled_rows_are_held_to_their_own_certificate(kind, models):
    X, y = table(np.arange(300, 500), 4, 2)
    y = y if kind else y > 0
    assert Monitor(models[kind]).update(X, y).alarm_ is None
    assert Monitor(models[kind], level=models[kind].certificate_()).update(X, y).alarm_
