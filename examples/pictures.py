"""Draw the pictures of task estimators: python examples/pictures.py docs/images"""

import argparse
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV

from skmeta import MetaAdaptClassifier, PACBUSMetaClassifier, TaskKFold, plot
from skmeta.datasets import make_circle_tasks
from skmeta.metrics import certificate_scorer, task_scorer


def circles(n_tasks, **options):
    names = np.array(["inside", "outside"])
    return [
        replace(task, y_support=names[task.y_support], y_query=names[task.y_query])
        for task in make_circle_tasks(n_tasks, **options)
    ]


def fit_models(quick):
    n_tasks, epochs = (40, 1) if quick else (1000, 20)
    tasks = circles(n_tasks, n_queries=50, random_state=0)
    estimator = PACBUSMetaClassifier(kl_weight=0.2, max_epochs=epochs, random_state=0)
    search = GridSearchCV(
        PACBUSMetaClassifier(max_epochs=1 if quick else 6, random_state=0),
        {"kl_weight": [0.1, np.inf], "inner_steps": [1] if quick else [1, 3, 10]},
        scoring={"accuracy": task_scorer(accuracy_score), "certificate": certificate_scorer()},
        refit="certificate",
        cv=TaskKFold(2),
    )
    meta_adapt = MetaAdaptClassifier(max_epochs=epochs, random_state=0)
    return estimator.fit(tasks), search.fit(tasks), meta_adapt.fit(tasks[:200])


def pictures(estimator, search, meta_adapt, quick):
    new_tasks = circles(20 if quick else 500, random_state=1)
    yield "certificate", plot.plot_certificate(estimator, new_tasks)
    yield "delta", plot.plot_certificate_vs_delta(estimator)
    yield "projection", plot.plot_certificate_vs_tasks(estimator)
    yield "search", plot.plot_search(search)
    yield "training", plot.plot_training(estimator)
    spread = plot.plot_task_errors(estimator, new_tasks)
    yield "task_errors", spread

    # A typical task, not a flattering one: the median error among those with an even support.
    ranked = [new_tasks[i] for i in np.argsort(spread.data_["errors"], kind="stable")]
    even = [task for task in ranked if 4 <= np.sum(task.y_support == "inside") <= 6]
    typical = even[len(even) // 2]
    yield "adapting", plot.plot_adaptation(estimator, typical)

    (task,) = circles(1, n_support=100, random_state=2)
    yield "kl_traces", plot.plot_kl_traces(meta_adapt.adapt(task.X_support, task.y_support))
    halves = np.where(task.X_support[:, 0] > task.X_support[:, 1], "inside", "outside")
    yield "trust", plot.plot_trust(meta_adapt.adapt(task.X_support, halves))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the PNG files go")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, display in pictures(*fit_models(arguments.quick), arguments.quick):
        path = arguments.folder / f"{name}.png"
        display.figure_.savefig(path, dpi=100, bbox_inches="tight")
        plt.close(display.figure_)
        print(path)


if __name__ == "__main__":
    main()
