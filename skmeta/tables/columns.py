"""The columns of a raw table, read as numbers, times or levels, whichever library holds them."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import date, datetime
from difflib import get_close_matches
from functools import cached_property
from numbers import Integral
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import check_array

from ..data.frames import column_names, is_table, spelled
from ..data.ids import canonical_id
from ..data.rows import check_holds_rows
from ..data.times import as_seconds, holds_times
from ..tasks.splitting import is_nan

Kind = Literal["number", "date", "level"]
GAP = ""
_ISO_DATE = re.compile(r"\s*\d{4}-\d\d-\d\d([T ]\d\d:|\s*$)")
_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\s*", re.IGNORECASE)
_FRACTION = re.compile(r"\W{0,2}[\d., ]*\d[.,]\d+\W{0,2}")


def is_gap(value: Any) -> bool:
    return value is None or is_nan(value) or (isinstance(value, str) and not value.strip())


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: np.ndarray
    is_categorical: bool = False  # By its type, whatever its values look like.

    def take(self, rows: np.ndarray) -> "Column":
        return Column(self.name, self.values[rows], self.is_categorical)

    def kind(self) -> Kind:
        if self.is_categorical:
            return "level"
        if self.values.dtype.kind in "biufmM":
            return "date" if self.values.dtype.kind == "M" else "number"
        present = [value for value in self._distinct[0] if not is_gap(value)]
        texts = [value for value in present if isinstance(value, str)]
        if texts:
            return self._kind_of_text(texts)
        return "date" if any(isinstance(v, date | np.datetime64) for v in present) else "number"

    def numbers(self) -> np.ndarray:
        """As float64, with times in seconds and NaN for gaps."""
        values = self.values
        if values.dtype.kind in "OUST":
            distinct, codes = self._distinct
            values = np.array([self._number(value) for value in distinct], np.float64)[codes]
        elif values.dtype.kind in "mM":
            values = as_seconds(values)
        if np.isinf(values).any():
            raise ValueError(
                f"Column {self.name!r} holds infinity in row {np.isinf(values).argmax()}. Replace "
                "it with a number, or with a gap."
            )
        return values.astype(np.float64)

    def levels(self) -> tuple[list[str], np.ndarray]:
        """The distinct values, spelled one way, and each row's place among them."""
        distinct, codes = self._distinct
        return [GAP if is_gap(value) else str(canonical_id(value)) for value in distinct], codes

    @cached_property
    def _distinct(self) -> tuple[list[Any], np.ndarray]:
        if self.values.dtype.kind in "biufmM":
            distinct, codes = np.unique(self.values, return_inverse=True)
            return list(distinct), codes
        places: dict[Hashable, int] = {}
        try:
            found = [places.setdefault(value, len(places)) for value in self.values.tolist()]
        except TypeError as error:
            raise TypeError(
                f"Column {self.name!r} holds nested values ({error}). Each argument must be a "
                "string, a date or a number: flatten the column, or drop it."
            ) from None
        return list(places), np.array(found, np.int64)

    def _kind_of_text(self, texts: list[str]) -> Kind:
        """Whole numbers in text are codes. Dates and fractions are what a CSV file left as text."""
        if all(map(_ISO_DATE.match, texts)):
            return "date"
        n_fractions = sum(bool(_FRACTION.fullmatch(text)) for text in texts)
        if n_fractions and all(map(_NUMBER.fullmatch, texts)):
            return "number"
        if n_fractions > max(10, len(texts) / 2):
            raise self._not_a_number(next(t for t in texts if not _NUMBER.fullmatch(t)))
        return "level"

    def _number(self, value: Any) -> float:
        if is_gap(value):
            return np.nan
        try:
            if isinstance(value, str) and _ISO_DATE.match(value):
                value = datetime.fromisoformat(value.strip())
            boxed = np.array([value], object)
            return float(as_seconds(boxed)[0] if holds_times(boxed) else value)
        except (TypeError, ValueError):
            raise self._not_a_number(value) from None

    def _not_a_number(self, value: Any) -> ValueError:
        return ValueError(
            f"Column {self.name!r} holds numbers or dates, but also {str(value)[:40]!r}. Convert "
            "it to numbers or dates, with gaps for what is missing; or to a categorical type."
        )


@dataclass(frozen=True, eq=False)
class RawTable:
    columns: dict[str, Column]  # In the table's order. An array's are named by position.
    has_names: bool

    @classmethod
    def of(cls, X: Any) -> "RawTable":
        check_holds_rows(X)
        if not is_table(X):
            dtype = object if isinstance(X, list | tuple) else None
            cells = check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X")
            if np.ma.is_masked(X):
                cells = np.where(X.mask, None, cells)
            return cls({str(j): Column(str(j), values) for j, values in enumerate(cells.T)}, False)
        names = spelled(column_names(X))
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"Several columns share the names {repeated}. Give each its own.")
        table = nw.from_native(X, eager_only=True)
        if len(table) == 0:
            raise ValueError("X has no rows. Pass at least one.")
        columns = {
            name: Column(name, series.to_numpy(), series.dtype in (nw.Categorical, nw.Enum))
            for name, series in zip(names, table.iter_columns(), strict=True)
        }
        return cls(columns, names != spelled(range(len(names))))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())).values)

    def take(self, rows: np.ndarray) -> "RawTable":
        """``rows`` must rise."""
        if len(rows) == len(self):
            return self
        return RawTable(
            {n: column.take(rows) for n, column in self.columns.items()}, self.has_names
        )

    def find(self, wanted: Any, parameter: str) -> str:
        """The name of the column that a parameter gives by name or by position."""
        names = list(self.columns)
        (name,) = spelled([wanted])
        if name in self.columns:
            return name
        if isinstance(wanted, Integral) and -len(names) <= int(wanted) < len(names):
            return names[int(wanted)]
        remedy = f"Its columns are {names[:20]}. If it is the index, call reset_index()."
        if not self.has_names:
            remedy = f"X has no column names, so pass a position below {len(names)}."
        elif close := get_close_matches(name.lower(), names, 1):
            remedy = f"Did you mean {close[0]!r}?"
        raise ValueError(f"{parameter}={wanted!r} is not a column of X. {remedy}")

    def named_as(self, names: list[str], had_names: bool, owner: str) -> "RawTable":
        """With the columns that ``owner`` was fitted on. Without names, they go by position."""
        if self.has_names and had_names:
            missing = sorted(set(names) - set(self.columns))
            new = sorted(set(self.columns) - set(names))
            if missing or new:
                raise ValueError(
                    f"Columns {missing} are missing and {new} are new. Pass the columns that fit "
                    "got; one that is unknown for a row may hold gaps."
                )
            return self
        if len(self.columns) != len(names):
            raise ValueError(
                f"X has {len(self.columns)} features, but {owner} is expecting {len(names)} "
                "features as input. Pass the columns that fit got."
            )
        renamed = zip(names, self.columns.values(), strict=True)
        return RawTable({n: Column(n, c.values, c.is_categorical) for n, c in renamed}, had_names)
