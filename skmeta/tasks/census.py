"""What one pass over the tasks finds out: their sizes, and which of them are independent."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from .hashing import hash_name
from .packed import PackedTasks
from .repeats import RowSketch, chance_of_matches, repeated_share, rows_are_distinctive
from .splitting import GroupNumbers
from .task import PoolPart, Task, origin_of

_NOTABLE_SHARE = 0.01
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
    # One per group:
    certifiable: np.ndarray
    # For all:
    group_names: np.ndarray
    parts: dict[PoolPart, bool]  # And whether it is a block that may enter a bound.
    distinctive: bool
    n_copies: int
    sketch: RowSketch
    merged: np.ndarray  # The final group of each group as it was first numbered.

    @property
    def sizes(self) -> np.ndarray:
        return self.n_support + self.n_query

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
        return doubts


class CensusTaker:
    """Watches chunks of tasks go by. Its memory grows with the tasks, not with their rows."""

    def __init__(self) -> None:
        self._numbers, self._sketch = GroupNumbers(), RowSketch()
        self._columns: list[np.ndarray] = []
        self._fingerprints: list[np.ndarray] = []
        self._parts: dict[PoolPart, int] = {}
        self._distinctive, self._count = False, 0

    def __call__(self, tasks: list[Task], packed: PackedTasks) -> None:
        if self._count == 0:
            self._distinctive = rows_are_distinctive(packed)
        facts = []
        for position, task in enumerate(tasks, start=self._count):
            group, origin = self._numbers.add(task, position), origin_of(task)
            if origin is not None:
                is_block = task.group is not None and origin.novel != "episodes"
                self._parts.setdefault(origin, group if is_block else -1)
            novelty = _NOVELTIES.index(origin.novel if origin else None)
            facts.append((group, novelty, task.group is not None, bool(task.certifiable)))
        groups, novelties, named, certifiable = np.array(facts).T
        n_labels = np.array([len(labels) for labels in packed.labels])
        sizes = packed.n_support, packed.n_query, packed.n_classes, n_labels
        self._columns.append(np.stack([groups, novelties, named, *sizes]))
        self._fingerprints.append(np.column_stack([packed.fingerprints(), packed.support_hashes]))
        self._sketch.add(packed.hashes, np.repeat(np.where(certifiable, groups, -1), packed.sizes))
        self._count += len(tasks)

    def finish(self) -> Census:
        groups, novelties, named, *sizes = np.concatenate(self._columns, axis=1)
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
            group_names=np.array([hash_name(name) for name in self._numbers.named], np.uint64),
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


@dataclass(frozen=True, eq=False)
class SeenData:
    """Fingerprints of what a fit saw, so that it is not passed off as held out. Holds no rows."""

    fingerprints: np.ndarray
    group_names: np.ndarray
    row_hashes: np.ndarray  # Empty unless rows are distinctive.
    row_hash_limit: int
    pool_rows: dict[str, np.ndarray]
    distinctive: bool

    @classmethod
    def of(cls, census: Census) -> "SeenData":
        hashes = np.unique(census.sketch.hashes if census.distinctive else np.empty(0, np.uint64))
        return cls(
            census.fingerprints,
            census.group_names,
            hashes,
            int(census.sketch.limit),
            _rows_by_pool(census.parts),
            census.distinctive,
        )

    def overlap(self, new: Census) -> str | None:
        """What the new tasks have in common with the seen ones, beyond chance."""
        in_both = int(np.isin(new.group_names, self.group_names).sum())
        if in_both:
            return f"{in_both} of their groups were seen in fit"
        blocks = _rows_by_pool(part for part, is_block in new.parts.items() if is_block)
        if any(np.isin(rows, self.pool_rows.get(pool, [])).any() for pool, rows in blocks.items()):
            return "their blocks overlap rows or classes of the same pool that were seen in fit"
        matches = np.isin(new.fingerprints[:, 1], self.fingerprints[:, 1])
        if matches.any() and (matches.all() or not self._may_match_by_chance(new)):
            return f"task {int(matches.argmax())} was seen in fit"
        return None

    def _may_match_by_chance(self, new: Census) -> bool:
        if self.distinctive and not new.novelties.any():
            return False
        return chance_of_matches(self.fingerprints[:, 1], new.fingerprints[:, 1]) > 1e-3

    def saw_support(self, packed: PackedTasks) -> bool:
        """Whether one task's labelled rows were seen, beyond what chance explains."""
        fingerprint = packed.fingerprints()[:, 0]
        if self.distinctive:
            return self.seen_share(packed.hashes) > 0.5 or fingerprint in self.fingerprints
        return any(chance_of_matches(seen, fingerprint) < 0.05 for seen in self.fingerprints.T)

    def seen_share(self, hashes: np.ndarray) -> float:
        sampled = hashes[hashes < self.row_hash_limit]
        return repeated_share(sampled, np.isin(sampled, self.row_hashes))

    def doubts(self, hashes: np.ndarray) -> list[str]:
        share = self.seen_share(hashes)
        if share <= _NOTABLE_SHARE:
            return []
        return [
            f"{share:.0%} of these rows were seen in fit, so the certificate is about this pool "
            "only. Use rows that fit never saw; skmeta.sample_tasks keeps them apart."
        ]


def _rows_by_pool(parts: Iterable[PoolPart]) -> dict[str, np.ndarray]:
    rows: dict[str, list[np.ndarray]] = {}
    for part in parts:
        rows.setdefault(part.pool, []).append(part.rows)
    return {pool: np.unique(np.concatenate(pieces)) for pool, pieces in rows.items()}
