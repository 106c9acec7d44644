"""The result of a fit, and running it over new tasks."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from ..adaptation.encoded_tasks import EncodedTasks
from ..adaptation.predictor import Predictor
from ..adaptation.running import Runner
from ..bounds import CertificateWarning
from ..bounds.evidence import Evidence, Refusal
from ..data.labels import check_known_labels
from ..data.row_format import first_non_finite_row
from ..evidence.measuring import DefaultLoss
from ..independence.seen import SeenData
from ..networks.runtime import autograd_enabled
from ..tasks.packed import PackedTasks
from ..tasks.packing import NOT_FINITE, Packer, Purpose, TaskStore
from ..tasks.predictions import Predictions
from ..tasks.splitting import GroupNumbers
from ..tasks.targets import Classes
from ..tasks.task import Task, as_sequence
from ..training.net import MetaNet
from .building import Blueprint
from .plan import Plan
from .scheme import Measured


@dataclass(frozen=True, eq=False)
class NewTasks:
    """Tasks that a fitted model has read."""

    runner: Runner
    groups: np.ndarray  # Of each task, numbered from 0.

    def predictions(self) -> list[Predictions]:
        return self.runner.predictions(np.arange(len(self.groups)))

    def losses(self, loss: Any) -> np.ndarray:
        return self.runner.losses([loss], np.arange(len(self.groups)))[0]


@dataclass(frozen=True, eq=False)
class Fitted:
    """Never changed after `fit`, so adapted models can share it."""

    plan: Plan
    blueprint: Blueprint
    module: nn.Module  # The whole of it, which the model's body may have cut in two.
    predictor: Predictor
    measured: Measured
    seen: SeenData
    nets: dict[str, MetaNet]  # Of each phase that ran.
    choices: dict[str, Any]  # By the name of the parameter.

    @property
    def evidence(self) -> Evidence | Refusal:
        return self.measured.evidence

    @property
    def default_loss(self) -> DefaultLoss:
        return DefaultLoss(self.blueprint.target, self.measured.error_cap)

    @property
    def shared_labels(self) -> np.ndarray | None:
        target = self.blueprint.target
        return target.labels if isinstance(target, Classes) else None

    def packer(self, purpose: Purpose, support_size: int | float | None = None) -> Packer:
        model = self.predictor.model
        takes_empty = model.learner.takes_empty_support
        is_table = bool(self.measured.by_support)  # Its new ids are answered by any learner.
        return Packer(
            self.blueprint.row_format,
            support_size or self.plan.support_size,
            purpose,
            model.target,
            takes_empty_support=is_table or (takes_empty and not model.has_per_task_labels),
        )

    def read(self, tasks: Any, purpose: Purpose, device: Any, n_jobs: Any) -> NewTasks:
        survey = _Survey()
        store = TaskStore(as_sequence(tasks), self.packer(purpose), survey)
        sizes, n_support, n_classes = np.concatenate(survey.sizes, axis=1)
        self.warn_if_uncertified(n_support, int(n_classes.max()))
        runner = self.runner(store, sizes, n_classes, device, n_jobs)
        return NewTasks(runner, np.array(survey.groups))

    def runner(
        self, store: TaskStore, sizes: np.ndarray, n_classes: np.ndarray, device: Any, n_jobs: Any
    ) -> Runner:
        self.check_labels(store.labels)
        predictor = self.predictor.on(device)
        with autograd_enabled():
            encoded = EncodedTasks(store, predictor.model)
        return Runner(predictor, encoded, sizes, int(n_classes.max()), n_jobs)

    def predict_packed(self, packed: PackedTasks, device: Any, n_jobs: Any) -> list[Predictions]:
        """For tasks that this package has packed, and so need no checks."""
        runner = self.runner(
            TaskStore.holding(packed), packed.sizes, packed.n_classes, device, n_jobs
        )
        return runner.predictions(np.arange(len(packed)))

    def check_labels(self, labels: Iterable[Any]) -> None:
        if self.shared_labels is not None:
            remedy = "For new labels, fit with label_space='per_task'."
            check_known_labels(labels, self.shared_labels, remedy)

    def warn_if_uncertified(self, n_support: np.ndarray | int, n_classes: int) -> None:
        """``n_support``: of one task, or of each."""
        typical_support = self.measured.typical_support
        least_support = self.measured.least_support
        most_classes = self.measured.most_classes
        problems = []
        if least_support and 2 * (least := np.min(n_support)) <= least_support:
            problems.append(f"{least} support rows, against at least {least_support}")
        elif typical_support and 2 * (typical := int(np.median(n_support))) < typical_support:
            problems.append(f"{typical} support rows, against a typical {typical_support}")
        if self.predictor.model.has_per_task_labels and 0 < most_classes < n_classes:
            problems.append(f"{n_classes} classes, against at most {most_classes}")
        if problems:
            warnings.warn(
                f"The fitted certificate does not cover a task with {' and '.join(problems)} in "
                "fit. Pass held-out ones to skmeta.certify, or calibrate the model from adapt.",
                CertificateWarning,
                stacklevel=4,
            )

    def read_rows(self, X: Any) -> Any:
        rows = self.blueprint.row_format.read(X)
        if (bad := first_non_finite_row(rows)) is not None:
            raise ValueError(f"Row {bad} of X {NOT_FINITE}")
        if rows.shape[0] == 0:
            raise ValueError("X has no rows. Pass at least one.")
        return rows


class _Survey:
    def __init__(self) -> None:
        self._numbers = GroupNumbers()
        self.groups: list[int] = []
        self.sizes: list[np.ndarray] = []

    def __call__(self, tasks: list[Task], packed: PackedTasks) -> None:
        self.groups += [self._numbers.add(t, i) for i, t in enumerate(tasks, len(self.groups))]
        self.sizes.append(np.stack([packed.sizes, packed.n_support, packed.n_classes]))
