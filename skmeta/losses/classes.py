"""Losses for classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..tasks.outcomes import Outcomes, outcomes_of
from .base import Guess, Loss


@dataclass(frozen=True)
class ErrorRate(Loss):
    name = "error"
    target = "classes"

    def _of_rows(self, predictions: Any) -> np.ndarray:
        return predictions.answers != predictions.truth

    def _guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        assert outcomes.labels is not None
        of_classes = np.bincount(outcomes.truth, shares)
        commonest = outcomes.labels[of_classes.argmax()]
        return Guess(f"always giving the commonest answer, {commonest!r}", 1 - of_classes.max())


@dataclass(frozen=True)
class BalancedError(Loss):
    name = "balanced error"
    target = "classes"
    is_mean_of_rows = False
    _needs_classes = True
    _pools_rows = False
    _remark = (
        "Within a task, each class among its queries counts once, so a class that few tasks have "
        "counts little."
    )

    def __call__(self, predictions: Any) -> np.ndarray:
        rows = outcomes_of(predictions)
        of_class = np.bincount(rows.strata, rows.weights)[rows.strata]
        missed = rows.task_means((rows.answers != rows.truth) / of_class)
        return np.minimum(missed / rows.strata_of_tasks, 1.0)

    def _guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        """A constant answer is right on one class of each task that has it."""
        assert outcomes.labels is not None
        of_task = np.bincount(outcomes.task_of_row, shares) / outcomes.strata_of_tasks
        first_rows = np.unique(outcomes.strata, return_index=True)[1]
        right = np.bincount(outcomes.truth[first_rows], of_task[outcomes.task_of_row[first_rows]])
        constant = Guess(f"always answering {outcomes.labels[right.argmax()]!r}", 1 - right.max())
        n_classes = np.maximum(2, outcomes.strata_of_tasks)[outcomes.task_of_row]
        at_random = Guess("guessing at random", 1 - float(shares @ (1 / n_classes)))
        return constant if constant.loss < at_random.loss - 1e-9 else at_random


@dataclass(frozen=True)
class Brier(Loss):
    name = "Brier score"
    target = "classes"
    form = "number"
    _remark = "This score is half the sum over classes, so for two it is the usual one."
    _needs_probabilities = True

    def __call__(self, predictions: Any) -> np.ndarray:
        return super().__call__(outcomes_of(predictions))

    def _of_rows(self, predictions: Any) -> np.ndarray:
        return predictions.brier

    def _guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        of_classes = np.bincount(outcomes.truth, shares)
        loss = float(1 - of_classes @ of_classes) / 2
        return Guess("always giving the classes' frequencies", loss)


@dataclass(frozen=True)
class OneMinusRecall(Loss):
    pos_label: Any
    name = "1 - recall"
    target = "classes"
    form = "complement"
    is_ratio = True
    _needs_classes = True
    _pools_rows = False
    _remark = "Each task whose queries have this class counts once, however many of them do."

    @property
    def _subject(self) -> str:
        return f"the expected recall of {self.pos_label!r}"

    def __call__(self, predictions: Any) -> np.ndarray:
        rows = outcomes_of(predictions)
        is_positive = rows.truth == rows.place_of(self.pos_label)
        missed = rows.task_means(is_positive & (rows.answers != rows.truth))
        return _share(missed, rows.task_means(is_positive))

    def _totals(self, predictions: Any) -> np.ndarray:
        rows = outcomes_of(predictions)
        return np.sign(rows.task_means(rows.truth == rows.place_of(self.pos_label)))


@dataclass(frozen=True)
class OneMinusPrecision(Loss):
    pos_label: Any
    name = "1 - precision"
    target = "classes"
    form = "complement"
    is_ratio = True
    _needs_classes = True
    _remark = "The rows of a task together count once, however many they are."

    @property
    def _subject(self) -> str:
        return f"the precision of the answer {self.pos_label!r}"

    def __call__(self, predictions: Any) -> np.ndarray:
        rows = outcomes_of(predictions)
        is_flagged = rows.answers == rows.place_of(self.pos_label)
        return np.minimum(rows.task_means(is_flagged & (rows.answers != rows.truth)), 1.0)

    def _totals(self, predictions: Any) -> np.ndarray:
        rows = outcomes_of(predictions)
        return np.minimum(rows.task_means(rows.answers == rows.place_of(self.pos_label)), 1.0)

    def _guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        is_negative = outcomes.truth != outcomes.place_of(self.pos_label)
        return Guess(f"always answering {self.pos_label!r}", shares @ is_negative)


@dataclass(frozen=True)
class OneMinusAUC(Loss):
    name = "1 - AUC"
    target = "classes"
    form = "complement"
    is_ratio = True
    is_mean_of_rows = False
    _needs_classes = True
    _pools_rows = False
    _subject = "the expected AUC"
    _remark = (
        "Rows are ranked within a task. Each task whose queries have both classes counts once."
    )
    _needs_probabilities = True

    def __call__(self, predictions: Any) -> np.ndarray:
        rows = outcomes_of(predictions)
        scores, is_positive = self._ranking(rows)
        ranks = np.unique(scores, return_inverse=True)[1]
        # One cell for each distinct score of each task, in rising order.
        cells, cell = np.unique(rows.task_of_row * len(scores) + ranks, return_inverse=True)
        task = cells // len(scores)
        positive = np.bincount(cell, rows.weights * is_positive)
        negative = np.bincount(cell, rows.weights * ~is_positive)
        of_tasks = np.bincount(task, positive)
        below = np.cumsum(positive) - positive / 2 - (np.cumsum(of_tasks) - of_tasks)[task]
        misranked = np.bincount(task, negative * below)
        return _share(misranked, of_tasks * np.bincount(task, negative))

    def _totals(self, predictions: Any) -> np.ndarray:
        rows = outcomes_of(predictions)
        is_positive = self._ranking(rows)[1]
        return np.sign(rows.task_means(is_positive) * rows.task_means(~is_positive))

    def _ranking(self, rows: Outcomes) -> tuple[np.ndarray, np.ndarray]:
        if rows.second is None or rows.is_second is None:
            raise ValueError(
                "loss='1-auc' is for two classes, and these tasks have more. Use 'brier', or "
                "'1-recall' with a pos_label."
            )
        return rows.second, rows.is_second

    def _guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        return Guess("ranking at random", 0.5)


@dataclass(frozen=True)
class Cost(Loss):
    """The mean cost of a row, where each kind of mistake has its price.

    Parameters
    ----------
    matrix : array-like of shape (classes, classes)
        ``matrix[i][j]`` is the cost of answering class ``j`` when ``i`` is true, as in
        scikit-learn's ``confusion_matrix``. A gain is a negative cost.
    labels : list, optional
        The classes of the rows and columns. The default is the model's, sorted. Any other class
        costs the most that the matrix has.
    """

    matrix: Any
    labels: Any = None
    name = "cost"
    target = "classes"
    form = "number"
    _needs_classes = True
    _subject = "the expected cost of a row"

    def __post_init__(self) -> None:
        matrix = np.asarray(self.matrix, dtype=np.float64)
        is_square = matrix.ndim == 2 and len(matrix) == matrix.shape[1] > 1
        if not (is_square and 0 < np.ptp(matrix) < np.inf):
            raise ValueError(
                "Cost takes a square matrix of finite costs, not all equal, with a row for each "
                "true class and a column for each answer, such as [[0, 1], [5, 0]]."
            )
        object.__setattr__(self, "matrix", matrix.tolist())
        if self.labels is None:
            return
        labels = np.asarray(self.labels, dtype=object).tolist()
        if not len(set(labels)) == len(labels) == len(matrix):
            raise ValueError(
                f"The cost matrix is for {len(matrix)} classes, but the labels are {labels[:10]}. "
                "Give it a row and a column for each, or name its classes with labels=."
            )
        object.__setattr__(self, "labels", labels)

    @property
    def limits(self) -> tuple[float, float]:
        return float(np.min(self.matrix)), float(np.max(self.matrix))

    def __call__(self, predictions: Any) -> np.ndarray:
        return super().__call__(outcomes_of(predictions))

    def _of_rows(self, predictions: Any) -> np.ndarray:
        places = self._places(predictions)
        return self._padded()[places[predictions.truth], places[predictions.answers]]

    def _guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        of_classes = np.bincount(self._places(outcomes)[outcomes.truth], shares)
        costs = of_classes @ self._padded()[: len(of_classes), :-1]
        return Guess(f"always answering {self.labels[costs.argmin()]!r}", costs.min())

    def _padded(self) -> np.ndarray:
        """With a last row and column for all other classes."""
        return np.pad(self.matrix, (0, 1), constant_values=self.limits[1])

    def _places(self, outcomes: Outcomes) -> np.ndarray:
        places = {label: place for place, label in enumerate(self.labels)}
        return np.array([places.get(label, len(places)) for label in outcomes.labels or ()], int)


def _share(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """0 where the whole is."""
    return np.clip(np.divide(parts, wholes, out=np.zeros_like(parts), where=wholes > 0), 0, 1)
