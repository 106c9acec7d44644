"""Reading a table together with the targets and weights that come beside it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import column_or_1d

from ..data.containers import check_same_rows, to_numpy
from ..data.encoding import TableEncoder
from ..data.fields import TRUTHS, Field
from ..data.fingerprints import first_lookalikes
from ..data.labels import label_key, read_labels
from ..data.schema import RawTable, Schema, Table
from .history import HistoryRows, Panel, history_order


@dataclass(frozen=True, eq=False)
class LabelledTable:
    """A LabelledTable holds the rows of a table that have a target, and a weight above zero."""

    positions: np.ndarray  # Where each row is in the user's table.
    table: Table
    y: np.ndarray  # Labels as they were read; later numbers, or places among the classes.
    weights: np.ndarray

    @classmethod
    def read(
        cls, schema: Schema, raw: RawTable, X: Any, y: Any, sample_weight: Any, are_classes: bool
    ) -> "LabelledTable":
        """Read the usable rows of ``raw``, which is ``X`` under the schema's column names."""
        is_given, targets = read_table_targets(X, y, len(raw), are_classes)
        weights = read_weights(X, sample_weight, len(raw))
        is_used = is_given & (weights > 0)
        rows = np.flatnonzero(is_used)
        table = schema.read(raw, needs_time=is_used).take(rows)
        return cls(rows, table, targets[is_used[is_given]], weights[rows])

    def check_not_empty(self) -> None:
        """Raise if no row had both a target and a weight."""
        if len(self.y) == 0:
            raise ValueError("Every target in y is missing, or has no weight. Give some rows one.")

    def order(self, seed: int) -> np.ndarray:
        """Return the permutation that puts the rows in the order of their `panel`."""
        return history_order(
            self.table.ids.keys, self.table.ids.of_row, self.rows(None, False), seed
        )

    def panel(
        self,
        encoder: TableEncoder | None,
        has_trained: bool,
        seed: int,
        is_extra: np.ndarray | bool = False,
    ) -> Panel:
        """Return the rows as each id's history. Without an encoder, they have no features."""
        ids = self.table.ids
        rows = self.rows(encoder, has_trained)._replace(is_extra=np.full(len(self.y), is_extra))
        return Panel.of(ids.keys, ids.of_row, rows, seed)

    def rows(self, encoder: TableEncoder | None, has_trained: bool) -> HistoryRows:
        """Return the rows encoded. ``has_trained`` says that the encoder learned from their ids."""
        table = self.table
        if encoder is None:
            features = np.zeros((len(table), 0))
        else:
            features = encoder.encode(table, has_trained)
        is_extra = np.zeros(len(table), bool)
        return HistoryRows(features, self.y, table.times, self.weights, table.row_hashes, is_extra)

    def take(self, rows: np.ndarray) -> "LabelledTable":
        """Return only the rows at these positions."""
        return LabelledTable(
            self.positions[rows], self.table.take(rows), self.y[rows], self.weights[rows]
        )


def read_table_targets(
    X: Any, y: Any, n_rows: int, are_classes: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the rows that have a target, and those targets.

    Unlike a task's targets, a table's may have gaps, and its numbers may be written as text.
    """
    if y is None:
        raise ValueError("This requires y to be passed, but the target y is None.")
    check_same_rows(X, y=y)
    values = np.array(y, object) if isinstance(y, list | tuple) else to_numpy(y)
    values = column_or_1d(values, warn=True)
    if len(values) != n_rows:
        raise ValueError(f"y has {len(values)} entries for {n_rows} rows. Give one for each row.")
    if not are_classes:
        return _given_numbers(pd.Series(values))
    is_given = ~pd.isna(values)
    if values.dtype.kind in "OUT":
        is_given &= np.array([str(value).strip() not in ("", "?") for value in values.tolist()])
    labels = values[is_given]
    if np.ma.isMA(y):  # Its gaps have turned whole numbers into floats.
        labels = labels.astype(y.dtype)
    return is_given, read_labels(labels, len(labels))


def _given_numbers(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    if column.dtype.kind in "mM":
        raise ValueError("y holds dates or durations; expected numbers. Convert it.")
    numbers = Field("y", "number").read(column)
    is_given = ~np.isnan(numbers)
    return is_given, numbers[is_given]


def read_weights(X: Any, sample_weight: Any, n_rows: int) -> np.ndarray:
    """Return one checked weight for each row; all are 1 if none are given."""
    if sample_weight is None:
        return np.ones(n_rows)
    check_same_rows(X, sample_weight=sample_weight)
    weights = np.asarray(to_numpy(sample_weight), np.float64)
    weights = np.full(n_rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (n_rows,) or not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ValueError(
            f"sample_weight must hold {n_rows} finite, non-negative numbers, one for each row, and "
            "not all weights may be zero."
        )
    return weights


def classes_of(y: np.ndarray) -> np.ndarray:
    """Return the sorted classes, and refuse labels that look like one class spelled in two ways."""
    classes = np.unique(y)
    lookalikes = first_lookalikes(classes.tolist(), label_key)
    if lookalikes is not None:
        first, second = lookalikes
        raise ValueError(
            f"The labels {first!r} and {second!r} in y differ only in letter case, spaces or "
            "zeros. Spell each class one way; if they are two classes, rename one."
        )
    return classes


def class_codes(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each label's position among the classes, however it is spelled; -1 if it has none."""
    code_by_name = {name: code for code, name in enumerate(classes.tolist())}
    code_by_key = {_class_key(name): code for code, name in enumerate(classes.tolist())}
    distinct, distinct_of_row = np.unique(y, return_inverse=True)
    codes = [
        code_by_name.get(name, code_by_key.get(_class_key(name), -1)) for name in distinct.tolist()
    ]
    return np.array(codes, np.int64)[distinct_of_row]


def _class_key(label: Any) -> Any:
    """Return a label's key, with "true" and "yes" as "1", and "false" and "no" as "0"."""
    key = label_key(label)
    return str(int(TRUTHS[key])) if key in TRUTHS else key
