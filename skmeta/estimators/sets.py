"""`predict_set`, `predict_interval` and `can_answer`, for every model that has them."""

from functools import partial
from typing import Any, Protocol

import numpy as np

from ..evidence.thresholds import ThresholdRule, answerable, intervals, prediction_sets


class _HasThresholds(Protocol):
    def _apply_thresholds(
        self, X: Any, rule: ThresholdRule, n_candidates: int, elementary: bool, abstains: bool
    ) -> np.ndarray:
        """Predict ``X``, and give the rule the predictions with the thresholds that hold.

        The result is laid out as that of ``predict``. With ``abstains``, the promise is about the
        very answers of ``predict``, so the model may not predict in any other way.
        """


class SetsMixin:
    """Gives a classifier `predict_set` and `can_answer`."""

    def predict_set(
        self: _HasThresholds,
        X: Any,
        alpha: float = 0.1,
        delta: float | None = None,
        *,
        by_class: bool = False,
        n_candidates: int = 1,
        elementary: bool = False,
    ) -> np.ndarray:
        """Return the classes that may be true: a boolean array, shaped as from ``predict_proba``.

        The set of a random row of a new group misses its class with probability at most ``alpha``.
        That is a mean over rows and groups: it is promised for no single one. A set may be empty.

        The group has as many labelled rows as the certified ones had. For a table's later periods,
        the promise is that in the long run at most ``alpha`` of the rows whose targets come are
        missed.

        Parameters
        ----------
        X
            As for ``predict``.
        alpha : float in (0, 1)
        delta : float in (0, 1), optional
            Without it, the promise holds on average over fits. With it, it holds for this fit with
            probability ``1 - delta``, and the sets are larger.
        by_class : bool
            Keep the promise for the rows of each class. Without it, a rare class may never be
            covered.
        n_candidates, elementary
            As in ``certificate_``.
        """
        rule = partial(prediction_sets, alpha=alpha, delta=delta, by_class=by_class)
        return self._apply_thresholds(X, rule, n_candidates, elementary, abstains=False)

    def can_answer(
        self: _HasThresholds,
        X: Any,
        max_error: float = 0.05,
        delta: float = 0.05,
        *,
        n_candidates: int = 1,
        elementary: bool = False,
    ) -> np.ndarray:
        """Return a mask of the rows to trust ``predict`` on, shaped as its result.

        Take a random row of a new group. With probability ``1 - delta`` over the fit, if that row
        is marked, its chance of being wrong is at most ``max_error``. Each group counts once, so
        among all marked rows more can be wrong if large groups are harder. If the claim cannot be
        shown for the surer half of the rows, none is marked. Nor is a row whose count of labelled
        rows was not certified, or one of an id that a grouped model was fitted on.
        """
        rule = partial(answerable, max_error=max_error, delta=delta)
        return self._apply_thresholds(X, rule, n_candidates, elementary, abstains=True)


class IntervalsMixin:
    """Gives a regressor `predict_interval` and `can_answer`."""

    def predict_interval(
        self: _HasThresholds,
        X: Any,
        alpha: float = 0.1,
        delta: float | None = None,
        *,
        n_candidates: int = 1,
        elementary: bool = False,
    ) -> np.ndarray:
        """Return each row's lower and upper end: an array of shape (rows, 2), or one for each task.

        The interval of a random row of a new group misses with probability at most ``alpha``. Its
        width follows the learner's predictive deviation, or else the size of the support. The
        parameters are those of a classifier's ``predict_set``.
        """
        rule = partial(intervals, alpha=alpha, delta=delta)
        return self._apply_thresholds(X, rule, n_candidates, elementary, abstains=False)

    def can_answer(
        self: _HasThresholds,
        X: Any,
        max_error: float = 0.05,
        delta: float = 0.05,
        *,
        tolerance: float,
        n_candidates: int = 1,
        elementary: bool = False,
    ) -> np.ndarray:
        """Return a mask of the rows to trust ``predict`` on, shaped as its result.

        Take a random row of a new group. With probability ``1 - delta`` over the fit, if that row
        is marked, its chance of being off by more than ``tolerance`` is at most ``max_error``. Each
        group counts once, so among all marked rows more can be off if large groups are harder. A
        learner without deviations marks all of a task's rows or none.
        """
        rule = partial(answerable, max_error=max_error, delta=delta, tolerance=float(tolerance))
        return self._apply_thresholds(X, rule, n_candidates, elementary, abstains=True)
