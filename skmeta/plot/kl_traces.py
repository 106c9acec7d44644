"""The course of meta-adaptation on one task."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..estimators.few_shot import BaseFewShot, adapted_of
from .canvas import literal, panels, whole_ticks
from .display import Display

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
