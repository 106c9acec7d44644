"""What an id's earlier rows say, as features: its latest values, seasons and moving means."""

import numpy as np

from .links import Link
from .windows import Windows

_HALF_LIVES = (1, 3, 10, 1000)  # In periods.
_N_MOMENTS = 3


def moving_weights(windows: Windows, half_life: float) -> np.ndarray:
    since_latest = np.maximum(windows.ages - windows.ages[:, -1:], 0)
    return windows.weights * np.exp2(-since_latest / half_life)


def lag_features(windows: Windows, link: Link, level: np.ndarray, season: int) -> np.ndarray:
    """(rows, features). Values are given as differences from ``level``, so all ids look alike."""
    ages, weights = windows.ages, windows.weights
    # Rows of one time are one moment. The latest is number 0.
    is_new = np.diff(ages[:, ::-1], axis=1, prepend=ages[:, -1:]) != 0
    moments = is_new.cumsum(1)[:, ::-1]
    kinds = [weights * (moments == number) for number in range(_N_MOMENTS)]
    kinds += [moving_weights(windows, half_life) for half_life in _HALF_LIVES]
    if season:
        gap = ages[:, -1:]
        back = season * np.maximum(1, np.ceil(gap / season))
        for age in (back, back + season, back + 2 * season, back - 1, back + gap, back + 1):
            kinds.append(weights * (np.abs(ages - age) < 0.5))
    means = link.averages(np.stack(kinds, axis=1), windows.values)
    return (means - level[:, None]).reshape(len(means), -1)


def spread_features(windows: Windows) -> np.ndarray:
    """How much the series has moved from row to row, lately and over the whole window."""
    changes = np.abs(np.diff(windows.values, axis=1)).mean(2)
    has_pair = windows.weights[:, :-1] > 0
    kinds = [moving_weights(windows, half_life)[:, 1:] * has_pair for half_life in (3, 1000)]
    with np.errstate(invalid="ignore"):
        return np.column_stack([(kind * changes).sum(1) / kind.sum(1) for kind in kinds])


def input_changes(windows: Windows, past: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Each feature's difference from the id's latest row."""
    changes = inputs - past[windows.index[:, -1]]
    return np.where(windows.weights[:, -1:] > 0, changes, np.nan)
