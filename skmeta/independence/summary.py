"""Doc."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_matrix, issparse
from scipy.sparse.csgraph import connected_components

from ..data.fingerprints import id_fingerprint, mix
from ..tasks.class_labels import ClassNames, Reuse
from ..tasks.packed import PackedTasks
from ..tasks.splitting import GroupNumbers
from ..tasks.task import PoolPart, Task, is_pair, origin_of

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


_NOTABLE_SHARE = 0.01
_FEWEST_TASKS = 5  # To speak of a pattern.
_NOVELTIES = (None, "episodes", "rows", "classes")


@dataclass(frozen=True, eq=False)
class Census:
    # One per task:
    groups: np.ndarray
    n_support: np.ndarray
    n_query: np.ndarray
    n_classes: np.ndarray
    n_labels: np.ndarray
    fingerprints: np.ndarray
    support_hashes: np.ndarray  # Of the features alone.
    novelties: np.ndarray
    is_pair: np.ndarray
    is_shuffled: np.ndarray
    repeats: RepeatsWithin
    # One per group:
    certifiable: np.ndarray
    # For all:
    group_ids: list[Hashable]  # As they were written.
    class_names: ClassNames
    parts: dict[PoolPart, bool]  # And whether it is a block that may enter a bound.
    distinctive: bool
    distinctive_targets: bool
    n_copies: int
    sketch: RowSketch
    merged: np.ndarray  # The final group of each group as it was first numbered.

    @property
    def sizes(self) -> np.ndarray:
        return self.n_support + self.n_query

    @property
    def group_names(self) -> np.ndarray:
        return np.array([id_fingerprint(name) for name in self.group_ids], np.uint64)

    def tasks_of(self, group_mask: np.ndarray) -> np.ndarray:
        return np.flatnonzero(group_mask[self.groups])

    def novel(self, tasks: np.ndarray) -> set[str | None]:
        return {_NOVELTIES[code] for code in np.unique(self.novelties[tasks])}

    def doubts(self, tasks: np.ndarray) -> list[str]:
        """Signs that the groups of these tasks are not independent of all others."""
        doubts = []
        if self.n_copies:
            doubts.append(
                f"{self.n_copies} tasks are copies of others, and were put in their groups, so the "
                "certificate is about distinct tasks. Remove the copies. If they are independent "
                "and equal by chance, give every task a group of its own."
            )
        in_bound = np.bincount(self.groups[tasks], minlength=len(self.certifiable)) > 0
        counts = {
            p.n_blocks for p, is_block in self.parts.items() if is_block and p.novel == "rows"
        }
        if self.novel(tasks) == {"rows"} and in_bound.sum() < max(counts, default=0):
            doubts.append(
                f"Only {in_bound.sum()} of {max(counts)} blocks of rows are certified. They were "
                "dealt until a class ran out, and the proof covers the whole run. Pass all the "
                "tasks of one call of sample_tasks, and set the prior's share with its holdout."
            )
        if self.distinctive and "episodes" not in self.novel(tasks):
            share = self.sketch.shared_share(self.merged, in_bound)
            if share > _NOTABLE_SHARE:
                doubts.append(
                    f"{share:.0%} of the certified rows also occur in another group. If the tasks "
                    "were cut from one pool, the certificate is about this pool only, not about "
                    "new rows or classes. Cut them with skmeta.sample_tasks, or set Task.group."
                )
        return doubts + self._doubts_of_repeats(tasks) + self._doubts_of_splits(tasks)

    def reused_classes(self, tasks: np.ndarray, seen: Any) -> Reuse:
        """Classes that these tasks call unseen, though other groups or a fit have their labels."""
        groups = np.flatnonzero(np.isin(self.merged, self.groups[tasks]))
        found = [self.class_names.reuse_within(groups)]
        if seen is not None and seen.class_names is not None and seen.class_means is not None:
            found.append(self.class_names.reuse_of(groups, seen.class_names, seen.class_means))
        return max(found, key=lambda reuse: (reuse.is_borne_out, len(reuse.labels)))

    def doubts_of_classes(self, tasks: np.ndarray, seen: Any) -> list[str]:
        reuse = self.reused_classes(tasks, seen)
        if not reuse.is_borne_out:
            return []
        return [
            f"{len(reuse.labels)} of the certified classes, such as {reuse.labels[:3]}, also occur "
            "in other tasks or in those of fit, so the certificate says nothing of unseen classes. "
            "Split the pool by class, not by row. If other classes only share these labels, give "
            "each class a label of its own."
        ]

    def doubts_of_levels(self, tasks: np.ndarray) -> tuple[str, ...]:
        """Signs that a share of bad tasks is not that of tasks like the user's."""
        blocks = [part for part, is_block in self.parts.items() if is_block]
        if "rows" not in self.novel(tasks) or all(part.queries_left_out == 0 for part in blocks):
            return ()
        return (
            "Blocks of rows are scored on one query of each class. With the n_queries that you "
            "asked for, many more tasks may be above the level. Use the expected error, which "
            "does not depend on their number.",
        )

    def have_one_support(self, tasks: np.ndarray) -> bool:
        """Whether the very same rows are labelled in all these tasks, as in a questionnaire."""
        is_one = len(np.unique(self.support_hashes[tasks])) == 1 and self.n_support[tasks[0]] > 0
        return bool(is_one and len(tasks) >= _FEWEST_TASKS and self._rows_differ(tasks))

    def _rows_differ(self, tasks: np.ndarray) -> bool:
        return bool(np.median(self.repeats.n_distinct[tasks]) >= 4)

    def _doubts_of_repeats(self, tasks: np.ndarray) -> list[str]:
        share = np.mean(self.repeats.known_queries[tasks] / np.maximum(self.n_query[tasks], 1))
        is_fanned_out = (
            len(tasks) >= _FEWEST_TASKS and self.repeats.is_fanned_out[tasks].mean() > 0.5
        )
        is_unlikely = self.distinctive or self.distinctive_targets or is_fanned_out
        if share <= 2 * _NOTABLE_SHARE or not is_unlikely:
            return []
        return [
            f"{share:.0%} of the scored rows are copies of a labelled row of their own task, so "
            "the certificate is too low for rows that are new. Drop duplicate rows; oversampling "
            "or a join may have made them."
        ]

    def _doubts_of_splits(self, tasks: np.ndarray) -> list[str]:
        pairs = tasks[self.is_pair[tasks] & (self.n_query[tasks] > 0)]
        if len(pairs) < _FEWEST_TASKS or not self._rows_differ(pairs):
            return []
        counts = np.unique(self.support_hashes[pairs], return_counts=True)[1]
        if (counts * (counts - 1)).sum() <= 0.15 * len(pairs) * (len(pairs) - 1):
            return []
        return [
            f"{counts.max()} of {len(pairs)} (X, y) pairs have the same features, and were split "
            "alike, so the certificate is about that choice of labelled rows only. Cut them with "
            "skmeta.tasks_from_groups(..., support_size=...), which splits each at random."
        ]


