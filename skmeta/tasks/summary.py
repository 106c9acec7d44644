"""The summary of a list of tasks: their sizes, and which of them are independent samples.

`TaskSummaryBuilder` makes it in one pass. Copies of a task are put in one group, but equal rows or
tasks are not always copies: in a survey they also arise by chance. The second half of this file
measures how likely that is.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_matrix, csr_matrix, issparse
from scipy.sparse.csgraph import connected_components

from ..data.fingerprints import id_fingerprint, mix
from .class_labels import ClassNames
from .packed import PackedTasks
from .splitting import GroupNumbers
from .task import PoolPart, Task, is_pair, origin_of

NOTABLE_SHARE = 0.01  # A smaller share of reused rows is not worth a warning.
FEWEST_TASKS_FOR_A_PATTERN = 5
# What was asked to be new in a task from `sample_tasks`. None stands for any other task.
_NOVELTIES = (None, "episodes", "rows", "classes")
_NOT_FROM_A_POOL = _NOVELTIES.index(None)
_NEW_EPISODES = _NOVELTIES.index("episodes")
_NO_GROUP = -1
_SKETCH_SIZE = 2**16
_DISTINCTIVE_BITS = 30


class RepeatsWithin(NamedTuple):
    """How rows repeat within tasks. Each field has one entry for each task."""

    known_queries: np.ndarray  # The number of queries that, with their target, are in the support.
    is_fanned_out: np.ndarray  # Every row comes twice, or three times..., as after a bad join.
    n_distinct: np.ndarray  # The number of distinct rows, by their features alone.


@dataclass(frozen=True, eq=False)
class TaskSummary:
    """A TaskSummary holds what a fit or a certificate must know of tasks, but not their rows.

    Its methods take ``tasks`` as an array of positions.
    """

    # One entry for each task:
    groups: np.ndarray  # Numbered from 0. Copies of a task share a group.
    n_support: np.ndarray
    n_query: np.ndarray
    n_classes: np.ndarray  # In the support.
    n_labels: np.ndarray  # In the support and the queries together.
    fingerprints: np.ndarray  # (tasks, 2): of the labelled support, and of all labelled rows.
    support_hashes: np.ndarray  # Of the support's features alone.
    novelties: np.ndarray  # Positions in `_NOVELTIES`, so 0 if the task was not cut from a pool.
    is_pair: np.ndarray  # It came as (X, y), and was split here.
    is_shuffled: np.ndarray  # Its support is a random choice of its rows.
    repeats: RepeatsWithin
    # One entry for each group:
    certifiable: np.ndarray
    # For all tasks together:
    group_ids: list[Hashable]  # The ids of the named groups, as they were written.
    class_names: ClassNames
    parts: dict[PoolPart, bool]  # For each part of a pool: is it a block that may enter a bound?
    distinctive: bool  # See `rows_are_distinctive`.
    distinctive_targets: bool  # See `targets_are_distinctive`.
    n_copies: int  # How many certifiable groups were copies of another certifiable one.
    sketch: "RowSketch"
    merged: np.ndarray  # For each group as it was first numbered, its number in `groups`.

    @property
    def sizes(self) -> np.ndarray:
        """The number of rows in each task."""
        return self.n_support + self.n_query

    @property
    def group_fingerprints(self) -> np.ndarray:
        """The fingerprint of each id in `group_ids`."""
        return np.array([id_fingerprint(name) for name in self.group_ids], np.uint64)

    @property
    def blocks(self) -> list[PoolPart]:
        """The parts of pools that may enter a bound."""
        return [part for part, is_block in self.parts.items() if is_block]

    def tasks_of(self, group_mask: np.ndarray) -> np.ndarray:
        """Return the positions of the tasks whose groups the mask selects."""
        return np.flatnonzero(group_mask[self.groups])

    def novel(self, tasks: np.ndarray) -> set[str | None]:
        """Return the values of ``novel`` that `sample_tasks` made these with; None for others."""
        return {_NOVELTIES[code] for code in np.unique(self.novelties[tasks])}

    def have_one_support(self, tasks: np.ndarray) -> bool:
        """Return whether the same rows are labelled in all these tasks, as in a questionnaire."""
        if len(tasks) < FEWEST_TASKS_FOR_A_PATTERN or self.n_support[tasks[0]] == 0:
            return False
        return len(np.unique(self.support_hashes[tasks])) == 1 and self.have_varied_rows(tasks)

    def have_varied_rows(self, tasks: np.ndarray) -> bool:
        """Return whether a typical task has enough distinct rows for its split to matter."""
        return bool(np.median(self.repeats.n_distinct[tasks]) >= 4)


class _TaskFacts(NamedTuple):
    """What the builder notes of each task. The fields are as in `TaskSummary`."""

    groups: np.ndarray  # Before copies are merged.
    is_named: np.ndarray  # The task was given a group.
    novelties: np.ndarray
    is_pair: np.ndarray
    is_shuffled: np.ndarray
    n_support: np.ndarray
    n_query: np.ndarray
    n_classes: np.ndarray
    n_labels: np.ndarray
    fingerprints: np.ndarray
    support_hashes: np.ndarray


class TaskSummaryBuilder:
    """Call this with each chunk of tasks in turn, and then `finish` gives their `TaskSummary`.

    Its memory grows with the number of tasks, not with their rows.
    """

    def __init__(self, derived_columns: tuple[int, ...] = ()) -> None:
        self._derived_columns = derived_columns
        self._n_tasks = 0
        self._group_numbers = GroupNumbers()
        self._facts_by_chunk: list[_TaskFacts] = []
        self._repeats_by_chunk: list[RepeatsWithin] = []
        self._group_of_part: dict[PoolPart, int] = {}  # `_NO_GROUP` if the part is not a block.
        self._class_names = ClassNames()
        self._sketch = RowSketch()
        self._distinctive = False
        self._distinctive_targets = False

    def __call__(self, tasks: list[Task], packed: PackedTasks) -> None:
        """Take note of the next chunk of tasks, given both as they came and packed."""
        if self._n_tasks == 0:
            self._distinctive = rows_are_distinctive(packed, self._derived_columns)
            self._distinctive_targets = targets_are_distinctive(packed)
        numbered = enumerate(tasks, start=self._n_tasks)
        groups = np.array([self._group_numbers.add(task, position) for position, task in numbered])
        self._n_tasks += len(tasks)
        self._note_origins(tasks, groups, packed)
        self._facts_by_chunk.append(_facts_of(tasks, groups, packed))
        self._repeats_by_chunk.append(repeats_within(packed))
        owners = np.where([bool(task.certifiable) for task in tasks], groups, _NO_GROUP)
        self._sketch.add(packed.hashes, np.repeat(owners, packed.sizes))

    def _note_origins(self, tasks: list[Task], groups: np.ndarray, packed: PackedTasks) -> None:
        """Note which parts of pools, and which classes, each group draws on."""
        origins = [origin_of(task) for task in tasks]
        for task, origin, group, labels in zip(
            tasks, origins, groups.tolist(), packed.labels, strict=True
        ):
            is_named = task.group is not None
            if origin is not None:
                is_block = is_named and origin.novel != "episodes"
                self._group_of_part.setdefault(origin, group if is_block else _NO_GROUP)
            self._class_names.add(labels, group, origin, is_named)
        self._class_names.sketch(packed, origins)

    def finish(self) -> TaskSummary:
        """Put copies of a task in one group, check that blocks are disjoint, and summarise."""
        facts = _TaskFacts(*_join_fields(self._facts_by_chunk))
        new_group_of = _merge_copies(facts, self._distinctive)  # By old group. Copies share one.

        # A merged group may enter a bound only if all the groups in it may.
        was_certifiable = np.array(self._group_numbers.certifiable)
        n_uncertifiable = np.bincount(new_group_of, weights=~was_certifiable)
        certifiable = n_uncertifiable == 0
        # The certifiable groups before merging, minus the groups that they became.
        n_copies = int(was_certifiable.sum()) - len(np.unique(new_group_of[was_certifiable]))

        # A block that was merged with an uncertifiable group no longer counts.
        may_enter_bound = {}
        for part, group in self._group_of_part.items():
            is_block = group != _NO_GROUP
            may_enter_bound[part] = is_block and bool(certifiable[new_group_of[group]])
        _check_blocks_are_disjoint(may_enter_bound)

        return TaskSummary(
            groups=new_group_of[facts.groups],
            n_support=facts.n_support,
            n_query=facts.n_query,
            n_classes=facts.n_classes,
            n_labels=facts.n_labels,
            fingerprints=facts.fingerprints,
            support_hashes=facts.support_hashes,
            novelties=facts.novelties,
            is_pair=facts.is_pair,
            is_shuffled=facts.is_shuffled,
            repeats=RepeatsWithin(*_join_fields(self._repeats_by_chunk)),
            certifiable=certifiable,
            group_ids=list(self._group_numbers.named),
            class_names=self._class_names,
            parts=may_enter_bound,
            distinctive=self._distinctive,
            distinctive_targets=self._distinctive_targets,
            n_copies=n_copies,
            sketch=self._sketch,
            merged=new_group_of,
        )


def _facts_of(tasks: list[Task], groups: np.ndarray, packed: PackedTasks) -> _TaskFacts:
    novelties = [origin.novel if origin else None for origin in map(origin_of, tasks)]
    return _TaskFacts(
        groups=groups,
        is_named=np.array([task.group is not None for task in tasks]),
        novelties=np.array([_NOVELTIES.index(novelty) for novelty in novelties]),
        is_pair=np.array([is_pair(task) for task in tasks]),
        is_shuffled=packed.shuffled.astype(bool),
        n_support=packed.n_support,
        n_query=packed.n_query,
        n_classes=packed.n_classes,
        n_labels=np.array([len(labels) for labels in packed.labels]),
        fingerprints=packed.fingerprints(),
        support_hashes=packed.support_hashes,
    )


def _join_fields(chunks: Sequence[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    """Concatenate each field of some named tuples of arrays."""
    return [np.concatenate(arrays) for arrays in zip(*chunks, strict=True)]


def _merge_copies(facts: _TaskFacts, distinctive: bool) -> np.ndarray:
    """Return a new number for each group, under which groups that hold equal tasks share one."""
    # Only these tasks may be copies. Blocks are disjoint by design, and named groups are taken at
    # their word unless the rows are distinctive.
    is_free_episode = (facts.novelties == _NEW_EPISODES) & ~facts.is_named
    is_users_task = facts.novelties == _NOT_FROM_A_POOL
    is_suspect = is_free_episode | (is_users_task & (distinctive | ~facts.is_named))
    groups = facts.groups[is_suspect]
    _, first, kind, counts = np.unique(
        facts.fingerprints[is_suspect, 1],
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )

    # A few tasks of a discrete table, or episodes of one pool, coincide by chance. Those are
    # independent, and stay apart.
    may_be_chance = not distinctive or is_free_episode.any()
    are_rare = (counts - 1).sum() <= 0.1 * len(groups)
    most_equal_by_chance = 5 if may_be_chance and are_rare else 1
    is_copy = counts[kind] > most_equal_by_chance

    group_of_original = groups[first[kind]]
    edges = groups[is_copy], group_of_original[is_copy]
    n_groups = int(facts.groups.max()) + 1
    links = coo_matrix((np.ones(is_copy.sum()), edges), shape=(n_groups, n_groups))
    return connected_components(links, directed=False)[1].astype(np.int64)


def _check_blocks_are_disjoint(is_block: dict[PoolPart, bool]) -> None:
    """Refuse a block that shares rows with any other part of its pool."""
    for pool in {part.pool for part in is_block}:
        parts = [part for part in is_block if part.pool == pool]
        n_parts_by_row = np.bincount(np.concatenate([part.rows for part in parts]))
        if any(is_block[part] and n_parts_by_row[part.rows].max() > 1 for part in parts):
            raise ValueError(
                "The tasks come from several calls of sample_tasks on one pool, and a block of one "
                "overlaps another's rows or classes, so they are not independent. Use one call, or "
                "split the pool first."
            )


def rows_are_distinctive(packed: PackedTasks, derived_columns: tuple[int, ...] = ()) -> bool:
    """Return whether two independent rows would hardly ever be equal.

    That is true of images, and not of surveys. Derived columns add nothing, and are ignored.
    """
    sample = slice(0, 2**15)
    hashes = packed.hashes[sample]
    targets = _target_hashes(packed)[sample]
    task = packed.task_of_entry()[sample]
    order = np.lexsort((targets, hashes, task))
    is_same_row = (np.diff(hashes[order]) == 0) & (np.diff(task[order]) == 0)
    has_other_target = is_same_row & (np.diff(targets[order]) != 0)
    # No pool holds one row under two labels, but answers to the same question do differ.
    if has_other_target.sum() / len(hashes) > 0.01:
        return False

    distinct_entries = np.unique(hashes, return_index=True)[1][:512]
    rows = packed.rows[packed.index[distinct_entries]]
    if issparse(rows):
        fullest_columns = np.argsort(-rows.getnnz(axis=0))[:2048]
        rows = rows[:, fullest_columns].toarray()
    rows = np.delete(rows.reshape(len(rows), -1), list(derived_columns), axis=1)
    column_step = max(1, rows.shape[1] // 2048)
    return _collision_bits(rows[:, ::column_step]) > _DISTINCTIVE_BITS


def are_like_short_texts(rows: Any, hashes: np.ndarray, y: np.ndarray) -> bool:
    """Return whether rows fill a few rare columns each, and equal rows share their label.

    Such rows agree far less often than independent columns would, which give many empty rows.
    Categories that go together look much the same, so this can ground a warning but no refusal.
    """
    distinct = np.unique(hashes, return_index=True)[1]
    n_labelled = len(set(zip(hashes.tolist(), y.tolist(), strict=True)))
    if rows.ndim != 2 or n_labelled - len(distinct) > NOTABLE_SHARE * len(y):
        return False
    is_filled = csr_matrix(rows[distinct[:512]] != 0)
    bits_of_column = -np.log2(np.maximum(is_filled.getnnz(axis=0), 1) / is_filled.shape[0])
    is_one_hot = np.ptp(is_filled.getnnz(axis=1)) == 0
    return bool(not is_one_hot and np.median(is_filled @ bits_of_column) > _DISTINCTIVE_BITS)


def _collision_bits(rows: np.ndarray) -> float:
    """Return minus the log2 of the chance that two rows agree, if the columns were independent."""
    n_rows = len(rows)
    ordered = np.sort(rows.astype(np.float64), axis=0)
    ranks = np.arange(n_rows)[:, None]
    is_new_value = np.diff(ordered, axis=0, prepend=np.nan) != 0
    first_rank_of_value = np.maximum.accumulate(np.where(is_new_value, ranks, 0), axis=0)
    n_equal_pairs = (ranks - first_rank_of_value).sum(axis=0)
    observed = n_equal_pairs / max(1, n_rows * (n_rows - 1) / 2)
    # A small sample may show no ties in a column that has few possible values.
    is_whole = (ordered == np.round(ordered)).all(axis=0)
    of_integers = np.where(is_whole, 1 / (ordered[-1] - ordered[0] + 1), 0)
    chance = np.maximum.reduce([observed, of_integers, _chance_on_grid(ordered)])
    return float(-np.log2(np.maximum(chance, 1e-300)).sum())


def _chance_on_grid(ordered: np.ndarray) -> np.ndarray:
    """Return 1 / levels for each sorted column of rescaled integers, and 0 for any other."""
    gaps = np.diff(ordered, axis=0)
    steps = gaps / np.where(gaps > 0, gaps, np.inf).min(axis=0, initial=np.inf)
    is_grid = (np.abs(steps - np.round(steps)) < 1e-3).all(axis=0)
    return (is_grid & ((gaps > 0).sum(axis=0) >= 3)) / (steps.sum(axis=0) + 1)


class RowSketch:
    """A RowSketch notes which group held which row, for a bounded sample of the rows.

    The sample is all rows whose hash is at most ``limit``, so copies are sampled together.
    """

    def __init__(self) -> None:
        self.limit = np.iinfo(np.uint64).max
        self.hashes = np.empty(0, np.uint64)
        self.owners = np.empty(0, np.int64)  # Groups before merging; -1 if not certifiable.

    def add(self, hashes: np.ndarray, owners: np.ndarray) -> None:
        """Note rows and their groups, and lower the limit if the sample has grown too large."""
        is_sampled = hashes <= self.limit
        self.hashes = np.concatenate([self.hashes, hashes[is_sampled]])
        self.owners = np.concatenate([self.owners, owners[is_sampled]])
        if len(self.hashes) > 2 * _SKETCH_SIZE:
            self.hashes, self.owners = _distinct_pairs(self.hashes, self.owners)
            if len(self.hashes) > _SKETCH_SIZE:
                self.limit = int(self.hashes[_SKETCH_SIZE])
                self.hashes = self.hashes[:_SKETCH_SIZE]
                self.owners = self.owners[:_SKETCH_SIZE]

    def shared_share(self, group_of_owner: np.ndarray, in_bound: np.ndarray) -> float:
        """Return the share of rows in the groups ``in_bound`` (a mask) that others have too."""
        # The appended entries serve the owner -1.
        groups = np.append(group_of_owner, _NO_GROUP)[self.owners]
        hashes, groups = _distinct_pairs(self.hashes, groups)
        _, rows, n_groups_by_row = np.unique(hashes, return_inverse=True, return_counts=True)
        bound_rows = rows[np.append(in_bound, False)[groups]]
        return repeated_share(bound_rows, n_groups_by_row[bound_rows] > 1)


def repeated_share(rows: np.ndarray, is_repeated: np.ndarray) -> float:
    """Return the share of rows that repeat. Unless that is large, each distinct row counts once.

    A few rows that recur everywhere, as imputed ones do, are no sign of reuse.
    """
    if len(rows) == 0:
        return 0.0
    share = float(is_repeated.mean())
    return share if share > 0.25 else len(np.unique(rows[is_repeated])) / len(np.unique(rows))


def _distinct_pairs(hashes: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct pairs of a hash and an owner, sorted by hash."""
    order = np.lexsort((owners, hashes))
    hashes, owners = hashes[order], owners[order]
    is_first = np.ones(len(hashes), dtype=bool)
    is_first[1:] = (hashes[1:] != hashes[:-1]) | (owners[1:] != owners[:-1])
    return hashes[is_first], owners[is_first]


