"""`GroupedClassifier` and `GroupedRegressor`, the estimators of a flat table with an id column."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score

from ..estimators.pacbus import PACBUSMetaClassifier, PACBUSMetaRegressor
from ..estimators.params import Rule, of_type, one_of
from ..estimators.sets import IntervalsMixin, SetsMixin
from ..evidence.thresholds import ThresholdRule, quantiles
from ..tasks.targets import Amounts, Numbers
from .base import BaseGrouped, beside, table_model_of
from .totals import predict_totals


class GroupedClassifier(ClassifierMixin, BaseGrouped, SetsMixin):
    """Classify the rows of a flat table with an id column, and say how wrong that can be.

    A row's prediction uses the labelled rows of its id, from `fit` or `update`: with an order,
    only those before its time. An id with none gets what the others have in common. The model
    keeps those rows, encoded, and so do its files; `forget` drops them.

    Parameters
    ----------
    group : column name or position, or a list of them
        The id: the customer, patient or site that a row belongs to.
    estimator : skmeta task classifier, optional
        Changes the settings that it names, such as ``prior_size`` (the share of ids that train the
        model for new ids; the others certify it) or ``device``. Without an order, ids adapt by
        ``base_learner="bayes"``. With one and up to 20 classes, a forecaster is used, unless this
        names a learner, a module or a posterior's setting, or is of another class.
    order : column name or position, "auto" or None, default="auto"
        The column of time, which is also a feature. "auto" takes the one column of dates that
        varies within ids, if there is one. None says that the rows have no order.
    horizon : int, default=1
        How many periods ahead the fitted ids are to be predicted, with sets or intervals.
        What is always closed, such as a Sunday, does not count.
    period : str, number or "auto", default="auto"
        A unit such as "day", "week" or "month", or for an order of numbers a length. "auto" takes
        the shortest in which a usual id has a row.
    support_size : int or "auto", default="auto"
        The labelled rows of a new id that `certificate_` speaks of by default. "auto" takes half
        of a typical id's rows, and at most 10.
    class_weight : dict or "balanced", optional
        Multiplies each class's probability, so that `predict` minimises the weighted error.
    exact_ids : bool, default=False
        Ids that differ only in letter case, inner spaces or leading zeros are an error, unless
        this says that they are different ids.
    random_state : int, RandomState or Generator, optional
        If given, it replaces the estimator's.

    Attributes
    ----------
    schema_ : dict
        The kind of each column. Every later table is read against it.
    order_, period_, support_size_
        What each came to.
    naive_ : str or None
        The simple rule that the `backtest` compares the model with.
    support_sizes_ : list of int
        The numbers of labelled rows that have a certificate.
    classes_, n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> from skmeta.datasets import make_orders
    >>> orders, returned = make_orders(60, random_state=0)
    >>> model = GroupedClassifier("customer", order="date", random_state=0).fit(orders, returned)
    >>> model.predict_proba(orders[:3]).shape
    (3, 2)
    >>> model.certificate_(0.05) < 0.45
    True
    """

    _default_estimator: ClassVar[type] = PACBUSMetaClassifier
    _rules: ClassVar[dict[str, Rule]] = BaseGrouped._rules | {
        "class_weight": of_type("a dict", dict) | one_of("balanced", None)
    }

    def __init__(
        self,
        group: Any,
        estimator: Any = None,
        *,
        order: Any = "auto",
        horizon: int = 1,
        period: str | float = "auto",
        support_size: int | str = "auto",
        class_weight: Any = None,
        exact_ids: bool = False,
        random_state: Any = None,
    ) -> None:
        self.group = group
        self.estimator = estimator
        self.order = order
        self.horizon = horizon
        self.period = period
        self.support_size = support_size
        self.class_weight = class_weight
        self.exact_ids = exact_ids
        self.random_state = random_state

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities of shape (rows, classes), in the order of ``X`` and ``classes_``."""
        return self._predict(X).values

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable label of each row."""
        return self._predict(X).y_pred

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the rows that have a label, with each id counting once."""
        predicted, codes, weights = self._predict_labelled(X, y, sample_weight)
        return float(np.average(predicted.answers == codes, weights=weights))


