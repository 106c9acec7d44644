"""scikit-learn's checks of ``X`` and ``y``, for all that may be the rows of a task."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils.validation import validate_data

from ..data.frames import check_same_rows, column_names, is_table, time_columns
from ..data.rows import check_holds_rows, indexable, to_numpy
from .layout import TableLayout


def validate_rows(estimator: Any, X: Any, y: Any, **checks: Any) -> Any:
    """As ``validate_data``, but a table stays one if an array would lose its dates or its names."""
    check_holds_rows(X)
    check_same_rows(X, y=y)
    if nw.dependencies.is_pyarrow_chunked_array(y):
        y = to_numpy(y)
    if np.ma.is_masked(X) or np.ma.is_masked(y):
        raise ValueError(
            "X or y has masked cells, which are gaps. Drop those rows, or impute them."
        )
    X, y = (indexable(values) if hasattr(type(values), "detach") else values for values in (X, y))
    X, y = (to_numpy(values) if hasattr(type(values), "detach") else values for values in (X, y))
    if getattr(getattr(y, "dtype", None), "kind", "") == "T":
        y = y.astype(object)
    checks |= {"accept_sparse": "csr", "allow_nd": True}
    times = time_columns(X) if is_table(X) else ()
    names = column_names(X)
    has_other_names = not all(isinstance(name, str) for name in names)
    if not times and not has_other_names:
        return validate_data(estimator, X, y, **checks)
    checked = validate_data(estimator, TableLayout.of(X, times).arrange(X), y, **checks)
    return (X, checked[1]) if isinstance(checked, tuple) else X
