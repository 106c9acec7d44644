"""Plots of regressors, of other losses and foreign models, and of sets and monitors."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from toys import line_pairs, number_pairs, quick

from skmeta import MetaAdaptRegressor, Monitor, PACBUSMetaRegressor, Task, certify, compare, plot
from skmeta.losses import Cost, Tolerance
from skmeta.metrics import certificate_scorer, task_scorer

plt = pytest.importorskip("matplotlib.pyplot")


def split(pairs, width=3):
    return [Task(X[:8, :width], y[:8], X[8:, :width], y[8:]) for X, y in pairs]


NEW_NUMBERS = split(number_pairs(20, seed=1))
NEW_LINES = split(line_pairs(20, seed=1))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def regressor():
    return quick(PACBUSMetaRegressor).fit(split(number_pairs(60)))


@pytest.fixture(scope="module")
def classifier():
    return quick().fit(split(line_pairs(60)))


def shows_percent(axis):
    return "%" in axis.get_major_formatter()(0.5, 0)


def test_a_regressors_plots_are_in_the_targets_units(regressor):
    certificate = regressor.certificate_()
    predicted = zip(regressor.predict(NEW_NUMBERS), NEW_NUMBERS, strict=True)
    errors = [np.minimum(abs(p - t.y_query), certificate.cap).mean() for p, t in predicted]
    bars = plot.plot_certificate(regressor, NEW_NUMBERS)
    assert bars.data_ == {"certificate": certificate, "test_error": pytest.approx(np.mean(errors))}
    spread = plot.plot_task_errors(regressor, NEW_NUMBERS)
    np.testing.assert_allclose(spread.data_["errors"], errors, 1e-5)
    by_delta = plot.plot_certificate_vs_delta(regressor, [0.05])
    by_count = plot.plot_certificate_vs_tasks(regressor, [certificate.n])
    assert by_delta.data_["certificate"] == pytest.approx([certificate])
    assert by_count.data_["projection"] == pytest.approx([certificate])
    axes = bars.ax_.xaxis, spread.ax_.xaxis, by_delta.ax_.yaxis, by_count.ax_.yaxis
    assert not any(map(shows_percent, axes))
    assert shows_percent(plot.plot_certificate(regressor, loss=Tolerance(3)).ax_.xaxis)
    assert "prior" in plot.plot_training(regressor).data_


def test_a_search_over_regressors_is_drawn_in_their_units():
    scoring = {"r2": task_scorer(r2_score), "certificate": certificate_scorer()}
    model = quick(PACBUSMetaRegressor, max_epochs=0)
    search = GridSearchCV(model, {"inner_steps": [1]}, scoring=scoring, refit=False, cv=2)
    assert not shows_percent(plot.plot_search(search.fit(NEW_NUMBERS)).ax_.xaxis)


@pytest.mark.parametrize("width", [1, 2])
def test_a_regressors_adaptation_is_what_predict_gives(width):
    model = quick(PACBUSMetaRegressor).fit(split(number_pairs(10), width))
    (task,) = split(number_pairs(1, seed=1), width)
    data = plot.plot_adaptation(model, task, grid_resolution=5).data_
    grid = np.column_stack([data[f"x{i}"].ravel() for i in range(width)])
    expected = model.adapt(task.X_support, task.y_support).predict(grid)
    np.testing.assert_allclose(data["after"].ravel(), expected, 1e-5)
    assert data["error_after"] == pytest.approx(abs(model.predict([task])[0] - task.y_query).mean())
    assert data["error_before"] != data["error_after"]


def test_one_tasks_regressor_is_tested_on_rows():
    ((X, y),) = number_pairs(1, rows=60, seed=1)
    estimator = quick(MetaAdaptRegressor, max_epochs=0, task_bound="split").fit(number_pairs(6))
    adapted = estimator.adapt(X[:40], y[:40])
    expected = np.minimum(abs(adapted.predict(X[40:]) - y[40:]), adapted.certificate_().cap).mean()
    drawn = plot.plot_certificate(adapted, X[40:], y[40:])
    assert drawn.data_["test_error"] == pytest.approx(expected)


def test_plots_take_what_certify_takes(classifier):
    foreign = LinearRegression()
    certificate = certify(foreign, NEW_NUMBERS)
    assert plot.plot_certificate(foreign, NEW_NUMBERS).data_["certificate"] == certificate
    curve = plot.plot_certificate_vs_delta(foreign, [0.05], tasks=NEW_NUMBERS)
    assert curve.data_["certificate"] == [certificate]
    assert len(plot.plot_task_errors(foreign, NEW_NUMBERS).data_["errors"]) == 20
    for loss in ("1-recall", Cost([[-3, 1], [2, -3]])):
        certificate = classifier.certificate_(loss=loss)
        projected = plot.plot_certificate_vs_tasks(classifier, [certificate.n], loss=loss)
        assert projected.data_["projection"] == pytest.approx([certificate])
        assert projected.ax_.get_ylim()[0] <= certificate.empirical
        mean = plot.plot_task_errors(classifier, NEW_LINES, loss=loss).data_["mean"]
        assert mean == pytest.approx(certify(classifier, NEW_LINES, loss=loss).empirical)
    gap = compare(classifier, lambda X, y, queries: np.zeros(len(queries)), NEW_LINES)
    assert plot.plot_certificate(gap).ax_.get_xlim()[0] <= gap.empirical < 0


def test_coverage_is_that_of_the_sets_and_intervals(classifier, regressor):
    sets = classifier.predict_set(NEW_LINES, 0.2)
    covered = [s[np.arange(16), t.y_query] for s, t in zip(sets, NEW_LINES, strict=True)]
    data = plot.plot_coverage(classifier, NEW_LINES, [0.2]).data_
    assert data["coverage"] == pytest.approx([np.mean(covered)])
    assert data["size"] == pytest.approx([np.concatenate(sets).sum(1).mean()])
    widths = np.diff(np.concatenate(regressor.predict_interval(NEW_NUMBERS, 0.2)))
    assert plot.plot_coverage(regressor, NEW_NUMBERS, [0.2]).data_["size"] == pytest.approx(
        widths.mean()
    )


@pytest.mark.parametrize("loss", [None, "1-recall", Cost([[-3, 1], [2, -3]])])
def test_the_monitors_curve_is_what_it_said_at_the_time(loss, classifier):
    monitor = Monitor(classifier, loss=loss).update(NEW_LINES[:12])
    earlier = monitor.certificate_()
    data = plot.plot_monitor(monitor.update(NEW_LINES[12:]), window=20).data_
    assert data["certificate"][[11, 19]] == pytest.approx([earlier, monitor.certificate_()])
    assert data["recent"][-1] == pytest.approx(monitor.certificate_().empirical)
