"""`predict_set`, `predict_interval` and `can_answer`, for every model that has them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..evidence.sets import Calibration, Rule


class _Calibrated:
    # As `predict`, with a rule in its place. That gets probabilities as `predict_proba` gives them.
    _apply_rule: Callable[..., np.ndarray]

    def _apply_answer_rule(
        self, X: Any, rule_of: Any, n_candidates: int, elementary: bool
    ) -> np.ndarray:
        """For a rule that speaks of the very answer of `predict`."""
        return self._apply_rule(X, rule_of, n_candidates, elementary)


class SetsMixin(_Calibrated):
    def predict_set(
        self,
        X: Any,
        alpha: float = 0.1,
        delta: float | None = None,
        *,
        by_class: bool = False,
        n_candidates: int = 1,
        elementary: bool = False,
    ) -> np.ndarray:
        """The classes that may be true: a boolean array, shaped as from ``predict_proba``.

        The set of a random row of a new group misses its class with probability at most ``alpha``.
        That is a mean over rows and groups: it is promised for no single one. A set may be empty.

        The group has as many labelled rows as the certified ones had. For a grouped model's own
        ids with an order, the promise is that in the long run at most ``alpha`` of the rows whose
        targets come are missed.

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

        def rule_of(calibration: Calibration) -> Rule:
            return calibration.set_rule(alpha, delta, by_class)

        return self._apply_rule(X, rule_of, n_candidates, elementary)

    def can_answer(
        self,
        X: Any,
        max_error: float = 0.05,
        delta: float = 0.05,
        *,
        n_candidates: int = 1,
        elementary: bool = False,
    ) -> np.ndarray:
        """A mask of the rows to trust ``predict`` on, shaped as its result.

        Take a random row of a new group. With probability ``1 - delta`` over the fit, if that row
        is marked, its chance of being wrong is at most ``max_error``. Each group counts once, so
        among all marked rows more can be wrong if large groups are harder. If the claim cannot be
        shown for the surer half of the rows, none is marked. Nor is a row whose count of labelled
        rows was not certified, or one of an id that a grouped model was fitted on.
        """

        def rule_of(calibration: Calibration) -> Rule:
            return calibration.answer_rule(max_error, delta)

        return self._apply_answer_rule(X, rule_of, n_candidates, elementary)


class IntervalsMixin(_Calibrated):
    def predict_interval(
        self,
        X: Any,
        alpha: float = 0.1,
        delta: float | None = None,
        *,
        n_candidates: int = 1,
        elementary: bool = False,
    ) -> np.ndarray:
        """The lower and upper end for each row: an array of shape (rows, 2), or one for each task.

        The interval of a random row of a new group misses with probability at most ``alpha``. Its
        width follows the learner's predictive deviation, if it has one. The parameters are those
        of a classifier's ``predict_set``.
        """

        def rule_of(calibration: Calibration) -> Rule:
            return calibration.interval_rule(alpha, delta)

        return self._apply_rule(X, rule_of, n_candidates, elementary)

    def can_answer(
        self,
        X: Any,
        max_error: float = 0.05,
        delta: float = 0.05,
        *,
        tolerance: float,
        n_candidates: int = 1,
        elementary: bool = False,
    ) -> np.ndarray:
        """A mask of the rows to trust ``predict`` on, shaped as its result.

        Take a random row of a new group. With probability ``1 - delta`` over the fit, if that row
        is marked, its chance of being off by more than ``tolerance`` is at most ``max_error``. Each
        group counts once, so among all marked rows more can be off if large groups are harder. A
        learner without deviations marks all rows or none.
        """

        def rule_of(calibration: Calibration) -> Rule:
            return calibration.answer_rule(max_error, delta, float(tolerance))

        return self._apply_answer_rule(X, rule_of, n_candidates, elementary)
