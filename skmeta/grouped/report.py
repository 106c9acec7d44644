"""How the predictions do for each id, with a bound that is calibrated across the ids."""

import math

import numpy as np

from ..bounds.base import check_delta
from ..bounds.thresholds import calibration_factor, calibration_factor_of_means
from ..tables.history import Rows
from ..tables.labelled import LabelledTable
from .model import TableModel

_LEAST_DIFFICULTY = 0.05
_BORROWED_ROWS = 2
_ROWS_FOR_DIFFICULTY = 32


def id_report(model: TableModel, labelled: LabelledTable, delta: float) -> dict[str, np.ndarray]:
    """Columns with a value for each id, in the order of their keys."""
    check_delta(delta)
    ids = labelled.table.ids
    are_classes = model.classes is not None
    answers, counts = model.answer(labelled.table)
    losses = answers.errors(labelled.y, are_classes)
    scored = np.bincount(ids.of_row)
    fewest = np.full(len(scored), counts.max())
    np.minimum.at(fewest, ids.of_row, counts)
    caps = np.array([model.ladder.at(size).cap or 1.0 for size in model.ladder.reached(fewest)])
    first_times = np.full(len(scored), np.inf)
    if model.schema.order is not None:
        np.minimum.at(first_times, ids.of_row, labelled.table.times)
    difficulties = _difficulties(model, ids.keys, first_times, caps)
    shares = np.bincount(ids.of_row, np.minimum(losses / caps[ids.of_row], 1))
    columns = {
        "labelled_rows": np.array([model.count(key) for key in ids.keys]),
        "scored_rows": scored,
        "loss": np.bincount(ids.of_row, losses) / scored,
        "bound": caps * _bounds(shares, scored, difficulties, delta, are_classes),
    }
    return columns if are_classes else columns | {"cap": caps}


def _difficulties(
    model: TableModel, keys: list, cutoffs: np.ndarray, caps: np.ndarray
) -> np.ndarray:
    """How far the model misses each id's labelled rows before the scored ones, from 0 to 1."""
    misfits, counts = np.zeros((2, len(keys)))
    for branch in (model.known, model.new):
        history = branch.history
        places = [place for place, key in enumerate(keys) if history.count(key)]
        parts = [history.by_key[keys[place]] for place in places]
        ends = [
            part.times.searchsorted(cutoffs[place])
            for part, place in zip(parts, places, strict=True)
        ]
        parts = [
            part.take(slice(max(0, end - _ROWS_FOR_DIFFICULTY), end))
            for part, end in zip(parts, ends, strict=True)
        ]
        owners = np.repeat(places, [len(part.y) for part in parts]).astype(int)
        if len(owners) == 0:
            continue
        rows = Rows.join(parts)
        known_by = rows.times if history.is_in_time else np.full(len(owners), np.inf)
        window = branch.answerer.window
        question = history.ask(keys, owners, rows.features, rows.times, known_by, window)
        values = branch.answerer.answer(question).values
        if model.classes is None:
            misses = np.minimum(np.abs(values[:, 0] - rows.y) / caps[owners], 1)
        else:
            misses = 1 - values[np.arange(len(owners)), rows.y.astype(int)]
        misfits += np.bincount(owners, misses, len(keys))
        counts += np.bincount(owners, minlength=len(keys))
    usual = misfits.sum() / max(1, counts.sum())
    return _LEAST_DIFFICULTY + (misfits + _BORROWED_ROWS * usual) / (counts + _BORROWED_ROWS)


def _bounds(
    totals: np.ndarray, counts: np.ndarray, difficulties: np.ndarray, delta: float, are_coins: bool
) -> np.ndarray:
    """The expected share of ids whose true loss exceeds its bound is at most ``delta``.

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
