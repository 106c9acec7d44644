"""A foreign model's `Predictions` for one task."""

from typing import Any

import numpy as np
from sklearn.base import clone

from ..data.containers import count_rows, to_numpy, unshared
from ..data.labels import join_labels, read_labels, read_numbers, read_targets
from ..tasks.predictions import ClassPredictions, NumberPredictions, Predictions
from ..tasks.task import Task

_ANSWER = "The model's prediction"


def ask(model: Any, task: Task, question: str) -> Predictions:
    """``question`` is "classes", "probabilities" or "numbers"."""
    n_queries = count_rows(task.X_query)
    sizes = np.array([n_queries])
    y = read_targets(task.y_support, count_rows(task.X_support))
    outputs, answers = _call(model, task, y, question)
    if question == "numbers":
        truth = read_numbers(task.y_query, n_queries)
        return NumberPredictions(sizes, read_numbers(answers, n_queries, _ANSWER), truth)
    if question == "classes":
        outputs, best = np.unique(_read_answers(answers, n_queries), return_inverse=True)
        probabilities = (best[:, None] == np.arange(len(outputs))).astype(np.float64)
    else:
        probabilities = _read_probabilities(answers, (n_queries, len(outputs)))
    names, truth = np.unique(read_labels(task.y_query, n_queries), return_inverse=True)
    places = {name: place for place, name in enumerate(outputs.tolist())}
    codes = np.array([places.setdefault(name, len(places)) for name in names.tolist()])
    labels = join_labels([outputs, names[codes >= len(outputs)]])
    return ClassPredictions(sizes, probabilities, codes[truth], [labels], None)


def _call(model: Any, task: Task, y: np.ndarray, question: str) -> tuple[np.ndarray, Any]:
    """The classes of the columns of any probabilities, and what the model said."""
    support = unshared(task.X_support)
    queries = unshared(task.X_query)
    classes = np.unique(y)
    if not hasattr(model, "__sklearn_tags__"):
        return classes, model(support, y.copy(), queries)
    try:
        refitted = clone(model).fit(support, y)
    except ValueError:
        if question == "numbers" or len(classes) != 1:
            raise
        # Many classifiers refuse a single class, which leaves only one answer.
        shape = (count_rows(queries), 1)
        return classes, np.ones(shape) if question == "probabilities" else np.full(shape, classes)
    if question != "probabilities":
        return classes, refitted.predict(queries)
    if not hasattr(refitted, "predict_proba"):
        raise ValueError(
            f"This loss needs probabilities, and {type(model).__name__} has no predict_proba. "
            "Wrap it in CalibratedClassifierCV, or choose another loss."
        )
    return np.asarray(refitted.classes_), refitted.predict_proba(queries)


def _read_answers(answers: Any, n_queries: int) -> np.ndarray:
    labels = read_targets(answers, n_queries, _ANSWER)
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise ValueError(
            f"{_ANSWER} holds fractions, but the targets look like classes. Return labels, or for "
            "a regression pass loss='absolute_error'."
        )
    return labels


def _read_probabilities(answers: Any, shape: tuple[int, int]) -> np.ndarray:
    values = to_numpy(answers)
    is_table = values.shape == shape and values.dtype.kind in "biuf"
    if not (is_table and (values >= 0).all() and np.allclose(values.sum(1), 1, atol=1e-3)):
        raise ValueError(
            f"This loss needs probabilities of shape {shape}, whose rows add up to 1; got shape "
            f"{values.shape}. A function gives a column for each of np.unique(y_support)."
        )
    return values.astype(np.float64)
