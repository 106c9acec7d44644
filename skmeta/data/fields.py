"""One column of a table: its kind, and reading its values as that kind."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from .containers import as_seconds, distinct_values, lost_zone_error
from .dates import (
    DATE_PATTERN,
    NUMBER_FORMATS,
    date_readings,
    dates_of_numbers,
    number_spelling,
    split_zones,
)
from .fingerprints import canonical_id
from .texts import GAPS, PARSERS, Parsed, UnreadableError, kind_of_text
from .zones import best_clocks, clocks_of, on_clock

Values = Any  # Floats with NaN for gaps or, for levels, a pandas.Categorical of text.

GAP = ""  # The level of a missing value.
# A CSV file turns "NA" into a gap, and "true" into a boolean. So each list is one level.
EQUIVALENT_LEVELS = ([GAP, *sorted(GAPS)], ["0", "false", "no"], ["1", "true", "yes"])
_NUMERIC_OBJECTS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")
_PLURALS = {"number": "numbers", "duration": "durations", "time": "dates", "level": "text"}

_VERSION = r"\d\d?\.\d\d?\.\d\d"


@dataclass(frozen=True)
class Field:
    """A Field describes one column of a schema, and reads later columns in the same way.

    ``kind`` is one of:

    - "number", "duration" or "time";
    - "level": text or categories;
    - "rank": an ordered categorical that serves as the order;
    - "empty": it had only gaps in ``fit``, and so is never read.
    """

    name: str
    kind: str
    spelling: str | None = None  # How text wrote its numbers or dates, such as "day first".
    zone: str | None = None
    offset: float = 0.0  # The zone's largest offset from UTC, in seconds.
    is_all_words: bool = False  # No level could come back from a file as a number or a date.
    ranks: tuple[str, ...] = ()  # The levels of a "rank", in their order.
    # The named zones on whose clock its times may have been. Without any, they are read in UTC.
    clocks: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, column: pd.Series) -> "Field":
        """Describe a column of features that ``fit`` got."""
        kind = _kind_of_column(name, column)
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        if is_categorical and kind != "empty" and not _are_all_dates(name, column):
            return cls(name, "level", is_all_words=kind == "level" and _are_words(name, column))
        return cls._of_kind(name, column, kind)

    @classmethod
    def of_order(cls, name: str, column: pd.Series, period: Any) -> "Field":
        """Describe the column that orders the rows, given the estimator's ``period``."""
        kind = _kind_of_column(name, column)
        is_ranked = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
        if is_ranked and kind in ("level", "time") and not _are_all_dates(name, column):
            return cls(name, "rank", ranks=tuple(map(level_key, column.cat.categories)))
        field = cls._of_kind(name, column, kind)
        if kind != "number" or not isinstance(period, str):
            return field
        numbers = field.read(column)
        if spelling := number_spelling(numbers, period):
            return cls(name, "time", spelling)
        _check_no_years_and_weeks(name, numbers)
        return field

    @classmethod
    def _of_kind(cls, name: str, column: pd.Series, kind: str) -> "Field":
        if kind in ("level", "empty"):
            return cls(name, kind, is_all_words=_are_words(name, column))
        parsed = cls(name, kind)._parse(column, kind)
        return cls(name, kind, parsed.spelling)._with_zone(column, parsed, slice(None))

    def with_zone_of(self, column: pd.Series, rows: np.ndarray) -> "Field":
        """Return the field with the zone that only these rows show."""
        return self._with_zone(column, self._parse(column, self.kind), rows) if self.zone else self

    def _with_zone(self, column: pd.Series, parsed: Parsed, rows: np.ndarray | slice) -> "Field":
        if parsed.offsets is None or np.isnan(parsed.offsets[rows]).all():
            return self
        moments, offsets = parsed.values[rows], parsed.offsets[rows]
        offset = float(np.nanmax(offsets))
        zone = str(getattr(column.dtype, "tz", f"UTC{offset / 3600:+g}"))
        return replace(self, zone=zone, offset=offset, clocks=clocks_of(zone, moments, offsets))

    def __str__(self) -> str:
        return f"{self.kind} in {self.zone}" if self.zone else self.kind

    def clocks_followed(
        self, column: pd.Series, id_of_row: np.ndarray, had: np.ndarray
    ) -> np.ndarray:
        """Narrow ``had``, a mask of `clocks` by ids, by the offsets of the ids' rows."""
        if _kind_of_column(self.name, column) not in ("time", "level"):
            return had
        parsed = self._parse(column, "time")
        if parsed.offsets is None:
            return had
        return best_clocks(self.clocks, parsed.values, parsed.offsets, id_of_row, had)

    def read(
        self,
        column: pd.Series,
        is_order: np.ndarray | bool = False,
        may_follow: np.ndarray | bool = True,
    ) -> Values:
        """Return a column's values, and refuse a column whose kind has changed since ``fit``.

        ``is_order`` is a mask of the rows that this column is to put in order, and
        ``may_follow`` one of `clocks` by rows.
        """
        if self.kind == "empty":
            return np.full(len(column), np.nan)
        if self.kind == "level":
            return self._read_levels(column)
        if self.kind == "rank":
            return self._read_ranks(column)
        new_kind = _kind_of_column(self.name, column)
        if new_kind == "empty":
            return np.full(len(column), np.nan)
        if new_kind == "number" and self.spelling in NUMBER_FORMATS:
            return self._read_times(column, self._parse_numbers_as_dates(column))
        parsed = self._parse(column, self.kind_to_parse(column, new_kind))
        if self.kind == "time":
            return self._read_times(column, parsed, is_order, may_follow)
        is_infinite = np.isinf(parsed.values)
        if is_infinite.any():
            raise ValueError(
                f"Column {self.name!r} holds infinity in row {is_infinite.argmax()}. Replace it "
                "with a number, or with a gap."
            )
        return parsed.values

    def kind_to_parse(self, column: pd.Series, found: str) -> str:
        """Return the kind to parse a column as, or refuse one that is ``found`` to be another."""
        # Text that is no number or date is parsed all the same, which names the value in the way.
        if found not in (self.kind, "level"):
            raise self._changed_kind_error(column, _PLURALS[found])
        return self.kind

    def _parse(self, column: pd.Series, kind: str) -> Parsed:
        """Return a column of numbers, durations or times as floats, with NaN for gaps."""
        if _holds_text(column):
            return self._parse_text(column, kind)
        if kind == "number":
            return Parsed(column.to_numpy(np.float64, na_value=np.nan))
        if kind == "duration":
            return Parsed(as_seconds(column.to_numpy("timedelta64[us]")))
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.start_time
        local_seconds = as_seconds(column.dt.tz_localize(None).to_numpy("datetime64[us]"))
        if column.dt.tz is None:
            return Parsed(local_seconds)
        utc_seconds = as_seconds(column.dt.tz_convert(None).to_numpy("datetime64[us]"))
        return Parsed(utc_seconds, offsets=(local_seconds - utc_seconds).round())

    def _parse_text(self, column: pd.Series, kind: str) -> Parsed:
        texts, is_present, codes = _distinct_texts(self.name, column)
        try:
            parsed = PARSERS[kind](texts[is_present], self.spelling)
        except UnreadableError as error:
            raise ValueError(f"Column {self.name!r} {error}") from None

        def of_rows(of_texts: np.ndarray) -> np.ndarray:
            values = np.full(len(texts) + 1, np.nan)  # The last serves nulls, whose code is -1.
            values[np.flatnonzero(is_present)] = of_texts
            return values[codes]

        offsets = None if parsed.offsets is None else of_rows(parsed.offsets)
        return Parsed(of_rows(parsed.values), parsed.spelling, offsets)

    def _parse_numbers_as_dates(self, column: pd.Series) -> Parsed:
        assert self.spelling is not None
        numbers = self._parse(column, "number").values
        seconds = dates_of_numbers(numbers, self.spelling)
        is_unread = np.isnan(seconds) & ~np.isnan(numbers)
        if is_unread.any():
            raise ValueError(
                f"Column {self.name!r} held dates written as {self.spelling} in fit, and now holds "
                f"{numbers[is_unread][0]:.12g}. Mend it, or fit again with period='week' for "
                "weeks, or with period=1 for plain numbers."
            )
        return Parsed(seconds)

    def _read_times(
        self,
        column: pd.Series,
        parsed: Parsed,
        is_order: np.ndarray | bool = False,
        may_follow: np.ndarray | bool = True,
    ) -> np.ndarray:
        """Return times on the local clock. In the order, an hour off would misplace a label."""
        self._check_zone(column, parsed.offsets)
        if not self.clocks or parsed.offsets is None:
            return parsed.values
        times, is_guess = on_clock(self.clocks, parsed.values, parsed.offsets, may_follow)
        is_guess &= is_order
        if is_guess.any():
            raise ValueError(
                f"Column {self.name!r} was in {self.zone} in fit, which does not tell the local "
                f"time of {str(column.iloc[is_guess.argmax()])[:40]!r}, as the clocks may have "
                "changed. Convert it to the local zone with .dt.tz_convert; if it is in that "
                "zone, convert the table of fit too."
            )
        return times

    def _check_zone(self, column: pd.Series, offsets: np.ndarray | None) -> None:
        """Refuse times that have lost or gained a zone, unless that zone is UTC."""
        if self.zone is not None and offsets is None and self.offset != 0:
            raise lost_zone_error(self.name, self.zone, _example(column))
        if self.zone is None and offsets is not None and np.nan_to_num(offsets).any():
            raise ValueError(
                f"Column {self.name!r} had no zone in fit, and now has one, as in "
                f"{_example(column)!r}. Convert it to the clock of fit, and drop the zone with "
                ".dt.tz_localize(None)."
            )

    def _read_levels(self, column: pd.Series) -> pd.Categorical:
        if self.is_all_words and not _holds_text(column) and column.notna().any():
            raise self._changed_kind_error(column, _PLURALS[_kind_of_column(self.name, column)])
        values, codes = distinct_values(self.name, column)
        texts = [v.strip() if isinstance(v, str) else level_key(v) for v in values]
        # The gap comes last, to serve nulls, whose code is -1.
        level_codes, levels = pd.factorize(np.array([*texts, GAP], object))
        return pd.Categorical.from_codes(level_codes[codes], pd.Index(levels, dtype=object))

    def _read_ranks(self, column: pd.Series) -> np.ndarray:
        """Return each value's position in the order, which a later column may extend."""
        ranks = self.ranks
        if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
            categories = tuple(map(level_key, column.cat.categories))
            if categories[: len(ranks)] == ranks:
                ranks = categories
        position_of = {rank: float(position) for position, rank in enumerate(ranks)}
        values, codes = distinct_values(self.name, column)
        positions = []
        for value in values:
            if level_key(value) not in position_of:
                raise ValueError(
                    f"Column {self.name!r} holds {value!r}, which has no place in its order. Pass "
                    "an ordered categorical whose categories start with those of fit."
                )
            positions.append(position_of[level_key(value)])
        return np.array([*positions, np.nan])[codes]

    def _changed_kind_error(self, column: pd.Series, new_kind: str) -> ValueError:
        return ValueError(
            f"Column {self.name!r} held {_PLURALS[self.kind]} in fit, and now holds {new_kind}, "
            f"such as {_example(column)!r}. Convert it to what it was."
        )


