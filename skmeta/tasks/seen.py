"""What a fit saw, kept as hashes, so that the same data cannot be passed off as held out."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.stats import betabinom

from ..data.fingerprints import possible_fingerprints
from .packed import PackedTasks
from .summary import FEWEST_TASKS_FOR_A_PATTERN, NOTABLE_SHARE, TaskSummary, repeated_share
from .task import PoolPart


@dataclass(frozen=True, eq=False)
class SeenData:
    """SeenData holds hashes of the tasks, ids, rows and classes that a fit saw, but no rows."""

    fingerprints: np.ndarray  # (tasks, 2): of each task's support, and of all its rows.
    group_names: np.ndarray  # The `id_fingerprint` of each group's id.
    row_hashes: np.ndarray  # A sample, which is empty unless rows are distinctive.
    row_hash_limit: int  # The sample holds every row whose hash is below this.
    pool_rows: dict[str, np.ndarray]  # For each pool's id, the positions of the rows used.
    distinctive: bool  # Two independent rows would hardly ever be equal.
    # The `fingerprints` and `means` of `ClassNames`. Without them, classes are not compared.
    class_names: np.ndarray | None = None
    class_means: np.ndarray | None = None

    @classmethod
    def nothing(cls) -> "SeenData":
        """Return the record of a fit that saw no data."""
        no_hashes = np.zeros(0, np.uint64)
        return cls(
            fingerprints=np.zeros((0, 2), np.uint64),
            group_names=no_hashes,
            row_hashes=no_hashes,
            row_hash_limit=0,
            pool_rows={},
            distinctive=False,
        )

    @classmethod
    def of(cls, summary: TaskSummary) -> "SeenData":
        """Return the record of a fit that saw the tasks of this summary."""
        row_hashes = summary.sketch.hashes if summary.distinctive else np.empty(0, np.uint64)
        return cls(
            fingerprints=summary.fingerprints,
            group_names=summary.group_fingerprints,
            row_hashes=np.unique(row_hashes),
            row_hash_limit=int(summary.sketch.limit),
            pool_rows=_rows_by_pool(summary.parts),
            distinctive=summary.distinctive,
            class_names=summary.class_names.fingerprints(),
            class_means=summary.class_names.means(),
        )

    def overlap(self, new: TaskSummary) -> str | None:
        """Say what the new tasks have in common with the seen ones beyond chance, if anything."""
        seen_ids = self.seen_ids(new.group_ids)
        if seen_ids:
            return f"{len(seen_ids)} of their groups were seen in fit, such as {seen_ids[0]!r}"
        for pool, rows in _rows_by_pool(new.blocks).items():
            if np.isin(rows, self.pool_rows.get(pool, [])).any():
                return "their blocks overlap rows or classes of the same pool that were seen in fit"
        matches = np.isin(new.fingerprints[:, 1], self.fingerprints[:, 1])
        if matches.any() and not self._may_match_by_chance(new, bool(matches.all())):
            return f"task {int(matches.argmax())} was seen in fit"
        return None

    def seen_ids(self, ids: Iterable[Hashable]) -> list[Hashable]:
        """Return those of the ids that the fit saw, in any spelling."""
        seen = set(self.group_names.tolist())
        return [name for name in ids if not seen.isdisjoint(possible_fingerprints(name))]

    def _may_match_by_chance(self, new: TaskSummary, all_match: bool) -> bool:
        """Return whether chance can explain the new tasks that equal seen ones."""
        if self.distinctive and not new.novelties.any():
            return False
        seen_tasks = self.fingerprints[:, 1]
        new_tasks = new.fingerprints[:, 1]
        is_same_list = np.array_equal(np.sort(seen_tasks), np.sort(new_tasks))
        if is_same_list and len(new_tasks) >= FEWEST_TASKS_FOR_A_PATTERN:
            return False
        return chance_of_matches(seen_tasks, new_tasks) > (0.02 if all_match else 1e-3)

    def saw_support(self, packed: PackedTasks) -> bool:
        """Return whether one task's labelled rows were seen, beyond what chance explains."""
        fingerprint = packed.fingerprints()[:, 0]
        if self.distinctive:
            return self.seen_share(packed.hashes) > 0.5 or fingerprint in self.fingerprints
        return any(chance_of_matches(seen, fingerprint) < 0.05 for seen in self.fingerprints.T)

    def seen_share(self, hashes: np.ndarray) -> float:
        """Estimate the share of the rows with these hashes that the fit saw."""
        sampled = hashes[hashes < self.row_hash_limit]
        return repeated_share(sampled, np.isin(sampled, self.row_hashes))

    def doubts(self, hashes: np.ndarray) -> list[str]:
        """Return a warning if a notable share of the rows with these hashes were seen."""
        share = self.seen_share(hashes)
        if share <= NOTABLE_SHARE:
            return []
        return [
            f"{share:.0%} of these rows were seen in fit, so the certificate is about this pool "
            "only. Use rows that fit never saw; skmeta.sample_tasks keeps them apart."
        ]


def _rows_by_pool(parts: Iterable[PoolPart]) -> dict[str, np.ndarray]:
    """Return, for each pool's id, the distinct rows that these parts of it hold."""
    rows: dict[str, list[np.ndarray]] = {}
    for part in parts:
        rows.setdefault(part.pool, []).append(part.rows)
    return {pool: np.unique(np.concatenate(pieces)) for pool, pieces in rows.items()}


def chance_of_matches(seen: np.ndarray, new: np.ndarray) -> float:
    """Return the chance of this many ``new`` hashes among the ``seen``, if none is a copy.

    It is judged from how often the seen ones repeat among themselves.
    """
    counts = np.unique(seen, return_counts=True)[1]
    n_repeated = counts[counts > 1].sum()
    # That rate is itself uncertain, and repeats come in pairs, so each is half an observation.
    shape = n_repeated / 2 + 0.125, (len(seen) - n_repeated) / 2 + 0.375
    return float(betabinom.sf(np.isin(new, seen).sum() - 1, len(new), *shape))
