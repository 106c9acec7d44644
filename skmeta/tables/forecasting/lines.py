"""Whose rows a forecast reads: its id's, or those of one line where an id has several a date."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ...data.fields import Values
from ...data.fingerprints import hash_rows
from ...data.forecast_columns import Code
from ...data.schema import Table
from ..history import HistoryRows, Panel, RowsWithHistory
from .gaps import carried_forward

_MOST_REPEATS = 0.05  # Of the rows, that may still share their line and their time.
_FEWEST_ROWS = 3  # That a usual line has.
_LEVELS_FIRST = 1.5  # A number must do so many times as well as a column of levels.
_MOST_TURNOVER = 1.5  # An id's lines, over those that it has at one time.
_MOST_LEFT = 0.9  # Of the variance within ids, that lines may leave unexplained.


@dataclass(frozen=True)
class Lines:
    """A *line* is one series of an id, such as a shop's drinks. Some columns name it.

    Their codes are the last encoded columns. Without any, each id is one line.
    """

    n_columns: int = 0
    n_per_id: int = 1  # The most that an id has.

    def rows_to_fetch(self, window: int) -> int:
        """Return how many of an id's rows hold each line's window, and as many again for gaps."""
        return 2 * window * self.n_per_id

    def of_panel(self, panel: Panel) -> Panel:
        """Return a panel whose ids are the lines, without the codes, and with its gaps filled."""
        rows = self._without_codes(panel.rows)
        if self.n_columns:
            owners = _numbered(panel.owners, self._codes(panel.rows.features))
            order = np.argsort(owners, kind="stable")
            panel = Panel(list(range(owners.max() + 1)), owners[order], rows.take(order))
        return replace(panel, rows=carried_forward(panel.rows, panel.owners))

    def own_rows(self, rows: RowsWithHistory, window: int) -> RowsWithHistory:
        """Give each row its own line's labels. A line without any gets its id's.

        ``window`` is how many of a line's rows are read.
        """
        return self._by_line(rows, self.rows_to_fetch(window)) if self.n_columns else rows

    def doubts(self, own: RowsWithHistory) -> np.ndarray:
        """Return how far the id's lines lay apart for each row of a new line, and 0 for others."""
        doubts = np.zeros(len(own))
        places = np.flatnonzero(are_of_new_lines(own))
        back = np.minimum(1 + np.arange(self.n_per_id), own.counts[places, None])
        doubts[places] = np.ptp(own.past.y[own.ends[places, None] - back], axis=1)
        return doubts

    def _by_line(self, rows: RowsWithHistory, window: int) -> RowsWithHistory:
        n_past = len(rows.owners)
        codes = self._codes(np.concatenate([rows.past.features, rows.features]))
        # Sorted by line and then by place, each id's rows of one line lie side by side.
        keys = (n_past + 1) * codes[:n_past] + np.arange(n_past)
        order = np.argsort(keys)
        wanted = (n_past + 1) * codes[n_past:] + rows.ends
        ends = keys[order].searchsorted(wanted)
        starts = keys[order].searchsorted(wanted - np.minimum(rows.counts, window))
        # The rows follow once more in their old order, for the lines that are new.
        is_new = starts == ends
        owners = _numbered(codes[:n_past], rows.owners)[order]
        return RowsWithHistory(
            features=rows.features[:, : -self.n_columns],
            times=rows.times,
            past=self._without_codes(rows.past.take(np.append(order, np.arange(n_past)))),
            owners=np.append(owners, -1 - rows.owners),
            ends=np.where(is_new, n_past + rows.ends, ends),
            counts=np.where(is_new, rows.counts, ends - starts),
        )

    def _codes(self, features: np.ndarray) -> np.ndarray:
        return np.unique(hash_rows(features[:, -self.n_columns :]), return_inverse=True)[1]

    def _without_codes(self, rows: HistoryRows) -> HistoryRows:
        return rows._replace(features=rows.features[:, : rows.features.shape[1] - self.n_columns])


def are_of_new_lines(own: RowsWithHistory) -> np.ndarray:
    """Return a mask of the rows to which `Lines.own_rows` has lent their id's other lines."""
    is_new = own.counts > 0
    is_new[is_new] = own.owners[own.ends[is_new] - 1] < 0
    return is_new


def find_lines(table: Table, order_column: str, targets: np.ndarray) -> tuple[list[str], Lines]:
    """Return the columns that tell an id's rows of one time apart, if their series differ.

    ``targets`` has the shape (rows, outputs).
    """
    ids = table.ids.of_row
    moments = _numbered(ids, table.times)
    rows_in_moment = np.bincount(moments)[moments]
    is_crowded = (np.bincount(ids, rows_in_moment > 1) > np.bincount(ids) / 2)[ids]
    if not is_crowded.any():
        return [], Lines()
    columns = {
        name: values for name, values in sorted(table.values.items()) if name != order_column
    }
    names = _naming_columns(
        {name: values[is_crowded] for name, values in columns.items()},
        np.unique(ids[is_crowded], return_inverse=True)[1],
        moments[is_crowded],
    )
    lines = ids
    for name in names:
        lines = _numbered(lines, pd.factorize(columns[name])[0])
    n_lines = np.bincount(ids[np.unique(lines, return_index=True)[1]])

    # A number may be a price, whose every change would cut a history short. And the ids that
    # have one row at a time must stay whole.
    are_levels = all(isinstance(columns[name], pd.Categorical) for name in names)
    is_checked = np.bincount(ids, is_crowded) == 0 if are_levels else np.ones(len(n_lines), bool)
    most_at_once = pd.Series(rows_in_moment).groupby(ids).max().to_numpy()
    are_steady = n_lines[is_checked].sum() <= _MOST_TURNOVER * most_at_once[is_checked].sum()
    if (
        not are_steady
        or _share_left(targets[is_crowded], ids[is_crowded], lines[is_crowded]) > _MOST_LEFT
    ):
        return [], Lines()
    return names, Lines(sum(Code(name).width for name in names), int(n_lines.max()))


def _naming_columns(columns: dict[str, Values], ids: np.ndarray, moments: np.ndarray) -> list[str]:
    """Add columns, levels before numbers, until hardly any rows share a line and a time."""
    codes = {name: pd.factorize(values)[0] for name, values in columns.items()}
    names: list[str] = []
    lines = ids
    while (before := _share_of_repeats(lines, moments)) > _MOST_REPEATS:
        merits = {}
        for name, values in columns.items():
            split = _numbered(lines, codes[name])
            n_parted = before - _share_of_repeats(split, moments)
            if n_parted > 0 and split.max() < len(ids) / _FEWEST_ROWS:
                # A column that names lines parts many rows, and makes few series to do so.
                merits[name] = (
                    n_parted
                    / (split.max() - lines.max())
                    * (_LEVELS_FIRST if isinstance(values, pd.Categorical) else 1)
                )
        if not merits:
            return []
        names.append(max(merits, key=lambda name: merits[name]))
        lines = _numbered(lines, codes[names[-1]])
    return names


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
