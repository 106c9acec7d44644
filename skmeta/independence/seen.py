"""Doc."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.stats import betabinom

from ..data.fingerprints import possible_fingerprints
from ..tasks.packed import PackedTasks
from ..tasks.task import PoolPart
from .summary import Census, repeated_share


@dataclass(frozen=True, eq=False)
class SeenData:
    """Fingerprints of what a fit saw, so that it is not passed off as held out. Holds no rows."""

    fingerprints: np.ndarray
    group_names: np.ndarray
    row_hashes: np.ndarray  # Empty unless rows are distinctive.
    row_hash_limit: int
    pool_rows: dict[str, np.ndarray]
    distinctive: bool
    class_names: np.ndarray | None = None  # The first release kept neither.
    class_means: np.ndarray | None = None

    @classmethod
    def nothing(cls) -> "SeenData":
        none = np.zeros(0, np.uint64)
        return cls(np.zeros((0, 2), np.uint64), none, none, 0, {}, False)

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
            census.class_names.fingerprints(),
            census.class_names.means(),
        )

    def overlap(self, new: Census) -> str | None:
        """What the new tasks have in common with the seen ones, beyond chance."""
        if in_both := self.seen_ids(new.group_ids):
            return f"{len(in_both)} of their groups were seen in fit, such as {in_both[0]!r}"
        blocks = _rows_by_pool(part for part, is_block in new.parts.items() if is_block)
        if any(np.isin(rows, self.pool_rows.get(pool, [])).any() for pool, rows in blocks.items()):
            return "their blocks overlap rows or classes of the same pool that were seen in fit"
        matches = np.isin(new.fingerprints[:, 1], self.fingerprints[:, 1])
        if matches.any() and not self._may_match_by_chance(new, bool(matches.all())):
            return f"task {int(matches.argmax())} was seen in fit"
        return None

    def seen_ids(self, ids: Iterable[Hashable]) -> list[Hashable]:
        """Those of the ids that fit saw, in any spelling."""
        seen = set(self.group_names.tolist())
        return [name for name in ids if not seen.isdisjoint(possible_fingerprints(name))]

    def _may_match_by_chance(self, new: Census, all_match: bool) -> bool:
        if self.distinctive and not new.novelties.any():
            return False
        seen, own = self.fingerprints[:, 1], new.fingerprints[:, 1]
        if len(own) >= _FEWEST_TASKS and np.array_equal(np.sort(seen), np.sort(own)):
            return False
        return chance_of_matches(seen, own) > (0.02 if all_match else 1e-3)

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


def chance_of_matches(seen: np.ndarray, new: np.ndarray) -> float:
    """How likely this many new fingerprints are among the seen, given how often those repeat."""
    counts = np.unique(seen, return_counts=True)[1]
    n_repeated = counts[counts > 1].sum()
    # That rate is itself uncertain, and repeats come in pairs, so each is half an observation.
    shape = n_repeated / 2 + 0.125, (len(seen) - n_repeated) / 2 + 0.375
    return float(betabinom.sf(np.isin(new, seen).sum() - 1, len(new), *shape))


_NOTABLE_SHARE = 0.01


_FEWEST_TASKS = 5  # To speak of a pattern.
