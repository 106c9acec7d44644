"""Whole horizons on public forecasting competitions, beside statsforecast's ETS and Theta.

Every method is fitted on step 0, and predicts all of step 1. MASE is each series' mean absolute
error over its mean absolute seasonal change in step 0. The ratio is to the best of ETS, Theta and
their mean; if the data come with peers.csv, its recorded runs count too. The part "further" has
three sets on which no setting was chosen. The rivals need `pip install statsforecast`.
"""

import time
import warnings

import numpy as np
import pandas as pd
from common import data_folder, interval, options, remembered, seeds

from skmeta import GroupedRegressor

ALPHA = 0.1
SETS = {
    "five": ("m3_yearly", "m3_quarterly", "m3_monthly", "tourism_quarterly", "m1_yearly"),
    "further": ("m1_monthly", "m3_other", "tourism_monthly"),
}
RIVALS = ["ets", "theta", "ets_and_theta"]


def read_set(name, quick):
    rows = pd.read_csv(data_folder() / "competitions" / f"{name}.csv.gz", parse_dates=["time"])
    return rows[rows["group"].isin(rows["group"].unique()[:12])] if quick else rows


def season_and_horizon(rows):
    return rows["time"].dt.month.nunique(), rows["time"][rows["step"] == 1].nunique()


def mase(rows, forecasts):
    past, coming = rows[rows["step"] == 0], rows[rows["step"] == 1]
    changes = past.groupby("group")["y"].diff(season_and_horizon(rows)[0]).abs()
    errors = (coming["y"] - forecasts).abs().groupby(coming["group"]).mean()
    return (errors / changes.groupby(past["group"]).mean()).mean()


def ours(rows, seed):
    X, y, is_past = rows[["group", "time"]], rows["y"], rows["step"] == 0
    horizon = season_and_horizon(rows)[1]
    start = time.process_time()
    model = GroupedRegressor("group", horizon=horizon, random_state=seed)
    model.fit(X[is_past], y[is_past])
    seconds = time.process_time() - start
    low, high = model.predict_interval(X[~is_past], ALPHA).T
    return {
        "median": mase(rows, model.predict_quantiles(X[~is_past], [0.5])[:, 0]),
        "mean": mase(rows, model.predict(X[~is_past])),
        "covered": np.mean((low <= y[~is_past]) & (y[~is_past] <= high)),
        "unbounded": np.mean(np.isinf(high)),
        "seconds": seconds,
    }


def classical(rows):
    from statsforecast.models import AutoETS, AutoTheta

    season, horizon = season_and_horizon(rows)
    pasts = rows[rows["step"] == 0].groupby("group", sort=False)["y"]
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        ets, theta = (
            np.concatenate(
                [kind(season).forecast(y.to_numpy(float), horizon)["mean"] for _, y in pasts]
            )
            for kind in (AutoETS, AutoTheta)
        )
    losses = [mase(rows, forecasts) for forecasts in (ets, theta, (ets + theta) / 2)]
    return dict(zip(RIVALS, losses, strict=True)) | {"rivals' seconds": time.process_time() - start}


def run_part(args, part, recorded):
    lines = []
    for name in SETS[part][: 1 if args.quick else None]:
        rows = read_set(name, args.quick)
        rivals = {}
        if not args.quick:
            rivals = remembered(args, f"competition {name} rivals", lambda: classical(rows))  # noqa: B023
        losses = [rivals.get(method, np.nan) for method in RIVALS]
        if name in recorded.index:
            losses += recorded.loc[name, RIVALS].tolist()
            rivals["Chronos-2"] = recorded.loc[name, "chronos"]
        best = pd.Series(losses).min()
        for seed in seeds(args):
            own = remembered(args, f"competition {name} skmeta {seed}", lambda: ours(rows, seed))  # noqa: B023
            ratios = {f"{kind} ratio": own[kind] / best for kind in ("median", "mean")}
            lines.append({"set": name, "seed": seed} | ratios | own | rivals | {"best": best})
    table = pd.DataFrame(lines)
    means = table.drop(columns="seed").groupby("set", sort=False).mean()
    print(f"\n{part}\n{means.round(3).to_string()}")
    for kind in ("median", "mean"):
        ratios = np.exp(np.log(table[f"{kind} ratio"]).groupby(table["seed"]).mean())
        print(f"Geometric mean of the {kind}'s ratio to the best rival: {interval(ratios)}")


if __name__ == "__main__":
    args = options(__doc__, list(SETS))
    path = data_folder() / "competitions" / "peers.csv"
    recorded = pd.read_csv(path, index_col="name") if path.exists() else pd.DataFrame()
    for part in args.only[: 1 if args.quick else None]:
        run_part(args, part, recorded)
