"""The tasks of one fit, and which of them train the prior and which enter the bound."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..tasks.census import Census, CensusTaker
from ..tasks.label_space import labels_look_shared
from ..tasks.labels import join_labels
from ..tasks.packing import PackedTasks, Purpose
from ..tasks.rows import RowFormat
from ..tasks.splitting import reserve_groups
from ..tasks.store import TaskStore

_SAMPLE_TASKS = 256
_SAMPLE_VALUES = 2**23
_NAMING_GROUPS = 50
_PRIOR_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class TrainingSet:
    store: TaskStore
    census: Census
    row_format: RowFormat
    # Positions of tasks:
    prior: np.ndarray
    bound: np.ndarray
    known: np.ndarray  # May inform the model's design. The prior's, if it has any.

    def sample(self) -> PackedTasks:
        """Some of the known tasks, spread over the list and of bounded size."""
        positions = np.random.default_rng(0).permutation(self.known)[:_SAMPLE_TASKS]
        sizes = (self.census.n_support + self.census.n_query)[positions]
        width = min(4096, int(np.prod(self.row_format.shape)))
        count = np.searchsorted(np.cumsum(sizes) * width, _SAMPLE_VALUES)
        return self.store.take(np.sort(positions[: max(count, min(len(positions), 8))]))

    def labels_look_shared(self) -> bool:
        if len(self.prior) == 0 or "classes" in self.census.novel(self.prior):
            return False
        return labels_look_shared(self.sample())

    def known_labels(self) -> np.ndarray:
        found = []
        for start in range(0, len(self.known), _SAMPLE_TASKS):
            labels = self.store.take(self.known[start : start + _SAMPLE_TASKS]).labels
            found.append(np.unique(join_labels(labels)))
        return np.unique(join_labels(found))

    def n_prior_rows(self) -> int:
        """Rows that a pool deals again and again count once."""
        dealt = int((self.census.n_support + self.census.n_query)[self.prior].sum())
        pooled = sum(len(part.rows) for part, is_block in self.census.parts.items() if not is_block)
        if self.store.packed is not None:
            dealt = min(dealt, self.store.packed.rows.shape[0])
        return min(dealt, pooled or dealt)

    def smallest_task(self) -> int:
        """In rows, among the known tasks and the sizes that blocks of rows were ordered in."""
        sizes = (self.census.n_support + self.census.n_query)[self.known].tolist()
        parts = [part for part in self.census.parts if part.novel == "rows"]
        if len({part.pool for part in parts}) == 1:  # With many pools, sizes are part of the data.
            sizes += [part.task_size for part in parts]
        return min(sizes, default=0)

    def has_same_classes(self) -> bool:
        """Whether future tasks are known to have the very classes of the prior's."""
        return self.census.novel(self.prior) <= {"rows", "episodes"}

    def n_groups(self, positions: np.ndarray) -> int:
        return len(np.unique(self.census.groups[positions]))


def read_tasks(
    tasks: Any, row_format: RowFormat, support_size: Any, purpose: Purpose
) -> tuple[TaskStore, Census]:
    taker = CensusTaker()
    store = TaskStore(tasks, row_format, support_size, purpose, taker)
    return store, taker.finish()


def divide(
    store: TaskStore,
    census: Census,
    row_format: RowFormat,
    prior_size: float | str,
    needs_labels: bool,
    rng: np.random.Generator,
) -> TrainingSet:
    """Divide the groups, blind to their contents. ``needs_labels``: a shared head is certain."""
    n_groups, has_blocks = len(census.certifiable), census.novelties.any()
    if prior_size == "marked":
        share = 0.0
    elif isinstance(prior_size, str):
        # `sample_tasks` has made this choice already, and its blocks are few.
        share = 0.0 if has_blocks and not census.certifiable.all() else _PRIOR_SHARE
    else:
        share = prior_size
    known = reserve_groups(census.certifiable, share, rng)
    if needs_labels and not known.any():
        # The list of labels is learned too, so even a data-free prior costs a few groups.
        share = 1.0 if n_groups == 1 else min(0.1, _NAMING_GROUPS / n_groups)
        known = reserve_groups(census.certifiable, share, rng)
    prior = census.tasks_of(known & (prior_size != 0))
    return TrainingSet(
        store, census, row_format, prior, census.tasks_of(~known), census.tasks_of(known)
    )
