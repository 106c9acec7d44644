"""Judging whether a label names the same class in different tasks.

`labels_look_shared` asks this to choose a model. `ClassNames` asks it to check that classes called
unseen really are. Separate pools often number their classes from 0, so an equal number is only a
suspicion. It is borne out if the classes that share a number also look alike.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from scipy import sparse

from ..data.fingerprints import hash_name, mix
from ..data.labels import label_key
from .packed import PackedTasks
from .task import PoolPart

_SAMPLED_ROWS = 64


def labels_look_shared(packed: PackedTasks) -> bool:
    """Return whether these tasks seem to share one set of classes, which one head can serve."""
    labels_by_task = [labels.tolist() for labels in packed.labels]
    distinct = set().union(*labels_by_task)
    n_mentions = sum(map(len, labels_by_task))
    has_mixed_types = len({isinstance(label, str) for label in distinct}) > 1
    if has_mixed_types or n_mentions < 2 * len(distinct):
        return False
    # Only a shared head can predict a class that the support lacks.
    is_missing_from_support = packed.codes >= np.repeat(packed.n_classes, packed.sizes)
    if is_missing_from_support.mean() > 0.005:
        return True
    # If each task has a few of many classes, its support tells which; the others only distract.
    if n_mentions < 0.8 * len(distinct) * len(packed):
        return False
    return _classes_agree(packed, labels_by_task)


def _classes_agree(packed: PackedTasks, labels_by_task: list[list]) -> bool:
    """Return whether a class differs from the rest of its task in the same way across tasks."""
    # For each label, one vector from each task that has it:
    directions = defaultdict(list)
    shares = defaultdict(list)
    spreads = defaultdict(list)
    for task, labels in enumerate(labels_by_task):
        rows, codes = _sample_rows(packed, task)
        for code in np.unique(codes):
            offset = rows[codes == code].mean(axis=0) - rows.mean(axis=0)
            directions[labels[code]].append(offset / (np.linalg.norm(offset) or 1))
            shares[labels[code]].append([np.mean(codes == code) - 1 / len(labels)])
        for code, excess in _excess_spreads(rows, codes).items():
            spreads[labels[code]].append([excess])
    if _agreement(spreads.values()) > 6:  # With one number for each class, chance reaches further.
        return True
    return _agreement(directions.values()) > 3 or _agreement(shares.values()) > 3


def _sample_rows(packed: PackedTasks, task: int) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spaced rows of a task, dense and with few columns, and their codes."""
    size = packed.sizes[task]
    entries = packed.starts[task] + np.linspace(0, size - 1, min(_SAMPLED_ROWS, size)).astype(int)
    rows = packed.rows[packed.index[entries]]
    rows = rows[:, :4096].toarray() if sparse.issparse(rows) else rows.reshape(len(rows), -1)
    column_step = max(1, rows.shape[1] // 1024)
    return rows[:, ::column_step].astype(np.float64), packed.codes[entries]


def _excess_spreads(rows: np.ndarray, codes: np.ndarray) -> dict[int, float]:
    """Return how much wider each class is than a typical one: it may surround the others."""
    present, counts = np.unique(codes, return_counts=True)
    usable = present[counts > 1]
    logs = [np.log(rows[codes == code].var(axis=0, ddof=1).sum() + 1e-300) for code in usable]
    return {code: np.tanh(value - np.mean(logs)) for code, value in zip(usable, logs, strict=True)}


def _agreement(vectors_by_class: Iterable[list]) -> float:
    """Return a z-score of the inner products within classes, near 0 if labels are arbitrary."""
    total = variance = 0.0
    for vectors in map(np.array, vectors_by_class):
        products = np.triu(vectors @ vectors.T, 1)
        total += products.sum()
        variance += (products**2).sum()
    return total / np.sqrt(variance) if variance > 1e-12 else 0.0


_SEVERAL_GROUPS = -1
_SKETCH_WIDTH = 32
_SKETCHED_CHUNKS = 8
_SKETCHED_ROWS = 2048
_SKETCHED_VALUES = 2**21


@dataclass(frozen=True)
class ClassReuse:
    """The labels of certified classes that were found elsewhere too."""

    labels: list[Any]
    is_borne_out: bool  # They seem to name the same classes there, and not only share a number.


class ClassNames:
    """ClassNames notes which groups have which classes, and roughly where each class lies.

    Only text and a pool's labels name a class. A task's own 0, 1, 2 name none.
    """

    def __init__(self) -> None:
        self._group_of_label: dict[Any, int] = {}
        self._classes_by_block: dict[int, set[tuple[Any, str]]] = {}
        # For each label and pool: the sum of its rows' sketches, with their count appended.
        self._sketch_sums: dict[tuple[Any, str], np.ndarray] = {}
        self._n_sketched_chunks = 0

    def add(self, labels: np.ndarray, group: int, origin: PoolPart | None, is_block: bool) -> None:
        """Note the labels of one task of this group."""
        if origin is None and labels.dtype.kind not in "UO":
            return
        names = labels.tolist()
        for name in names:
            if self._group_of_label.setdefault(name, group) != group:
                self._group_of_label[name] = _SEVERAL_GROUPS
        if is_block and origin is not None and origin.novel == "classes":
            self._classes_by_block.setdefault(group, set()).update(
                (name, origin.pool) for name in names
            )

    def sketch(self, packed: PackedTasks, origins: list[PoolPart | None]) -> None:
        """Note roughly where the classes of a chunk's episodes lie, from some of their rows."""
        if self._n_sketched_chunks == _SKETCHED_CHUNKS or not any(origins):
            return
        self._n_sketched_chunks += 1
        width = int(np.prod(packed.rows.shape[1:]))
        n_rows = _SKETCHED_ROWS
        if not sparse.issparse(packed.rows):
            n_rows = max(64, min(_SKETCHED_VALUES // width, n_rows))
        entries = np.sort(np.unique(packed.index, return_index=True)[1])[:n_rows]
        sketches = _sketch_rows(packed.rows[packed.index[entries]].reshape(len(entries), width))
        tasks = packed.task_of_entry()[entries]
        for task, code, sketch in zip(tasks, packed.codes[entries], sketches, strict=True):
            origin = origins[task]
            if origin is not None:
                key = packed.labels[task][code], origin.pool
                self._sketch_sums[key] = self._sketch_sums.get(key, 0) + np.append(sketch, 1)

    def fingerprints(self) -> np.ndarray:
        """Return a hash of each label that was noted."""
        return _label_fingerprints(self._group_of_label)

    def means(self) -> np.ndarray:
        """Return each class's mean sketch, in the order of `fingerprints`; NaN if it has none."""
        return _mean_sketches(self._sketch_sums, self._group_of_label)

    def reuse_within(self, groups: np.ndarray) -> ClassReuse:
        """Return the classes of these groups' blocks that another group has too."""
        # A label is reused if several groups have it, or if it was noted in several spellings.
        repeated = [
            label for label, group in self._group_of_label.items() if group == _SEVERAL_GROUPS
        ]
        mentions = _label_fingerprints([*self._group_of_label, *repeated])
        distinct, counts = np.unique(mentions, return_counts=True)
        classes = self._classes_of(groups)
        is_reused = np.isin(
            _label_fingerprints(label for label, _ in classes), distinct[counts > 1]
        )
        # Each label is taken from one pool, and compared with the same label in all the others.
        pool_of_label = dict(compress(classes, is_reused))
        in_other_pools = {
            (label, pool): sums
            for (label, pool), sums in self._sketch_sums.items()
            if pool_of_label.get(label) != pool
        }
        other_means = _mean_sketches(in_other_pools, pool_of_label)
        return self._judge(list(pool_of_label.items()), other_means)

    def reuse_of(self, groups: np.ndarray, names: np.ndarray, means: np.ndarray) -> ClassReuse:
        """Return the classes of these groups' blocks that a fit saw.

        ``names`` and ``means`` are the `fingerprints` and `means` of the fit's classes.
        """
        position_of = {name: position for position, name in enumerate(names.tolist())}
        reused = []
        positions = []
        for label, pool in self._classes_of(groups):
            name = hash_name(label_key(label))
            if name in position_of:
                reused.append((label, pool))
                positions.append(position_of[name])
        return self._judge(reused, means[positions])

    def _classes_of(self, groups: np.ndarray) -> list[tuple[Any, str]]:
        """Return the label and pool of each class in these groups' blocks."""
        classes: set[tuple[Any, str]] = set()
        for group in groups.tolist():
            classes.update(self._classes_by_block.get(group, ()))
        return sorted(classes, key=str)

    def _judge(self, reused: list[tuple[Any, str]], other_means: np.ndarray) -> ClassReuse:
        """Take equal text as proof of one class, but equal numbers only if the means agree."""
        labels = [label for label, _ in reused]
        sums = {key: self._sketch_sums[key] for key in reused if key in self._sketch_sums}
        are_numbers = all(str(label_key(label)).isdigit() for label in labels)
        is_borne_out = not are_numbers or _are_alike(_mean_sketches(sums, labels), other_means)
        return ClassReuse(list(dict.fromkeys(labels)), bool(labels) and is_borne_out)


def _label_fingerprints(labels: Iterable[Any]) -> np.ndarray:
    return np.array([hash_name(label_key(label)) for label in labels], np.uint64)


def _sketch_rows(rows: Any) -> np.ndarray:
    """Shorten rows by adding each column, with a random sign, to one of a few."""
    columns = np.arange(rows.shape[1])
    signs = np.where(mix(columns) % np.uint64(2) == 0, 1.0, -1.0)
    shape = len(columns), _SKETCH_WIDTH
    folded = rows @ sparse.csr_matrix((signs, (columns, columns % _SKETCH_WIDTH)), shape=shape)
    return folded.toarray() if sparse.issparse(folded) else folded


def _mean_sketches(sums: dict[tuple[Any, str], np.ndarray], labels: Iterable[Any]) -> np.ndarray:
    """Return each label's mean sketch over all pools, or NaN: shape (labels, sketch width)."""
    totals: dict[Any, Any] = {}
    for (name, _), values in sums.items():
        totals[name] = totals.get(name, 0) + values
    missing = np.full(_SKETCH_WIDTH + 1, np.nan)
    by_label = np.reshape([totals.get(name, missing) for name in labels], (-1, len(missing)))
    return (by_label[:, :-1] / by_label[:, -1:]).astype(np.float32)


def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two sets of class means, paired row by row, are correlated.

    If they are too few to tell, this is False: the certificate's sentence then states the doubt,
    and no warning is given.
    """
    has_both = ~np.isnan(first + second).any(1)
    if has_both.sum() < 2:
        return False
    first, second = (means[has_both].astype(np.float64) for means in (first, second))
    varies = (np.ptp(first, axis=0) > 0) & (np.ptp(second, axis=0) > 0)
    first = (first - first.mean(0))[:, varies] / first.std(0)[varies]
    second = (second - second.mean(0))[:, varies] / second.std(0)[varies]
    freedom = (len(first) - 1) * varies.sum()
    if freedom < 4:
        return False
    return bool((first * second).mean() > min(0.9, 3 / np.sqrt(freedom)))
