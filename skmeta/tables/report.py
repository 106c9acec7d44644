"""How the predictions do for each id, with a bound that is calibrated across the ids."""

import math

import numpy as np

from ..bounds.base import check_delta
from ..bounds.thresholds import calibration_factor, calibration_factor_of_means
from ..data.schema import Table
from .history import HistoryRows
from .labelled import LabelledTable
from .model import TableModel

_LEAST_DIFFICULTY = 0.05
_BORROWED_ROWS = 2
_ROWS_FOR_DIFFICULTY = 32


def id_report(model: TableModel, labelled: LabelledTable, delta: float) -> dict[str, np.ndarray]:
    """Return the report's columns, each with a value for every id, in the order of their keys."""
    check_delta(delta)
    ids = labelled.table.ids
    are_classes = model.classes is not None
    predicted, counts = model.predict(labelled.table)
    losses = predicted.errors(labelled.y)
    scored = np.bincount(ids.of_row)
    fewest = np.full(len(scored), counts.max())
    np.minimum.at(fewest, ids.of_row, counts)
    sizes = model.certificates.size_reached(fewest)
    caps = np.array([model.certificates.at(size).cap or 1.0 for size in sizes])
    difficulties = _difficulties(model, labelled.table, caps)
    shares = np.bincount(ids.of_row, np.minimum(losses / caps[ids.of_row], 1))
    columns = {
        "labelled_rows": np.array([model.count(key) for key in ids.keys]),
        "scored_rows": scored,
        "loss": np.bincount(ids.of_row, losses) / scored,
    }
    bounds = caps * _bounds(shares, scored, difficulties, delta, are_classes)
    if are_classes:
        return columns | {"bound": bounds}
    return columns | {"cap": caps, "capped_loss": caps * shares / scored, "bound": bounds}


def _difficulties(model: TableModel, table: Table, caps: np.ndarray) -> np.ndarray:
    """Return how far the model misses each id's labelled rows before the table's, from 0 to 1."""
    keys = table.ids.keys
    misfits, counts = np.zeros((2, len(keys)))
    for id_model in (model.for_fitted_ids, model.for_new_ids):
        history, predictor = id_model.history, id_model.predictor
        cutoffs = np.full(len(keys), np.inf)
        if table.has_order:
            np.minimum.at(
                cutoffs, table.ids.of_row, table.in_whole(id_model.encoder.whole_unit).times
            )
        latest = {}
        for place, key in enumerate(keys):
            if history.count(key):
                end = history.by_key[key].times.searchsorted(cutoffs[place])
                start = max(0, end - _ROWS_FOR_DIFFICULTY)
                latest[place] = history.by_key[key].take(slice(start, end))
        owners = np.repeat(list(latest), [len(rows.y) for rows in latest.values()]).astype(int)
        if len(owners) == 0:
            continue

        rows = HistoryRows.join(latest.values())
        asked = history.as_history_of(keys, owners, rows.features, rows.times, predictor.window)
        values = predictor.predict(asked).values
        if model.classes is None:
            misses = np.minimum(np.abs(values - rows.y) / caps[owners], 1)
        else:
            misses = 1 - values[np.arange(len(owners)), rows.y.astype(int)]
        misfits += np.bincount(owners, misses, len(keys))
        counts += np.bincount(owners, minlength=len(keys))

    # An id with few rows borrows from the others.
    usual = misfits.sum() / max(1, counts.sum())
    return _LEAST_DIFFICULTY + (misfits + _BORROWED_ROWS * usual) / (counts + _BORROWED_ROWS)


def _bounds(
    totals: np.ndarray, counts: np.ndarray, difficulties: np.ndarray, delta: float, are_coins: bool
) -> np.ndarray:
    """Bound each id's true loss, so that at most a share ``delta`` of them exceed it on average.

    Take an id whose true loss exceeds the bound that the others alone would give it. Its own rows
    are independent of that bound, so half the time its limit exceeds it too. That can happen to at
    most a share ``delta / 2`` of the ids. The factor here counts each id itself, and is no smaller.
    NaN if the ids are too few.
    """
    own_delta = delta * len(counts) / (len(counts) + 1)  # For any one id, there is one fewer.
    if are_coins:
        factor = calibration_factor(totals, counts, difficulties, own_delta)
    else:
        factor = calibration_factor_of_means(totals / counts, counts, difficulties, own_delta)
    if factor == math.inf:
        return np.full(len(counts), np.nan)
    return np.maximum(totals / counts, np.minimum(factor * difficulties, 1))
