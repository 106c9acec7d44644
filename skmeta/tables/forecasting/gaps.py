"""What a forecast puts in the gaps of a column that had hardly any to learn from."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from ..history import HistoryRows, RowsWithHistory

_N_FILLINGS = 12
_FAR_VALUES = (-2, 1, 2)  # Encoded columns are centred on 0, and scaled to about 1.


def carried_forward(rows: HistoryRows, owners: np.ndarray, limit: int | None = None) -> HistoryRows:
    """Fill each gap with its series' latest value, or else with the column's centre."""
    if not np.isnan(rows.features).any():
        return rows
    filled = pd.DataFrame(rows.features).groupby(owners).ffill(limit=limit).fillna(0)
    return rows._replace(features=filled.to_numpy(np.float32))


def with_latest_values(rows: RowsWithHistory, window: int) -> RowsWithHistory:
    """Fill the gaps of rows and of their labelled rows, from up to ``window`` rows before."""
    past = carried_forward(rows.past, rows.owners, limit=window)
    features = rows.features
    if np.isnan(features).any():
        latest = np.zeros_like(features)
        latest[rows.counts > 0] = past.features[rows.ends[rows.counts > 0] - 1]
        features = np.where(np.isnan(features), latest, features)
    return replace(rows, features=features, past=past)


def with_possible_values(rows: RowsWithHistory, window: int) -> Iterator[RowsWithHistory]:
    """Yield the rows with each of the values that their series had last, in turn.

    A series that has shown none in its window gets low and high ones.
    """
    filled, is_gap = with_latest_values(rows, window), np.isnan(rows.features)
    starts = rows.ends - np.minimum(rows.counts, window)
    shown = {}  # For each column with gaps: its given values, and each row's span among them.
    for column in np.flatnonzero(is_gap.any(0)):
        places = np.flatnonzero(~np.isnan(rows.past.features[:, column]))
        shown[column] = rows.past.features[places, column], places.searchsorted([starts, rows.ends])
    for back in range(1, 1 + _N_FILLINGS):
        features = rows.features.copy()
        for column, (given, (first, end)) in shown.items():
            choices = np.append(given, _FAR_VALUES[back % len(_FAR_VALUES)])
            values = choices[np.where(first < end, np.maximum(end - back, first), -1)]
            features[:, column] = np.where(is_gap[:, column], values, features[:, column])
        yield replace(filled, features=features)
