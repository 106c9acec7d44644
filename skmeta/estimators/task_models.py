"""scikit-learn's methods for task estimators: those of classifiers, and those of regressors."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ..data.labels import check_scored_labels, read_numbers
from ..evidence.scoring import measure
from ..losses.classes import ErrorRate
from ..tasks.predictions import Predicted, group_mean, task_weights
from ..tasks.targets import Classes, Numbers, Target
from ..tasks.task import holds_tasks
from .base import BaseMetaEstimator, fitted_of, object_array, runner_for
from .few_shot import FewShotClassifier, FewShotRegressor, adapt_classifier
from .sets import IntervalsMixin, SetsMixin


class RelatedTasksMixin:
    """This mixin gives `related_tasks` to an estimator that has ``adapt``."""

    adapt: Any

    def related_tasks(self, X_support: Any, y_support: Any) -> pd.DataFrame:
        """Return the earlier tasks that a new one draws on, given its labelled rows.

        The frame has a row for each remembered task, the most relevant first. ``task`` is its
        position in the list that `fit` got, and ``weight`` its share of the new task's attention.
        What the weights leave of 1 goes to no earlier task.
        """
        return self.adapt(X_support, y_support).related_tasks()


@dataclass(eq=False, repr=False)
class TaskClassifier(SetsMixin, RelatedTasksMixin, ClassifierMixin, BaseMetaEstimator):
    """An estimator of tasks whose targets are classes."""

    _target: ClassVar[Target] = Classes()
    _remedy_for_other_size: ClassVar[str] = (
        "Fit on tasks of that size, or adapt to the task and call the result's calibrate(X, y) "
        "with labelled rows that it was not adapted to."
    )

    def predict(self, X: Any) -> np.ndarray:
        """Adapt to each task's support, and label its queries; for a pair, all of its rows.

        Returns a 1-D object array with one array of labels per task. After ``fit(X, y)``, ``X``
        may be rows, and the result is their labels.
        """
        return self._answers(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities behind `predict`: an array (rows, classes) for each task.

        The columns are ``classes_`` if labels are shared, else ``np.unique(task.y_support)``.
        """
        if not holds_tasks(X):
            return self._predict_rows(X).values
        tasks = self._predict_tasks(self._read_tasks(X, "predict"))
        return object_array([self._over_all_classes(task).values for task in tasks])

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean accuracy on the tasks' queries, with each group counting once."""
        if not holds_tasks(X):
            check_is_fitted(self)
            check_scored_labels(y, self.classes_)
            return float(super().score(X, y, sample_weight))
        runner, groups = runner_for(self, X)
        (errors,) = measure(runner, [ErrorRate()])
        return 1 - group_mean(errors, groups, sample_weight)

    def adapt(self, X: Any, y: Any) -> FewShotClassifier:
        """Return an ordinary classifier for one task, adapted to its labelled rows.

        There may be any number of classes, with unequal rows. A 2-D ``y`` is multi-label.
        """
        return adapt_classifier(self, X, y)

    def _read_training_rows(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        X, y = super()._read_training_rows(X, y)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        return X, y

    def _predict_rows(self, X: Any) -> Predicted:
        return self._over_all_classes(super()._predict_rows(X))

    def _over_all_classes(self, predicted: Predicted) -> Predicted:
        """Add a column for each class of ``fit(X, y)`` that the prior's rows lacked."""
        labels = fitted_of(self).shared_labels
        if labels is None or len(labels) == len(self.classes_):
            return predicted
        return predicted.over(self.classes_)


@dataclass(eq=False, repr=False)
class TaskRegressor(IntervalsMixin, RelatedTasksMixin, RegressorMixin, BaseMetaEstimator):
    """An estimator of tasks whose targets are numbers."""

    _target: ClassVar[Target] = Numbers()

    def predict(self, X: Any) -> np.ndarray:
        """Adapt to each task's support, and predict its queries; for a pair, all of its rows.

        Returns a 1-D object array with one array of numbers per task. After ``fit(X, y)``, ``X``
        may be rows, and the result is their numbers.
        """
        return self._answers(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return R² over all the tasks' queries, with each group counting once."""
        if not holds_tasks(X):
            return float(super().score(X, y, sample_weight))
        runner, groups = runner_for(self, X)
        chunks = runner.predictions()
        truth = np.concatenate([chunk.y_true for chunk in chunks])
        answers = np.concatenate([chunk.y_pred for chunk in chunks])
        sizes = np.concatenate([chunk.sizes for chunk in chunks])
        weights = np.repeat(task_weights(groups, sample_weight) / sizes, sizes)
        return float(r2_score(truth, answers, sample_weight=weights))

    def adapt(self, X: Any, y: Any) -> FewShotRegressor:
        """Return an ordinary regressor for one task, adapted to its labelled rows."""
        return FewShotRegressor(self).fit(X, y)

    def _read_training_rows(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        X, y = super()._read_training_rows(X, y)
        return X, read_numbers(y, len(y))
