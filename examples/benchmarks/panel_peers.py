"""Rivals for the later rows of known ids, each with its settings chosen on the fitted periods."""

import itertools

import lightgbm
import numpy as np
import pandas as pd

HALF_LIVES = (0.3, 1, 3, 10, 1000)
SEASONS = {"housing": 12, "tourism": 4, "stations": 7, "hotels": 4}


def targets(rows):
    """(rows, 1) numbers, or a flag for each class."""
    if pd.api.types.is_numeric_dtype(rows["y"]):
        return rows[["y"]].astype(float)
    return pd.get_dummies(rows["y"]).astype(float)


def loss(predicted, truth):
    """RMSE, or log-loss."""
    if truth.shape[1] == 1:
        return float(np.sqrt(np.mean((predicted - truth) ** 2)))
    return float(-np.log(np.maximum((predicted * truth).sum(1), 1e-12)).mean())


def moving_means(values, rows, half_life, horizon):
    """Of the id's rows that lie at least ``horizon`` back. The rows are in order of time."""
    earlier = values.groupby(rows["group"]).shift(horizon)
    means = earlier.groupby(rows["group"]).ewm(halflife=half_life).mean()
    return means.droplevel(0).sort_index()


def periods(rows):
    """Masks: the rows to fit, and their latest fifth."""
    is_fitted = (rows["step"] == 0).to_numpy()
    ranks = rows["time"].rank(method="dense").to_numpy()
    return is_fitted, is_fitted & (ranks >= np.quantile(ranks[is_fitted], 0.8))


def seasonal_factors(rows, name):
    """None, those of all ids together, and each id's own; from the periods before the latest."""
    yield np.ones((len(rows), 1))
    if name in SEASONS:
        is_fitted, is_late = periods(rows)
        phase = rows["time"].rank(method="dense") % SEASONS[name]
        early = rows["y"].where(is_fitted & ~is_late)
        relative = early / early.groupby(rows["group"]).transform("mean")
        for keys in (phase, [phase, rows["group"]]):
            yield relative.groupby(keys).transform("mean").fillna(1).clip(0.05).to_numpy()[:, None]


def moving_mean(rows, name, horizon):
    truth = targets(rows)
    is_fitted, is_late = periods(rows)
    overall = truth[is_fitted].mean().to_numpy()
    counts = np.maximum(0, rows.groupby("group").cumcount().to_numpy() + 1 - horizon)[:, None]
    candidates = []
    for half_life, factors in itertools.product(HALF_LIVES, seasonal_factors(rows, name)):
        means = factors * moving_means(truth / factors, rows, half_life, horizon).fillna(0).values
        for borrowed in (1e-9, 0.5, 2):
            own = np.minimum(counts, 2 * half_life + 1)
            candidates.append((own * means + borrowed * overall) / (own + borrowed))
    best = min(candidates, key=lambda found: loss(found[is_late], truth.to_numpy()[is_late]))
    return best[~is_fitted]


def boosted_lags(rows, name, horizon):
    """The best of raw targets, steps from the level and ratios to it; stopped, then refitted."""
    truth = targets(rows)
    is_fitted, is_late = periods(rows)
    are_classes = truth.shape[1] > 1
    by_id = truth.groupby(rows["group"])
    season = SEASONS.get(name, 0)
    backs = {horizon, horizon + 1, horizon + 2}
    if season:
        first = season * -(-horizon // season)
        backs |= {first, first + horizon, first + 1, first + season}
    lags = [by_id.shift(back) for back in sorted(backs)]
    lags += [moving_means(truth, rows, half_life, horizon) for half_life in HALF_LIVES[1:]]
    level = moving_means(truth, rows, 1, horizon).fillna(truth[is_fitted].mean()).to_numpy()
    plain = _features(rows, season, horizon)
    forms = {"raw": (lambda lag: lag, None, "l2")}
    if not are_classes:
        forms["steps"] = (lambda lag: lag - level, level[:, 0], "l2")
    if not are_classes and truth.min().iloc[0] >= 0:
        forms["ratios"] = (lambda lag: (lag + 1) / (level + 1), np.log(level[:, 0] + 1), "poisson")
    y = truth.to_numpy().argmax(1) if are_classes else truth.to_numpy()[:, 0]
    results = []
    for relative, start, objective in forms.values():
        history = np.hstack([level, *(relative(lag.to_numpy()) for lag in lags)])
        X = plain.join(pd.DataFrame(history).add_prefix("history "))
        settings = {"objective": objective, "metric": "l2"}
        if are_classes:
            settings = {"objective": "multiclass", "num_class": truth.shape[1]}
        settings |= {"num_leaves": 15, "learning_rate": 0.05, "num_threads": 1, "verbosity": -1}

        def data(mask, X=X, start=start):
            return lightgbm.Dataset(
                X[mask], y[mask], init_score=None if start is None else start[mask]
            )

        stopping = [lightgbm.early_stopping(50, verbose=False)]
        trial = lightgbm.train(
            settings, data(is_fitted & ~is_late), 1000, [data(is_late)], callbacks=stopping
        )
        booster = lightgbm.train(settings, data(is_fitted), trial.best_iteration)
        predicted = booster.predict(X[~is_fitted], raw_score=not are_classes)
        if start is not None:
            predicted = predicted + start[~is_fitted]
        predicted = np.exp(predicted) if objective == "poisson" else predicted
        results.append((min(trial.best_score["valid_0"].values()), predicted))
    return min(results, key=lambda result: result[0])[1].reshape(-1, truth.shape[1])


def chronos(rows, name, horizon):
    """Chronos-2, a pretrained forecaster, given each id's earlier targets: its quantiles' mean."""
    from chronos import BaseChronosPipeline

    model = BaseChronosPipeline.from_pretrained("amazon/chronos-2")
    series = {key: y.to_numpy(np.float32) for key, y in rows.groupby("group")["y"]}
    scored = rows[rows["step"] > 0]
    counts = (rows.groupby("group").cumcount() + 1 - horizon)[scored.index].to_numpy()
    pasts = [series[key][:n] for key, n in zip(scored["group"], counts, strict=True) if n > 0]
    levels = [level / 20 for level in range(1, 20)]
    quantiles = model.predict_quantiles(pasts, horizon, levels, batch_size=64)[0]
    predicted = np.full((len(scored), 1), rows["y"][rows["step"] == 0].mean())
    predicted[counts > 0, 0] = [float(each[0, -1].mean()) for each in quantiles]
    return predicted


def _features(rows, season, horizon):
    X = rows.drop(columns=["group", "y", "step"])
    X["time"] = X["time"].rank(method="dense") if season else X["time"]
    numbers = X.select_dtypes("number")
    X = X.join(numbers.groupby(rows["group"]).diff(horizon).add_prefix("change in "))
    X["count"] = rows.groupby("group").cumcount()
    if season:
        X["phase"] = X["time"] % season
    return X.astype(dict.fromkeys(X.select_dtypes(exclude="number").columns, "category"))


PEERS = {"moving mean": moving_mean, "LightGBM": boosted_lags, "Chronos-2": chronos}
