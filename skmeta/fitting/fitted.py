"""The result of a fit: what it can certify, and running it over new tasks."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from .._warnings import warn
from ..bounds.certificate import CertificateWarning
from ..bounds.claim import SupportSizes
from ..data.labels import check_known_labels
from ..data.row_format import first_non_finite_row
from ..evidence.evidence import Evidence, Refusal
from ..evidence.of_losses import DefaultLoss, Question, evidence_of_kept
from ..evidence.thresholds import GroupThresholds
from ..learners.predictor import Predictor
from ..learners.runner import EncodedTasks, Runner
from ..tasks.packed import PackedTasks
from ..tasks.packing import NOT_FINITE, Packer, Purpose, TaskStore
from ..tasks.predictions import Predicted
from ..tasks.seen import SeenData
from ..tasks.splitting import GroupNumbers
from ..tasks.targets import Classes
from ..tasks.task import Task, as_sequence
from .building import Blueprint
from .net import MetaNet
from .plan import Plan
from .scheme import Measured

# Where sizes vary, this share of new tasks may fall outside the certified range by chance.
_CHANCE_SHARE = 0.2
FIT_ON_THAT_SIZE = "Fit on tasks of that size, or give this one as many labelled rows as fit had."


class NewTasks:
    """Tasks that have been read for a fitted model. Each array has an entry for each task."""

    def __init__(self, tasks: Any, packer: Packer) -> None:
        numbers = GroupNumbers()
        groups: list[int] = []
        counts: list[np.ndarray] = []

        def note(chunk: list[Task], packed: PackedTasks) -> None:
            for task in chunk:
                groups.append(numbers.add(task, len(groups)))
            counts.append(np.stack([packed.sizes, packed.n_support, packed.n_classes]))

        self.store = TaskStore(as_sequence(tasks), packer, note)
        self.groups = np.array(groups)
        self.sizes, self.n_support, self.n_classes = np.hstack(counts)


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that a fit leaves. It never changes afterwards, so adapted models can share it."""

    plan: Plan
    blueprint: Blueprint
    module: nn.Module  # The whole of it, which the model's body may have cut in two.
    predictor: Predictor
    measured: Measured
    seen: SeenData
    nets: dict[str, MetaNet]  # Of each phase that ran.
    choices: dict[str, Any]  # What each "auto" came to, by the name of its parameter.

    @property
    def default_loss(self) -> DefaultLoss:
        """The loss that the fit measured."""
        return DefaultLoss(self.blueprint.target, self.measured.error_cap)

    @property
    def shared_labels(self) -> np.ndarray | None:
        """The labels of the head, if all tasks share one."""
        target = self.blueprint.target
        return target.labels if isinstance(target, Classes) else None

    @property
    def certified_support(self) -> SupportSizes | None:
        """The sizes of the certified tasks' supports, if tasks were certified."""
        evidence = self.measured.evidence
        return None if isinstance(evidence, Refusal) else evidence.claim.support

    def evidence(self, question: Question) -> Evidence:
        """Return the evidence about a loss that the user names, or raise why there is none."""
        measured = self.measured
        return evidence_of_kept(measured.evidence, measured.kept, self.shared_labels, question)

    def thresholds(self, n_candidates: int, elementary: bool) -> GroupThresholds:
        """Return the thresholds that the certified tasks calibrate, or raise why there are none."""
        scenario = self.measured.evidence, self.measured.kept
        return GroupThresholds([scenario], n_candidates, elementary)

    def as_calibrated(self, task: Predicted, n_support: int | None) -> Predicted:
        """Return one task's predictions with the deviations that the thresholds are in."""
        scale = self.measured.support_scale
        return task if scale is None else scale.applied_to(task, np.array([n_support]))

    def packer(self, purpose: Purpose, support_size: int | float | None = None) -> Packer:
        """Return a packer that reads tasks as those of the fit were read."""
        frames = self.blueprint.frames
        return Packer(
            self.blueprint.row_format,
            support_size or self.plan.support_size,
            purpose,
            self.predictor.model.target,
            takes_empty_support=self.predictor.model.takes_empty_support,
            prepare=None if frames is None else partial(frames.encode_tasks, {}),
        )

    def runner(
        self, store: TaskStore, sizes: np.ndarray, n_classes: np.ndarray, device: Any, n_jobs: Any
    ) -> Runner:
        """Return a runner for tasks that have been read, given the rows and classes of each."""
        self.check_labels(store.labels)
        predictor = self.predictor.on(device)
        encoded = EncodedTasks(store, predictor.model)
        return Runner(predictor, encoded, sizes, int(n_classes.max()), n_jobs)

    def read_rows(self, X: Any) -> Any:
        """Check plain rows, and return them as the network takes them."""
        rows = self.blueprint.row_format.read(X)
        bad_row = first_non_finite_row(rows)
        if bad_row is not None:
            raise ValueError(f"Row {bad_row} of X {NOT_FINITE}")
        if rows.shape[0] == 0:
            raise ValueError("X has no rows. Pass at least one.")
        return rows

    def check_labels(self, labels: Iterable[Any]) -> None:
        """Warn of labels that a shared head lacks, and refuse them if it lacks all."""
        if self.shared_labels is not None:
            remedy = "For new labels, fit with label_space='per_task'."
            check_known_labels(labels, self.shared_labels, remedy)

    def check_calibrated_on_tasks(self) -> None:
        """Raise if the thresholds are for plain rows, and so hold for no other support."""
        if self.measured.is_of_plain_rows:
            raise ValueError(
                "fit(X, y) calibrates for new rows of that one problem, not for other supports. "
                "Pass rows to the estimator itself, or fit it on tasks."
            )

    def warn_if_uncertified(self, n_support: np.ndarray | int, n_classes: int) -> None:
        """Warn of tasks with far fewer labelled rows, or more classes, than the certified ones."""
        certified = self.certified_support
        if certified is None:
            return
        least, typical = np.min(n_support), int(np.median(n_support))
        most_classes = self.measured.most_classes

        problems = []
        if certified.least and 2 * least <= certified.least:
            problems.append(f"{least} support rows, against at least {certified.least}")
        elif 2 * typical < certified.typical:
            problems.append(f"{typical} support rows, against a typical {certified.typical}")
        if self.predictor.model.has_per_task_labels and 0 < most_classes < n_classes:
            problems.append(f"{n_classes} classes, against at most {most_classes}")
        if problems:
            warn(
                f"The fitted certificate does not cover a task with {' and '.join(problems)} in "
                "fit. Pass held-out ones to skmeta.certify, or calibrate the model from adapt.",
                CertificateWarning,
            )

    def size_mismatch(
        self, n_support: np.ndarray, n_classes: np.ndarray, is_one_task: bool = False
    ) -> str | None:
        """Return why the fit's calibration is not about tasks of these sizes, or None if it is."""
        certified, kept = self.certified_support, self.measured.kept
        if certified is None or isinstance(kept, Refusal):
            return None
        has_own_classes = self.predictor.model.has_per_task_labels

        ranges = [("labelled rows", n_support, certified.least, certified.most)]
        if has_own_classes:
            most_classes = self.measured.most_classes
            least_classes = min(most_classes, int(kept.outcomes.classes_per_task.min()))
            ranges.insert(0, ("classes", n_classes, least_classes, most_classes))

        allowed_share = 0 if certified.least == certified.most else _CHANCE_SHARE
        for noun, counts, least, most in ranges:
            outside = counts[(counts < least) | (counts > most)]
            if len(outside) > allowed_share * len(counts):
                sizes = f"{least}" if least == most else f"{least} to {most}"
                return f"A support has {outside[0]} {noun}, but fit calibrated on {sizes}."
        if is_one_task and has_own_classes and certified.most >= 2 * certified.least:
            return (
                f"fit calibrated on supports of {certified.least} to {certified.most} rows "
                "together, which says little of any one size."
            )
        return None
