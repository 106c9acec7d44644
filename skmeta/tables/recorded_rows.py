"""How rows turned out, in the few numbers that the record keeps of each."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..data.fingerprints import mix
from ..evidence.scoring import rounded_up
from ..evidence.thresholds import confidence_of
from ..tasks.predictions import Predicted, deviations_of, surprise_of
from .history import HistoryRows


class RecordedRows(NamedTuple):
    """How some rows turned out, column by column. It holds no numeric target."""

    row_hashes: np.ndarray  # This and the next are 0 once the id is forgotten.
    id_hashes: np.ndarray
    classes: np.ndarray  # The true one's place; -1 for a number, or once the id is forgotten.
    is_known: np.ndarray  # The model had trained on the row's id, and had a label of it.
    weights: np.ndarray
    arrivals: np.ndarray  # The period at which the target came.
    errors: np.ndarray  # The target less the prediction, or 1 for a wrong class.
    naive_errors: np.ndarray  # The same for the simple rule.
    briers: np.ndarray  # (rows, 2) for classes: the model's and the simple rule's. Else (rows, 0).
    doubts: np.ndarray  # Minus the confidence by which `can_answer` marks rows.
    deviations: np.ndarray  # What a score is measured in.
    # The distance from the median in deviations, or 1 minus the true class's `for_sets`.
    scores: np.ndarray

    @classmethod
    def of(
        cls,
        predicted: Predicted,
        naive: np.ndarray,
        truth: HistoryRows,
        *,
        id_hashes: np.ndarray,
        is_known: np.ndarray,
        arrivals: np.ndarray,
        sets_hold_answer: bool,
        scales: np.ndarray | float = 1.0,
    ) -> "RecordedRows":
        """Score the model and the simple rule's ``naive`` values. ``scales`` divide the scores."""
        y = truth.y
        if predicted.labels is None:
            classes, briers = np.full(len(y), -1), np.zeros((len(y), 0))
            deviations = scales * deviations_of(predicted)
            errors, naive_errors = y - predicted.values, y - naive[:, 0]
            scores = (y - predicted.centres) / deviations
        else:
            classes, deviations = y, np.zeros(len(y))
            is_true = y[:, None] == np.arange(naive.shape[1])
            squares = [np.sum((each - is_true) ** 2, axis=1) for each in (predicted.values, naive)]
            briers = np.column_stack(squares) / 2
            errors, naive_errors = predicted.errors(y), 1.0 * (naive.argmax(1) != y)
            of_truth = np.sum(predicted.values * is_true, axis=1)
            scores = 1 - np.where((errors == 0) & sets_hold_answer, 0.5, of_truth) ** (1 / scales)
        return cls(
            row_hashes=recorded_hashes(truth.row_hashes, id_hashes),
            id_hashes=id_hashes,
            classes=classes.astype(np.int16),
            is_known=is_known,
            weights=truth.weights,
            arrivals=arrivals,
            errors=errors,
            naive_errors=naive_errors,
            briers=briers.astype(np.float32),
            doubts=-confidence_of(predicted).astype(np.float32),
            deviations=deviations,
            scores=scores,
        )

    @classmethod
    def join(cls, parts: Iterable["RecordedRows"]) -> "RecordedRows":
        """Lay rows end to end."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.errors)

    def take(self, rows: np.ndarray) -> "RecordedRows":
        """Return the rows in this mask."""
        return RecordedRows(*(column[rows] for column in self))

    def losses(self, loss: str) -> np.ndarray:
        """Return each row's loss of this name, for the model and for the simple rule: (rows, 2)."""
        if loss == "brier":
            return self.briers
        sizes = np.abs(np.column_stack([self.errors, self.naive_errors]))
        return sizes**2 if loss == "squared_error" else sizes

    def mean_losses(self, loss: str) -> np.ndarray:
        """Return the model's mean loss, and the simple rule's."""
        return np.average(self.losses(loss), 0, self.weights)

    def shifted(self, shifts: np.ndarray) -> "RecordedRows":
        """Return these rows of numbers as if their targets had been higher by so much."""
        return self._replace(
            errors=self.errors + shifts,
            naive_errors=self.naive_errors + shifts,
            scores=self.scores + shifts / self.deviations,
        )

    def forgetting(self, is_gone: np.ndarray, all_gone: "RecordedRows") -> "RecordedRows":
        """Return the rows with those in the mask nameless, and their errors rounded up.

        The simple rule's errors would give a series back, so each becomes the mean of ``all_gone``.
        """
        naive_error = rounded_up(np.abs(all_gone.naive_errors).mean())
        rough: dict[str, Any] = {
            "row_hashes": 0,
            "id_hashes": 0,
            "classes": -1,
            "errors": rounded_up(self.errors),
            "naive_errors": naive_error,
            "doubts": rounded_up(self.doubts),
            "deviations": 1,
            "scores": rough_scores(self.scores, are_classes=self.briers.shape[1] > 0),
        }
        columns = {name: np.where(is_gone, new, getattr(self, name)) for name, new in rough.items()}
        briers = self.briers.copy()
        briers[:, 1:] = all_gone.briers[:, 1:].mean(0)
        briers = np.minimum(rounded_up(briers), 1)
        return self._replace(**columns, briers=np.where(is_gone[:, None], briers, self.briers))


def rough_scores(scores: np.ndarray, are_classes: bool) -> np.ndarray:
    """Round scores up. For classes that is done to the surprise, which is what is tracked."""
    if not are_classes:
        return rounded_up(scores)
    rough = -np.expm1(-rounded_up(surprise_of(1 - scores)))
    return np.where(scores == 0.5, scores, rough)  # That stands for any right answer.


def recorded_hashes(row_hashes: np.ndarray, id_hashes: np.ndarray) -> np.ndarray:
    """Return the fingerprints by which the record knows rows."""
    return mix(row_hashes + id_hashes)
