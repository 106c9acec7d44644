"""How one task adapted: the priors that it trusted, and the course of its meta-adaptation."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..estimators.few_shot import BaseFewShot, adapted_of
from .canvas import BLUE, GREY, ORANGE, Display, as_percent, literal, panel, panels, whole_ticks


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
    if not isinstance(model, BaseFewShot):
        raise TypeError(
            "plot_trust needs the model of one task, from estimator.adapt(X, y); got "
            f"{type(model).__name__}."
        )
    check_is_fitted(model, "adaptation_")
    found = model.adaptation_
    if "trust" not in found:
        raise ValueError(
            "This model had one prior. Adapt a MetaAdaptClassifier or MetaAdaptRegressor that was "
            "fitted with priors='family'."
        )
    sources = [name.rsplit(": ", 1)[0] for name in found["priors"].tolist()]
    names = list(dict.fromkeys(sources))
    bar_of = np.array([names.index(source) for source in sources])
    data = {key: np.bincount(bar_of, found[key]) for key in ("initial_trust", "trust")}
    places = np.arange(len(names))
    is_learned = np.isin(places, bar_of[found["is_learned"]])

    ax = panel(ax, (6.4, 1.5 + 0.3 * len(names)))
    for chosen, colour, label in (
        (is_learned, BLUE, "meta-learned"),
        (~is_learned, ORANGE, "closer to learning alone"),
    ):
        if chosen.any():
            ax.barh(places[chosen], data["trust"][chosen], color=colour, label=label)
    ax.plot(data["initial_trust"], places, "D", color=GREY, label="before the support")
    ax.set_yticks(places, [literal(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.set_xlim(0, 1)
    as_percent(ax.xaxis)
    ax.set_xlabel("Weight in the prediction")
    title = f"The meta-learned priors keep {data['trust'][is_learned].sum():.0%} of the weight"
    if found["has_left_prior"]:
        title = "This task has left the learned prior"
    ax.set_title(title, fontsize="medium")
    ax.legend(loc="best", frameon=False, fontsize="small")
    return Display(ax, {"priors": np.array(names)} | data)


_TITLES = {
    "kl_to_learned": "KL to the learned prior (nats)",
    "kl_to_zero": "KL to the prior at zero (nats)",
    "loss": "Loss on the support",
}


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
    if not isinstance(classifier, BaseFewShot):
        raise TypeError(
            "plot_kl_traces needs the classifier of one task, from estimator.adapt(X, y); got "
            f"{type(classifier).__name__}."
        )
    check_is_fitted(classifier, "adaptation_")
    if "kl_to_learned" not in classifier.adaptation_:
        raise ValueError(
            "Only MetaAdaptClassifier with base_learner='variational', and the baselines built on "
            "it, record KL traces."
        )
    traces = {key: classifier.adaptation_[key].copy() for key in _TITLES}
    recipe = adapted_of(classifier).source.record.recipe
    steps, turn = np.arange(1, len(traces["loss"]) + 1), recipe.meta_steps * recipe.inner_steps

    axes, name = panels(ax, 3, (9.6, 3.2)), "" if label is None else f"{literal(label)}: "
    for one, (key, values) in zip(axes, traces.items(), strict=True):
        colour = None
        if turn:
            (line,) = one.plot(steps[:turn], values[:turn], ".-", label=f"{name}moving prior")
            colour = line.get_color()
        one.plot(steps[turn:], values[turn:], ".--", color=colour, label=f"{name}last posterior")
        one.set_title(_TITLES[key], fontsize="medium")
        one.set_xlabel("Step")
        whole_ticks(one.xaxis)
    axes[0].legend(loc="best", frameon=False, fontsize="small")
    return Display(axes, traces)
