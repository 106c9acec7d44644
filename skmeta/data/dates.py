"""Dates that come as text or as whole numbers, read by explicit formats into seconds since 1970.

Nothing is left to a parser that guesses. ``texts`` are distinct, in lower case and without gaps.
"""

import numpy as np
import pandas as pd

from .containers import as_seconds

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:3]: number for number, name in enumerate(_MONTHS.split(), start=1)}
_MONTH = "(?:" + "|".join([*_MONTHS.split(), "sept", *_MONTH_NUMBERS]) + r")\.?"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? "
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_YEAR = r"(?:1[6-9]|2\d)\d\d"
_THREE_NUMBERS = r"(?:\d\d|\d{4})(?:[-/.] ?\d\d?){2}|(?:\d\d?[-/.] ?){2}(?:\d\d|\d{4})"
# What looks like a date. It is wider than what can be read, so that a broken date is named.
DATE_PATTERN = "|".join(
    [
        rf"(?:{_THREE_NUMBERS})(?:/\d{{4}}-\d\d-\d\d|[t ,]+\d{{1,2}}:.*)?",
        rf"{_YEAR}(?:[-/m]\d{{1,2}}|[- ]?q[1-4]|-?w\d\d)|(?:\d{{1,2}}[-/]|q[1-4][-/ ]){_YEAR}",
        rf"(?:{_WEEKDAY})?(?:{_DAY}[-/ ]?)?{_MONTH}[-/ ,']*\d.{{0,70}}",
        rf"{_YEAR}[-/ ]{_MONTH}(?:[-/ ]\d.*)?",
        rf"{_DAY} (?:jan|feb|m[aä][ryi]|apr|ju[nl]|aug|sep|o[ck]t|nov|de[cz])[a-z]* {_YEAR}",
    ]
)

# Captures the end of the clock, and the zone's sign, hours and minutes.
_ZONE = (
    r"(:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?"
    r"(?:z|utc|gmt|(?:utc|gmt)?([+-])(\d\d?)(?::?(\d\d))?)(?: \(.*\))?$"
)
_CLOCK = r"(?:t|[ ,]+(?:at )?)(\d\d?)(?=:| ?[ap]m)(?::(\d\d)(?::(\d\d(?:\.\d+)?))?)?(?: ?([ap])m)?"
# In these formats, "m" marks a month that was written as a name or as a quarter.
_PLAIN_FORMATS = (
    *("%d-m%m-%Y", "m%m-%d-%Y", "%Y-m%m-%d", "%d-m%m-%y", "m%m-%d-%y"),
    *("m%m-%Y", "%Y-m%m", "%Y-%m", "%m-%Y", "%G-w%V-%u"),
)
_FORMATS_BY_SPELLING = {
    "year first": ("%Y-%m-%d", "%y-%m-%d"),
    "day first": ("%d-%m-%Y", "%d-%m-%y"),
    "month first": ("%m-%d-%Y", "%m-%d-%y"),
}
_SHORT_YEAR = "month and short year"  # As in "Jan-23", which spreadsheets write.

# For each way to write a period as one whole number: its digits, what completes it, the format.
NUMBER_FORMATS = {
    "YYYYMMDD": (8, "", "%Y%m%d"),
    "YYYYMM": (6, "", "%Y%m"),
    "YYYYWW": (6, "1", "%G%V%u"),
}
MONTHS_IN = {"month": 1, "quarter": 3, "year": 12}
WHOLE_UNITS = ("day", "week", *MONTHS_IN)


