"""Pictures of how one task adapted: the tasks and priors that it drew on, and its steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..bounds.base import check_count
from ..estimators.few_shot import BaseFewShot, adapted_of
from .canvas import (
    BLUE,
    GREY,
    ORANGE,
    Display,
    escaped,
    get_ax,
    get_axes,
    label_prefix,
    shortened,
    use_integer_ticks,
    use_percent_ticks,
)

_TRACE_TITLES = {
    "kl_to_learned": "KL to the learned prior (nats)",
    "kl_to_zero": "KL to the prior at zero (nats)",
    "loss": "Loss on the support",
}


def plot_related_tasks(
    model: Any, *, names: Sequence[Any] | None = None, n_tasks: int = 10, ax: Any = None
) -> Display:
    """Draw the earlier tasks that a new one draws on most, beside the mean weight of all.

    Parameters
    ----------
    model : FewShotClassifier or FewShotRegressor
        From ``adapt`` of an estimator that remembers earlier tasks.
    names : sequence, optional
        One for each task of the list that ``fit`` got. By default, tasks go by their positions.
    n_tasks : int
        How many to draw.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"task"`` and ``"weight"``, with a value per bar.
    """
    _check_is_of_one_task(model, "plot_related_tasks")
    check_count(1, n_tasks=n_tasks)
    related = model.related_tasks()
    tasks, weights = (related[name].to_numpy()[:n_tasks] for name in ("task", "weight"))
    n_fitted = len(adapted_of(model).source.fitted.seen.fingerprints)
    labels = [f"task {position}" for position in range(n_fitted)] if names is None else list(names)
    if len(labels) != n_fitted:
        raise ValueError(f"names has {len(labels)} entries, but fit got {n_fitted} tasks.")

    ax = get_ax(ax, (6.4, 1.5 + 0.3 * len(tasks)))
    bars = np.arange(len(tasks))
    ax.barh(bars, weights, color=BLUE)
    ax.axvline(related["weight"].mean(), color=ORANGE, linewidth=2, label="the mean of all")
    ax.set_yticks(bars, [escaped(shortened(str(labels[task]))) for task in tasks])
    ax.set_ylim(len(tasks) - 0.4, -0.6)
    use_percent_ticks(ax.xaxis)
    ax.set_xlabel("Share of the new task's attention")
    title = f"These {len(tasks)} of {len(related)} remembered tasks get {weights.sum():.0%}"
    ax.set_title(title, fontsize="medium")
    ax.legend(loc="lower right", frameon=False, fontsize="small")
    return Display(ax, {"task": tasks, "weight": weights})


def plot_trust(model: Any, *, ax: Any = None) -> Display:
    """Draw the weight that each prior had before a task's support was seen, and after.

    A bar adds up the widths of one prior. Blue ones rest on all that was meta-learned.

    Parameters
    ----------
    model : FewShotClassifier or FewShotRegressor
        From ``adapt`` of a `MetaAdaptClassifier` or `MetaAdaptRegressor` with a family of priors.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"priors"``, ``"initial_trust"`` and ``"trust"``, with a value per bar.
    """
    _check_is_of_one_task(model, "plot_trust")
    check_is_fitted(model, "adaptation_")
    adaptation = model.adaptation_
    if "trust" not in adaptation:
        raise ValueError(
            "This model had one prior. Adapt a MetaAdaptClassifier or MetaAdaptRegressor that was "
            "fitted with priors='family'."
        )
    # A prior is named "source: width", and each source gets one bar.
    sources = [name.rsplit(": ", 1)[0] for name in adaptation["priors"].tolist()]
    names = list(dict.fromkeys(sources))
    bar_of_prior = np.array([names.index(source) for source in sources])
    initial_trust = np.bincount(bar_of_prior, adaptation["initial_trust"])
    trust = np.bincount(bar_of_prior, adaptation["trust"])
    bars = np.arange(len(names))
    is_learned = np.isin(bars, bar_of_prior[adaptation["is_learned"]])

    ax = get_ax(ax, (6.4, 1.5 + 0.3 * len(names)))
    if is_learned.any():
        ax.barh(bars[is_learned], trust[is_learned], color=BLUE, label="meta-learned")
    if not is_learned.all():
        label = "closer to learning alone"
        ax.barh(bars[~is_learned], trust[~is_learned], color=ORANGE, label=label)
    ax.plot(initial_trust, bars, "D", color=GREY, label="before the support")
    ax.set_yticks(bars, [escaped(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.set_xlim(0, 1)
    use_percent_ticks(ax.xaxis)
    ax.set_xlabel("Weight in the prediction")
    title = f"The meta-learned priors keep {trust[is_learned].sum():.0%} of the weight"
    if adaptation["has_left_prior"]:
        title = "This task has left the learned prior"
    ax.set_title(title, fontsize="medium")
    ax.legend(loc="best", frameon=False, fontsize="small")
    return Display(ax, {"priors": np.array(names), "initial_trust": initial_trust, "trust": trust})


def plot_kl_traces(classifier: Any, *, label: str | None = None, ax: Any = None) -> Display:
    """Draw how far each step of meta-adaptation has moved, and the loss that this bought.

    Solid lines follow the prior through the rounds of meta-adaptation. Dashed lines follow the
    last posterior.

    Parameters
    ----------
    classifier : FewShotClassifier
        From ``adapt`` of a `MetaAdaptClassifier` with the variational base learner.
    label : str, optional
        Names the curves, for several classifiers on the same axes.
    ax : three matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"kl_to_learned"``, ``"kl_to_zero"`` and ``"loss"``, with a value per step.
    """
    _check_is_of_one_task(classifier, "plot_kl_traces")
    check_is_fitted(classifier, "adaptation_")
    if "kl_to_learned" not in classifier.adaptation_:
        raise ValueError(
            "Only MetaAdaptClassifier with base_learner='variational', and the baselines built on "
            "it, record KL traces."
        )
    traces = {key: classifier.adaptation_[key].copy() for key in _TRACE_TITLES}
    settings = adapted_of(classifier).source.fitted.plan.settings
    steps = np.arange(1, len(traces["loss"]) + 1)
    moves_prior = steps <= settings["meta_steps"] * settings["inner_steps"]

    axes = get_axes(ax, 3, (9.6, 3.2))
    for panel, (key, values) in zip(axes, traces.items(), strict=True):
        _draw_trace(panel, steps, values, moves_prior, label_prefix(label))
        panel.set_title(_TRACE_TITLES[key], fontsize="medium")
    axes[0].legend(loc="best", frameon=False, fontsize="small")
    return Display(axes, traces)


def _check_is_of_one_task(model: Any, plot_name: str) -> None:
    if not isinstance(model, BaseFewShot):
        raise TypeError(
            f"{plot_name} needs the model of one task, from estimator.adapt(X, y); got "
            f"{type(model).__name__}."
        )


def _draw_trace(
    ax: Any, steps: np.ndarray, values: np.ndarray, moves_prior: np.ndarray, prefix: str
) -> None:
    """Draw the steps that move the prior as a solid line, and the later ones dashed."""
    colour = None
    if moves_prior.any():
        label = f"{prefix}moving prior"
        (line,) = ax.plot(steps[moves_prior], values[moves_prior], ".-", label=label)
        colour = line.get_color()
    label = f"{prefix}last posterior"
    ax.plot(steps[~moves_prior], values[~moves_prior], ".--", color=colour, label=label)
    ax.set_xlabel("Step")
    use_integer_ticks(ax.xaxis)
