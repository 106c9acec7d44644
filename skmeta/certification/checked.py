"""Sets, intervals and abstention through pipelines and searches, which do not pass them on."""

from typing import Any

import numpy as np

from .selection import checked_parts


def predict_set(
    fitted: Any, X: Any, alpha: float = 0.1, delta: float | None = None, **options: Any
) -> np.ndarray:
    """The ``predict_set`` of the classifier inside a fitted pipeline or search.

    As `get_certificate` does, it pays for a search's candidates, and refuses a pipeline in which a
    step learned from the certified data. ``options`` are those of the method.
    """
    return _call(fitted, "predict_set", X, alpha, delta, **options)


def predict_interval(
    fitted: Any, X: Any, alpha: float = 0.1, delta: float | None = None, **options: Any
) -> np.ndarray:
    """As `predict_set`, for a regressor's ``predict_interval``."""
    return _call(fitted, "predict_interval", X, alpha, delta, **options)


def can_answer(
    fitted: Any, X: Any, max_error: float = 0.05, delta: float = 0.05, **options: Any
) -> np.ndarray:
    """As `predict_set`, for ``can_answer``."""
    return _call(fitted, "can_answer", X, max_error, delta, **options)


def _call(
    fitted: Any, name: str, X: Any, *arguments: Any, n_candidates: int = 1, **options: Any
) -> np.ndarray:
    found, n_searched = checked_parts(fitted, name)
    if not hasattr(found.estimator, name):
        raise TypeError(
            f"{type(found.estimator).__name__} has no {name}: a classifier has sets, and a "
            "regressor intervals."
        )
    method = getattr(found.estimator, name)
    return method(found.transform(X), *arguments, n_candidates=n_candidates * n_searched, **options)
