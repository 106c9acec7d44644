"""Reading a table together with the targets and weights that come beside it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.containers import check_same_rows
from ..data.encoding import TableEncoder
from ..data.labels import read_table_targets, read_weights
from ..data.schema import ClocksById, RawTable, Schema, Table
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
        cls,
        schema: Schema,
        raw: RawTable,
        X: Any,
        y: Any,
        sample_weight: Any,
        are_classes: bool,
        clocks_by_id: ClocksById | None = None,
    ) -> "LabelledTable":
        """Read the usable rows of ``raw``, which is ``X`` under the schema's column names."""
        is_given, targets = read_table_targets(X, y, len(raw), are_classes)
        check_same_rows(X, sample_weight=sample_weight)
        weights = read_weights(sample_weight, len(raw), "row")
        is_used = is_given & (weights > 0)
        rows = np.flatnonzero(is_used)
        table = schema.read(raw, is_used, clocks_by_id).take(rows)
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
        if encoder is None:
            table, features = self.table, np.zeros((len(self.table), 0))
        else:
            table = self.table.in_whole(encoder.whole_unit)
            features = encoder.encode(table, has_trained)
        is_extra = np.zeros(len(table), bool)
        return HistoryRows(features, self.y, table.times, self.weights, table.row_hashes, is_extra)

    def in_whole(self, unit: str | None) -> "LabelledTable":
        """Return the rows with each time moved to the start of its ``unit``, if there is one."""
        return replace(self, table=self.table.in_whole(unit))

    def take(self, rows: np.ndarray) -> "LabelledTable":
        """Return only the rows at these positions."""
        return LabelledTable(
            self.positions[rows], self.table.take(rows), self.y[rows], self.weights[rows]
        )
