"""Simulated data: the Circles tasks, a shop's orders, and a chain's monthly sales."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import expit

from ..bounds.base import check_count
from ..tasks.splitting import as_seed
from ..tasks.task import Task

_MAX_CIRCLE_ROWS = 200_000_000


def make_circle_tasks(
    n_tasks: int, *, n_support: int = 10, n_queries: int = 250, random_state: Any = None
) -> list[Task]:
    """Make tasks that ask if a point of the unit disc lies outside (1) or inside (0) a circle.

    This is the Circles problem of Farid and Majumdar (2021).

    A task's circle has its centre at distance U[0.1, 0.4] and angle U[0, pi], and its radius is
    U[0.1, 1 - distance]. Points lie at distance U[0, 1], at any angle. With ``n_queries=0`` the
    tasks have no queries.
    """
    check_count(1, n_tasks=n_tasks, n_support=n_support)
    check_count(0, n_queries=n_queries)
    n_rows = n_support + n_queries
    if n_tasks * n_rows > _MAX_CIRCLE_ROWS:
        raise ValueError(
            f"That is more than {_MAX_CIRCLE_ROWS:,} rows. Make the tasks lazily instead."
        )
    rng = np.random.default_rng(as_seed(random_state))
    distances = rng.uniform(0.1, 0.4, (n_tasks, 1))
    centres = _from_polar(distances, rng.uniform(0, np.pi, (n_tasks, 1)))
    radii = rng.uniform(0.1, 1 - distances)
    X = _from_polar(rng.random((n_tasks, n_rows)), rng.uniform(0, 2 * np.pi, (n_tasks, n_rows)))
    y = (np.linalg.norm(X - centres, axis=2) > radii).astype(np.int64)
    if n_queries == 0:
        return [Task(rows, labels) for rows, labels in zip(X, y, strict=True)]
    return [
        Task(rows[:n_support], labels[:n_support], rows[n_support:], labels[n_support:])
        for rows, labels in zip(X, y, strict=True)
    ]


def _from_polar(distances: np.ndarray, angles: np.ndarray) -> np.ndarray:
    return np.stack([distances * np.cos(angles), distances * np.sin(angles)], 2).astype(np.float32)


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


_MAX_SALES_ROWS = 50_000_000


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
    if not are_counts or n_shops * n_months > _MAX_SALES_ROWS or n_months > 2400:
        raise ValueError(
            f"n_shops and n_months must be counts, with at most 2,400 months and "
            f"{_MAX_SALES_ROWS:,} rows; got {n_shops!r} and {n_months!r}."
        )
    rng = np.random.default_rng(as_seed(random_state))
    shape = (n_months, n_shops)
    region = rng.integers(3, size=n_shops)
    promotion = rng.random(shape) < 0.15
    months = np.arange(n_months)[:, None]
    season = rng.uniform(0.1, 0.5, n_shops) * np.cos(2 * np.pi * (months - 4 * region - 2) / 12)
    season += 0.3 * (months % 12 == 11)
    drift = lfilter([0.04], [1, -0.97], rng.normal(size=shape), axis=0)
    log_sizes = rng.normal(4.5, 1.1, n_shops)
    promotion_effects = rng.normal(0.3, 0.1, n_shops)
    common_shocks = 0.03 * rng.normal(size=(n_months, 1))
    noise = 0.06 * rng.normal(size=shape)
    log_means = log_sizes + season + drift + promotion_effects * promotion
    log_means += common_shocks + noise
    sales = {
        "shop": np.tile([f"shop {number + 1}" for number in range(n_shops)], n_months),
        "month": pd.date_range("2019-01-01", periods=n_months, freq="MS").repeat(n_shops),
        "region": np.tile(np.array(["north", "south", "west"])[region], n_months),
        "promotion": promotion.ravel(),
    }
    return pd.DataFrame(sales), rng.poisson(np.exp(log_means)).ravel()
