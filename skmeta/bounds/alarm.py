"""An alarm for a stream whose risk has risen above a level (Shin, Ramdas and Rinaldo's e-detector).

Each sample adds one unit to each of five gamblers, who bet that the loss exceeds the level. While
each sample's risk given the past is at most the level, their mean wealth grows by at most 1 a
sample on average. By Ville's inequality it reaches ``horizon / alpha`` within ``horizon`` samples
with probability at most ``alpha``. Without the added unit, a long good run would delay the alarm.
"""

import numpy as np
from numpy.typing import ArrayLike

from .checks import as_losses, check_count, check_delta, check_positive

_RATES = np.array([0.05, 0.1, 0.2, 0.4, 0.8])
_LOG_CAP = 700.0  # Keeps the wealth finite. Lowering it can only delay an alarm.


def alarm_wealth(losses: ArrayLike, level: float, start: ArrayLike = 0.0) -> np.ndarray:
    """Shape ``(n, 5)``: ``S = (S + 1) (1 + rate (loss / level - 1))`` after each loss.

    To go on with a stream, pass its last row as ``start``.
    """
    values = as_losses(losses)
    check_positive(level=level)
    log_products = np.log1p(_RATES * (values[:, None] / level - 1)).cumsum(axis=0)
    # S_t is the sum, over the units added so far, of the product of the factors since then.
    first_unit = np.log1p(np.broadcast_to(start, (1, len(_RATES))))
    log_units = np.logaddexp.accumulate(np.concatenate([first_unit, -log_products[:-1]]))
    return np.exp(np.minimum(log_products + log_units, _LOG_CAP))


def first_alarm(wealth: np.ndarray, horizon: int, alpha: float) -> int | None:
    """How many rows of `alarm_wealth` it took for the alarm to sound, or None."""
    check_count(1, horizon=horizon)
    check_delta(alpha)
    sounding = np.flatnonzero(wealth.mean(axis=1) >= horizon / alpha)
    return int(sounding[0]) + 1 if len(sounding) else None
