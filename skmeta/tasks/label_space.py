"""Whether labels mean the same in every task, judged from the prior's tasks."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from scipy.sparse import issparse

from .packed import PackedTasks

_SAMPLED_ROWS = 64


def labels_look_shared(packed: PackedTasks) -> bool:
    names = [labels.tolist() for labels in packed.labels]
    distinct = {name for labels in names for name in labels}
    mentions = sum(map(len, names))
    if len({isinstance(name, str) for name in distinct}) > 1 or mentions < 2 * len(distinct):
        return False
    # Only a shared head can predict a class that the support lacks.
    if np.mean(packed.codes >= np.repeat(packed.n_classes, packed.sizes)) > 0.005:
        return True
    # If each task has a few of many classes, its support tells which; the others only distract.
    if mentions < 0.8 * len(distinct) * len(packed):
        return False
    return _classes_agree(packed, names)


def _classes_agree(packed: PackedTasks, names: list[list]) -> bool:
    """Whether a class differs from the rest of its task in the same way across tasks."""
    directions = defaultdict(list)
    shares = defaultdict(list)
    spreads = defaultdict(list)
    for task, labels in enumerate(names):
        entries = packed.starts[task] + np.linspace(
            0, packed.sizes[task] - 1, min(_SAMPLED_ROWS, packed.sizes[task])
        ).astype(int)
        rows, codes = packed.rows[packed.index[entries]], packed.codes[entries]
        rows = rows[:, :4096].toarray() if issparse(rows) else rows.reshape(len(rows), -1)
        rows = rows[:, :: max(1, rows.shape[1] // 1024)].astype(np.float64)
        for code in np.unique(codes):
            offset = rows[codes == code].mean(axis=0) - rows.mean(axis=0)
            directions[labels[code]].append(offset / (np.linalg.norm(offset) or 1))
            shares[labels[code]].append([np.mean(codes == code) - 1 / len(labels)])
        for code, excess in _excess_spreads(rows, codes).items():
            spreads[labels[code]].append([excess])
    if _agreement(spreads.values()) > 6:  # With one number for each class, chance reaches further.
        return True
    return any(_agreement(vectors.values()) > 3 for vectors in (directions, shares))


def _excess_spreads(rows: np.ndarray, codes: np.ndarray) -> dict[int, float]:
    """How much wider each class is than a task's typical one: it may lie around the others."""
    present, counts = np.unique(codes, return_counts=True)
    usable = present[counts > 1]
    logs = [np.log(rows[codes == code].var(axis=0, ddof=1).sum() + 1e-300) for code in usable]
    return {code: np.tanh(value - np.mean(logs)) for code, value in zip(usable, logs, strict=True)}


def _agreement(vectors_by_class: Iterable[list]) -> float:
    """A z-score of the inner products within classes, whose mean is 0 if labels are arbitrary."""
    total = variance = 0.0
    for vectors in map(np.array, vectors_by_class):
        products = np.triu(vectors @ vectors.T, 1)
        total, variance = total + products.sum(), variance + (products**2).sum()
    return total / np.sqrt(variance) if variance > 1e-12 else 0.0
