"""Simulated monthly sales of a chain of shops, as a flat table with a shop column."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from ..tasks.splitting import as_seed

_MAX_ROWS = 50_000_000


def make_sales(
    n_shops: int = 40, n_months: int = 72, *, random_state: Any = None
) -> tuple[pd.DataFrame, np.ndarray]:
    """Simulate how many units each shop sold in each month.

    Shops differ a hundredfold in size, and each drifts, has a season of its own and answers to
    promotions in its own way. A small shock hits all shops in each month.

    Returns
    -------
    sales : pandas.DataFrame
        In order of month, from January 2019, with the columns ``shop``, ``month``, ``region`` and
        ``promotion``. The shops are named "shop 1", "shop 2" and so on.
    units : ndarray of int
    """
    are_counts = all(isinstance(n, Integral) and n >= 1 for n in (n_shops, n_months))
    if not are_counts or n_shops * n_months > _MAX_ROWS or n_months > 2400:
        raise ValueError(
            f"n_shops and n_months must be counts, with at most 2,400 months and {_MAX_ROWS:,} "
            f"rows; got {n_shops!r} and {n_months!r}."
        )
    rng = np.random.default_rng(as_seed(random_state))
    shape = (n_months, n_shops)
    region = rng.integers(3, size=n_shops)
    promotion = rng.random(shape) < 0.15
    months = np.arange(n_months)[:, None]
    season = rng.uniform(0.1, 0.5, n_shops) * np.cos(2 * np.pi * (months - 4 * region - 2) / 12)
    season += 0.3 * (months % 12 == 11)
    drift = lfilter([0.04], [1, -0.97], rng.normal(size=shape), axis=0)
    logs = (
        rng.normal(4.5, 1.1, n_shops) + season + drift + rng.normal(0.3, 0.1, n_shops) * promotion
    )
    logs += 0.03 * rng.normal(size=(n_months, 1)) + 0.06 * rng.normal(size=shape)
    sales = {
        "shop": np.tile([f"shop {number + 1}" for number in range(n_shops)], n_months),
        "month": pd.date_range("2019-01-01", periods=n_months, freq="MS").repeat(n_shops),
        "region": np.tile(np.array(["north", "south", "west"])[region], n_months),
        "promotion": promotion.ravel(),
    }
    return pd.DataFrame(sales), rng.poisson(np.exp(logs)).ravel()