def level_key(value: Any) -> str:
    """Return one key for all spellings of a level: letter case, spaces and type do not count."""
    return str(canonical_id(value))


def _holds_text(column: pd.Series) -> bool:
    """Return whether a column holds text, or objects such as dates that are read as text."""
    if column.dtype.kind in "biufmM" or isinstance(column.dtype, pd.PeriodDtype):
        return False
    is_object = column.dtype == object
    return not (is_object and pd.api.types.infer_dtype(column.dropna()) in _NUMERIC_OBJECTS)


def _kind_of_column(name: str, column: pd.Series) -> str:
    """Return "number", "duration", "time", "level" or "empty", judged from the values."""
    if _holds_text(column):
        texts, is_present, codes = _distinct_texts(name, column)
        counts = np.bincount(codes[codes >= 0], minlength=len(texts))
        return kind_of_text(texts[is_present], counts[is_present]) if is_present.any() else "empty"
    if column.isna().all():
        return "empty"
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        return "time"
    return "duration" if column.dtype.kind == "m" else "number"


def _distinct_texts(name: str, column: pd.Series) -> tuple[pd.Series, np.ndarray, np.ndarray]:
    """Return the distinct values as tidy text, which of them are not gaps, and the rows' codes."""
    values, codes = distinct_values(name, column)
    tidy = [" ".join(str(value).split()).lower().replace("−", "-") for value in values]
    is_present = np.array([text not in GAPS for text in tidy], bool)
    return pd.Series(tidy, dtype=str), is_present, codes


