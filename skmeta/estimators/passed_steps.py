"""Keeping a measurement tied to the pipeline's steps that its rows passed, as they were then."""

import re
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from sklearn.pipeline import Pipeline

from .._pickling import Versioned
from ..tasks.row_wise import MIXES_ROWS, is_row_wise, needs_trying, rows_to_try
from ..tasks.steps import TaskTransformer, callers, flattened, is_skipped
from ..tasks.task import holds_tasks
from .step_marks import Marks, changed_part, is_stock, marks_of, still_true

STEP_MIXES_ROWS = (
    f"A step in front of the model {MIXES_ROWS}, so these rows prove nothing about later ones. "
    "Learn such statistics from other rows, as a frozen scaler does. Leave an id's means and lags "
    "to GroupedClassifier or GroupedRegressor."
)


def try_steps_around(estimator: Any, related: Iterable[int] = ()) -> list[Marks] | None:
    """Do as `try_steps` does, for the pipelines whose `fit` is now fitting the estimator."""
    pipelines: dict[Pipeline, Any] = {}  # From the innermost outward, each with its data.
    for method, caller, X in callers():
        is_another = isinstance(caller, Versioned) and caller is not estimator
        if is_another or (isinstance(caller, Pipeline) and method == "_fit"):
            break  # The estimator is a part of another one, or of an earlier step.
        if isinstance(caller, Pipeline):
            pipelines[caller] = X
    steps = flattened([step for each in reversed(pipelines) for _, step in each.steps[:-1]])
    return try_steps(steps, pipelines.popitem()[1], related) if steps else []


def try_steps(steps: list[Any], X: Any, related: Iterable[int] = ()) -> list[Marks] | None:
    """Run the steps on a little of ``X``, and return their marks, or None if they mix rows.

    The marks leave out what the steps change as they transform, such as a log of their calls.
    ``related`` are rows that may sway each other, such as those of one id.
    """
    marks = list(map(marks_of, steps))
    used = [step for step in steps if not is_skipped(step)]
    while used and not needs_trying(_row_transformer(used[-1])):
        used.pop()
    if not used:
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

    with suppress(Exception):  # A stream cannot be tried, nor can steps that fail on one task.
        if holds_tasks(X):  # Each TaskTransformer has tried rows in its own fit.
            are_copied = all(isinstance(step, TaskTransformer) for step in used)
            for place in (0, 1):
                transform([X[place] if are_copied else deepcopy(X[place])])
        elif not is_row_wise(transform, rows_to_try(X, related)):
            return None
    return list(map(still_true, marks, steps))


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
    return step.transformer if isinstance(step, TaskTransformer) else step
