"""The plots of task classifiers draw the models' own numbers, and explain bad input."""

import sys
from dataclasses import replace

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler
from toys import blob_tasks, line_pairs, quick

from skmeta import (
    MetaAdaptClassifier,
    PACBUSMetaClassifier,
    Task,
    TaskKFold,
    certify,
    get_certificate,
    load,
    make_task_pipeline,
    plot,
    save,
)
from skmeta.bounds import dirichlet_bound
from skmeta.datasets import make_circle_tasks
from skmeta.estimators.base import fitted_of
from skmeta.metrics import certificate_scorer, task_scorer

mpl.use("Agg")
TASKS = make_circle_tasks(24, n_queries=10, random_state=0)
NEW = make_circle_tasks(6, n_queries=20, random_state=1)
BAD_MATH = r"_costs $\nope{$"  # Raises on drawing if it is parsed.


@pytest.fixture(autouse=True)
def settings_stay_and_nothing_is_shown(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("plt.show was called"))
    before = dict(mpl.rcParams)
    yield
    plt.close("all")
    assert dict(mpl.rcParams) == before


@pytest.fixture(scope="module")
def estimator():
    return quick(kl_weight=0.2).fit(TASKS)


@pytest.fixture(scope="module")
def search():
    return GridSearchCV(
        make_task_pipeline(StandardScaler(), quick(max_epochs=1)),
        {"pacbusmetaclassifier__inner_steps": [1, 2]},
        scoring={"bound": certificate_scorer(0.1), BAD_MATH: task_scorer(accuracy_score)},
        refit="bound",
        cv=TaskKFold(2),
    ).fit(TASKS)


@pytest.fixture(scope="module")
def adapted():
    estimator = quick(MetaAdaptClassifier, max_epochs=1, task_bound="split").fit(TASKS)
    return estimator.adapt(NEW[0].X_query, NEW[0].y_query)


def widths(display):
    return [bar.get_width() for bar in display.ax_.patches]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_bars_are_the_parts_and_the_test_error(estimator):
    display, real = plot.plot_certificate(estimator, NEW, delta=0.1), estimator.certificate_(0.1)
    assert widths(display) == pytest.approx(
        [real.empirical, real.complexity, 1 - estimator.score(NEW)]
    )
    assert display.ax_.patches[1].get_bbox().x1 == pytest.approx(real)


def test_a_search_pays_for_its_candidates_and_is_tested_by_accuracy(search):
    display = plot.plot_certificate(search, NEW)
    assert display.data_["certificate"].n_candidates == 2
    assert widths(display)[-1] == pytest.approx(1 - search.best_estimator_.score(NEW))


def test_a_scaled_loss_is_shown_with_its_stability_and_its_error_bound():
    model = quick(bound="stability", max_epochs=1).fit(TASKS)
    real = model.certificate_()
    assert widths(plot.plot_certificate(model)) == pytest.approx(
        [real.empirical, real.complexity, real.stability, real.error_bound]
    )


def test_an_adapted_classifier_shows_its_own_certificate(adapted):
    X, y = NEW[0].X_support, NEW[0].y_support
    *parts, error = widths(plot.plot_certificate(adapted, X, y))
    assert (sum(parts), error) == pytest.approx((adapted.certificate_(), 1 - adapted.score(X, y)))
    assert plot.plot_certificate_vs_tasks(adapted, [5]).ax_.get_xlabel() == "Rows in the bound"


def test_the_delta_curve_holds_real_certificates(estimator):
    line = plot.plot_certificate_vs_delta(estimator, [0.1, 0.001], n_candidates=3).ax_.lines[0]
    expected = [[d, estimator.certificate_(d, n_candidates=3)] for d in (0.001, 0.1)]
    np.testing.assert_allclose(line.get_xydata(), expected)


@pytest.mark.parametrize("name", ["estimator", "search"])
def test_the_projection_is_labelled_and_passes_through_the_certificate(name, request):
    model = request.getfixturevalue(name)
    real, ax = get_certificate(model), plot.plot_certificate_vs_tasks(model).ax_
    assert dict(ax.lines[0].get_xydata())[real.n] == pytest.approx(real)
    assert ax.lines[1].get_xydata().tolist() == [[real.n, real]]
    assert "projection" in legend(ax)[0]


def test_the_projection_is_the_bound_on_copies_of_the_losses(search):
    losses = fitted_of(search.best_estimator_[-1]).measured.evidence.losses[0]
    line = plot.plot_certificate_vs_tasks(search, [3 * len(losses)]).ax_.lines[0]
    assert line.get_ydata() == pytest.approx([dirichlet_bound(np.tile(losses, 3), 0.05 / 2)])


def test_each_candidate_is_drawn_at_its_scores(search):
    display, results = plot.plot_search(search), search.cv_results_
    points = np.column_stack([-results["mean_test_bound"], results[f"mean_test_{BAD_MATH}"]])
    drawn = np.concatenate([line.get_xydata() for line in display.ax_.lines])
    np.testing.assert_array_equal(drawn, [*points, points[search.best_index_]])
    display.figure_.canvas.draw()


def test_the_spread_counts_each_group_once(estimator):
    tasks = [replace(task, group=max(i, 2)) for i, task in enumerate(NEW)]
    errors = np.array([1 - estimator.score([task]) for task in tasks])
    curve, mean = plot.plot_task_errors(estimator, tasks).ax_.lines
    for level, share in curve.get_xydata()[1:]:
        assert share == pytest.approx(np.average(errors > level + 1e-9, weights=[1] * 3 + [3] * 3))
    assert mean.get_xdata()[0] == pytest.approx(1 - estimator.score(tasks))


