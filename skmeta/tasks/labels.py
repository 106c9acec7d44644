"""The user's own labels: checking them, and numbering them within a task."""

from typing import Any

import numpy as np

from .rows import to_numpy


def read_labels(y: Any, n_rows: int, name: str = "y") -> np.ndarray:
    if y is None:
        raise ValueError(f"{name} is missing. Give one label for each of the {n_rows} rows.")
    labels = to_numpy(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.shape != (n_rows,):
        raise ValueError(
            f"{name} has shape {labels.shape}, but there are {n_rows} rows. Give one label per row."
        )
    if labels.dtype.kind == "O" or (labels.dtype.kind == "U" and isinstance(y, list | tuple)):
        labels = _of_one_type(np.ravel(np.array(y, dtype=object)).tolist(), labels, name)
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all():
            raise ValueError(f"{name} contains NaN or infinity. Drop the rows without a label.")
        if (labels != np.round(labels)).any():
            raise ValueError(
                f"{name} is continuous (it holds {labels[labels != np.round(labels)][0]}); "
                "expected class labels. Bin the values into classes."
            )
    elif labels.dtype.kind not in "biuUO":
        raise ValueError(f"{name} holds {labels.dtype}; expected strings or integers.")
    return labels


def _of_one_type(values: list[Any], labels: np.ndarray, name: str) -> np.ndarray:
    if all(isinstance(value, str) for value in values):
        return labels
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return np.array(values)
    kinds = sorted({type(value).__name__ for value in values})
    raise ValueError(
        f"{name} holds {' and '.join(kinds)}; expected only strings or only integers. Drop rows "
        "without a label, and convert the others."
    )


def number_labels(labels: np.ndarray, n_support: int) -> tuple[np.ndarray, int, np.ndarray]:
    """A task's distinct labels, how many are in its support, and each row's place among them.

    The support's labels come first, sorted. Labels that only the queries have follow.
    """
    distinct = np.unique(labels)
    codes = distinct.searchsorted(labels)
    in_support = np.zeros(len(distinct), dtype=bool)
    in_support[codes[:n_support]] = True
    if in_support.all():
        return distinct, len(distinct), codes
    order = np.argsort(~in_support, kind="stable")
    return distinct[order], int(in_support.sum()), np.argsort(order)[codes]


def join_labels(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate labels. Unlike numpy, refuse to turn numbers into strings."""
    parts = [part for part in parts if len(part)]
    if len({part.dtype.kind in "UO" for part in parts}) > 1:
        raise ValueError("Some labels are strings and others are numbers. Use one type.")
    return np.concatenate(parts)
