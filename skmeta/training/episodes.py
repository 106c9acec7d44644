"""The steps that train an ensemble: tasks from every fold, each cut anew."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..learners.bayes import LONGEST_TRAINED
from ..networks.runtime import derive_seed
from ..tasks.packed import longest_supports, recut
from .net import Schedule, Step

STEPS_PER_EPOCH = 25
N_FOLDS = 4
_VALIDATION_STEPS = 2
_VALIDATION_TASKS = 96
_LONG_EVERY = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldedSchedule(Schedule):
    """The task at place ``i`` of a step comes from the fold ``i % len(folds)``."""

    folds: list[np.ndarray]  # Places in `positions`.
    varies_support: bool
    empty_share: float  # Of the tasks, whose supports are emptied.
    is_validation: bool = False

    def __len__(self) -> int:
        return _VALIDATION_STEPS if self.is_validation else STEPS_PER_EPOCH

    def steps(self, epoch: int, n_epochs: int) -> Iterator[Step]:
        if self.is_validation:
            return iter(self._validation_steps)
        rng = np.random.default_rng(derive_seed(self.seed, epoch))
        chosen = self._draw(self.batch_size, rng)
        return (self._step(tasks, i % _LONG_EVERY == 0, rng) for i, tasks in enumerate(chosen))

    @cached_property
    def _validation_steps(self) -> list[Step]:
        rng = np.random.default_rng(derive_seed(self.seed))
        return [self._step(tasks, False, rng) for tasks in self._draw(_VALIDATION_TASKS, rng)]

    def _draw(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """(steps, tasks). Each fold deals its tasks as evenly as their weights allow."""
        per_fold = -(-batch_size // len(self.folds))
        count = per_fold * len(self)
        dealt = []
        for fold in map(rng.permutation, self.folds):
            ends = np.cumsum(self.weights[fold])
            marks = (rng.permutation(count) + rng.random()) / count * ends[-1]
            dealt.append(fold[ends.searchsorted(marks)])
        return np.stack(dealt, axis=1).reshape(len(self), -1)

    def _step(self, tasks: np.ndarray, is_long: bool, rng: np.random.Generator) -> Step:
        packed = self.encoded.take_to_train(self.positions[tasks])
        sizes = packed.n_support
        if self.varies_support and is_long:
            stretched = (sizes * LONGEST_TRAINED ** rng.random(len(sizes))).astype(int)
            sizes = np.maximum(sizes, np.minimum(stretched, longest_supports(packed) - 1))
        elif self.varies_support:
            sizes = np.where(rng.random(len(sizes)) < 0.5, sizes, rng.integers(sizes + 1))
        if self.empty_share:
            sizes = np.where(rng.random(len(sizes)) < self.empty_share, 0, sizes)
        return Step(
            recut(packed, sizes, self.max_queries, rng),
            self.encoded.stage,
            weights=np.ones(len(tasks)),
            seed=int(rng.integers(2**62)),
            progress=0.0,  # The running average of the weights stands in for a falling rate.
            processes=self.processes,
            max_queries=None,
        )


def deal_folds(groups: np.ndarray, n_folds: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The places of each fold's tasks. With fewer groups than folds, some are in several."""
    numbers = np.unique(groups, return_inverse=True)[1]
    n_groups = numbers.max() + 1
    folds = rng.permutation(n_groups)[numbers] % n_folds
    return [np.flatnonzero(folds == fold % n_groups) for fold in range(n_folds)]
