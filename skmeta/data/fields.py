"""One column of a table: its kind, and reading its values as that kind.

Numbers, durations and times may come as text. This file decides which spelling a column has, and
refuses a column that can be read in two ways. Each function that takes ``texts`` gets a column's
distinct texts, in lower case, without gaps.
"""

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
    starts_of,
    times_inside,
)
from .fingerprints import canonical_id
from .zones import CLOCK_CHANGE, is_named, offsets_like, on_clock_of

Values = Any  # Floats with NaN for gaps or, for levels, a pandas.Categorical of text.

GAP = ""  # The level of a missing value.
GAPS = frozenset(
    {"", "?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "<na>"}
    | {"#n/a", "#value!", "#div/0!", "#num!", "#ref!"}
)
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMERIC_OBJECTS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")
_PLURALS = {"number": "numbers", "duration": "durations", "time": "dates", "level": "text"}

_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
_VERSION = r"\d\d?\.\d\d?\.\d\d"
# What each kind of value looks like. The first kind that fits is taken.
_PATTERNS = {
    "time": DATE_PATTERN,
    "duration": rf"{_CLOCK}|-?\d+ days?(?:,? \+?{_CLOCK})?",
    "number": (
        r"[-+(<>~]? ?[$€£¥]?[-+]?(?:inf|[.,]?\d[\d.,' ]*(?:e[-+]?\d+)?) ?[$€£¥%)]?"
        r"|[-+]?\d+[.,]\d+ ?[a-z°/]{1,5}|true|false|yes|no"
    ),
}
_NEARLY_ALL = 0.8
# For each spelling of numbers: its decimal mark, and its marks between thousands.
_NUMBER_SPELLINGS = {"decimal point": (".", ",' "), "decimal comma": (",", ".' ")}


class UnreadableError(ValueError):
    """A column cannot be parsed. The message is written to follow the column's name."""


@dataclass(frozen=True, eq=False)
class Parsed:
    """The values of a column as floats, with what was learned of how they were written."""

    values: np.ndarray  # Times and durations are in seconds.
    spelling: str | None = None  # None if the texts allow several spellings.
    offsets: np.ndarray | None = None  # For times with a zone, whose values are then in UTC.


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
    # If all times were on one zone's clock: its offsets. Times are then read on that clock.
    local_offsets: tuple[float, ...] = ()
    whole_unit: str | None = None  # Each time stands for a whole one of these, such as a month.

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
        if parsed.offsets is None:
            return cls(name, kind, parsed.spelling)
        offsets = np.unique(parsed.offsets[~np.isnan(parsed.offsets)]).tolist()
        zone = str(getattr(column.dtype, "tz", f"UTC{offsets[-1] / 3600:+g}"))
        is_one_clock = is_named(zone) or offsets[-1] - offsets[0] <= CLOCK_CHANGE
        local_offsets = tuple(offsets) if is_one_clock else ()
        return cls(name, kind, parsed.spelling, zone, offsets[-1], local_offsets=local_offsets)

    def __str__(self) -> str:
        return f"{self.kind} in {self.zone}" if self.zone else self.kind

    def read(self, column: pd.Series) -> Values:
        """Return a column's values, and refuse a column whose kind has changed since ``fit``."""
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
            return self._read_times(column, parsed)
        is_infinite = np.isinf(parsed.values)
        if is_infinite.any():
            raise ValueError(
                f"Column {self.name!r} holds infinity in row {is_infinite.argmax()}. Replace it "
                "with a number, or with a gap."
            )
        return parsed.values

    def tie_breakers(self, column: pd.Series) -> np.ndarray | None:
        """Return what tells apart different moments that `read` gives one time, if any can."""
        if self.whole_unit:
            return times_inside(replace(self, whole_unit=None).read(column), self.whole_unit)
        if not self.local_offsets or is_named(self.zone) or column.isna().all():
            return None
        return self._local_offsets_of(column, self._parse(column, "time"))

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
            parsed = _PARSERS[kind](texts[is_present], self.spelling)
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

    def _read_times(self, column: pd.Series, parsed: Parsed) -> np.ndarray:
        """Return times on the local clock, and those that stand for a period as its start."""
        self._check_zone(column, parsed.offsets)
        times = parsed.values
        if self.local_offsets and self.zone is not None and is_named(self.zone):
            times = times if parsed.offsets is None else on_clock_of(self.zone, times)
        elif self.local_offsets:
            times = times + self._local_offsets_of(column, parsed)
        return times if self.whole_unit is None else starts_of(times, self.whole_unit)

    def _local_offsets_of(self, column: pd.Series, parsed: Parsed) -> np.ndarray:
        if parsed.offsets is None:
            return np.zeros(len(column))
        offsets = offsets_like(self.local_offsets, parsed.offsets)
        is_unknown = np.isnan(offsets) & ~np.isnan(parsed.values)
        if is_unknown.any():
            raise ValueError(
                f"Column {self.name!r} had a clock that changes in fit, and "
                f"{str(column[is_unknown].iloc[0])[:40]!r} is in another zone. Convert it to the "
                "zone of fit with .dt.tz_convert."
            )
        return offsets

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


def kind_of_text(texts: pd.Series, counts: np.ndarray) -> str:
    """Return "time", "duration" or "number" if nearly all rows look like one, else "level".

    ``counts`` gives the number of rows that hold each text.
    """
    for kind, pattern in _PATTERNS.items():
        matches = texts.str.fullmatch(pattern).to_numpy(bool)
        if counts[matches].sum() < _NEARLY_ALL * counts.sum():
            continue
        # "yes", "no" and a rare "maybe" are levels.
        is_answer = texts.isin(list(TRUTHS)).any() and not matches.all()
        return "level" if is_answer else kind
    return "level"


def parse_numbers(texts: pd.Series, known_spelling: str | None) -> Parsed:
    """Parse numbers that have a decimal point or a decimal comma."""
    readings = {name: _read_numbers(texts, *marks) for name, marks in _NUMBER_SPELLINGS.items()}
    if known_spelling not in readings and not texts.str.contains(",").any():
        del readings["decimal comma"]  # 1.234 is a fraction, as it is to every CSV reader.
    ambiguity = "whose comma may mark decimals or thousands. Read the file with decimal= set"
    return _only_reading(texts, readings, known_spelling, "numbers", ambiguity)


def parse_durations(texts: pd.Series, known_spelling: str | None) -> Parsed:
    """Parse times of day and durations into seconds. They have only one spelling."""
    clocks = texts.where(texts.str.fullmatch(_CLOCK))
    moments = pd.to_datetime("1970-01-01 " + clocks, format="mixed", errors="coerce")
    spans = pd.to_timedelta(texts.where(texts.str.contains("day|:.*:")), errors="coerce")
    seconds = as_seconds(moments.to_numpy())
    readings = {"duration": np.where(np.isnan(seconds), as_seconds(spans.to_numpy()), seconds)}
    return Parsed(_only_reading(texts, readings, None, "durations", "").values)


def parse_times(texts: pd.Series, known_spelling: str | None) -> Parsed:
    """Parse dates into seconds since 1970 in UTC, whichever of year, month and day comes first."""
    clocks, offsets = split_zones(texts)
    has_zone = ~np.isnan(offsets)
    if has_zone.any() and not has_zone.all():
        raise UnreadableError(
            f"holds times with a zone, such as {texts[has_zone].iloc[0]!r}, and without, such as "
            f"{texts[~has_zone].iloc[0]!r}. Give all of them one."
        )
    readings = date_readings(clocks, known_spelling)
    ambiguity = "whose day may come first or second. Convert it with pandas.to_datetime(format=...)"
    parsed = _only_reading(texts, readings, known_spelling, "dates", ambiguity)
    if not has_zone.any():
        return parsed
    return replace(parsed, values=parsed.values - offsets, offsets=offsets)


_PARSERS = {"number": parse_numbers, "duration": parse_durations, "time": parse_times}


def _only_reading(
    texts: pd.Series, readings: dict[str, np.ndarray], known: str | None, noun: str, ambiguity: str
) -> Parsed:
    """Return the values under the spellings in which every text parses, if those agree.

    ``readings`` holds the values under each spelling, with NaN for a failure. The ``known``
    spelling settles a disagreement. ``noun`` and ``ambiguity`` word the errors.
    """
    complete = {name: values for name, values in readings.items() if not np.isnan(values).any()}
    if not complete:
        failures = min(map(np.isnan, readings.values()), key=np.sum)
        raise UnreadableError(
            f"holds {noun}, but also {texts[failures].iloc[0][:40]!r}. Write them all one way, "
            "with gaps for what is missing; or make the column categorical."
        )
    name, first = next(iter(complete.items()))
    differs = np.any([values != first for values in complete.values()], axis=0)
    if not differs.any():
        return Parsed(first, name if len(complete) == 1 else None)
    if known in complete:
        return Parsed(complete[known], known)
    raise UnreadableError(f"holds {texts[differs].iloc[0]!r}, {ambiguity}.")


def _read_numbers(texts: pd.Series, decimal: str, thousands: str) -> np.ndarray:
    """Return the numbers under one spelling, with NaN where a text does not fit it."""
    is_grouped = texts.str.fullmatch(
        rf"[-+]?[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+(?:[{decimal}]\d*)?"
    )
    plain = texts.mask(is_grouped, texts.str.replace(f"[{thousands}]", "", regex=True))
    plain = plain.mask(plain.str.contains(thousands[0], regex=False)).str.replace(decimal, ".")
    is_number = pd.to_numeric(plain, errors="coerce").notna()
    # Unlike to_numeric, a cast gives the very number that was written.
    numbers = plain.where(is_number).astype(np.float64)
    return numbers.fillna(texts.map(TRUTHS)).to_numpy(np.float64)
