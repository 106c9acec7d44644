"""Telling rows and tasks that were reused from those that repeat by chance."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse
from scipy.stats import betabinom

from ..data.hashing import mix
from ..tasks.packed import PackedTasks

_SKETCH_SIZE = 2**16
_DISTINCTIVE_BITS = 30


def rows_are_distinctive(packed: PackedTasks, derived_columns: tuple[int, ...] = ()) -> bool:
    """Whether two independent rows would hardly ever be equal: true of images, not of surveys."""
    entries = slice(0, 2**15)
    hashes = packed.hashes[entries]
    codes = _target_hashes(packed)[entries]
    task = np.repeat(np.arange(len(packed)), packed.sizes)[entries]
    order = np.lexsort((codes, hashes, task))
    same_row = (np.diff(hashes[order]) == 0) & (np.diff(task[order]) == 0)
    # No pool holds one row under two labels, but answers to the same question do differ.
    if np.mean(np.append(same_row & (np.diff(codes[order]) != 0), False)) > 0.01:
        return False
    rows = packed.rows[packed.index[np.unique(hashes, return_index=True)[1][:512]]]
    if issparse(rows):
        rows = rows[:, np.argsort(-rows.getnnz(axis=0))[:2048]].toarray()
    columns = np.delete(rows.reshape(len(rows), -1), list(derived_columns), axis=1)
    return _collision_bits(columns[:, :: max(1, columns.shape[1] // 2048)]) > _DISTINCTIVE_BITS


def _collision_bits(columns: np.ndarray) -> float:
    """Minus the log chance that two rows agree, if the columns were independent."""
    n = len(columns)
    ordered = np.sort(columns.astype(np.float64), axis=0)
    places = np.arange(n)[:, None]
    is_new = np.diff(ordered, axis=0, prepend=np.nan) != 0
    equal_pairs = (places - np.maximum.accumulate(places * is_new, axis=0)).sum(axis=0)
    chance = equal_pairs / max(1, n * (n - 1) / 2)
    is_whole = (ordered == np.round(ordered)).all(axis=0)
    chance = np.maximum(chance, is_whole / (ordered[-1] - ordered[0] + 1))
    chance = np.maximum(chance, _chance_on_grid(ordered))
    return float(-np.log2(np.maximum(chance, 1e-300)).sum())


def _chance_on_grid(ordered: np.ndarray) -> np.ndarray:
    """One over its number of levels for a column of rescaled integers, and 0 for any other."""
    gaps = np.diff(ordered, axis=0)
    steps = gaps / np.where(gaps > 0, gaps, np.inf).min(axis=0, initial=np.inf)
    is_grid = (np.abs(steps - np.round(steps)) < 1e-3).all(axis=0)
    return (is_grid & ((gaps > 0).sum(axis=0) >= 3)) / (steps.sum(axis=0) + 1)


class RowSketch:
    """Which owner held which row, for a bounded sample of rows: those of small hash."""

    def __init__(self) -> None:
        self.limit = np.iinfo(np.uint64).max
        self.hashes, self.owners = np.empty(0, np.uint64), np.empty(0, np.int64)

    def add(self, hashes: np.ndarray, owners: np.ndarray) -> None:
        kept = hashes <= self.limit
        self.hashes = np.concatenate([self.hashes, hashes[kept]])
        self.owners = np.concatenate([self.owners, owners[kept]])
        if len(self.hashes) > 2 * _SKETCH_SIZE:
            self.hashes, self.owners = _distinct_pairs(self.hashes, self.owners)
            if len(self.hashes) > _SKETCH_SIZE:
                self.limit = int(self.hashes[_SKETCH_SIZE])
                self.hashes, self.owners = self.hashes[:_SKETCH_SIZE], self.owners[:_SKETCH_SIZE]

    def shared_share(self, group_of_owner: np.ndarray, in_bound: np.ndarray) -> float:
        """The share of the bound groups' rows that another group has too. Owner -1 is no group."""
        hashes, groups = _distinct_pairs(self.hashes, np.append(group_of_owner, -1)[self.owners])
        _, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        own = places[np.append(in_bound, False)[groups]]
        return repeated_share(own, counts[own] > 1)


def repeated_share(rows: np.ndarray, is_repeated: np.ndarray) -> float:
    """The share of rows that repeat. Unless that is large, each distinct row counts once.

    A few rows that recur everywhere, as imputed ones do, are no sign of reuse.
    """
    if len(rows) == 0:
        return 0.0
    share = float(is_repeated.mean())
    return share if share > 0.25 else len(np.unique(rows[is_repeated])) / len(np.unique(rows))


def _distinct_pairs(hashes: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((owners, hashes))
    hashes, owners = hashes[order], owners[order]
    is_first = np.ones(len(hashes), dtype=bool)
    is_first[1:] = (hashes[1:] != hashes[:-1]) | (owners[1:] != owners[:-1])
    return hashes[is_first], owners[is_first]


def chance_of_matches(seen: np.ndarray, new: np.ndarray) -> float:
    """How likely this many new fingerprints are among the seen, given how often those repeat."""
    counts = np.unique(seen, return_counts=True)[1]
    n_repeated = counts[counts > 1].sum()
    # That rate is itself uncertain, and repeats come in pairs, so each is half an observation.
    shape = n_repeated / 2 + 0.125, (len(seen) - n_repeated) / 2 + 0.375
    return float(betabinom.sf(np.isin(new, seen).sum() - 1, len(new), *shape))


class RepeatsWithin(NamedTuple):
    """One entry for each task."""

    known_queries: np.ndarray  # Queries that, with their target, are also in the support.
    is_fanned_out: np.ndarray  # Every row comes twice, or three times..., as after a bad join.
    n_distinct: np.ndarray  # Rows, by their features alone.


def repeats_within(packed: PackedTasks) -> RepeatsWithin:
    task = np.repeat(np.arange(len(packed)), packed.sizes)
    rows = packed.hashes + mix(task)
    _, first, kind, counts = np.unique(
        mix(rows) + _target_hashes(packed),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    is_query = np.arange(len(task)) >= (packed.starts + packed.n_support)[task]
    # A task's support comes first, so a row that is in it occurs there first.
    is_known = is_query & ~is_query[first][kind]
    n_kinds = np.bincount(task[first], minlength=len(packed))
    distinct = first[np.unique(rows[first], return_index=True)[1]]
    return RepeatsWithin(
        np.bincount(task[is_known], minlength=len(packed)),
        (np.gcd.reduceat(counts[kind], packed.starts) > 1) & (n_kinds >= 4),
        np.bincount(task[distinct], minlength=len(packed)),
    )


def targets_are_distinctive(packed: PackedTasks) -> bool:
    """Whether a task's different rows hardly ever have the same target, as with measurements."""
    if packed.numbers is None:
        return False
    task = np.repeat(np.arange(len(packed)), packed.sizes)
    targets = _target_hashes(packed) + mix(task)
    distinct = np.unique(mix(targets) + packed.hashes, return_index=True)[1]
    # With few rows to a task, even ratings seldom tie within one. Across tasks they do.
    has_many_values = len(np.unique(packed.numbers)) > 0.5 * len(distinct)
    return has_many_values and len(np.unique(targets)) > 0.99 * len(distinct)


def _target_hashes(packed: PackedTasks) -> np.ndarray:
    if packed.numbers is None:
        return mix(packed.codes)
    return mix((packed.numbers + 0.0).view(np.uint64))
