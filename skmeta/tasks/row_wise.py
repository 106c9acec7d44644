"""Telling whether a fitted step treats each row on its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import issparse

from ..data.containers import columns_of, count_rows, is_table, take_rows, to_numpy, unshared

N_TRIED = 8
MIXES_ROWS = "gives a row another result alone than among others"
_TOLERANCE = 0.05  # Of a column's largest value. Solvers and half precision stay well below it.


def is_row_wise(transform: Callable[[Any], Any], rows: Any) -> bool:
    """Return whether the first and last of a few rows get the same numbers alone as together."""
    n_rows = min(N_TRIED, count_rows(rows))
    together = _numbers_of(transform(unshared(take_rows(rows, slice(n_rows)))))
    allowed = _TOLERANCE * np.abs(np.nan_to_num(together)).max(0) + 1e-6
    for place in (0, n_rows - 1):
        alone = _numbers_of(transform(unshared(take_rows(rows, slice(place, place + 1)))))
        if len(alone) != 1 or len(together) != n_rows:
            continue  # It squeezes, or joins frames by their index. Then nothing can be compared.
        if alone.shape[1:] != together.shape[1:]:
            return False
        if not np.isclose(alone[0], together[place], 0, allowed, equal_nan=True).all():
            return False
    return True


def _numbers_of(rows: Any) -> np.ndarray:
    """Return the cells as floats, with zeros in place of a column of anything else."""
    if is_table(rows):
        return np.column_stack([_numbers_of(column) for column in columns_of(rows)])
    cells = rows.toarray() if issparse(rows) else to_numpy(rows)
    return cells.astype(np.float64) if cells.dtype.kind in "biuf" else np.zeros(len(cells))