class CensusTaker:
    """Watches chunks of tasks go by. Its memory grows with the tasks, not with their rows."""

    def __init__(self, derived_columns: tuple[int, ...] = ()) -> None:
        self._derived_columns = derived_columns
        self._numbers, self._sketch = GroupNumbers(), RowSketch()
        self._columns: list[np.ndarray] = []
        self._fingerprints: list[np.ndarray] = []
        self._parts: dict[PoolPart, int] = {}
        self._repeats: list[RepeatsWithin] = []
        self._class_names = ClassNames()
        self._distinctive = self._distinctive_targets = False
        self._count = 0

    def __call__(self, tasks: list[Task], packed: PackedTasks) -> None:
        if self._count == 0:
            self._distinctive = rows_are_distinctive(packed, self._derived_columns)
            self._distinctive_targets = targets_are_distinctive(packed)
        facts = []
        for position, task in enumerate(tasks, start=self._count):
            group, origin = self._numbers.add(task, position), origin_of(task)
            if origin is not None:
                is_block = task.group is not None and origin.novel != "episodes"
                self._parts.setdefault(origin, group if is_block else -1)
            is_named = task.group is not None
            self._class_names.add(packed.labels[position - self._count], group, origin, is_named)
            novelty = _NOVELTIES.index(origin.novel if origin else None)
            facts.append((group, novelty, is_named, is_pair(task), bool(task.certifiable)))
        groups, novelties, named, pairs, certifiable = np.array(facts).T
        self._class_names.sketch(packed, [origin_of(task) for task in tasks])
        self._repeats.append(repeats_within(packed))
        n_labels = np.array([len(labels) for labels in packed.labels])
        sizes = packed.n_support, packed.n_query, packed.n_classes, n_labels
        self._columns.append(np.stack([groups, novelties, named, pairs, packed.shuffled, *sizes]))
        self._fingerprints.append(np.column_stack([packed.fingerprints(), packed.support_hashes]))
        self._sketch.add(packed.hashes, np.repeat(np.where(certifiable, groups, -1), packed.sizes))
        self._count += len(tasks)

    def finish(self) -> Census:
        groups, novelties, named, pairs, shuffled, *sizes = np.concatenate(self._columns, axis=1)
        fingerprints = np.concatenate(self._fingerprints)
        marks = np.array(self._numbers.certifiable)
        # Of discrete tasks, those in named groups are taken at their word. Episodes of one pool
        # can coincide by chance too.
        from_one_pool = (novelties == _NOVELTIES.index("episodes")) & (named == 0)
        suspects = from_one_pool | ((novelties == 0) & (self._distinctive | (named == 0)))
        never_by_chance = self._distinctive and not from_one_pool.any()
        merged = _merge_copies(groups, fingerprints[:, 1], suspects, never_by_chance)
        certifiable = np.bincount(merged, ~marks) == 0
        parts = {
            part: bool(at >= 0 and certifiable[merged[at]]) for part, at in self._parts.items()
        }
        _check_blocks(parts)
        n_support, n_query, n_classes, n_labels = sizes
        return Census(
            groups=merged[groups],
            n_support=n_support,
            n_query=n_query,
            n_classes=n_classes,
            n_labels=n_labels,
            fingerprints=fingerprints[:, :2].copy(),
            support_hashes=fingerprints[:, 2],
            novelties=novelties,
            certifiable=certifiable,
            is_pair=pairs.astype(bool),
            is_shuffled=shuffled.astype(bool),
            repeats=RepeatsWithin(*map(np.concatenate, zip(*self._repeats, strict=True))),
            group_ids=list(self._numbers.named),
            class_names=self._class_names,
            distinctive_targets=self._distinctive_targets,
            parts=parts,
            distinctive=self._distinctive,
            n_copies=int(marks.sum() - (np.bincount(merged, marks) > 0).sum()),
            sketch=self._sketch,
            merged=merged,
        )


