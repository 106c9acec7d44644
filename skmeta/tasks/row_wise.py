"""Telling whether fitted steps treat each row on its own."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.preprocessing import FunctionTransformer

from ..data.containers import (
    column_names,
    columns_of,
    count_rows,
    is_table,
    take_rows,
    to_numpy,
    unshared,
)

MIXES_ROWS = "gives a row another result alone than among others"
# Of a column's spread. A statistic of the batch moves a row by more, and a solver by less.
LEEWAY = 0.2


def needs_trying(step: Any) -> bool:
    """Return whether a step runs a function, or a transformer that is not scikit-learn's own."""
    if isinstance(step, list | tuple):
        return any(map(needs_trying, step))
    if not type(step).__module__.startswith("sklearn."):
        return hasattr(type(step), "transform")
    settings = step.get_params(deep=False) if hasattr(step, "get_params") else {}
    return isinstance(step, FunctionTransformer) or needs_trying(list(settings.values()))


def rows_to_try(X: Any, related: Iterable[int] = ()) -> Any:
    """Return a copy of the first rows, of the first with a gap, and of the ``related`` ones."""
    places = [*range(min(6, count_rows(X))), *related]
    if isinstance(X, pd.DataFrame | np.ndarray):
        has_gap = np.reshape(pd.isna(X), (len(X), -1)).any(axis=1)
        places.append(has_gap.argmax())
    return unshared(take_rows(X, np.unique(places)))


def is_row_wise(transform: Callable[[Any], Any], rows: Any) -> bool:
    """Return False if a few rows are seen to get other numbers together than apart.

    An error of ``transform`` on all of them is passed on.
    """
    n_rows = count_rows(rows)
    try:
        with np.errstate(all="ignore"):
            together = numbers_of(transform(unshared(rows)))
    except Exception as error:
        error.add_note(f"A step must take any rows, and skmeta tried this one on {n_rows} of them.")
        raise
    if len(together) != n_rows:
        return True
    halves = [slice(n_rows // 2), slice(n_rows // 2, None)]
    for piece in [*(slice(i, i + 1) for i in range(n_rows)), *halves]:
        with suppress(Exception), np.errstate(all="ignore"):  # A step may need more rows.
            if differs(numbers_of(transform(unshared(take_rows(rows, piece)))), together, piece):
                return False
    return True


def differs(
    found: pd.DataFrame, whole: pd.DataFrame, piece: slice = slice(None), leeway: float = LEEWAY
) -> bool:
    """Return whether these numbers are clearly not those of that piece of the whole."""
    if whole.empty or len(found) != len(whole.iloc[piece]):
        return False  # The step squeezes, or joins frames by their index.
    shared = whole.columns.intersection(found.columns)
    expected = whole[shared].to_numpy()
    known = np.nan_to_num(expected, posinf=0, neginf=0)
    rounding = 2e-3 * np.abs(known).max(axis=0) + 1e-6  # Enough for half precision.
    allowed = leeway * np.ptp(known, axis=0) + rounding
    return not np.isclose(found[shared], expected[piece], 0, allowed, equal_nan=True).all()


def numbers_of(rows: Any) -> pd.DataFrame:
    """Return those columns that can be read as numbers."""
    if is_table(rows):
        columns = dict(zip(column_names(rows), columns_of(rows), strict=True))
    else:
        try:
            cells = rows.toarray() if issparse(rows) else to_numpy(rows)
            cells = cells.reshape(len(cells), -1)
        except Exception:  # Such as rows of unequal length, for a later step to read.
            return pd.DataFrame()
        if cells.dtype.kind in "biuf":
            return pd.DataFrame(cells, dtype=np.float64)
        columns = dict(enumerate(cells.T))
    numbers = {}
    for name, column in columns.items():
        with suppress(TypeError, ValueError):
            numbers[name] = column.astype(np.float64)
    return pd.DataFrame(numbers, index=range(count_rows(rows)))
