"""Keeping a measurement tied to the pipeline's steps that its rows passed, as they were then."""

import re
from collections.abc import Iterable
from typing import Any

from sklearn.pipeline import Pipeline

from .._pickling import Versioned
from ..evidence.evidence import Refusal
from ..tasks.row_wise import MIXES_ROWS, is_row_wise, needs_trying, rows_to_try
from ..tasks.steps import TaskTransformer, callers, flattened, is_skipped
from ..tasks.task import holds_tasks
from ..tasks.task_wise import is_task_wise
from ..tasks.transforming import RowStep
from .step_marks import Marks, changed_part, is_stock, marks_of, still_true

_MIXES_ROWS = Refusal(
    f"A step in front of the model {MIXES_ROWS}, so these rows prove nothing about later ones. "
    "Learn such statistics from other rows, as a frozen scaler does. Leave an id's means and lags "
    "to GroupedClassifier or GroupedRegressor."
)
_MIXES_TASKS = Refusal(
    "A step in front of the model gives a task another result beside other tasks, so these tasks "
    "prove nothing about later ones. Learn such statistics in a step of skmeta.make_task_pipeline."
)
_N_TRIED_TASKS = 3


def try_steps_around(
    estimator: Any, takes_tasks: bool = False, related: Iterable[int] = ()
) -> list[Marks] | Refusal:
    """Do as `try_steps` does, for the pipelines whose `fit` is now fitting the estimator."""
    pipelines: dict[Pipeline, Any] = {}  # From the innermost outward, each with its data.
    for method, caller, X in callers():
        is_another = isinstance(caller, Versioned) and caller is not estimator
        if is_another or (isinstance(caller, Pipeline) and method == "_fit"):
            break  # The estimator is a part of another one, or of an earlier step.
        if isinstance(caller, Pipeline):
            pipelines[caller] = X
    steps = flattened([step for each in reversed(pipelines) for _, step in each.steps[:-1]])
    if not steps:
        return []
    X = pipelines.popitem()[1]
    if takes_tasks and not holds_tasks(X):  # The steps make the tasks, which a few rows cannot.
        return list(map(marks_of, steps))
    return try_steps(steps, X, related)


def try_steps(steps: list[Any], X: Any, related: Iterable[int] = ()) -> list[Marks] | Refusal:
    """Run the steps on a little of ``X``, and return their marks, or why they void a claim.

    The marks leave out what the steps change as they transform, such as a log of their calls.
    ``related`` are rows that may sway each other, such as those of one id.
    """
    marks = list(map(marks_of, steps))
    used = [step for step in steps if not is_skipped(step)]
    while used and not needs_trying(_row_transformer(used[-1])):
        used.pop()
    few = _few_of(X, related) if used else None
    if few is None:
        return marks
    n_calls = 0

    def transform(rows: Any) -> Any:
        nonlocal n_calls
        for step in used:
            rows = step.transform(rows)
        n_calls += 1
        if n_calls <= 2:  # These differ in their rows, and so in anything that is kept of them.
            marks[:] = map(still_true, marks, steps)
        return rows

    try:
        if all(isinstance(step, TaskTransformer) for step in used):
            for task in few[:2]:  # Each step has tried rows in its own fit.
                transform([task])
        elif holds_tasks(X):
            if not is_task_wise(transform, few):
                return _MIXES_TASKS
        elif not is_row_wise(transform, few):
            return _MIXES_ROWS
    except Exception as error:  # Its text could hold data, and a refusal is saved.
        return Refusal(
            "The steps in front of the model could not be run again on a little of their input "
            f"({type(error).__name__}), to see that no part of it sways another. Let them take "
            "a few rows or tasks and leave their input as it was."
        )
    return list(map(still_true, marks, steps))


def _few_of(X: Any, related: Iterable[int]) -> Any:
    """Return the first tasks or a few rows, or None if there is no way to take some."""
    try:
        if holds_tasks(X):
            return [getattr(X, "iloc", X)[place] for place in range(min(_N_TRIED_TASKS, len(X)))]
        return rows_to_try(X, related)
    except Exception:  # Such as a stream, or a lazy table.
        return None


def check_unchanged(steps: list[Any], marks: list[Marks], remedy: str) -> None:
    """Raise unless these are the marked steps. A model without steps speaks of its own input."""
    if steps and len(steps) != len(marks):
        raise ValueError(
            f"The model was not measured behind these steps, but behind {len(marks) or 'no'} "
            f"step{'s' * (len(marks) != 1)}. {remedy}"
        )
    for step, of_step in zip(steps, marks, strict=False):
        path = changed_part(of_step, step)
        if path is None:
            continue
        names = re.findall(r"\.(\w+)", path)
        change = f"'{names[-1]}', which {type(step).__name__} uses," if names else "a whole step"
        hint = " If it can change no result, put 'cache' in its name to have it left out."
        raise ValueError(
            f"The model was not measured behind these steps as they are now: {change} has "
            f"changed. {remedy}{'' if is_stock(_row_transformer(step)) else hint}"
        )


def _row_transformer(step: Any) -> Any:
    return step.transformer if isinstance(step, TaskTransformer | RowStep) else step
