"""`GroupedClassifier` and `GroupedRegressor`."""

from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score

from ..data.labels import check_scored_labels
from ..tables.columns import RawTable
from ..tables.layout import Ids
from ..tasks.predictions import over_classes, task_weights
from ..tasks.targets import Classes, Numbers, Target
from .grouped_base import BaseGrouped
from .pacbus import PACBUSMetaClassifier, PACBUSMetaRegressor
from .params import Rule, of_type, one_of
from .sets import IntervalsMixin, SetsMixin


class GroupedClassifier(SetsMixin, ClassifierMixin, BaseGrouped):
    """Classify the rows of a flat table with an id column, and certify the error on a new id.

    A row's prediction uses the labelled rows of its id, from `fit` or `update`. An id with none
    starts from what the others have in common. The model keeps those rows, encoded, and so do its
    files; `forget` drops them.

    Parameters
    ----------
    group : column name or position, or a list of them
        The id: the customer, patient or site that a row belongs to. Ids that differ only in letter
        case, spaces or type are one id.
    estimator : skmeta task classifier, optional
        What learns from the encoded ids. The default is ``PACBUSMetaClassifier(base_learner=
        "bayes", kl_weight=np.inf, max_queries=16)``. Its ``prior_size`` is the share of ids that
        train; the others certify.
    order : column name or position, optional
        A column of time, which is also a feature. In training and in certificates, an id's
        labelled rows are then its earliest. Without it they are a random choice of its rows.
    support_size : int or "auto", default="auto"
        The labelled rows of a new id that training aims at, and that `certificate_` speaks of by
        default. "auto" takes half of a typical id's rows, and at most 10.
    class_weight : dict or "balanced", optional
        Multiplies each class's probability, so that `predict` minimises the weighted error.
    random_state : int, RandomState or Generator, optional
        If given, it replaces the estimator's.

    Attributes
    ----------
    estimator_
        The fitted task estimator, which takes encoded rows.
    support_size_ : int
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
    _target: ClassVar[Target] = Classes()
    _rules: ClassVar[dict[str, Rule]] = BaseGrouped._rules | {
        "class_weight": of_type("a dict", dict) | one_of("balanced", None)
    }

    def __init__(
        self,
        group: Any,
        estimator: Any = None,
        *,
        order: Any = None,
        support_size: int | str = "auto",
        class_weight: Any = None,
        random_state: Any = None,
    ) -> None:
        self.group = group
        self.estimator = estimator
        self.order = order
        self.support_size = support_size
        self.class_weight = class_weight
        self.random_state = random_state

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (rows, classes), in the order of ``X`` and of ``classes_``."""
        table = self._read(X)
        return self._probabilities(table, self._state.layout.ids(table))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on the rows that have a label, with each id counting once."""
        labelled, answers = self._scored(X, y)
        weights = task_weights(labelled.ids.of_row, labelled.take(sample_weight))
        return float(np.average(answers == labelled.y, weights=weights))

    def _probabilities(self, table: RawTable, ids: Ids) -> np.ndarray:
        probabilities = self._predict(table, ids, "probabilities")
        return over_classes(probabilities, self.estimator_.classes_, self.classes_)

    def _answers(self, table: RawTable, ids: Ids, y: np.ndarray) -> np.ndarray:
        check_scored_labels(y, self.classes_)
        return self.classes_[self._probabilities(table, ids).argmax(1)]


class GroupedRegressor(IntervalsMixin, RegressorMixin, BaseGrouped):
    """`GroupedClassifier` for a numeric target.

    The certificate bounds the absolute error, in the target's units. Each row's error is capped
    at a size that is chosen on the ids that train, and that the certificate states.

    Parameters
    ----------
    group, order, support_size, random_state
        As for the classifier.
    estimator : skmeta task regressor, optional
        The default is ``PACBUSMetaRegressor(base_learner="bayes", kl_weight=np.inf,
        max_queries=16)``.
    """

    _default_estimator: ClassVar[type] = PACBUSMetaRegressor
    _target: ClassVar[Target] = Numbers()

    def __init__(
        self,
        group: Any,
        estimator: Any = None,
        *,
        order: Any = None,
        support_size: int | str = "auto",
        random_state: Any = None,
    ) -> None:
        self.group = group
        self.estimator = estimator
        self.order = order
        self.support_size = support_size
        self.random_state = random_state

    def predict(self, X: Any) -> np.ndarray:
        """The number predicted for each row, in the order of ``X``."""
        table = self._read(X)
        return self._predict(table, self._state.layout.ids(table), "answers")

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on the rows that have a target, with each id counting once."""
        labelled, answers = self._scored(X, y)
        weights = task_weights(labelled.ids.of_row, labelled.take(sample_weight))
        return float(r2_score(labelled.y, answers, sample_weight=weights))

    def _answers(self, table: RawTable, ids: Ids, y: np.ndarray) -> np.ndarray:
        return self._predict(table, ids, "answers")