def split_zones(texts: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """Return the texts without their zones, and each one's offset from UTC in seconds, or NaN."""
    zones = texts.str.extract(_ZONE)
    hours, minutes = (_numbers(zones[place]) for place in (2, 3))
    offsets = np.where(zones[1].isin(["-"]), -1, 1) * (3600 * hours + 60 * minutes)
    return texts.str.replace(_ZONE, r"\1", regex=True), np.where(zones[0].isna(), np.nan, offsets)


def date_readings(texts: pd.Series, known_spelling: str | None) -> dict[str, np.ndarray]:
    """Return the times under each spelling, with NaN where a text does not fit it."""
    clocks = _seconds_of_day(texts.str.extract(_CLOCK))
    dates = _dashed(texts.str.replace(_CLOCK, " ", n=1, regex=True))
    plain = _in_first_format(dates, _PLAIN_FORMATS)
    readings = {
        name: np.where(np.isnan(plain), _in_first_format(dates, formats), plain) + clocks
        for name, formats in _FORMATS_BY_SPELLING.items()
    }
    if dates.str.fullmatch(r"m\d+-\d\d").all():
        months = _in_first_format(dates, ("m%m-%y",))
        if known_spelling == _SHORT_YEAR or not _are_days_of_one_year(dates, months):
            readings[_SHORT_YEAR] = months + clocks
    return readings


def number_spelling(numbers: np.ndarray, period: object) -> str | None:
    """Return the key of `NUMBER_FORMATS` that reads all of these numbers, if one does."""
    numbers = np.unique(numbers[~np.isnan(numbers)])
    for name in NUMBER_FORMATS:
        is_ruled_out = name == "YYYYMM" and period == "week"
        if not is_ruled_out and not np.isnan(dates_of_numbers(numbers, name)).any():
            return name
    return None


def dates_of_numbers(numbers: np.ndarray, spelling: str) -> np.ndarray:
    """Read numbers such as 201712 as times, with NaN for any that do not fit the spelling."""
    n_digits, ending, form = NUMBER_FORMATS[spelling]
    years = numbers // 10 ** (n_digits - 4)
    fits = (years >= 1900) & (years < 2100) & (numbers == numbers.round())
    distinct, places = np.unique(numbers[fits].astype(np.int64), return_inverse=True)
    texts = pd.Series(distinct.astype(str), dtype=str) + ending
    dates = pd.to_datetime(texts, format=form, errors="coerce")
    seconds = np.full(len(numbers), np.nan)
    # Writing it back catches a 53rd week that the year lacks.
    seconds[fits] = _seconds(dates.where(dates.dt.strftime(form) == texts))[places]
    return seconds


def as_dates(seconds: np.ndarray) -> np.ndarray:
    """Return seconds since 1970 as numpy's dates, rounded down to the second."""
    return np.floor(seconds).astype(np.int64).astype("M8[s]")


def starts_of(seconds: np.ndarray, unit: str) -> np.ndarray:
    """Return the start of the day, week, month, quarter or year in which each time lies."""
    places, days = pd.factorize(np.floor(np.nan_to_num(seconds) / 86_400).astype(np.int64))
    if unit == "week":
        days -= (days + 3) % 7  # Weeks start on Monday, and day 0 was a Thursday.
    elif unit != "day":
        months = days.astype("M8[D]").astype("M8[M]").astype(np.int64)
        months -= months % MONTHS_IN[unit]
        days = months.astype("M8[M]").astype("M8[D]").astype(np.int64)
    return np.where(np.isnan(seconds), np.nan, 86_400.0 * days[places])


def times_inside(seconds: np.ndarray, unit: str) -> np.ndarray:
    """Return 0 for the times that plainly name their unit, its first and last, else themselves."""
    margin = 60 if unit == "day" else 86_400
    starts = starts_of(seconds, unit)
    is_name = (seconds - starts < margin) | (starts_of(seconds + margin, unit) > starts)
    return np.where(is_name, 0, seconds)


def _dashed(texts: pd.Series) -> pd.Series:
    """Rewrite "tue, 2nd april 2024" as "2-m4-2024", and so on, to fit one of the formats."""
    rewrites = [
        (rf"^{_WEEKDAY}|/\d{{4}}-\d\d-\d\d$", ""),  # The second is the end of a pandas week.
        (r"(?<=\d)(?:st|nd|rd|th)\b", ""),
        (r"^(\d{4})m", r"\1 m"),
        (r"^(\d{4})-?w(\d\d)$", r"\1 w\2 1"),
        (r"q([1-4])", lambda match: f" m{3 * int(match[1]) - 2} "),
        (_MONTH, lambda match: f" m{_MONTH_NUMBERS[match[0][:3]]} "),
        (r"[-/., ']+", "-"),
    ]
    texts = texts.astype(object)  # Only Python's own patterns can look behind.
    for pattern, replacement in rewrites:
        texts = texts.str.replace(pattern, replacement, regex=True)
    return texts.str.strip("-")


def _seconds_of_day(clocks: pd.DataFrame) -> np.ndarray:
    """Return the time of day from what `_CLOCK` captured: 0 if nothing, NaN if it is no time."""
    hours, minutes, seconds = (_numbers(clocks[place]) for place in range(3))
    is_valid = (hours < 24) & (minutes < 60) & (seconds < 60)
    hours = np.where(clocks[3].isna(), hours, hours % 12 + 12 * clocks[3].isin(["p"]))
    return np.where(is_valid, 3600 * hours + 60 * minutes + seconds, np.nan)


def _are_days_of_one_year(dates: pd.Series, as_months: np.ndarray) -> bool:
    """Return whether texts such as "Jan-23" lie closer together as days than as months."""
    as_days = _in_first_format(dates + "-2000", ("m%m-%d-%Y",))
    return bool(np.ptp(as_days) < np.ptp(as_months) / 30.4)


def _in_first_format(dates: pd.Series, formats: tuple[str, ...]) -> np.ndarray:
    seconds = np.full(len(dates), np.nan)
    codes, distinct = pd.factorize(dates)
    for form in formats:
        read = _seconds(pd.to_datetime(pd.Series(distinct), format=form, errors="coerce"))
        seconds = np.where(np.isnan(seconds), read[codes], seconds)
    return seconds


def _seconds(dates: pd.Series) -> np.ndarray:
    return as_seconds(dates.to_numpy("datetime64[us]"))


def _numbers(texts: pd.Series) -> np.ndarray:
    return pd.to_numeric(texts).fillna(0).to_numpy(np.float64)