def repeats_within(packed: PackedTasks) -> RepeatsWithin:
    """Count how rows repeat within each task."""
    task = packed.task_of_entry()
    row_keys = packed.hashes + mix(task)
    # Entries are of one kind if they have the same task, features and target.
    _, first, kind, counts = np.unique(
        mix(row_keys) + _target_hashes(packed),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    is_query = np.arange(len(task)) >= (packed.starts + packed.n_support)[task]
    # A task's support comes first, so a row that is in it occurs there first.
    is_known_query = is_query & ~is_query[first][kind]
    n_kinds = np.bincount(task[first], minlength=len(packed))
    distinct_rows = first[np.unique(row_keys[first], return_index=True)[1]]
    return RepeatsWithin(
        known_queries=np.bincount(task[is_known_query], minlength=len(packed)),
        is_fanned_out=(np.gcd.reduceat(counts[kind], packed.starts) > 1) & (n_kinds >= 4),
        n_distinct=np.bincount(task[distinct_rows], minlength=len(packed)),
    )


def targets_are_distinctive(packed: PackedTasks) -> bool:
    """Return whether a task's rows hardly ever share a target, as with measurements."""
    if packed.numbers is None:
        return False
    targets = _target_hashes(packed) + mix(packed.task_of_entry())
    distinct = np.unique(mix(targets) + packed.hashes, return_index=True)[1]
    # With few rows to a task, even ratings seldom tie within one. Across tasks they do.
    has_many_values = len(np.unique(packed.numbers)) > 0.5 * len(distinct)
    return has_many_values and len(np.unique(targets)) > 0.99 * len(distinct)


def _target_hashes(packed: PackedTasks) -> np.ndarray:
    """Return a hash of each entry's number, or of its label's code within its task."""
    if packed.numbers is None:
        return mix(packed.codes)
    return mix((packed.numbers + 0.0).view(np.uint64))
