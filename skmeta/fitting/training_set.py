"""The tasks of one fit, and which of them train the prior and which enter the bound."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.labels import join_labels
from ..data.row_format import RowFormat
from ..independence.summary import TaskSummary, TaskSummaryBuilder
from ..tasks.packed import PackedTasks
from ..tasks.packing import Packer, TaskStore

_SAMPLE_TASKS = 256
_SAMPLE_VALUES = 2**23


@dataclass(frozen=True, eq=False)
class Reading:
    """Tasks that have been checked and counted."""

    store: TaskStore
    summary: TaskSummary
    row_format: RowFormat

    @classmethod
    def of(cls, tasks: Any, packer: Packer) -> "Reading":
        builder = TaskSummaryBuilder(packer.row_format.derived)
        store = TaskStore(tasks, packer, builder)
        return cls(store, builder.finish(), packer.row_format)


@dataclass(frozen=True, eq=False)
class TrainingSet(Reading):
    # Positions of tasks:
    prior: np.ndarray
    bound: np.ndarray
    known: np.ndarray  # May inform the model's design. The prior's, if it has any.
    n_samples: int  # The independent ones that the bound will have.

    def typical_support(self) -> float | None:
        return float(np.median(self.summary.n_support[self.known])) if len(self.known) else None

    def sample_positions(self) -> np.ndarray:
        """Some of the known tasks, spread over the list and of bounded size."""
        positions = np.random.default_rng(0).permutation(self.known)[:_SAMPLE_TASKS]
        width = min(4096, int(np.prod(self.row_format.shape)))
        count = np.searchsorted(np.cumsum(self.summary.sizes[positions]) * width, _SAMPLE_VALUES)
        return np.sort(positions[: max(count, min(len(positions), 8))])

    def sample(self) -> PackedTasks:
        return self.store.take(self.sample_positions())

    def known_targets(self) -> np.ndarray:
        """Every label of the known tasks at least once, or all of their numbers."""
        found = []
        for start in range(0, len(self.known), _SAMPLE_TASKS):
            packed = self.store.take(self.known[start : start + _SAMPLE_TASKS])
            if packed.numbers is None:
                found.append(np.unique(join_labels(packed.labels)))
            else:
                found.append(packed.numbers)
        return join_labels(found)

    def n_prior_rows(self) -> int:
        """Rows that a pool deals again and again count once."""
        dealt = int(self.summary.sizes[self.prior].sum())
        pooled = sum(
            len(part.rows) for part, is_block in self.summary.parts.items() if not is_block
        )
        if self.store.packed is not None:
            dealt = min(dealt, self.store.packed.rows.shape[0])
        return min(dealt, pooled or dealt)

    def smallest_task(self) -> int:
        """In rows, among the known tasks and the sizes that blocks of rows were ordered in."""
        sizes = self.summary.sizes[self.known].tolist()
        parts = [part for part in self.summary.parts if part.novel == "rows"]
        if len({part.pool for part in parts}) == 1:  # With many pools, sizes are part of the data.
            sizes += [part.task_size for part in parts]
        return min(sizes, default=0)

    def has_same_classes(self) -> bool:
        """Whether future tasks are known to have the very classes of the prior's."""
        return self.summary.novel(self.prior) <= {"rows", "episodes"}

    def prior_share(self) -> float:
        return self.n_groups(self.prior) / len(self.summary.certifiable)

    def n_groups(self, positions: np.ndarray) -> int:
        return len(np.unique(self.summary.groups[positions]))
