"""A user's table as pandas columns by name, whichever library holds it."""

from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from ..data.containers import (
    are_default_names,
    as_pandas,
    check_holds_rows,
    column_names,
    is_table,
    repeated_names_error,
    spelled,
    to_numpy,
)


@dataclass(frozen=True, eq=False)
class RawTable:
    """A RawTable holds a user's columns by name, before their values are read."""

    columns: dict[str, pd.Series]  # In the table's order. An array's are named by position.
    has_names: bool  # False for an array, and for a frame whose columns are named 0, 1, 2...

    @classmethod
    def of(cls, X: Any) -> "RawTable":
        """Return the columns of a dataframe, an array or a list of rows."""
        check_holds_rows(X)
        if not is_table(X):
            dtype = object if isinstance(X, list | tuple) else None
            cells = check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X")
            if np.ma.is_masked(X):
                cells = np.where(X.mask, None, cells)
            return cls({str(j): pd.Series(values) for j, values in enumerate(cells.T)}, False)
        names = spelled(column_names(X))
        repeated = sorted({name for name in names if names.count(name) > 1})
        if repeated:
            raise repeated_names_error(repeated)
        table = nw.from_native(X, eager_only=True)
        if len(table) == 0:
            raise ValueError("X has no rows. Pass at least one.")
        columns = dict(zip(names, map(as_pandas, table.iter_columns()), strict=True))
        return cls(columns, has_names=not are_default_names(names))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def check_lacks_target(self, y: Any) -> None:
        """Refuse a ``y`` that names one of the columns, or that is a copy of one."""
        name = y if isinstance(y, str) else getattr(y, "name", None)
        if isinstance(name, str) and name in self.columns:
            if isinstance(y, str):
                raise ValueError(f"y must hold the targets: pass y=X.pop({name!r}).")
            if np.array_equal(to_numpy(y).astype(str), self.columns[name].to_numpy().astype(str)):
                raise ValueError(f"The target {name!r} is also a column of X. Drop it from X.")

    def find(self, wanted: Any, parameter: str) -> str:
        """Return the name of the column that ``parameter`` gives by name or by position."""
        names = list(self.columns)
        (name,) = spelled([wanted])
        if name in self.columns:
            return name
        if isinstance(wanted, Integral) and -len(names) <= int(wanted) < len(names):
            return names[int(wanted)]
        raise ValueError(f"{parameter}={wanted!r} is not a column of X. {self._remedy_for(name)}")

    def _remedy_for(self, missing_name: str) -> str:
        names = list(self.columns)
        if not self.has_names:
            return f"X has no column names, so pass a position below {len(names)}."
        if len(names) == 1:
            return f"Its only column is {names[0][:60]!r}: check the file's separator."
        by_lower_case = {name.lower(): name for name in names}
        close = get_close_matches(missing_name.lower(), by_lower_case, 1)
        if close:
            return f"Did you mean {by_lower_case[close[0]]!r}?"
        return f"Its columns are {names[:20]}. If it is the index, call reset_index()."

    def named_as(self, names: list[str], had_names: bool, owner: str) -> "RawTable":
        """Return this table under the column names that the estimator ``owner`` was fitted on.

        Columns are matched by name if both tables have names, and else by position.
        """
        if self.has_names and had_names:
            self._check_has_exactly(names)
            return self
        if len(self.columns) != len(names):
            raise ValueError(
                f"X has {len(self.columns)} features, but {owner} is expecting {len(names)} "
                "features as input. Pass the columns that fit got."
            )
        return RawTable(dict(zip(names, self.columns.values(), strict=True)), had_names)

    def _check_has_exactly(self, names: list[str]) -> None:
        missing = sorted(set(names) - set(self.columns))
        new = sorted(set(self.columns) - set(names))
        problems = []
        if missing:
            problems.append(
                f"Columns {missing} are missing: add them, with gaps where a value is unknown."
            )
        if new:
            problems.append(f"Columns {new} are new: drop them, or fit again with them.")
        if problems:
            raise ValueError(" ".join(problems))
