"""A model of any kind beside the tasks that it is to be scored on, and the case of our own."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..estimators.base import fitted_of
from ..estimators.passed_steps import try_steps
from ..estimators.wrappers import Unwrapped, behind, unwrap_fitted
from ..evidence.claims import frozen_part, tasks_as_samples
from ..evidence.designs import HeldOut
from ..evidence.evidence import CertifiedSamples, Evidence, required
from ..evidence.of_losses import evidence_of_scores
from ..evidence.scoring import PredictionSource, Scores, score_predictions
from ..fitting.fitted import Fitted
from ..fitting.training_set import CheckedTasks
from ..losses.base import Loss
from ..tasks.packed import PackedTasks
from ..tasks.splitting import number_tasks
from ..tasks.summary import TaskSummary
from ..tasks.task import holds_tasks

_TASKS_PER_PACK = 256


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelOnTasks(ABC):
    """A subclass knows how one kind of model predicts tasks, and what may be claimed of it."""

    checked: CheckedTasks
    is_certifiable: np.ndarray  # For each task.
    target: str  # "classes" or "numbers".
    cap: float | None  # For errors in numbers, if the model brings one.

    @abstractmethod
    def predictions(self, positions: np.ndarray, needs_probabilities: bool) -> PredictionSource:
        """Return the source of the model's predictions for the tasks at these positions."""

    @abstractmethod
    def samples(self, positions: np.ndarray, scores: Scores) -> CertifiedSamples:
        """Return what is claimed, assumed and doubted of the model on these tasks."""

    def score(self, loss: Loss, positions: np.ndarray) -> Scores:
        """Score the model on the tasks at these positions."""
        source = self.predictions(positions, loss.needs_probabilities)
        summary = self.summary
        return score_predictions(
            source, loss, summary.groups[positions], summary.n_labels[positions]
        )

    def evidence(self, loss: Loss, positions: np.ndarray) -> Evidence:
        """Score the model on the tasks at these positions, as the samples of a bound."""
        scores = self.score(loss, positions)
        return evidence_of_scores(self.samples(positions, scores), scores)

    @property
    def summary(self) -> TaskSummary:
        """The sizes and groups of the tasks."""
        return self.checked.summary

    def all_positions(self) -> np.ndarray:
        """Return the positions of all tasks."""
        return np.arange(len(self.is_certifiable))

    def certifiable_positions(self) -> np.ndarray:
        """Return the positions of the tasks that may enter a bound, or raise if there are none."""
        if not self.is_certifiable.any():
            raise ValueError(
                "Every task is marked certifiable=False. If they come from sample_tasks, pass "
                "holdout=1."
            )
        return np.flatnonzero(self.is_certifiable)

    def labels(self) -> list[Any]:
        """Return the labels that the model can answer with, as far as that is known."""
        return self.labels_of_tasks()

    def labels_of_tasks(self) -> list[Any]:
        """Return each label that the tasks have, once."""
        labels: dict[Any, None] = {}
        for packed in self.packs(self.all_positions()):
            for of_task in packed.labels:
                labels |= dict.fromkeys(of_task.tolist())
        return list(labels)

    def check_labels(self, answerable: list[Any]) -> None:
        """Refuse a model whose classes are named otherwise, as by a LabelEncoder."""
        answered, true = set(answerable), set(self.labels_of_tasks())
        if answered - true and true - answered:
            raise ValueError(
                f"The model answers with the labels {sorted(answered, key=str)[:10]}, but the "
                f"tasks have {sorted(true, key=str)[:10]}, so it would count as wrong where it is "
                "right. Give both the same labels."
            )

    def packs(self, positions: np.ndarray) -> Iterator[PackedTasks]:
        """Yield the tasks at these positions, a few at a time."""
        for start in range(0, len(positions), _TASKS_PER_PACK):
            yield self.checked.store.take(positions[start : start + _TASKS_PER_PACK])


