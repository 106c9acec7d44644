"""What kind of values a column holds, and reading a later column as that same kind."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..data.containers import as_seconds, distinct_values
from ..data.fingerprints import canonical_id
from .parsing import (
    GAPS,
    Parsed,
    UnreadableError,
    kind_of_text,
    parse_durations,
    parse_numbers,
    parse_times,
)

GAP = ""  # The level of a missing value.
Values = Any  # Floats with NaN for gaps or, for levels, a pandas.Categorical of text.

_PARSERS = {"number": parse_numbers, "duration": parse_durations, "time": parse_times}
_NUMERIC_OBJECTS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")
_PLURALS = {"number": "numbers", "duration": "durations", "time": "dates", "level": "text"}


@dataclass(frozen=True)
class Field:
    """One column of a schema.

    ``kind`` is "number", "duration", "time", "level", "rank" (an ordered categorical that serves as
    the order), "empty" (only gaps at fit, so never read) or "number or time" (in a model of format
    2, which did not record which).
    """

    name: str
    kind: str
    spelling: str | None = None  # Of numbers or dates that came as text.
    zone: str | None = None
    offset: float = 0.0  # The zone's largest from UTC, in seconds.
    is_all_words: bool = False  # No level could come back as a number or a date.
    ranks: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, column: pd.Series, is_order: bool = False) -> "Field":
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        kind = _kind_of(name, column)
        if is_categorical and is_order and kind == "level" and column.cat.ordered:
            return cls(name, "rank", ranks=tuple(map(level_key, column.cat.categories)))
        if is_categorical and not is_order and kind not in ("time", "empty"):
            return cls(name, "level", is_all_words=kind == "level" and _are_words(name, column))
        if kind in ("level", "empty"):
            return cls(name, kind, is_all_words=_are_words(name, column))
        parsed = cls(name, kind)._parsed(column, kind)
        if parsed.offset is None:
            return cls(name, kind, parsed.spelling)
        zone = str(getattr(column.dtype, "tz", f"UTC{parsed.offset / 3600:+g}"))
        return cls(name, kind, parsed.spelling, zone, parsed.offset)

    def __str__(self) -> str:
        return f"{self.kind} in {self.zone}" if self.zone else self.kind

    def read(self, column: pd.Series) -> Values:
        if self.kind == "empty":
            return np.full(len(column), np.nan)
        if self.kind == "level":
            return self._levels(column)
        if self.kind == "rank":
            return self._ranks(column)
        found = _kind_of(self.name, column)
        if found == "empty":
            return np.full(len(column), np.nan)
        if found == "level":  # Parsing then names the value that is in the way.
            found = self.kind.split()[0]
        if self.kind not in (found, "number or time"):
            raise self._changed(column, _PLURALS[found])
        parsed = self._parsed(column, found)
        if self.kind == "time":
            self._check_zone(column, parsed.offset)
        if (is_infinite := np.isinf(parsed.values)).any():
            raise ValueError(
                f"Column {self.name!r} holds infinity in row {is_infinite.argmax()}. Replace it "
                "with a number, or with a gap."
            )
        return parsed.values

    def _parsed(self, column: pd.Series, kind: str) -> Parsed:
        if _holds_text(column):
            texts, is_present, codes = _texts(self.name, column)
            try:
                parsed = _PARSERS[kind](texts[is_present], self.spelling)
            except UnreadableError as error:
                raise ValueError(f"Column {self.name!r} {error}") from None
            values = np.full(len(texts) + 1, np.nan)
            values[np.flatnonzero(is_present)] = parsed.values
            return Parsed(values[codes], parsed.spelling, parsed.offset)
        if kind == "number":
            return Parsed(column.to_numpy(np.float64, na_value=np.nan))
        if kind == "duration":
            return Parsed(as_seconds(column.to_numpy("timedelta64[us]")))
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.start_time
        clocks = as_seconds(column.dt.tz_localize(None).to_numpy("datetime64[us]"))
        if column.dt.tz is None:
            return Parsed(clocks)
        moments = as_seconds(column.dt.tz_convert(None).to_numpy("datetime64[us]"))
        return Parsed(moments, offset=float(np.nanmax(clocks - moments)))

    def _check_zone(self, column: pd.Series, offset: float | None) -> None:
        """A clock time without a zone can be read in only one way if the zone is UTC."""
        if self.zone is not None and offset is None and self.offset != 0:
            raise ValueError(
                f"Column {self.name!r} had the zone {self.zone} in fit, and now has none, as in "
                f"{_example(column)!r}. Say which its clock shows, with .dt.tz_localize(...)."
            )
        if self.zone is None and offset:
            raise ValueError(
                f"Column {self.name!r} had no zone in fit, and now has one, as in "
                f"{_example(column)!r}. Convert it to the clock of fit, and drop the zone with "
                ".dt.tz_localize(None)."
            )

    def _levels(self, column: pd.Series) -> pd.Categorical:
        if self.is_all_words and not _holds_text(column) and column.notna().any():
            raise self._changed(column, _PLURALS[_kind_of(self.name, column)])
        values, codes = distinct_values(self.name, column)
        texts = [v.strip() if isinstance(v, str) else level_key(v) for v in values]
        places, levels = pd.factorize(np.array([*texts, GAP], object))
        return pd.Categorical.from_codes(places[codes], pd.Index(levels, dtype=object))

    def _ranks(self, column: pd.Series) -> np.ndarray:
        ranks = self.ranks
        if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
            longer = tuple(map(level_key, column.cat.categories))
            ranks = longer if longer[: len(ranks)] == ranks else ranks
        places = {rank: float(place) for place, rank in enumerate(ranks)}
        values, codes = distinct_values(self.name, column)
        if unknown := [value for value in values if level_key(value) not in places]:
            raise ValueError(
                f"Column {self.name!r} holds {unknown[0]!r}, which has no place in its order. Pass "
                "an ordered categorical whose categories start with those of fit."
            )
        return np.array([*(places[level_key(value)] for value in values), np.nan])[codes]

    def _changed(self, column: pd.Series, found: str) -> ValueError:
        return ValueError(
            f"Column {self.name!r} held {_PLURALS[self.kind]} in fit, and now holds {found}, such "
            f"as {_example(column)!r}. Convert it to what it was."
        )


def level_key(value: Any) -> str:
    """One key for the spellings of a level: its letter case, spaces and type do not count."""
    return str(canonical_id(value))


def _holds_text(column: pd.Series) -> bool:
    """Or objects, such as dates, which are read through their text."""
    if column.dtype.kind in "biufmM" or isinstance(column.dtype, pd.PeriodDtype):
        return False
    is_object = column.dtype == object
    return not (is_object and pd.api.types.infer_dtype(column.dropna()) in _NUMERIC_OBJECTS)


def _kind_of(name: str, column: pd.Series) -> str:
    if _holds_text(column):
        texts, is_present, codes = _texts(name, column)
        counts = np.bincount(codes[codes >= 0], minlength=len(texts))
        return kind_of_text(texts[is_present], counts[is_present]) if is_present.any() else "empty"
    if column.isna().all():
        return "empty"
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        return "time"
    return "duration" if column.dtype.kind == "m" else "number"


def _texts(name: str, column: pd.Series) -> tuple[pd.Series, np.ndarray, np.ndarray]:
    """The distinct values as tidy text, which of them are no gaps, and each row's place."""
    values, codes = distinct_values(name, column)
    tidy = [" ".join(str(value).split()).lower().replace("−", "-") for value in values]
    is_present = np.array([text not in GAPS for text in tidy], bool)
    return pd.Series(tidy, dtype=str), is_present, codes


def _are_words(name: str, column: pd.Series) -> bool:
    texts = _texts(name, column)[0]
    return not texts.str.fullmatch(r"[-+\d.:/e ]+|true|false|yes|no").any()


def _example(column: pd.Series) -> str:
    return str(column.dropna().iloc[0])[:40]
