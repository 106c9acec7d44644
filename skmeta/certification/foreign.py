"""The trial of a scikit-learn classifier or regressor, or of a plain function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed

from ..bounds.evidence import Evidence
from ..data.containers import count_rows
from ..data.labels import read_targets
from ..estimators.few_shot import BaseFewShot
from ..evidence.claims import task_evidence, with_proviso
from ..evidence.kept import Mapper
from ..fitting.training_set import Reading
from ..losses.names import kind_of
from ..tasks.outcomes import Outcomes
from ..tasks.packing import naming_task
from ..tasks.targets import Classes, Numbers
from ..tasks.task import as_task
from .asking import ask
from .frozen import with_frozen_model
from .own import OwnTrial
from .stand_ins import stand_ins, with_pairs_split
from .trial import Trial

_TASKS_TO_TELL_TARGETS = 20


@dataclass(frozen=True, eq=False)
class ForeignTrial(Trial):
    model: Any
    tasks: Any  # With their own rows, and each with queries.
    n_jobs: int | None

    @classmethod
    def of(
        cls,
        model: Any,
        tasks: Any,
        support_size: Any,
        n_jobs: Any,
        target: str,
        takes_known_groups: bool,
    ) -> "ForeignTrial":
        for part in model.get_params().values() if hasattr(model, "get_params") else ():
            if isinstance(part, BaseFewShot):  # Its clones keep what it learned in fit.
                OwnTrial.of(part.estimator, tasks, support_size, n_jobs, takes_known_groups)
        numeric, packer = stand_ins(tasks, support_size)
        packer = replace(
            packer,
            target=Numbers() if target == "numbers" else Classes(),
            takes_empty_support=not _is_refitted(model),
        )
        reading = Reading.of(numeric, packer)
        is_certifiable = reading.summary.certifiable[reading.summary.groups]
        split = with_pairs_split(tasks, packer)
        return cls(reading, is_certifiable, target, None, model, split, n_jobs)

    def labels(self) -> list[Any]:
        if not hasattr(self.model, "classes_") or _is_refitted(self.model):
            return super().labels()
        return np.asarray(self.model.classes_).tolist()

    def _check_answers(self, outcomes: Outcomes) -> None:
        if outcomes.labels is None or _is_refitted(self.model):
            return
        answered = [outcomes.labels[place] for place in np.unique(outcomes.answers)]
        self.check_labels(self.labels() if hasattr(self.model, "classes_") else answered)

    def mapper(self, positions: np.ndarray, needs_probabilities: bool = False) -> Mapper:
        question = self.target
        if needs_probabilities:
            question = "probabilities"
            if self.target == "numbers":
                raise ValueError("A regressor has no probabilities. Use response_method='predict'.")

        def map_over_tasks(job: Callable[..., Any], *notes: np.ndarray) -> list[Any]:
            return Parallel(n_jobs=self.n_jobs)(
                delayed(_on_task)(
                    job, self.model, self.tasks[i], i, question, [n[[place]] for n in notes]
                )
                for place, i in enumerate(positions.tolist())
            )

        return map_over_tasks

    def _stated(self, positions: np.ndarray, losses: np.ndarray) -> Evidence:
        evidence = task_evidence("held-out", self.reading.summary, positions, losses=losses)
        if not _is_estimator(self.model):
            return with_proviso(evidence, "the function")
        if _is_refitted(self.model):
            remark = (
                f"This is about a {type(self.model).__name__} that is refitted on each task's "
                "labelled rows. To certify a fitted model as it is, wrap it in "
                "sklearn.frozen.FrozenEstimator."
            )
            evidence = replace(evidence, remarks=(remark,))
        return with_frozen_model(evidence, self.model)


def target_of(model: Any, tasks: Any, loss: Any, known: str | None) -> str:
    """What a foreign model predicts. For a function, the loss tells, or else the tasks do."""
    if _is_estimator(model) and (is_classifier(model) or is_regressor(model)):
        return "classes" if is_classifier(model) else "numbers"
    if _is_estimator(model) or isinstance(model, type) or not callable(model):
        raise TypeError(
            "certify needs a classifier, a regressor, or a function of (X_support, y_support, "
            f"X_query); got {type(model).__name__}."
        )
    if known:
        return known
    if loss is not None and kind_of(loss).target:
        return kind_of(loss).target
    for position in range(min(len(tasks), _TASKS_TO_TELL_TARGETS)):
        task = as_task(tasks[position], position)
        for X, y in ((task.X_support, task.y_support), (task.X_query, task.y_query)):
            with naming_task(position):
                values = np.zeros(0) if y is None else read_targets(y, count_rows(X))
            if values.dtype.kind == "f" and (values % 1).any():
                return "numbers"
    return "classes"


def _is_estimator(model: Any) -> bool:
    return hasattr(model, "__sklearn_tags__") and not isinstance(model, type)


def _is_refitted(model: Any) -> bool:
    while isinstance(model, Pipeline):
        model = model.steps[-1][1]
    return _is_estimator(model) and not isinstance(model, FrozenEstimator)


def _on_task(
    job: Callable[..., Any], model: Any, task: Any, position: int, question: str, notes: list[Any]
) -> Any:
    try:
        return job(ask(model, task, question), *notes)
    except Exception as error:
        error.add_note(f"Raised on task {position}.")
        raise
