"""Reading the arguments ``loss=`` and ``pos_label=`` as a `Loss`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .base import Loss
from .classes import (
    BalancedError,
    Brier,
    Cost,
    ErrorRate,
    OneMinusAUC,
    OneMinusPrecision,
    OneMinusRecall,
)
from .numbers import AbsoluteError, Capped, SquaredError

_NAMED: dict[str, Any] = {
    "error": ErrorRate,
    "balanced_error": BalancedError,
    "brier": Brier,
    "1-recall": OneMinusRecall,
    "1-precision": OneMinusPrecision,
    "1-auc": OneMinusAUC,
    "absolute_error": AbsoluteError,
    "squared_error": SquaredError,
}
_DEFAULTS = {"classes": "error", "numbers": "absolute_error"}
_ABOUT_ONE_CLASS = (OneMinusRecall, OneMinusPrecision)


def kind_of(loss: Any) -> Any:
    """Return the class of a loss, which may be given by name."""
    if isinstance(loss, Loss):
        return type(loss)
    if isinstance(loss, str) and loss in _NAMED:
        return _NAMED[loss]
    raise ValueError(
        f"loss must be one of {list(_NAMED)}, or an object from skmeta.losses; got {loss!r}. "
        "For a function, use skmeta.losses.Custom(function, low, high)."
    )


def needs_cap(loss: Any) -> bool:
    """Return whether a regressor's loss leaves it to us to choose the cap."""
    return loss is None or (isinstance(loss, str) and issubclass(kind_of(loss), Capped))


def resolve_loss(
    loss: Any,
    pos_label: Any,
    target: str,
    labels: Callable[[], list[Any]],
    cap: float | None,
) -> Loss:
    """Return the `Loss` that the user asked for, or the default one.

    ``target`` is "classes" or "numbers". ``labels`` gives the model's classes, and is called only
    if they are needed.
    """
    loss = _DEFAULTS[target] if loss is None else loss
    kind = kind_of(loss)
    if kind.target not in (None, target):
        suitable = [name for name, other in _NAMED.items() if other.target == target]
        raise ValueError(
            f"loss={loss!r} is for {kind.target}, but the model predicts {target}. Use one of "
            f"{suitable}."
        )
    if pos_label is not None and kind not in (*_ABOUT_ONE_CLASS, OneMinusAUC):
        raise ValueError("pos_label names the class for loss='1-recall' or '1-precision'.")
    if isinstance(loss, Cost):
        return _with_labels(loss, labels())
    if isinstance(loss, Loss):
        return loss
    if kind in _ABOUT_ONE_CLASS:
        return kind(_positive(pos_label, labels()))
    return kind(cap) if issubclass(kind, Capped) else kind()


def _with_labels(cost: Cost, labels: list[Any]) -> Cost:
    """Return the cost with labels of its own, which by default are the sorted classes."""
    if cost.labels is None:
        return replace(cost, labels=sorted(labels, key=lambda name: (isinstance(name, str), name)))
    if not set(cost.labels) & set(labels):
        raise ValueError(f"None of the cost's labels is among the classes, {labels[:10]}.")
    return cost


def _positive(pos_label: Any, labels: list[Any]) -> Any:
    """Return the class that ``pos_label`` names. As in scikit-learn, the default is 1."""
    if pos_label is None and (set(labels) <= {0, 1} or set(labels) <= {-1, 1}):
        pos_label = 1
    if np.ndim(pos_label) != 0 or pos_label not in labels:
        raise ValueError(
            f"This loss is about one class. Name it with pos_label, from {labels[:10]}; got "
            f"{pos_label!r}."
        )
    return labels[labels.index(pos_label)]
