"""Keeping a measurement tied to the pipeline's steps that its rows passed, as they were then."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from .._pickling import Versioned
from ..data.containers import take_rows, unshared
from ..tasks.row_wise import MIXES_ROWS, N_TRIED, is_row_wise
from ..tasks.steps import callers, flattened, is_skipped, learning_step_around
from ..tasks.task import holds_tasks
from .step_marks import Marks, changed_part, marks_of


def steps_around(estimator: Any) -> tuple[str | None, list[Marks]]:
    """Name a step that learned from the data of the calling `fit`, or else mark all its steps."""
    if name := learning_step_around():
        return name, []
    pipelines: dict[Pipeline, Any] = {}  # From the innermost outward, each with its data.
    for method, caller, X in callers():
        is_another = isinstance(caller, Versioned) and caller is not estimator
        if is_another or (isinstance(caller, Pipeline) and method == "_fit"):
            break  # The estimator is a part of another one, or of an earlier step.
        if isinstance(caller, Pipeline):
            pipelines[caller] = X
    if not pipelines:
        return None, []
    steps = flattened([step for each in reversed(pipelines) for _, step in each.steps[:-1]])
    mixing_step, marks = try_steps(steps, sample_of(pipelines.popitem()[1]))
    return mixing_step and f"{mixing_step}, which {MIXES_ROWS},", marks


def sample_of(X: Any) -> Any:
    """Return a copy of the first few rows or tasks, or None if they come as a stream."""
    with suppress(LookupError, TypeError, ValueError):
        if holds_tasks(X):
            return [X[place] for place in range(min(2, len(X)))]
        return unshared(take_rows(X, slice(N_TRIED)))
    return None


def try_steps(steps: list[Any], sample: Any) -> tuple[str | None, list[Marks]]:
    """Run the steps on a sample. Name one that mixes rows, if any, and return each one's marks.

    What a step changes as it transforms, such as a counter, gets no mark. If that swayed its
    results much, the rows that are tried twice would show it.
    """
    trials = [_Trial(step) for step in steps]
    # A step need not work on so few rows. Then the steps after it stay untried.
    with suppress(Exception), np.errstate(all="ignore"):
        for trial in trials:
            if sample is None or is_skipped(trial.step):
                continue
            if holds_tasks(sample):  # A TaskTransformer has tried its rows in its own fit.
                trial.transform(sample[:1])
            elif not is_row_wise(trial.transform, sample):
                return type(trial.step).__name__, []
            sample = trial.transform(sample)
    return None, [trial.marks for trial in trials]


def still_true(marks: Marks, step: Any) -> Marks:
    """Return those of the marks that the step has now too."""
    now = marks_of(step)
    return {path: mark for path, mark in marks.items() if now.get(path) == mark}


def check_unchanged(steps: list[Any], marks: list[Marks], remedy: str) -> None:
    """Raise if a step has changed since it was marked.

    They are counted from the last, since a part of a pipeline speaks of rows as they reach it.
    """
    for step, of_step in zip(reversed(steps), reversed(marks), strict=False):
        path = changed_part(of_step, step)
        if path is not None:
            names = re.findall(r"\.(\w+)", path)
            change = f"the {names[-1]} in {type(step).__name__}" if names else "a whole step"
            raise ValueError(
                f"The model was not measured behind these steps as they are now: {change} has "
                f"changed. {remedy} A step of your own may change what has 'cache' in its name."
            )


class _Trial:
    """A step that is being tried, with the marks that every call has left as they were."""

    def __init__(self, step: Any) -> None:
        self.step, self.marks = step, marks_of(step)

    def transform(self, X: Any) -> Any:
        try:
            return self.step.transform(X)
        finally:
            self.marks = still_true(self.marks, self.step)