def _merge_copies(
    groups: np.ndarray, fingerprints: np.ndarray, suspects: np.ndarray, distinctive: bool
) -> np.ndarray:
    """New numbers for the groups, under which copies of a task share one."""
    n_groups, groups = int(groups.max()) + 1, groups[suspects]
    _, first, kind, counts = np.unique(
        fingerprints[suspects], return_index=True, return_inverse=True, return_counts=True
    )
    # In a discrete table a few tasks coincide by chance. Those are independent, and stay apart.
    is_rife = (counts - 1).sum() > 0.1 * len(groups)
    is_copy = counts[kind] > (1 if distinctive or is_rife else 5)
    edges = groups[is_copy], groups[first[kind]][is_copy]
    links = coo_matrix((np.ones(len(edges[0])), edges), shape=(n_groups, n_groups))
    return connected_components(links, directed=False)[1].astype(np.int64)


def _check_blocks(parts: dict[PoolPart, bool]) -> None:
    for pool in {part.pool for part in parts}:
        own = [part for part in parts if part.pool == pool]
        uses = np.bincount(np.concatenate([part.rows for part in own]))
        if any(parts[part] and uses[part.rows].max() > 1 for part in own):
            raise ValueError(
                "The tasks come from several calls of sample_tasks on one pool, and a block of one "
                "overlaps another's rows or classes, so they are not independent. Use one call, or "
                "split the pool first."
            )
