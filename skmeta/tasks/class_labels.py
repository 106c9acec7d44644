"""Doc.

Separate pools often number their classes from 0, so an equal number is only a suspicion. It is
borne out if the classes that share a number also look alike.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import issparse

from ..data.fingerprints import hash_name, mix
from ..data.labels import label_key
from .packed import PackedTasks
from .task import PoolPart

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


_SEVERAL = -1
_SKETCH_WIDTH = 32
_SKETCHED_CHUNKS = 8
_SKETCHED_ROWS = 2048
_SKETCHED_VALUES = 2**21


@dataclass(frozen=True)
class Reuse:
    labels: list[Any]  # Of certified classes, and found elsewhere too.
    is_borne_out: bool


class ClassNames:
    """Notes the labels that name a class: a pool's, and text. A task's own 0, 1, 2 name none."""

    def __init__(self) -> None:
        self._owners: dict[Any, int] = {}
        self._of_blocks: dict[int, set[tuple[Any, str]]] = {}  # Labels, each with its pool.
        self._sums: dict[tuple[Any, str], np.ndarray] = {}  # Of sketched rows, then their count.
        self._n_sketched = 0

    def add(self, labels: np.ndarray, group: int, origin: PoolPart | None, is_block: bool) -> None:
        if origin is None and labels.dtype.kind not in "UO":
            return
        names = labels.tolist()
        for name in names:
            if self._owners.setdefault(name, group) != group:
                self._owners[name] = _SEVERAL
        if is_block and origin is not None and origin.novel == "classes":
            self._of_blocks.setdefault(group, set()).update((name, origin.pool) for name in names)

    def sketch(self, packed: PackedTasks, origins: list[PoolPart | None]) -> None:
        """Note roughly where the classes of a chunk's episodes lie."""
        if self._n_sketched == _SKETCHED_CHUNKS or not any(origins):
            return
        self._n_sketched += 1
        width = int(np.prod(packed.rows.shape[1:]))
        entries = np.sort(np.unique(packed.index, return_index=True)[1])
        most = _SKETCHED_ROWS if sparse.issparse(packed.rows) else _SKETCHED_VALUES // width
        entries = entries[: max(64, min(most, _SKETCHED_ROWS))]
        sketches = _folded(packed.rows[packed.index[entries]].reshape(len(entries), width))
        tasks = np.searchsorted(packed.starts, entries, side="right") - 1
        for task, code, sketch in zip(tasks, packed.codes[entries], sketches, strict=True):
            if origin := origins[task]:
                key = packed.labels[task][code], origin.pool
                self._sums[key] = self._sums.get(key, 0) + np.append(sketch, 1)

    def fingerprints(self) -> np.ndarray:
        return _fingerprints(self._owners)

    def means(self) -> np.ndarray:
        """A sketch of each class's mean, in the order of `fingerprints`; NaN if there is none."""
        return _means(self._sums, self._owners)

    def reuse_within(self, groups: np.ndarray) -> Reuse:
        """The classes of these groups' blocks that another group has."""
        own = self._classes_of(groups)
        copies = [name for name, owner in self._owners.items() if owner == _SEVERAL]
        keys, counts = np.unique(_fingerprints([*self._owners, *copies]), return_counts=True)
        is_shared = np.isin(_fingerprints(name for name, _ in own), keys[counts > 1])
        shared = [key for key, found in zip(own, is_shared, strict=True) if found]
        # Each label is taken from one pool, and compared with the same label in all the others.
        pools = dict(shared)
        others = {key: sums for key, sums in self._sums.items() if pools.get(key[0]) != key[1]}
        return self._judged(list(pools.items()), _means(others, pools))

    def reuse_of(self, groups: np.ndarray, names: np.ndarray, means: np.ndarray) -> Reuse:
        """The same for the `fingerprints` and `means` of the classes that a fit saw."""
        own = self._classes_of(groups)
        places = {name: place for place, name in enumerate(names.tolist())}
        found = [places.get(name) for name in _fingerprints(name for name, _ in own).tolist()]
        shared = [key for key, place in zip(own, found, strict=True) if place is not None]
        return self._judged(shared, means[[place for place in found if place is not None]])

    def _classes_of(self, groups: np.ndarray) -> list[tuple[Any, str]]:
        found = {key for group in groups.tolist() for key in self._of_blocks.get(group, ())}
        return sorted(found, key=str)

    def _judged(self, shared: list[tuple[Any, str]], other_means: np.ndarray) -> Reuse:
        labels = [name for name, _ in shared]
        own_means = _means({key: self._sums[key] for key in shared if key in self._sums}, labels)
        are_numbers = all(str(label_key(name)).isdigit() for name in labels)
        is_borne_out = not are_numbers or _are_alike(own_means, other_means)
        return Reuse(list(dict.fromkeys(labels)), bool(labels) and is_borne_out)


def _fingerprints(labels: Iterable[Any]) -> np.ndarray:
    return np.array([hash_name(label_key(label)) for label in labels], np.uint64)


def _folded(rows: Any) -> np.ndarray:
    """Each column is added to one of a few, with a random sign."""
    columns = np.arange(rows.shape[1])
    signs = np.where(mix(columns) % np.uint64(2) == 0, 1.0, -1.0)
    shape = len(columns), _SKETCH_WIDTH
    folded = rows @ sparse.csr_matrix((signs, (columns, columns % _SKETCH_WIDTH)), shape=shape)
    return folded.toarray() if sparse.issparse(folded) else folded


def _means(sums: dict[tuple[Any, str], np.ndarray], labels: Iterable[Any]) -> np.ndarray:
    totals: dict[Any, Any] = {}
    for (name, _), values in sums.items():
        totals[name] = totals.get(name, 0) + values
    missing = np.full(_SKETCH_WIDTH + 1, np.nan)
    found = np.reshape([totals.get(name, missing) for name in labels], (-1, len(missing)))
    return (found[:, :-1] / found[:, -1:]).astype(np.float32)


def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether classes that share a row differ from the rest alike.

    If they are too few to tell, the sentence states the doubt, and nothing is warned of.
    """
    has_both = ~np.isnan(first + second).any(1)
    if has_both.sum() < 2:
        return False
    first, second = (means[has_both].astype(np.float64) for means in (first, second))
    varies = (np.ptp(first, axis=0) > 0) & (np.ptp(second, axis=0) > 0)
    first, second = ((m - m.mean(0))[:, varies] / m.std(0)[varies] for m in (first, second))
    freedom = (len(first) - 1) * varies.sum()
    if freedom < 4:
        return False
    return bool((first * second).mean() > min(0.9, 3 / np.sqrt(freedom)))
