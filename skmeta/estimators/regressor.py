"""scikit-learn's methods for a task estimator whose targets are numbers."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from ..data.labels import read_numbers
from ..tasks.predictions import task_weights
from ..tasks.targets import Numbers, Target
from ..tasks.task import holds_tasks
from .base import BaseMetaEstimator, object_array
from .few_shot import FewShotRegressor
from .sets import IntervalsMixin


@dataclass(eq=False, repr=False)
class TaskRegressor(IntervalsMixin, RegressorMixin, BaseMetaEstimator):
    _target: ClassVar[Target] = Numbers()

    def predict(self, X: Any) -> np.ndarray:
        """Adapt to each task's support, and predict its queries; for a pair, all of its rows.

        Returns a 1-D object array with one array of numbers per task. After ``fit(X, y)``, ``X``
        may be rows, and the result is their numbers.
        """
        if not holds_tasks(X):
            return self._predict_rows(X).answers
        return object_array([task.answers for task in self._predict_tasks(X)])

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R² over all the tasks' queries, with each group counting once."""
        if not holds_tasks(X):
            return float(super().score(X, y, sample_weight))
        tasks = self._read(X, "score")
        chunks = tasks.predictions()
        truth, answers, sizes = (
            np.concatenate([getattr(chunk, name) for chunk in chunks])
            for name in ("truth", "answers", "sizes")
        )
        weights = np.repeat(task_weights(tasks.groups, sample_weight) / sizes, sizes)
        return float(r2_score(truth, answers, sample_weight=weights))

    def adapt(self, X: Any, y: Any) -> FewShotRegressor:
        """An ordinary regressor for one task, adapted to its labelled rows."""
        return FewShotRegressor(self).fit(X, y)

    def _read_training_rows(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        X, y = super()._read_training_rows(X, y)
        return X, read_numbers(y, len(y))
