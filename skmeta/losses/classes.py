"""Losses for classes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..bounds.claim import ERROR_RATE, ClaimedLoss
from ..tasks.predictions import Outcomes, outcomes_of
from .base import Guess, Loss, Scored


@dataclass(frozen=True)
class ErrorRate(Loss):
    """The share of rows that get the wrong class."""

    name = "error"
    target = "classes"
    claimed = ERROR_RATE

    def of_rows(self, rows: Any) -> np.ndarray:
        return rows.answers != rows.truth

    def best_guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        assert outcomes.labels is not None
        of_classes = np.bincount(outcomes.truth, shares)
        commonest = outcomes.labels[of_classes.argmax()]
        return Guess(f"always giving the commonest answer, {commonest!r}", 1 - of_classes.max())


@dataclass(frozen=True)
class BalancedError(Loss):
    """The error rate within each of a task's classes, averaged over those classes."""

    name = "balanced error"
    target = "classes"
    is_mean_of_rows = False
    needs_classes = True
    pools_rows = False

    @property
    def claimed(self) -> ClaimedLoss:
        return replace(
            super().claimed,
            remark="Within a task, each class among its queries counts once, so a class that few "
            "tasks have counts little.",
        )

    def __call__(self, scored: Scored) -> np.ndarray:
        rows = outcomes_of(scored)
        of_class = np.bincount(rows.strata, rows.weights)[rows.strata]
        missed = rows.task_means((rows.answers != rows.truth) / of_class)
        return np.minimum(missed / rows.classes_per_task, 1.0)

    def best_guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        # A constant answer is right on one class of each task that has it.
        assert outcomes.labels is not None
        of_task = np.bincount(outcomes.task_of_row, shares) / outcomes.classes_per_task
        first_rows = np.unique(outcomes.strata, return_index=True)[1]
        right = np.bincount(outcomes.truth[first_rows], of_task[outcomes.task_of_row[first_rows]])
        constant = Guess(f"always answering {outcomes.labels[right.argmax()]!r}", 1 - right.max())
        n_classes = np.maximum(2, outcomes.classes_per_task)[outcomes.task_of_row]
        at_random = Guess("guessing at random", 1 - float(shares @ (1 / n_classes)))
        return constant if constant.loss < at_random.loss - 1e-9 else at_random


@dataclass(frozen=True)
class Brier(Loss):
    """Half the squared distance between the probabilities and the truth."""

    name = "Brier score"
    target = "classes"
    form = "number"
    needs_probabilities = True

    @property
    def claimed(self) -> ClaimedLoss:
        return replace(
            super().claimed,
            phrase="the expected Brier score (from 0 to 1)",
            remark="This score is half the sum over classes, so for two it is the usual one.",
        )

    def __call__(self, scored: Scored) -> np.ndarray:
        return super().__call__(outcomes_of(scored))

    def of_rows(self, rows: Any) -> np.ndarray:
        return rows.brier

    def best_guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        of_classes = np.bincount(outcomes.truth, shares)
        loss = float(1 - of_classes @ of_classes) / 2
        return Guess("always giving the classes' frequencies", loss)


@dataclass(frozen=True)
class OneMinusRecall(Loss):
    """The share of one class's rows that are missed, in the tasks that have such rows."""

    pos_label: Any
    name = "1 - recall"
    target = "classes"
    form = "complement"
    is_ratio = True
    needs_classes = True
    pools_rows = False

    @property
    def claimed(self) -> ClaimedLoss:
        return replace(
            super().claimed,
            phrase=f"the expected recall of {self.pos_label!r}",
            remark="Each task whose queries have this class counts once, however many of them do.",
            score_name="recall",
        )

    def __call__(self, scored: Scored) -> np.ndarray:
        rows = outcomes_of(scored)
        is_positive = rows.truth == rows.place_of(self.pos_label)
        missed = rows.task_means(is_positive & (rows.answers != rows.truth))
        return _share(missed, rows.task_means(is_positive))

    def totals(self, scored: Scored) -> np.ndarray:
        rows = outcomes_of(scored)
        return np.sign(rows.task_means(rows.truth == rows.place_of(self.pos_label)))


