import pickle
from dataclasses import replace

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from toys import line_pairs, number_pairs, quick

import skmeta
from skmeta import CertificateWarning, Monitor, PACBUSMetaRegressor, Task, bounds
from skmeta.losses import Cost, Custom
from skmeta.metrics import certificate_scorer


def zeros(X, y, queries):
    return np.zeros(len(queries), int)


def erring(counts, seed=0):
    """Tasks of ten queries, on so many of which `zeros` is wrong."""
    rng = np.random.default_rng(seed)
    return [
        Task(rng.random((2, 2)), [0, 1], rng.random((10, 2)), (np.arange(10) < n).astype(int))
        for n in counts
    ]


def named(pairs, first=0):
    return [Task(X[:8], y[:8], X[8:], y[8:], group=i) for i, (X, y) in enumerate(pairs, first)]


@pytest.fixture(scope="module")
def model():
    return quick().fit(named(line_pairs(60)))


@pytest.mark.parametrize("batch", [1, 7, 20])
def test_the_alarm_comes_at_the_known_count_however_tasks_are_batched(batch):
    monitor, tasks = Monitor(zeros, level=0.13), erring([3] * 20)
    for start in range(0, 20, batch):
        monitor.update(tasks[start : start + batch])
    assert (monitor.alarm_, monitor.n_tasks_) == (16, 20)
    assert monitor.certificate_() == pytest.approx(bounds.weighted_betting_bound([0.3] * 20, 0.05))
    assert monitor.update(erring([0] * 30, seed=1)).alarm_ == 16
    assert "The alarm sounded at task 16" in str(monitor.certificate_())


def test_the_certificate_rises_again_after_a_drift():
    monitor = Monitor(zeros, level=0.5).update(erring([0] * 40))
    early = monitor.certificate_()
    assert monitor.update(erring([5] * 40, seed=1)).certificate_() > 0.25 > early
    assert "a new task like the 80 tasks so far" in str(monitor.certificate_())


def test_a_ratio_is_watched_on_the_tasks_that_have_it():
    monitor = Monitor(zeros, level=0.5, loss="1-recall")
    assert monitor.update(erring([0] * 30)).alarm_ is None
    assert monitor.update(erring([1] * 30, seed=1)).alarm_ > 30
    assert monitor.certificate_().empirical == 1


def test_later_rows_of_known_groups_change_the_sentence(model):
    old = named(line_pairs(60))
    later = [
        replace(task, X_query=new.X_query, y_query=new.y_query)
        for task, new in zip(old, named(line_pairs(60, seed=1)), strict=True)
    ]
    monitor = Monitor(model)
    assert monitor.level_ == model.certificate_()
    certificate = monitor.update(later).certificate_()
    assert "on average over the 60 tasks of the stream so far" in str(certificate)
    assert certificate.empirical == pytest.approx(1 - model.score(later))
    recurring = Monitor(model).update(named(line_pairs(5, seed=2), 100))
    assert "a new task" in str(recurring.certificate_())
    assert "stream so far" in str(
        recurring.update(named(line_pairs(5, seed=3), 104)).certificate_()
    )
    trained_on = [replace(t, X_query=t.X_query[1:], y_query=t.y_query[1:]) for t in old]
    with pytest.warns(CertificateWarning, match="rows were seen in fit"):
        Monitor(model).update(trained_on)


def test_the_tasks_of_a_group_in_one_update_are_one_sample(model):
    tasks = [replace(t, group=100 + t.group // 4) for t in named(line_pairs(20, seed=1))]
    monitor = Monitor(model).update(tasks)
    assert (monitor.certificate_().n, monitor.n_tasks_) == (5, 20)


def test_a_refused_update_changes_nothing(model):
    tasks = named(line_pairs(10, seed=1), 100)
    monitor = Monitor(model).update(tasks[:5])
    before = monitor.certificate_()
    for bad, message in (
        (tasks[4:], "Task 0 was seen in an earlier update"),
        (named(line_pairs(60))[:3], "seen in fit"),
        ([*tasks[5:], replace(tasks[0], y_query=None)], "Task 5"),
    ):
        with pytest.raises(ValueError, match=message):
            monitor.update(bad)
    assert monitor.certificate_() == before and monitor.n_tasks_ == 5


def test_what_cannot_be_watched_is_refused():
    model = quick(max_epochs=0).fit(line_pairs(6))
    monitor = Monitor(model)
    with pytest.raises(ValueError, match="no tasks yet"):
        monitor.certificate_()
    model.fit(line_pairs(8))
    with pytest.raises(ValueError, match="fitted again"):
        monitor.update(line_pairs(2, seed=1))
    with pytest.raises(ValueError, match="pass level="):
        Monitor(zeros)
    with pytest.raises(ValueError, match="level must lie"):
        Monitor(zeros, level=13).update(erring([1]))
    with pytest.raises(ValueError, match="brings no cap"):
        Monitor(zeros, level=3).update(number_pairs(2))


@pytest.mark.parametrize("loss", [None, "1-recall", Cost([[0, 1], [3, 0]]), "squared_error"])
def test_a_stored_monitor_goes_on_where_it_was(loss, model, tmp_path):
    stream = [(X, 1 - y if i % 2 else y) for i, (X, y) in enumerate(line_pairs(30, seed=1))]
    if loss == "squared_error":
        model, stream = quick(PACBUSMetaRegressor).fit(number_pairs(40)), number_pairs(30, seed=1)
    stream = [Task(X[:8], y[:8], X[8:], y[:7:-1]) for X, y in stream]
    whole = Monitor(model, loss=loss, horizon=2).update(stream)
    half = Monitor(model, loss=loss, horizon=2).update(stream[:2])
    skmeta.save(half, tmp_path / "monitor")
    for resumed in (skmeta.load(tmp_path / "monitor"), pickle.loads(pickle.dumps(half))):
        assert resumed.update(stream[2:]).alarm_ == whole.alarm_ > 2
        assert resumed.certificate_() == pytest.approx(whole.certificate_())
        with pytest.raises(ValueError, match="earlier update"):
            resumed.update(stream[:1])


def test_a_search_is_saved_with_its_loss_and_watched_at_its_paid_certificate(tmp_path):
    cost = Cost([[0, 1], [3, 0]])
    scorer = certificate_scorer(loss=cost)
    search = GridSearchCV(quick(max_epochs=0), {"inner_steps": [1, 2]}, scoring=scorer, cv=2)
    skmeta.save(Monitor(search.fit(line_pairs(24)), loss=cost), tmp_path / "monitor")
    resumed = skmeta.load(tmp_path / "monitor").update(line_pairs(3, seed=1))
    assert resumed.level_ == search.best_estimator_.certificate_(loss=cost, n_candidates=2)
    assert resumed.model.scoring == scorer


def test_code_is_not_saved(model, tmp_path):
    custom = Monitor(model, loss=Custom(max, 0, 1), level=0.5)
    for monitor in (Monitor(zeros, level=0.1), custom):
        with pytest.raises(TypeError, match=r"joblib\.dump"):
            skmeta.save(monitor, tmp_path / "monitor")
