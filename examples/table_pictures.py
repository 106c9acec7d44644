"""Draw the pictures of the grouped estimators: python examples/table_pictures.py docs/images"""

import argparse
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from skmeta import GroupedClassifier, GroupedRegressor, Monitor, plot
from skmeta.datasets import make_orders, make_sales


def of_sales():
    sales, units = make_sales(random_state=0)
    is_past = sales["month"] < "2024-10-01"
    model = GroupedRegressor("shop", order="month", horizon=3, random_state=0)
    model.fit(sales[is_past], units[is_past])
    yield "forecast", plot.plot_id(model, "shop 1", sales[~is_past])
    yield "backtest", plot.plot_backtest(model)


def of_orders():
    model = GroupedClassifier("customer", order="date", random_state=0)
    model.fit(*make_orders(600, random_state=0))
    yield "support", plot.plot_error_vs_support(model, *make_orders(4000, random_state=1))
    new, outcomes = make_orders(500, random_state=1)
    tasks = model.make_tasks(new, outcomes)
    yield "coverage", plot.plot_coverage(model, tasks)

    # For the last two fifths of the customers, a quarter of the outcomes are turned round.
    rng = np.random.default_rng(0)
    change = 3 * len(tasks) // 5
    changed = [
        replace(task, y_query=task.y_query ^ (rng.random(len(task.y_query)) < 0.25))
        for task in tasks[change:]
    ]
    display = plot.plot_monitor(Monitor(model).update(tasks[:change] + changed))
    display.ax_.axvspan(change, len(tasks), color="0.93", zorder=0)
    display.ax_.text(change, 0.02, " Changed", color="0.3")
    yield "monitor", display

    is_later = (new.groupby("customer").cumcount() >= 10).to_numpy()
    model.update(new[~is_later], outcomes[~is_later])
    yield "calibration", plot.plot_calibration(model, new[is_later], outcomes[is_later])
    yield "worst_ids", plot.plot_worst_ids(model, new[is_later], outcomes[is_later], n_ids=10)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the PNG files go")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, display in chain(of_sales(), of_orders()):
        display.figure_.savefig(folder / f"{name}.png", dpi=100, bbox_inches="tight")
