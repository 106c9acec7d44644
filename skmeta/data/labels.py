"""Reading a user's targets and weights, and matching labels with a model's classes."""

from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import column_or_1d

from .._warnings import warn
from .containers import check_same_rows, to_numpy
from .fields import Field
from .fingerprints import canonical_id, first_lookalikes
from .texts import TRUTHS


def read_labels(y: Any, n_rows: int, name: str = "y") -> np.ndarray:
    """Return class labels (strings, booleans or whole numbers) in the type that they came in."""
    labels = read_targets(y, n_rows, name)
    if labels.dtype.kind == "f":
        fractions = labels[labels != np.round(labels)]
        if len(fractions):
            raise ValueError(
                f"{name} is continuous (it holds {fractions[0]}); expected class labels. "
                "Bin the values into classes, or use a regressor."
            )
    return labels


def read_numbers(y: Any, n_rows: int, name: str = "y") -> np.ndarray:
    """Return a regression's targets as finite float64."""
    targets = read_targets(y, n_rows, name)
    if targets.dtype.kind in "UO" and n_rows:
        raise ValueError(
            f"{name} holds text (such as {str(targets[0])[:40]!r}); expected numbers. Convert it, "
            "or use a classifier."
        )
    return targets.astype(np.float64)


def read_targets(y: Any, n_rows: int, name: str = "y") -> np.ndarray:
    """Return labels or numbers, checked to be one for each row, of one type, and none missing.

    ``name`` is what an error calls them.
    """
    if y is None:
        raise ValueError(f"{name} is missing. Give one label for each of the {n_rows} rows.")
    targets = to_numpy(y)
    if targets.ndim == 2 and targets.shape[1] == 1:
        targets = targets[:, 0]
    if targets.shape != (n_rows,):
        raise ValueError(
            f"{name} has shape {targets.shape}, but there are {n_rows} rows. Give one label per "
            "row."
        )
    if np.ma.is_masked(y):
        raise ValueError(f"{name} has masked cells. Drop the rows without a label.")
    if targets.dtype.kind == "T":  # numpy's strings of any length.
        targets = targets.astype(object)
    if targets.dtype.kind == "O" or (targets.dtype.kind == "U" and isinstance(y, list | tuple)):
        targets = _of_one_type(np.ravel(np.array(y, dtype=object)).tolist(), targets, name)
    if targets.dtype.kind not in "biufUO":
        raise ValueError(f"{name} holds {targets.dtype}; expected strings or numbers. Convert it.")
    if targets.dtype.kind == "f" and not np.isfinite(targets).all():
        raise ValueError(f"{name} contains NaN or infinity. Drop the rows without a label.")
    return targets


def _of_one_type(values: list[Any], labels: np.ndarray, name: str) -> np.ndarray:
    """Return ``labels`` if the values are all strings, or an array of them if all are numbers."""
    if all(isinstance(value, str) for value in values):
        return labels
    if all(isinstance(value, int | float | np.number | np.bool_ | Decimal) for value in values):
        return np.array([float(v) if isinstance(v, Decimal) else v for v in values])
    kinds = sorted({type(value).__name__ for value in values})
    raise ValueError(
        f"{name} holds {' and '.join(kinds)}; expected only strings or only numbers. Drop rows "
        "without a label, and convert the others."
    )