def test_training_shows_one_phase_after_the_other(estimator, search, tmp_path):
    save(estimator, tmp_path / "model")
    for model in (estimator, load(tmp_path / "model")):
        prior, posterior, _ = plot.plot_training(model, "train_loss").ax_.lines
        assert list(prior.get_ydata()) == estimator.prior_net_.history[:, "train_loss"]
        assert list(posterior.get_ydata()) == estimator.net_.history[:, "train_loss"]
        assert list(posterior.get_xdata()) == [3, 4]
    save(search.best_estimator_[-1], tmp_path / "held_out")
    for model in (search, load(tmp_path / "held_out")):
        assert list(plot.plot_training(model).data_) == ["prior"]


def test_the_traces_are_those_of_the_adaptation(adapted):
    axes = plot.plot_kl_traces(adapted).ax_
    for ax, name in zip(axes, ["kl_to_learned", "kl_to_zero", "loss"], strict=True):
        moving, last = (line.get_ydata() for line in ax.lines)
        assert len(moving) == 2
        np.testing.assert_array_equal([*moving, *last], adapted.adaptation_[name])


def test_the_regions_and_points_are_those_of_the_adapted_pipeline(search):
    task, model = NEW[0], search.best_estimator_
    display = plot.plot_adaptation(search, task, grid_resolution=9)
    data, scale = display.data_, model[0].transformer_.transform
    grid = np.column_stack([data["x0"].ravel(), data["x1"].ravel()])
    classifier = model[-1].adapt(scale(task.X_support), task.y_support)
    np.testing.assert_array_equal(data["after"].ravel(), classifier.predict(scale(grid)))
    assert data["error_after"] == pytest.approx(1 - model.score([task]))
    drawn = {points.get_label(): points for points in display.ax_[1].collections}
    expected = task.X_support[task.y_support == 1]
    np.testing.assert_array_equal(drawn["1 (support)"].get_offsets(), expected)


def test_before_is_what_zero_steps_of_adaptation_give():
    model = quick(inner_steps=0, max_epochs=5).fit(line_pairs(8, width=2))
    data = plot.plot_adaptation(model, NEW[0], grid_resolution=9).data_
    assert len(np.unique(data["before"])) == 2
    np.testing.assert_array_equal(data["before"], data["after"])


def test_before_ignores_the_support_even_with_a_draw_per_task():
    model = quick(predictor="gibbs", max_epochs=1).fit(TASKS[:2])
    X, y = NEW[0].X_query, NEW[0].y_query
    one, other = (plot.plot_adaptation(model, (X, v), grid_resolution=5) for v in (y, 1 - y))
    np.testing.assert_array_equal(one.data_["before"], other.data_["before"])


def test_per_task_labels_have_no_before_and_names_stay_text():
    names, columns = np.array([BAD_MATH, "b", "c"]), [BAD_MATH, "other"]
    *tasks, new = [
        Task(pd.DataFrame(task.X_support, columns=columns), names[task.y_support])
        for task in blob_tasks(7, width=2)
    ]
    model = quick(label_space="per_task", max_epochs=1).fit(tasks)
    display = plot.plot_adaptation(model, new, grid_resolution=5)
    assert display.data_["before"] is None
    assert len(legend(display.ax_[1])) == 3
    display.figure_.canvas.draw()


def test_curves_overlay_on_the_given_axes_under_their_own_labels(estimator):
    figure, ax = plt.subplots()
    for label, delta in [("first", 0.5), (BAD_MATH, 1e-9)]:
        display = plot.plot_certificate_vs_delta(estimator, [delta], label=label, ax=ax)
    assert display.ax_ is ax and display.figure_ is figure and len(plt.get_fignums()) == 1
    assert len(legend(ax)) == 4 and "_costs" in legend(ax)[2]
    assert ax.get_ylim()[1] > display.data_["certificate"][0]
    figure.canvas.draw()


def test_bad_input_is_explained_and_leaves_no_figure(estimator, search):
    X, y = NEW[0].X_support, NEW[0].y_support
    cases = {
        "not fitted": lambda: plot.plot_certificate(PACBUSMetaClassifier()),
        "deltas is empty": lambda: plot.plot_certificate_vs_delta(estimator, []),
        "n_tasks": lambda: plot.plot_certificate_vs_tasks(estimator, [0]),
        "fitted search": lambda: plot.plot_search(estimator),
        "metric must be": lambda: plot.plot_search(search, metric="f1"),
        "not rows": lambda: plot.plot_task_errors(estimator, X),
        "columns must be": lambda: plot.plot_training(estimator, "nope"),
        "variational": lambda: plot.plot_kl_traces(estimator.adapt(X, y)),
        "2 features": lambda: plot.plot_adaptation(estimator, blob_tasks(1)[0]),
        "2 axes": lambda: plot.plot_adaptation(estimator, (X, y), grid_resolution=2, ax=[]),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not plt.get_fignums()


def test_a_missing_matplotlib_names_the_extra(estimator, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib.pyplot", None)
        with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
            plot.plot_training(estimator)


def test_a_finished_certificate_is_drawn_as_it_is(estimator):
    certificate = certify(estimator, NEW, 0.1)
    ax = plot.plot_certificate(certificate).ax_
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(certificate)
    assert "90%" in ax.get_title("left")
    with pytest.raises(ValueError, match="Leave out X"):
        plot.plot_certificate(certificate, NEW)
