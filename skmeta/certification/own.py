"""The trial of one of skmeta's estimators, alone or at the end of a pipeline or search."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..bounds.evidence import Evidence
from ..estimators.base import BaseMetaEstimator
from ..estimators.grouped_base import BaseGrouped
from ..estimators.wrappers import Unwrapped, is_search, unwrap, unwrap_fitted
from ..evidence.claims import task_evidence, with_frozen_weights
from ..evidence.kept import Mapper
from ..fitting.fitted import Fitted
from ..fitting.training_set import Reading
from ..independence.summary import TaskSummary
from ..tasks.splitting import number_tasks
from .frozen import with_frozen_steps
from .trial import Trial


def is_own(model: Any) -> bool:
    last = unwrap(model).estimator
    if is_search(last):  # Unfitted, or not refitted.
        return is_own(last.estimator)
    return isinstance(last, BaseMetaEstimator | BaseGrouped)


@dataclass(frozen=True, eq=False)
class OwnTrial(Trial):
    found: Unwrapped
    n_jobs: int | None
    takes_known_groups: bool

    @classmethod
    def of(
        cls, model: Any, tasks: Any, support_size: Any, n_jobs: Any, takes_known_groups: bool
    ) -> "OwnTrial":
        """Refuses tasks that the model has seen."""
        found = unwrap_fitted(model, "certify")
        fitted = found.estimator._fitted
        reading = Reading.of(found.transform(tasks), fitted.packer("score", support_size))
        is_certifiable = _check_held_out(found, tasks, reading.summary, takes_known_groups)
        if takes_known_groups:
            fitted.warn_if_uncertified(reading.summary.n_support, reading.summary.n_classes.max())
        cap = fitted.measured.error_cap
        target = "classes" if cap is None else "numbers"
        n_jobs = n_jobs or found.estimator.n_jobs
        return cls(reading, is_certifiable, target, cap, found, n_jobs, takes_known_groups)

    @property
    def fitted(self) -> Fitted:
        return self.found.estimator._fitted

    def labels(self) -> list[Any]:
        shared = self.fitted.shared_labels
        return super().labels() if shared is None else shared.tolist()

    def mapper(self, positions: np.ndarray, needs_probabilities: bool = False) -> Mapper:
        summary = self.reading.summary
        device = self.found.estimator.device
        store = self.reading.store
        runner = self.fitted.runner(store, summary.sizes, summary.n_classes, device, self.n_jobs)
        return partial(runner.map, positions=positions)

    def _stated(self, positions: np.ndarray, losses: np.ndarray) -> Evidence:
        summary = self.reading.summary
        seen = self.fitted.seen
        doubts = []
        if "episodes" not in summary.novel(positions):  # Those are about the seen pool on purpose.
            doubts = seen.doubts(self._rows_that_must_be_new(positions))
        evidence = task_evidence(
            "held-out", summary, positions, warnings=tuple(doubts), seen=seen, losses=losses
        )
        evidence = with_frozen_weights(evidence, self.fitted.predictor)
        return with_frozen_steps(evidence, self.found.steps)

    def _rows_that_must_be_new(self, positions: np.ndarray) -> np.ndarray:
        """Their hashes. A known group's support may well be old rows."""
        if not self.takes_known_groups:
            sketch = self.reading.summary.sketch
            return sketch.hashes[sketch.owners >= 0]
        packs = self.packs(positions)
        return np.concatenate([packed.hashes[packed.query_entries()] for packed in packs])


def _check_held_out(
    found: Unwrapped, tasks: Any, summary: TaskSummary, takes_known_groups: bool
) -> np.ndarray:
    """A mask of the tasks to certify. A stream, which takes known groups, checks for itself."""
    seen = found.estimator._fitted.seen
    overlap = None if takes_known_groups else seen.overlap(summary)
    is_certifiable = summary.certifiable[summary.groups]
    if found.steps and not overlap:
        groups, numbers = number_tasks(tasks)
        newly_marked = np.array(numbers.certifiable)[groups] & ~is_certifiable
        # A task that resembles one of the fit has just been judged to do so by chance: it stays.
        is_chance = np.isin(summary.fingerprints[newly_marked, 0], seen.fingerprints).all()
        if not (is_chance or takes_known_groups):
            overlap = "a step of the pipeline learned from some of them"
        is_certifiable |= newly_marked
    if overlap:
        raise ValueError(
            f"These tasks are not held out: {overlap}. Pass new tasks, or use the fitted "
            "certificate, from skmeta.get_certificate. For later rows of known groups, use "
            "skmeta.Monitor."
        )
    return is_certifiable
