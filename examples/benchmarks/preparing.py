"""The cost of getting rows to the model: task pipelines, cutting a table, and sparse supports."""

import re
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import in_own_process, options
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skmeta import (
    MetaAdaptClassifier,
    PACBUSMetaClassifier,
    Task,
    TaskTransformer,
    tasks_from_groups,
)

RNG = np.random.default_rng(0)
ROWS_PER_TASK = 20
STATUS = Path("/proc/self/status")


def taking_turns(rounds, *calls):
    """Each call's least CPU time, in milliseconds."""
    times = np.empty((rounds, len(calls)))
    for turn, place in np.ndindex(times.shape):
        start = time.process_time()
        calls[place]()
        times[turn, place] = time.process_time() - start
    return 1000 * times.min(0)


def table_of(n_tasks):
    n_rows = n_tasks * ROWS_PER_TASK
    table = pd.DataFrame(RNG.normal(size=(n_rows, 6)), columns=list("abcdef"))
    return table, RNG.integers(2, size=n_rows), np.arange(n_rows) % n_tasks


def pipelines(args):
    numbers, y, ids = table_of(4 if args.quick else 200)
    mixed = numbers.assign(
        town=RNG.choice(list("uvwxyz"), len(y)), shop=RNG.choice(["p", "q"], len(y))
    )
    texts = [" ".join(f"w{word}" for word in RNG.integers(500, size=10)) for _ in y]
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), list(numbers)),
        (OneHotEncoder(), ["town", "shop"]),
    )
    for name, transformer, X, is_cut_by_hand in [
        ("ColumnTransformer", columns, mixed, False),
        ("ColumnTransformer, frames cut by hand", columns, mixed, True),
        ("TfidfVectorizer", TfidfVectorizer(), texts, False),
        ("StandardScaler", StandardScaler(), numbers, False),
        ("PCA", PCA(3), numbers, False),
    ]:
        tasks = tasks_from_groups(X, y, ids, support_size=10, random_state=0)
        if is_cut_by_hand:
            tasks = [
                Task(t.X_support, t.y_support, t.X_query, t.y_query, group=t.group) for t in tasks
            ]
        step = TaskTransformer(transformer).fit(tasks)
        calls = (lambda: step.transform(tasks)), (lambda: step.transformer_.transform(X))  # noqa: B023
        ours, plain = taking_turns(args.seeds, *calls)
        print(
            f"{name}: tasks {ours:.1f} ms, rows at once {plain:.1f} ms, {ours / plain:.1f} times; "
            f"largest difference {largest_difference(step, tasks):.6f}"
        )


def largest_difference(step, tasks):
    """Between the last task's queries as transformed with all tasks, and alone."""
    together = step.transform(tasks)[-1].X_query
    return abs(together - step.transformer_.transform(tasks[-1].X_query)).max()


def cutting(args):
    table, y, ids = table_of(4 if args.quick else 50_000)
    array = table.to_numpy()
    frame, plain = taking_turns(
        args.seeds,
        lambda: tasks_from_groups(table, y, ids, support_size=10),
        lambda: tasks_from_groups(array, y, ids, support_size=10),
    )
    print(
        f"tasks_from_groups: frame {frame:.0f} ms, array {plain:.0f} ms, {frame / plain:.1f} times"
    )


def sparse_rows(n_rows, width):
    columns = RNG.integers(width, size=(n_rows, 30)).ravel()
    cells = RNG.random(len(columns)), (np.repeat(np.arange(n_rows), 30), columns)
    return sparse.csr_matrix(cells, shape=(n_rows, width)), np.arange(n_rows) % 5


def megabytes(field):
    """One of Linux's figures for the memory of this process."""
    return int(re.search(rf"{field}:\s*(\d+)", STATUS.read_text())[1]) / 2**10


def growth_of_adapt(estimator, X, y):
    """How far adapting raises the peak memory, in MB, and its CPU seconds."""
    STATUS.with_name("clear_refs").write_text("5")  # Forgets the peak so far.
    before, start = megabytes("VmRSS"), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        estimator.adapt(X, y)
    return megabytes("VmHWM") - before, time.process_time() - start


def adapting(args):
    n_rows, width = (20, 200) if args.quick else (2000, 50_000)
    tasks = [Task(*sparse_rows(10, width), *sparse_rows(10, width)) for _ in range(8)]
    for kind in (PACBUSMetaClassifier, MetaAdaptClassifier):
        estimator = kind(max_epochs=1, label_space="per_task", random_state=0).fit(tasks)
        X, y = sparse_rows(n_rows, width)
        if args.quick or not STATUS.exists():
            print(
                f"{kind.__name__}.adapt: accuracy {estimator.adapt(X[:10], y[:10]).score(X, y):.2f}"
            )
            continue
        growth, seconds = in_own_process(growth_of_adapt, estimator, X, y)
        print(f"{kind.__name__}.adapt: {growth:.0f} MB more, {seconds:.1f} s")


if __name__ == "__main__":
    parts = {"pipelines": pipelines, "cutting": cutting, "adapting": adapting}
    args = options(__doc__, list(parts))
    for part in args.only:
        parts[part](args)