@dataclass(frozen=True)
class OneMinusPrecision(Loss):
    """The share of wrong answers among the rows that are given one class."""

    pos_label: Any
    name = "1 - precision"
    target = "classes"
    form = "complement"
    is_ratio = True
    needs_classes = True

    @property
    def claimed(self) -> ClaimedLoss:
        return replace(
            super().claimed,
            phrase=f"the precision of the answer {self.pos_label!r}",
            remark="The rows of a task together count once, however many they are.",
            score_name="precision",
        )

    def __call__(self, scored: Scored) -> np.ndarray:
        rows = outcomes_of(scored)
        is_flagged = rows.answers == rows.place_of(self.pos_label)
        return np.minimum(rows.task_means(is_flagged & (rows.answers != rows.truth)), 1.0)

    def totals(self, scored: Scored) -> np.ndarray:
        rows = outcomes_of(scored)
        return np.minimum(rows.task_means(rows.answers == rows.place_of(self.pos_label)), 1.0)

    def best_guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        is_negative = outcomes.truth != outcomes.place_of(self.pos_label)
        return Guess(f"always answering {self.pos_label!r}", shares @ is_negative)


@dataclass(frozen=True)
class OneMinusAUC(Loss):
    """The share of a task's pairs of rows, one of each class, that are ranked the wrong way."""

    name = "1 - AUC"
    target = "classes"
    form = "complement"
    is_ratio = True
    is_mean_of_rows = False
    needs_classes = True
    pools_rows = False
    needs_probabilities = True

    @property
    def claimed(self) -> ClaimedLoss:
        return replace(
            super().claimed,
            phrase="the expected AUC",
            remark="Rows are ranked within a task, and each task counts once. For the usual AUC, "
            "over the rows of all tasks, pass pooled=True.",
            score_name="AUC",
        )

    def __call__(self, scored: Scored) -> np.ndarray:
        rows = outcomes_of(scored)
        scores, is_positive = self.ranking(rows)
        ranks = np.unique(scores, return_inverse=True)[1]
        # One cell for each distinct score of each task, in rising order.
        cells, cell = np.unique(rows.task_of_row * len(scores) + ranks, return_inverse=True)
        task = cells // len(scores)
        positive = np.bincount(cell, rows.weights * is_positive)
        negative = np.bincount(cell, rows.weights * ~is_positive)
        positive_per_task = np.bincount(task, positive)
        # The weight of the task's positives that score lower. Ties count half.
        below = (
            np.cumsum(positive)
            - positive / 2
            - (np.cumsum(positive_per_task) - positive_per_task)[task]
        )
        misranked = np.bincount(task, negative * below)
        return _share(misranked, positive_per_task * np.bincount(task, negative))

    def totals(self, scored: Scored) -> np.ndarray:
        rows = outcomes_of(scored)
        is_positive = self.ranking(rows)[1]
        return np.sign(rows.task_means(is_positive) * rows.task_means(~is_positive))

    def ranking(self, rows: Outcomes) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's score, and whether it is of the positive class."""
        if rows.second is None or rows.is_second is None:
            raise ValueError(
                "loss='1-auc' is for two classes, and these tasks have more. Use 'brier', or "
                "'1-recall' with a pos_label."
            )
        return rows.second, rows.is_second

    def best_guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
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
    needs_classes = True

    @property
    def claimed(self) -> ClaimedLoss:
        return replace(
            super().claimed,
            phrase="the expected cost of a row",
        )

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

    def __call__(self, scored: Scored) -> np.ndarray:
        return super().__call__(outcomes_of(scored))

    def of_rows(self, rows: Any) -> np.ndarray:
        places = self._places(rows)
        return self._padded()[places[rows.truth], places[rows.answers]]

    def best_guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        of_classes = np.bincount(self._places(outcomes)[outcomes.truth], shares)
        costs = of_classes @ self._padded()[: len(of_classes), :-1]
        return Guess(f"always answering {self.labels[costs.argmin()]!r}", costs.min())

    def _padded(self) -> np.ndarray:
        """Return the matrix with a last row and column for all other classes."""
        return np.pad(self.matrix, (0, 1), constant_values=self.limits[1])

    def _places(self, outcomes: Outcomes) -> np.ndarray:
        """Return the row of the padded matrix for each of the outcomes' labels."""
        places = {label: place for place, label in enumerate(self.labels)}
        return np.array([places.get(label, len(places)) for label in outcomes.labels or ()], int)


def _share(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Divide parts by wholes, giving 0 where the whole is 0."""
    return np.clip(np.divide(parts, wholes, out=np.zeros_like(parts), where=wholes > 0), 0, 1)