class GroupedRegressor(RegressorMixin, BaseGrouped, IntervalsMixin):
    """Predict a number for each row of a flat table, as `GroupedClassifier` predicts a class.

    Predictions are means, and are never negative if no target was. The certificate for a new id
    bounds the absolute error, in the target's units. Each row's error is capped at a size that is
    chosen on the ids that train, and that the certificate states.

    Parameters
    ----------
    group, order, horizon, period, support_size, exact_ids, random_state
        As for the classifier.
    estimator : skmeta task regressor, optional
        As for the classifier.
    target : {"auto", "number", "count", "amount"}, default="auto"
        For counts and amounts, effects multiply and the spread follows the level. A forecaster
        takes targets as amounts if hardly any is negative, and larger ids vary more or the
        targets have a long tail above. A task estimator does so if none is negative, their
        standard deviation is at least 0.45 of their mean, and they have such a tail.

    Attributes
    ----------
    target_ : "number" or "amount"
        What ``target`` came to for the fitted ids. Counts are modelled as amounts.
    """

    _default_estimator: ClassVar[type] = PACBUSMetaRegressor
    _rules: ClassVar[dict[str, Rule]] = BaseGrouped._rules | {
        "target": one_of("auto", "number", "count", "amount")
    }

    def __init__(
        self,
        group: Any,
        estimator: Any = None,
        *,
        order: Any = "auto",
        horizon: int = 1,
        period: str | float = "auto",
        target: str = "auto",
        support_size: int | str = "auto",
        exact_ids: bool = False,
        random_state: Any = None,
    ) -> None:
        self.group = group
        self.estimator = estimator
        self.order = order
        self.horizon = horizon
        self.period = period
        self.target = target
        self.support_size = support_size
        self.exact_ids = exact_ids
        self.random_state = random_state

    @property
    def target_(self) -> str:
        target = table_model_of(self).for_fitted_ids.predictor.target
        return "amount" if isinstance(target, Amounts) else "number"

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean predicted for each row, in the order of ``X``."""
        return self._predict(X).values

    def predict_quantiles(self, X: Any, levels: ArrayLike, *, n_candidates: int = 1) -> np.ndarray:
        """Return an array of shape (rows, levels), calibrated as the intervals are.

        From 0.5 up, at most a share ``1 - level`` of the targets lie above the quantile; below 0.5,
        at most a share ``level`` lie below it. For later periods, that holds in the long
        run. A forecaster learns the 0.5 quantile as a median of its own.
        """
        wanted = np.atleast_1d(np.asarray(levels, np.float64))
        if wanted.ndim != 1 or wanted.size == 0 or not np.all((wanted > 0) & (wanted < 1)):
            raise ValueError(f"levels must lie strictly between 0 and 1; got {levels!r}.")
        rising, places = np.unique(wanted, return_inverse=True)
        rule = partial(quantiles, levels=rising)
        values = self._apply_thresholds(X, rule, n_candidates, elementary=False, abstains=False)

        # Where two cross, each moves away from the middle, which keeps its promise.
        is_upper = rising >= 0.5
        values = np.where(is_upper, np.maximum.accumulate(values, axis=1), values)
        lowest_from_here_up = np.minimum.accumulate(values[:, ::-1], axis=1)[:, ::-1]
        return np.where(is_upper, values, lowest_from_here_up)[:, places]

    def predict_total(self, X: Any, by: Any = None, alpha: float = 0.1) -> Any:
        """Predict sums of coming rows, each with an interval that allows for errors that cancel.

        Returns a table like ``X``, or for an array a dict of arrays, with a line for each total:
        the ``by`` columns, then ``"total"``, ``"low"`` and ``"high"``. A total lies outside with
        probability at most ``alpha``, if this forecast is like those on record. For rows up to
        ``h`` periods ahead, that takes ``h * (1 / alpha - 1)`` recorded periods.

        Parameters
        ----------
        X : table
            Rows to predict, with an order.
        by : column name or position, or a list of them, optional
            The rows that agree in these are summed. By default all rows are. It may name columns
            that `fit` did not have.
        alpha : float in (0, 1)
        """
        first_rows, places, columns = predict_totals(table_model_of(self), X, by, alpha)
        columns["low"], columns["high"] = self._floored(np.stack([columns["low"], columns["high"]]))
        return beside(X, first_rows, places, columns)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the rows that have a target, with each id counting once."""
        predicted, truth, weights = self._predict_labelled(X, y, sample_weight)
        return float(r2_score(truth, predicted.values, sample_weight=weights))

    def _check_targets(self, y: np.ndarray) -> None:
        if self.target in ("count", "amount") and (y < 0).any():
            raise ValueError(
                f"target={self.target!r} is never negative, but y holds {y.min():g}. Correct it, "
                "or use target='number'."
            )

    def _apply_thresholds(
        self, X: Any, rule: ThresholdRule, n_candidates: int, elementary: bool, abstains: bool
    ) -> np.ndarray:
        result = super()._apply_thresholds(X, rule, n_candidates, elementary, abstains)
        return result if abstains else self._floored(result)

    def _floored(self, ends: np.ndarray) -> np.ndarray:
        """Clip the ends of intervals at 0, if no target was ever below it."""
        target = self._model.for_fitted_ids.predictor.target
        assert isinstance(target, Numbers)
        if target.floor is None or self._model.has_negatives:
            return ends
        return np.maximum(ends, target.floor)
