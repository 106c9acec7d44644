"""Small tables, and grouped estimators that fit them in a second."""

import copy

import numpy as np
import pandas as pd

from skmeta import GroupedClassifier, GroupedRegressor, PACBUSMetaClassifier, PACBUSMetaRegressor


def regressor(group="id", epochs=3, **params):
    return GroupedRegressor(group, PACBUSMetaRegressor(max_epochs=epochs), random_state=0, **params)


def classifier(group="id", epochs=3, **params):
    estimator = PACBUSMetaClassifier(max_epochs=epochs)
    return GroupedClassifier(group, estimator, random_state=0, **params)


def walks(n_ids=30, n_days=20, seed=0, step=0.5, noise=0.3):
    """Each id's level wanders from day to day. Other seeds have other ids."""
    rng = np.random.default_rng(seed)
    level = (
        rng.normal(0, 2, (n_ids, 1)) + step * rng.normal(size=(n_ids, n_days)).cumsum(1)
    ).ravel()
    days = np.tile(np.arange(n_days), n_ids)
    X = pd.DataFrame(
        {
            "id": [f"id{seed}-{number}" for number in np.arange(n_ids).repeat(n_days)],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
            "x": rng.normal(size=len(days)).round(3),
        }
    )
    return X, level + X["x"].to_numpy() + noise * rng.normal(size=len(days)), days


def twin(model):
    return copy.deepcopy(model)


def rmse(predicted, truth):
    return float(np.sqrt(np.mean((predicted - truth) ** 2)))


SEASON = np.array([0.7, 0.8, 1, 1, 1.1, 1, 0.9, 0.7, 1, 1.1, 1.3, 2])


def shops(n_shops=30, n_months=54, sizes=None, noise=0.05, has_season=True):
    """Monthly sales from 2020, shop after shop: the table, the medians, the targets, the months."""
    rng = np.random.default_rng(0)
    shop, month = np.divmod(np.arange(n_shops * n_months), n_months)
    dates = pd.date_range("2020-01-01", periods=n_months, freq="MS")
    X = pd.DataFrame({"shop": [f"s{number}" for number in shop], "month": dates[month]})
    sizes = np.exp(rng.normal(5, 0.7, n_shops)) if sizes is None else sizes
    truth = sizes[shop] * (SEASON[month % 12] if has_season else 1)
    return X, truth, truth * np.exp(rng.normal(0, noise, len(X))), month


def off_by(predicted, truth):
    return float(np.mean(np.abs(predicted / truth - 1)))