def read_table_targets(
    X: Any, y: Any, n_rows: int, are_classes: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the rows that have a target, and those targets.

    Unlike a task's targets, a table's may have gaps, and its numbers may be written as text.
    """
    if y is None:
        raise ValueError("This requires y to be passed, but the target y is None.")
    check_same_rows(X, y=y)
    values = np.array(y, object) if isinstance(y, list | tuple) else to_numpy(y)
    values = column_or_1d(values, warn=True)
    if len(values) != n_rows:
        raise ValueError(f"y has {len(values)} entries for {n_rows} rows. Give one for each row.")
    if not are_classes:
        return _given_numbers(pd.Series(values))
    is_given = ~pd.isna(values)
    if values.dtype.kind in "OUT":
        is_given &= np.array([str(value).strip() not in ("", "?") for value in values.tolist()])
    labels = values[is_given]
    if np.ma.isMA(y):  # Its gaps have turned whole numbers into floats.
        labels = labels.astype(y.dtype)
    return is_given, read_labels(labels, len(labels))


def _given_numbers(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    if column.dtype.kind in "mM":
        raise ValueError("y holds dates or durations; expected numbers. Convert it.")
    numbers = Field("y", "number").read(column)
    is_given = ~np.isnan(numbers)
    return is_given, numbers[is_given]


def read_weights(sample_weight: Any, count: int, noun: str) -> np.ndarray:
    """Return one checked weight for each row or task, as ``noun`` says. None gives ones."""
    if sample_weight is None:
        return np.ones(count)
    weights = np.asarray(to_numpy(sample_weight), np.float64)
    weights = np.full(count, weights) if weights.ndim == 0 else weights
    is_valid = weights.shape == (count,) and np.all(weights >= 0) and 0 < weights.sum() < np.inf
    if not is_valid:
        raise ValueError(
            f"sample_weight must hold {count} finite, non-negative numbers, one per {noun}, and "
            "not all weights may be zero."
        )
    return weights


def number_labels(labels: np.ndarray, n_support: int) -> tuple[np.ndarray, int, np.ndarray]:
    """Return a task's distinct labels, how many its support has, and each row's code among them.

    The support's labels come first, sorted. Labels that only the queries have follow.
    """
    distinct = np.unique(labels)
    codes = distinct.searchsorted(labels)
    in_support = np.zeros(len(distinct), dtype=bool)
    in_support[codes[:n_support]] = True
    if in_support.all():
        return distinct, len(distinct), codes
    warn_of_spellings(distinct)
    order = np.argsort(~in_support, kind="stable")
    return distinct[order], int(in_support.sum()), np.argsort(order)[codes]


def join_labels(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate labels. Unlike numpy, refuse to turn numbers into strings."""
    arrays = [labels for labels in arrays if len(labels)]
    if len({labels.dtype.kind in "UO" for labels in arrays}) > 1:
        raise ValueError("Some labels are strings and others are numbers. Use one type.")
    return np.concatenate(arrays)


def classes_of(y: np.ndarray) -> np.ndarray:
    """Return the sorted classes, and refuse labels that look like one class spelled in two ways."""
    classes = np.unique(y)
    lookalikes = first_lookalikes(classes.tolist(), label_key)
    if lookalikes is not None:
        first, second = lookalikes
        raise ValueError(
            f"The labels {first!r} and {second!r} in y differ only in letter case, spaces or "
            "zeros. Spell each class one way; if they are two classes, rename one."
        )
    return classes


def class_codes(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each label's position among the classes, however it is spelled; -1 if it has none."""
    code_by_name = {name: code for code, name in enumerate(classes.tolist())}
    code_by_key = {_class_key(name): code for code, name in enumerate(classes.tolist())}
    distinct, distinct_of_row = np.unique(y, return_inverse=True)
    codes = [
        code_by_name.get(name, code_by_key.get(_class_key(name), -1)) for name in distinct.tolist()
    ]
    return np.array(codes, np.int64)[distinct_of_row]


def _class_key(label: Any) -> Any:
    """Return a label's key, with "true" and "yes" as "1", and "false" and "no" as "0"."""
    key = label_key(label)
    return str(int(TRUTHS[key])) if key in TRUTHS else key


def label_key(label: Any) -> Any:
    """Return one key for all spellings of a label. A single letter keeps its case."""
    is_letter = isinstance(label, str) and len(label.strip()) == 1
    return label.strip() if is_letter else canonical_id(label)


def warn_of_spellings(distinct: np.ndarray) -> None:
    """Warn if labels that count as different classes look like one, typed in several ways."""
    if distinct.dtype.kind not in "UO":
        return
    spellings: dict[Any, list[Any]] = {}
    for label in distinct.tolist():
        spellings.setdefault(label_key(label), []).append(label)
    alike = [labels for labels in spellings.values() if len(labels) > 1]
    if alike:
        warn(
            f"The labels {', '.join(map(str, alike[:3]))} differ only in letter case, spaces or "
            "zeros, and count as different classes. If they are the same, spell them one way."
        )


def check_known_labels(labels: Any, known: np.ndarray, remedy: str = "") -> None:
    """Warn of labels that a model can never answer with. If all are such, refuse them."""
    given = set(labels)
    unknown = sorted(given - set(known.tolist()), key=str)
    if not unknown:
        return
    problem = f"The labels {unknown[:10]} are not among the model's labels {known[:10].tolist()}"
    known_keys = set(map(label_key, known.tolist()))
    if any(label_key(label) in known_keys for label in unknown):
        remedy = "They differ only in type or spelling: write them as they were in fit."
    if len(unknown) == len(given):
        raise ValueError(f"{problem}. {remedy}".strip())
    warn(f"{problem}, and will never be predicted. {remedy}".strip())


def check_scored_labels(y: Any, known: np.ndarray) -> None:
    """Check the labels given to ``score`` for a wrong spelling or a wholly different set.

    A class that is simply new passes: its rows count as errors, like any others.
    """
    given = set(np.ravel(to_numpy(y)).tolist())
    names = set(known.tolist())
    keys = set(map(label_key, names))
    is_respelled = any(label_key(label) in keys for label in given - names)
    if is_respelled or (len(given) > 1 and given.isdisjoint(names)):
        check_known_labels(given, known)


def are_renumbered(labels: np.ndarray, known: np.ndarray) -> bool:
    """Return whether distinct labels are LabelEncoder's codes 0..k-1 for the k known ones."""
    is_range = labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(known)))
    return is_range and labels.tolist() != known.tolist()
