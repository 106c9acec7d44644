"""Numbers, durations and times that come as text.

This file decides which spelling a column has, and refuses a column that can be read in two ways.
Each function that takes ``texts`` gets a column's distinct texts, in lower case, without gaps.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from .containers import as_seconds
from .dates import DATE_PATTERN, date_readings, split_zones

GAPS = frozenset(
    {"", "?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "<na>"}
    | {"#n/a", "#value!", "#div/0!", "#num!", "#ref!"}
)
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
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


PARSERS = {"number": parse_numbers, "duration": parse_durations, "time": parse_times}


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
