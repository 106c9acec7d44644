"""A calibrated bound for each id of a report, from the scored rows of all its ids."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..bounds.calibrated import calibration_factor, calibration_factor_of_means
from ..bounds.checks import check_delta
from ..tables.id_memory import IdMemory
from .fitted import Fitted

_LEAST_DIFFICULTY = 0.05
_BORROWED_ROWS = 2


def support_misfits(
    fitted: Fitted, memory: IdMemory, keys: list[Hashable], classes: Any, device: Any, n_jobs: Any
) -> np.ndarray:
    """For each id, the sum over its labelled rows of how far the model misses them, from 0 to 1."""
    totals = np.zeros(len(keys))
    places = [place for place, key in enumerate(keys) if memory.count(key)]
    if not places:
        return totals
    known = [memory.by_key[keys[place]] for place in places]
    groups = np.repeat(np.arange(len(known)), [len(part.y) for part in known])
    rows = np.concatenate([part.rows for part in known])
    packed, order = memory.pack([keys[place] for place in places], groups, rows, classes)
    chunks: list[Any] = fitted.predict_packed(packed, device, n_jobs)
    y = np.concatenate([part.y for part in known])[order]
    if classes is None:
        errors = np.abs(np.concatenate([chunk.answers for chunk in chunks]) - y)
        misses = np.minimum(errors / fitted.measured.error_cap, 1)
    else:
        is_true = classes[y.astype(int), None] == fitted.shared_labels
        misses = 1 - (np.concatenate([chunk.probabilities for chunk in chunks]) * is_true).sum(1)
    totals[places] = np.bincount(groups[order], misses)
    return totals


def id_bounds(
    fitted: Fitted,
    id_of_row: np.ndarray,
    losses: np.ndarray,
    misfits: np.ndarray,
    n_labelled: np.ndarray,
    delta: float,
) -> np.ndarray:
    """The expected share of ids whose true loss exceeds its bound is at most ``delta``.

    Take an id whose true loss exceeds the bound that the others alone would give it. Its own rows
    are independent of that bound, so half the time its limit exceeds it too. That can happen to at
    most a share ``delta / 2`` of the ids. The factor here counts each id itself, and is no smaller.
    NaN if the ids are too few.
    """
    check_delta(delta)
    cap = fitted.measured.error_cap
    counts = np.bincount(id_of_row)
    measured = np.bincount(id_of_row, np.minimum(losses, cap or 1)) / counts
    usual = misfits.sum() / max(1, n_labelled.sum())
    difficulties = (misfits + _BORROWED_ROWS * usual) / (n_labelled + _BORROWED_ROWS)
    difficulties += _LEAST_DIFFICULTY
    # For any one id, there is one fewer to calibrate on.
    own_delta = delta * len(counts) / (len(counts) + 1)
    if cap is None:
        factor = calibration_factor(np.bincount(id_of_row, losses), counts, difficulties, own_delta)
    else:
        factor = calibration_factor_of_means(measured / cap, counts, difficulties, own_delta)
    if factor == math.inf:
        return np.full(len(counts), np.nan)
    return np.maximum(measured, (cap or 1) * np.minimum(factor * difficulties, 1))
