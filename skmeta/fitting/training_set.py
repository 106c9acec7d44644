"""The tasks of one fit, and which of them train the prior and which enter the bound."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.labels import join_labels
from ..data.row_format import RowFormat
from ..tasks.packed import PackedTasks
from ..tasks.packing import Packer, TaskStore
from ..tasks.summary import TaskSummary, TaskSummaryBuilder

_SAMPLE_TASKS = 256
_SAMPLE_VALUES = 2**23


@dataclass(frozen=True, eq=False)
class CheckedTasks:
    """Tasks that have been read once, to check and to count them."""

    store: TaskStore
    summary: TaskSummary
    row_format: RowFormat

    @classmethod
    def read(cls, tasks: Any, packer: Packer) -> "CheckedTasks":
        """Check and pack the user's tasks, and sum them up in the same pass."""
        builder = TaskSummaryBuilder(packer.row_format.derived)
        store = TaskStore(tasks, packer, builder)
        return CheckedTasks(store, builder.finish(), packer.row_format)

    def keeping_out(self, positions: np.ndarray) -> "CheckedTasks":
        """Return these tasks, with the groups of those at ``positions`` kept out of every bound."""
        certifiable = self.summary.certifiable.copy()
        certifiable[self.summary.groups[positions]] = False
        return replace(self, summary=replace(self.summary, certifiable=certifiable))


@dataclass(frozen=True, eq=False)
class TrainingSet(CheckedTasks):
    """Checked tasks, divided by group. The three arrays hold positions of tasks."""

    prior: np.ndarray  # These train the prior.
    bound: np.ndarray  # These give the certificate, and train any posterior.
    known: np.ndarray  # All but the bound's. Only their rows decide labels, scales and "auto".
    n_samples: int  # The independent samples that the bound will have.

    @classmethod
    def of_groups(
        cls, tasks: CheckedTasks, is_known: np.ndarray, trains_prior: bool
    ) -> "TrainingSet":
        """Divide tasks by a mask of their groups. A data-free prior trains on none."""
        summary = tasks.summary
        known = summary.tasks_of(is_known)
        return cls(
            tasks.store,
            summary,
            tasks.row_format,
            prior=known if trains_prior else known[:0],
            bound=summary.tasks_of(~is_known),
            known=known,
            n_samples=int((~is_known).sum()),
        )

    def typical_support(self) -> float | None:
        """Return the median size of the known tasks' supports, if there are any."""
        return float(np.median(self.summary.n_support[self.known])) if len(self.known) else None

    def sample_positions(self) -> np.ndarray:
        """Pick some of the known tasks, spread over the list and of bounded size."""
        positions = np.random.default_rng(0).permutation(self.known)[:_SAMPLE_TASKS]
        width = min(4096, int(np.prod(self.row_format.shape)))
        count = np.searchsorted(np.cumsum(self.summary.sizes[positions]) * width, _SAMPLE_VALUES)
        return np.sort(positions[: max(count, min(len(positions), 8))])

    def sample(self) -> PackedTasks:
        """Return the tasks at `sample_positions`."""
        return self.store.take(self.sample_positions())

    def known_targets(self) -> np.ndarray:
        """Return every label of the known tasks at least once, or all of their numbers."""
        targets = []
        for start in range(0, len(self.known), _SAMPLE_TASKS):
            packed = self.store.take(self.known[start : start + _SAMPLE_TASKS])
            if packed.numbers is None:
                targets.append(np.unique(join_labels(packed.labels)))
            else:
                targets.append(packed.numbers)
        return join_labels(targets)

    def n_prior_rows(self) -> int:
        """Count the prior's rows. Those that a pool deals again and again count once."""
        dealt = int(self.summary.sizes[self.prior].sum())
        pooled = sum(
            len(part.rows) for part, is_block in self.summary.parts.items() if not is_block
        )
        if self.store.packed is not None:
            dealt = min(dealt, self.store.packed.rows.shape[0])
        return min(dealt, pooled or dealt)

    def smallest_task(self) -> int:
        """Return the fewest rows of a known task, or of a block as it was asked of its pool."""
        sizes = self.summary.sizes[self.known].tolist()
        parts = [part for part in self.summary.parts if part.novel == "rows"]
        if len({part.pool for part in parts}) == 1:  # With many pools, sizes are part of the data.
            sizes += [part.task_size for part in parts]
        return min(sizes, default=0)

    def has_same_classes(self) -> bool:
        """Return whether future tasks are known to have the very classes of the prior's."""
        return self.summary.novel(self.prior) <= {"rows", "episodes"}

    def prior_share(self) -> float:
        """Return the share of all groups that trains the prior."""
        return self.n_groups(self.prior) / len(self.summary.certifiable)

    def n_groups(self, positions: np.ndarray) -> int:
        """Count the groups of the tasks at these positions."""
        return len(np.unique(self.summary.groups[positions]))
