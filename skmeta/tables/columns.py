"""A user's table as pandas columns by name, whichever library holds it."""

from dataclasses import dataclass
from difflib import get_close_matches
from itertools import compress
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from ..data.containers import as_pandas, check_holds_rows, column_names, is_table, spelled, to_numpy


@dataclass(frozen=True, eq=False)
class RawTable:
    columns: dict[str, pd.Series]  # In the table's order. An array's are named by position.
    has_names: bool

    @classmethod
    def of(cls, X: Any) -> "RawTable":
        check_holds_rows(X)
        if not is_table(X):
            dtype = object if isinstance(X, list | tuple) else None
            cells = check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X")
            if np.ma.is_masked(X):
                cells = np.where(X.mask, None, cells)
            return cls({str(j): pd.Series(values) for j, values in enumerate(cells.T)}, False)
        names = spelled(column_names(X))
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"Several columns share the names {repeated}. Give each its own.")
        table = nw.from_native(X, eager_only=True)
        if len(table) == 0:
            raise ValueError("X has no rows. Pass at least one.")
        columns = dict(zip(names, map(as_pandas, table.iter_columns()), strict=True))
        return cls(columns, names != spelled(range(len(names))))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def check_lacks_target(self, y: Any) -> None:
        name = y if isinstance(y, str) else getattr(y, "name", None)
        if isinstance(name, str) and name in self.columns:
            if isinstance(y, str):
                raise ValueError(f"y must hold the targets: pass y=X.pop({name!r}).")
            if np.array_equal(to_numpy(y).astype(str), self.columns[name].to_numpy().astype(str)):
                raise ValueError(f"The target {name!r} is also a column of X. Drop it from X.")

    def find(self, wanted: Any, parameter: str) -> str:
        """The name of the column that a parameter gives by name or by position."""
        names = list(self.columns)
        (name,) = spelled([wanted])
        if name in self.columns:
            return name
        if isinstance(wanted, Integral) and -len(names) <= int(wanted) < len(names):
            return names[int(wanted)]
        remedy = f"Its columns are {names[:20]}. If it is the index, call reset_index()."
        lowered = {known.lower(): known for known in names}
        if not self.has_names:
            remedy = f"X has no column names, so pass a position below {len(names)}."
        elif len(names) == 1:
            remedy = f"Its only column is {names[0][:60]!r}: check the file's separator."
        elif close := get_close_matches(name.lower(), lowered, 1):
            remedy = f"Did you mean {lowered[close[0]]!r}?"
        raise ValueError(f"{parameter}={wanted!r} is not a column of X. {remedy}")

    def named_as(self, names: list[str], had_names: bool, owner: str) -> "RawTable":
        """With the columns that ``owner`` was fitted on. Without names, they go by position."""
        if self.has_names and had_names:
            missing = sorted(set(names) - set(self.columns))
            new = sorted(set(self.columns) - set(names))
            if missing or new:
                problems = [
                    f"Columns {missing} are missing: add them, with gaps where a value is unknown.",
                    f"Columns {new} are new: drop them, or fit again with them.",
                ]
                raise ValueError(" ".join(compress(problems, (missing, new))))
            return self
        if len(self.columns) != len(names):
            raise ValueError(
                f"X has {len(self.columns)} features, but {owner} is expecting {len(names)} "
                "features as input. Pass the columns that fit got."
            )
        return RawTable(dict(zip(names, self.columns.values(), strict=True)), had_names)
