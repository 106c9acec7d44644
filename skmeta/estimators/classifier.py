"""scikit-learn's methods for a task estimator whose targets are classes."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ..data.labels import check_scored_labels
from ..losses import ErrorRate
from ..one_task.sizes import size_mismatch
from ..tasks.packed import PackedTasks
from ..tasks.packing import TaskStore
from ..tasks.predictions import group_mean, over_classes
from ..tasks.targets import Classes, Target
from ..tasks.task import as_sequence, holds_tasks
from .base import BaseMetaEstimator, object_array
from .few_shot import FewShotClassifier, as_one_task
from .sets import SetsMixin


@dataclass(eq=False, repr=False)
class TaskClassifier(SetsMixin, ClassifierMixin, BaseMetaEstimator):
    _target: ClassVar[Target] = Classes()

    def predict(self, X: Any) -> np.ndarray:
        """Adapt to each task's support, and label its queries; for a pair, all of its rows.

        Returns a 1-D object array with one array of labels per task. After ``fit(X, y)``, ``X``
        may be rows, and the result is their labels.
        """
        if not holds_tasks(X):
            best = self.predict_proba(X).argmax(1)
            return self.classes_[best]
        return object_array([task.answers for task in self._predict_tasks(X)])

    def predict_proba(self, X: Any) -> np.ndarray:
        """As `predict`, with an array of shape (rows, classes) for each task.

        The columns are ``classes_`` if labels are shared, else ``np.unique(task.y_support)``.
        """
        if not holds_tasks(X):
            return self._over_own_classes(self._predict_rows(X).probabilities)
        tasks = self._predict_tasks(X)
        return object_array([self._over_own_classes(task.probabilities) for task in tasks])

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean accuracy on the tasks' queries, with each group counting once."""
        if not holds_tasks(X):
            check_is_fitted(self)
            check_scored_labels(y, self.classes_)
            return float(super().score(X, y, sample_weight))
        tasks = self._read(X, "score")
        return 1 - group_mean(tasks.losses(ErrorRate()), tasks.groups, sample_weight)

    def adapt(self, X: Any, y: Any) -> FewShotClassifier:
        """An ordinary classifier for one task, adapted to its labelled rows.

        There may be any number of classes, with unequal rows. A 2-D ``y`` is multi-label.
        """
        return FewShotClassifier(self)._adapt(X, y)

    def _apply_rule(self, X: Any, rule_of: Any, n_candidates: int, elementary: bool) -> np.ndarray:
        check_is_fitted(self)
        if holds_tasks(X) and self._fitted.measured.row_weights is None:
            self._check_sizes(X)
        return super()._apply_rule(X, rule_of, n_candidates, elementary)

    def _check_sizes(self, tasks: Any) -> None:
        sizes = []

        def note(_: Any, packed: PackedTasks) -> None:
            sizes.append(np.stack([packed.n_support, packed.n_classes]))

        TaskStore(as_sequence(tasks), self._fitted.packer("predict"), note)
        n_support, n_classes = np.hstack(sizes)
        if problem := size_mismatch(self._fitted, n_support, n_classes):
            raise ValueError(
                f"{problem} Fit on tasks of that size, or adapt to the task and call the result's "
                "calibrate(X, y) with labelled rows that it was not adapted to."
            )

    def _read_training_rows(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        X, y = super()._read_training_rows(X, y)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        return X, y

    def _as_given(self, predictions: Any) -> Any:
        return as_one_task(self._over_own_classes(predictions.probabilities), self.classes_)

    def _over_own_classes(self, probabilities: Any) -> np.ndarray:
        """After ``fit(X, y)``, ``classes_`` may hold some that the prior's rows lacked."""
        labels = self._fitted.shared_labels
        if labels is None or len(labels) == len(self.classes_):
            return probabilities
        return over_classes(probabilities, labels, self.classes_)
