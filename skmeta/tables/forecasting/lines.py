"""Whose rows a forecast reads: its id's, or those of one line where an id has several a date."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ...data.encoding import Code
from ...data.fingerprints import hash_rows
from ...data.schema import Table
from ..history import HistoryRows, Panel, RowsWithHistory

_MOST_REPEATS = 0.05  # Of the rows, that may still share their line and their time.
_FEWEST_ROWS = 3  # That a usual line has.
_MOST_LEFT = 0.9  # Of the variance within ids, that lines may leave unexplained.


@dataclass(frozen=True)
class Lines:
    """A *line* is one series of an id, such as a shop's drinks. Some columns name it.

    Their codes are the last encoded columns. Without any, each id is one line.
    """

    n_columns: int = 0
    n_per_id: int = 1  # The most that an id has.

    def of_panel(self, panel: Panel) -> Panel:
        """Return a panel whose ids are the lines, without the codes, and with its gaps filled."""
        rows = self._without_codes(panel.rows)
        if self.n_columns:
            owners = _numbered(panel.owners, self._codes(panel.rows.features))
            order = np.argsort(owners, kind="stable")
            panel = Panel(list(range(owners.max() + 1)), owners[order], rows.take(order))
        return replace(panel, rows=_carried_forward(panel.rows, panel.owners))

    def own_rows(self, rows: RowsWithHistory, window: int) -> RowsWithHistory:
        """Give each row its own line's labels among its id's latest ``window``, and fill gaps.

        A gap takes the line's latest value.
        """
        if self.n_columns:
            rows = self._by_line(rows, window)
        past = _carried_forward(rows.past, rows.owners)
        features = rows.features
        if np.isnan(features).any():
            latest = np.zeros_like(features)
            latest[rows.counts > 0] = past.features[rows.ends[rows.counts > 0] - 1]
            features = np.where(np.isnan(features), latest, features)
        return replace(rows, features=features, past=past)

    def _by_line(self, rows: RowsWithHistory, window: int) -> RowsWithHistory:
        n_past = len(rows.owners)
        codes = self._codes(np.concatenate([rows.past.features, rows.features]))
        # Sorted by line and then by place, each id's rows of one line lie side by side.
        keys = (n_past + 1) * codes[:n_past] + np.arange(n_past)
        order = np.argsort(keys)
        wanted = (n_past + 1) * codes[n_past:] + rows.ends
        ends = keys[order].searchsorted(wanted)
        starts = keys[order].searchsorted(wanted - np.minimum(rows.counts, window))
        return RowsWithHistory(
            features=rows.features[:, : -self.n_columns],
            times=rows.times,
            past=self._without_codes(rows.past.take(order)),
            owners=_numbered(codes[:n_past], rows.owners)[order],
            ends=ends,
            counts=ends - starts,
        )

    def _codes(self, features: np.ndarray) -> np.ndarray:
        return np.unique(hash_rows(features[:, -self.n_columns :]), return_inverse=True)[1]

    def _without_codes(self, rows: HistoryRows) -> HistoryRows:
        return rows._replace(features=rows.features[:, : rows.features.shape[1] - self.n_columns])


def find_lines(table: Table, order_column: str, targets: np.ndarray) -> tuple[list[str], Lines]:
    """Return the columns that tell an id's rows of one time apart, if their series differ.

    ``targets`` has the shape (rows, outputs).
    """
    ids = table.ids.of_row
    moments = _numbered(ids, table.times)
    candidates = {
        name: values.codes if isinstance(values, pd.Categorical) else values
        for name, values in sorted(table.values.items())
        if name != order_column
        and (isinstance(values, pd.Categorical) or np.all(values == np.round(values)))
    }
    names: list[str] = []
    lines = ids
    while _share_of_repeats(lines, moments) > _MOST_REPEATS:
        splits = {name: _numbered(lines, codes) for name, codes in candidates.items()}
        # A column that names lines parts many rows of one time, and makes few series to do so.
        before = _share_of_repeats(lines, moments)
        gains = {
            name: (before - _share_of_repeats(split, moments)) / (split.max() - lines.max())
            for name, split in splits.items()
            if lines.max() < split.max() < len(table) / _FEWEST_ROWS
        }
        if not gains or max(gains.values()) <= 0:
            return [], Lines()
        names.append(max(gains, key=lambda name: gains[name]))
        lines = splits[names[-1]]
    if not names or _share_left(targets, ids, lines) > _MOST_LEFT:
        return [], Lines()
    n_per_id = np.bincount(ids[np.unique(lines, return_index=True)[1]]).max()
    return names, Lines(sum(Code(name).width for name in names), int(n_per_id))


def _share_of_repeats(lines: np.ndarray, moments: np.ndarray) -> float:
    return 1 - (_numbered(lines, moments).max() + 1) / len(lines)


def _share_left(targets: np.ndarray, ids: np.ndarray, lines: np.ndarray) -> float:
    """Return the variance within lines over that within ids, on average over the ids."""
    frame = pd.DataFrame(targets.astype(np.float64))
    variances = []
    for groups in (lines, ids):
        squares = (frame - frame.groupby(groups).transform("mean")).pow(2).sum(axis=1)
        n_free = np.bincount(ids, 1 - 1 / np.bincount(groups)[groups])
        variances.append(np.bincount(ids, squares) / np.where(n_free > 1e-9, n_free, np.nan))
    is_known = (variances[0] >= 0) & (variances[1] > 0)
    return (
        float(np.mean(variances[0][is_known] / variances[1][is_known])) if is_known.any() else 1.0
    )


def _numbered(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a number for each distinct pair, in the pairs' order."""
    codes = np.unique(second, return_inverse=True)[1]
    return np.unique(first * (len(codes) + 1) + codes, return_inverse=True)[1]


def _carried_forward(rows: HistoryRows, owners: np.ndarray) -> HistoryRows:
    if not np.isnan(rows.features).any():
        return rows
    filled = pd.DataFrame(rows.features).groupby(owners).ffill().fillna(0)
    return rows._replace(features=filled.to_numpy(np.float32))
