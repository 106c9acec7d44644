"""Whether an estimator is being fitted behind a step that learns."""

import inspect
from typing import Any

from sklearn.pipeline import Pipeline

from .pipeline import learns


def learning_step_before(estimator: Any) -> str | None:
    """The name of such a step, in any pipeline whose ``fit`` is running this estimator's.

    scikit-learn tells a step nothing of its pipeline, so this looks up the stack of calls.
    Otherwise ``pipeline[-1]`` would hand out the guarantees that the pipeline is refused.
    """
    frame = inspect.currentframe()
    while frame is not None:
        is_fit = frame.f_code.co_name.startswith("fit")
        caller = frame.f_locals.get("self") if is_fit else None
        if isinstance(caller, Pipeline) and _ends_in(caller, type(estimator)):
            for _, step in caller.steps[:-1]:
                if learns(step):
                    return type(step).__name__
        frame = frame.f_back
    return None


def _ends_in(model: Any, kind: type) -> bool:
    """A search fits clones, so it is the kind that tells."""
    while not isinstance(model, kind):
        model = (
            model.steps[-1][1] if isinstance(model, Pipeline) else getattr(model, "estimator", None)
        )
        if model is None:
            return False
    return True
