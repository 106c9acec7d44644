"""A simulated shop's orders, as a flat table with a customer column."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from ..tasks.splitting import as_seed

_CATEGORIES = np.array(["books", "clothes", "garden", "shoes", "toys"])
_CATEGORY_EFFECTS = np.array([-1.5, 1.0, -0.5, 1.5, -0.5])
_MAX_CUSTOMERS = 1_000_000


def make_orders(n_customers: int = 600, *, random_state: Any = None) -> tuple[Any, np.ndarray]:
    """Simulate orders, and whether each was returned.

    A customer places 12 to 40 orders, and has habits of their own: how readily they return
    anything, how much the price matters, and which categories disappoint them.

    Returns
    -------
    orders : pandas.DataFrame
        In order of date, with the columns ``customer``, ``date``, ``category``, ``price``,
        ``delivery_days`` (with gaps) and ``is_gift``. Each ``random_state`` has other customers.
    returned : ndarray of bool
    """
    if not isinstance(n_customers, Integral) or not 1 <= n_customers <= _MAX_CUSTOMERS:
        raise ValueError(f"n_customers must be from 1 to {_MAX_CUSTOMERS:,}; got {n_customers!r}.")
    rng = np.random.default_rng(as_seed(random_state))
    names = np.array([f"c{number:011x}" for number in rng.integers(2**44, size=n_customers)])
    customer = rng.permutation(np.repeat(np.arange(n_customers), rng.integers(12, 41, n_customers)))
    n_orders = len(customer)
    category = rng.integers(len(_CATEGORIES), size=n_orders)
    log_price = rng.normal(size=n_orders)
    delivery_days = 1.0 + rng.poisson(3, n_orders)
    is_gift = rng.random(n_orders) < 0.2
    readiness = rng.normal(-1.0, 2.5, n_customers)
    price_effects = rng.normal(1.0, 1.5, n_customers)
    tastes = rng.normal(_CATEGORY_EFFECTS, 1.0, (n_customers, len(_CATEGORIES)))
    log_odds = readiness[customer] + price_effects[customer] * log_price
    log_odds += tastes[customer, category] + 2.5 * (is_gift & (delivery_days > 4))
    orders = {
        "customer": names[customer],
        "date": np.datetime64("2024-01-01") + np.sort(rng.integers(365, size=n_orders)),
        "category": _CATEGORIES[category],
        "price": np.round(40 * np.exp(0.7 * log_price), 2),
        "delivery_days": np.where(rng.random(n_orders) < 0.05, np.nan, delivery_days),
        "is_gift": is_gift,
    }
    return pd.DataFrame(orders), rng.random(n_orders) < expit(log_odds)