@dataclass(frozen=True, eq=False, kw_only=True)
class EstimatorOnTasks(ModelOnTasks):
    """One of skmeta's task estimators, alone or at the end of a pipeline or search."""

    parts: Unwrapped
    n_jobs: int | None
    takes_known_groups: bool

    @classmethod
    def of(
        cls, model: Any, tasks: Any, support_size: Any, n_jobs: Any, takes_known_groups: bool
    ) -> "EstimatorOnTasks":
        """Read the tasks, and refuse those that the model has seen unless it may take them."""
        parts = unwrap_fitted(model, "certify")
        fitted = fitted_of(parts.estimator)
        checked = CheckedTasks.read(parts.transform(tasks), fitted.packer("score", support_size))
        if not takes_known_groups and holds_tasks(tasks):
            required(try_steps(parts.steps, tasks))
        summary = checked.summary
        is_certifiable = _check_held_out(parts, tasks, summary, takes_known_groups)
        if takes_known_groups:
            fitted.warn_if_uncertified(summary.n_support, summary.n_classes.max())
        cap = fitted.measured.error_cap
        return cls(
            checked=checked,
            is_certifiable=is_certifiable,
            target="classes" if cap is None else "numbers",
            cap=cap,
            parts=parts,
            n_jobs=n_jobs or parts.estimator.n_jobs,
            takes_known_groups=takes_known_groups,
        )

    @property
    def fitted(self) -> Fitted:
        """The result of the estimator's fit."""
        return fitted_of(self.parts.estimator)

    def labels(self) -> list[Any]:
        shared = self.fitted.shared_labels
        return super().labels() if shared is None else shared.tolist()

    def predictions(self, positions: np.ndarray, needs_probabilities: bool) -> PredictionSource:
        summary, device = self.summary, self.parts.estimator.device
        runner = self.fitted.runner(
            self.checked.store, summary.sizes, summary.n_classes, device, self.n_jobs
        )
        return runner.on_tasks(positions)

    def samples(self, positions: np.ndarray, scores: Scores) -> CertifiedSamples:
        seen = self.fitted.seen
        doubts = []
        if "episodes" not in self.summary.novel(positions):  # Those are about the seen pool.
            doubts = seen.doubts(self._hashes_that_must_be_new(positions))
        samples = tasks_as_samples(self.summary, positions, HeldOut(), tuple(doubts), seen)
        samples = samples.with_proviso(frozen_part(self.fitted.predictor.model))
        return behind(self.parts.steps, samples)

    def _hashes_that_must_be_new(self, positions: np.ndarray) -> np.ndarray:
        if not self.takes_known_groups:
            sketch = self.summary.sketch
            return sketch.hashes[sketch.owners >= 0]
        # A known group's support may well be old rows.
        packs = self.packs(positions)
        return np.concatenate([packed.hashes[packed.query_entries()] for packed in packs])


def _check_held_out(
    parts: Unwrapped, tasks: Any, summary: TaskSummary, takes_known_groups: bool
) -> np.ndarray:
    """Refuse tasks that the model or its steps have seen, and return a mask of those to certify."""
    seen = fitted_of(parts.estimator).seen
    overlap = None if takes_known_groups else seen.overlap(summary)
    is_certifiable = summary.certifiable[summary.groups]

    if parts.steps and not overlap:
        groups, numbers = number_tasks(tasks)
        is_marked_by_step = np.array(numbers.certifiable)[groups] & ~is_certifiable
        # A task that resembles one of the fit has just been judged to do so by chance: it stays.
        is_chance = np.isin(summary.fingerprints[is_marked_by_step, 0], seen.fingerprints).all()
        if not (is_chance or takes_known_groups):
            overlap = "a step of the pipeline learned from some of them"
        is_certifiable |= is_marked_by_step
    if overlap:
        raise ValueError(
            f"These tasks are not held out: {overlap}. Pass new tasks, or use the fitted "
            "certificate, from skmeta.get_certificate. For later rows of known groups, use "
            "skmeta.Monitor."
        )
    return is_certifiable
