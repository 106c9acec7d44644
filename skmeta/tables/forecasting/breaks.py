"""Where a series does not run on as usual: its one-offs, launch, closures and end."""

import numpy as np
from scipy.ndimage import grey_closing, grey_opening

from .windows import medians

_FARTHEST = 4  # In units. A one-off counts up to so far from its neighbours.
_ONE_OFF_ROWS = 4
_WILDEST = 12  # Times the third largest value.
_CHANCE_OF_BREAK = 0.01
_FEWEST_BEFORE_CLOSURE = 12
_FEWEST_SINCE_LAUNCH = 2  # Amounts. One alone may be a one-off.


def without_wild_values(y: np.ndarray) -> np.ndarray:
    """Cap a window's one or two values that dwarf all others, unless they are its last two.

    A mistyped value would otherwise swell the unit, by which one-offs are judged.
    """
    sizes = np.abs(y)
    limits = _WILDEST * np.sort(sizes, axis=1)[:, -3:-2]
    is_kept = (np.count_nonzero(y, axis=1) < 6) | (sizes[:, -2:] > limits).all(1)
    return np.where(is_kept[:, None], y, y.clip(-limits, limits))


def without_one_offs(values: np.ndarray, is_real: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Pull back the peaks and dips that ended within a few rows, and a jump in the last row.

    A new level is thus believed from its second row on, until it ends.
    """
    first = np.minimum(values.shape[1] - is_real.sum(1), values.shape[1] - 1)
    values = np.where(is_real, values, values[np.arange(len(values)), first, None])
    padded = np.pad(values, ((0, 0), (_ONE_OFF_ROWS, _ONE_OFF_ROWS)), mode="edge")
    # A grey opening shaves off short peaks and a closing fills short dips. Both keep steps.
    lows = grey_opening(padded, (1, _ONE_OFF_ROWS + 1))[:, _ONE_OFF_ROWS:-_ONE_OFF_ROWS]
    highs = grey_closing(padded, (1, _ONE_OFF_ROWS + 1))[:, _ONE_OFF_ROWS:-_ONE_OFF_ROWS]
    # Next to a deep dip all rows look like peaks, so the side nearer to the median decides.
    known = np.where(is_real, values, np.nan)
    centres = medians(known)[:, None]
    usual = np.where(np.abs(lows - centres) < np.abs(highs - centres), lows, highs)

    # The last row is no jump if it is back where the series used to be.
    last, limits = values[:, -1:], _FARTHEST * units[:, None]
    lately = medians(known[:, -3 * _ONE_OFF_ROWS - 1 :])[:, None]
    is_back = np.minimum(np.abs(last - lately), np.abs(last - centres)) < limits
    is_believed = is_back | ~is_real[:, -3:-2]
    usual[:, -1:] = np.where(is_believed, last, np.median(values[:, -3:], axis=1, keepdims=True))

    # A value counts less the further it lies past the limit.
    distances = values - usual
    fading = 2 * limits / np.maximum(np.abs(distances), 2 * limits)
    return (usual + distances.clip(-limits, limits) * fading) * is_real


def are_closed(y: np.ndarray, season: int) -> np.ndarray:
    """Return a mask of the runs of zeros that ended, but lasted too long to be one-offs.

    A whole season without a zero must come first, or the run may be part of that season.
    """
    is_zero, width = y == 0, y.shape[1]
    so_far, to_come = _runs(is_zero), _runs(is_zero[:, ::-1])[:, ::-1]
    places = np.arange(width)
    open_before = np.take_along_axis(_runs(~is_zero), np.maximum(places - so_far, 0), axis=1)
    is_long = so_far + to_come - 1 > _ONE_OFF_ROWS
    has_ended = places + to_come < width
    return is_long & has_ended & (open_before >= max(season, _FEWEST_BEFORE_CLOSURE))


def chances_of_going_on(values: np.ndarray, is_real: np.ndarray, usual_chance: float) -> np.ndarray:
    """Return the chance that a series has not ended, given the zeros that it ends with.

    They count only as far as they outlast its earlier runs of zeros by more than one row. A series
    of nothing else is judged by the ``usual_chance`` of a zero.
    """
    is_zero = (values == 0) & is_real
    places, runs = np.arange(values.shape[1]), _runs(is_zero)
    is_earlier = is_real & (places < len(places) - runs[:, -1:])
    n_surprising = np.maximum(runs[:, -1] - (runs * is_earlier).max(1) - 1, 0)
    chance_of_zero = ((is_zero & is_earlier).sum(1) + 0.5) / (is_earlier.sum(1) + 1)
    chance_of_zero = np.where(is_earlier.any(1), chance_of_zero, max(usual_chance, 0.05))
    odds = chance_of_zero**n_surprising / _CHANCE_OF_BREAK
    return np.where(n_surprising > 0, odds / (1 + odds), 1)


def rows_since_launch(y: np.ndarray, ends: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Shorten the windows of ``y`` that start with more zeros than their other rows explain."""
    nonzero = np.append(np.flatnonzero(y), len(y))
    first = nonzero.searchsorted(ends - counts)
    n_since = np.maximum(ends - nonzero[first], 0)
    n_amounts = nonzero.searchsorted(ends) - first
    chances = ((n_since - n_amounts + 0.5) / (n_since + 1)) ** (counts - n_since)
    has_launched = (chances < _CHANCE_OF_BREAK) & (n_amounts >= _FEWEST_SINCE_LAUNCH)
    return np.where(has_launched, n_since, counts)


def _runs(mask: np.ndarray) -> np.ndarray:
    """Return how many cells in a row are true, up to and including each cell."""
    places = np.arange(mask.shape[1])
    return places - np.maximum.accumulate(np.where(mask, -1, places), axis=1)
