"""Draw the pictures of sets and of the monitor: python examples/guide_pictures.py docs/images"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from skmeta import GroupedClassifier, Monitor, plot
from skmeta.datasets import make_orders


def pictures(n_customers):
    model = GroupedClassifier("customer", order="date", random_state=0)
    model.fit(*make_orders(n_customers, random_state=0))
    tasks = model.make_tasks(*make_orders(n_customers, random_state=1))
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the PNG files go")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, display in pictures(500):
        display.figure_.savefig(folder / f"{name}.png", dpi=100, bbox_inches="tight")