def _are_words(name: str, column: pd.Series) -> bool:
    """Return whether no value of a column looks like a number, a date or a boolean."""
    texts = _distinct_texts(name, column)[0]
    return not texts.str.fullmatch(r"[-+\d.:/e ]+|true|false|yes|no").any()


def _are_all_dates(name: str, column: pd.Series) -> bool:
    """Return whether every value of a column can be read as a date, and not as a version."""
    texts, is_present, _ = _distinct_texts(name, column)
    texts = texts[is_present]
    if not texts.str.fullmatch(DATE_PATTERN).all() or texts.str.fullmatch(_VERSION).any():
        return False
    readings = date_readings(split_zones(texts)[0], None)
    return any(not np.isnan(times).any() for times in readings.values())


def _check_no_years_and_weeks(name: str, numbers: np.ndarray) -> None:
    """Refuse numbers that look like years with weeks, but do not count them as ISO 8601 does."""
    years, weeks = np.divmod(numbers[~np.isnan(numbers)], 100)
    if years.min() >= 1900 and years.min() < years.max() < 2100 and weeks.max() <= 54:
        raise ValueError(
            f"Column {name!r} seems to hold a year and a week or month, but not all of its values "
            "are months or ISO weeks. Convert it with pandas.to_datetime(format=...), or pass "
            "period=1 for plain numbers."
        )


def _example(column: pd.Series) -> str:
    return str(column.dropna().iloc[0])[:40]
