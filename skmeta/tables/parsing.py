"""Numbers, durations and times that a table holds as text.

pandas does the parsing. This file decides which spelling a column has, and refuses a column that
can be read in two ways. Each function takes a column's distinct texts, in lower case, without gaps.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..data.containers import as_seconds

GAPS = frozenset(
    {"", "?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "<na>"}
    | {"#n/a", "#value!", "#div/0!", "#num!", "#ref!"}
)
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

_YEAR = r"(?:1[6-9]|2\d)\d\d"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
_ZONE = r"(:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)$"
_THREE_PARTS = r"^(\d{1,4})[-/.] ?(\d{1,2})[-/.] ?(\d{1,4})(?:/\d{4}-\d\d-\d\d|[t ,]+(\d.*))?$"
_PATTERNS = {
    "time": "|".join(
        [
            r"\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d{1,4}(?:/\d{4}-\d\d-\d\d|[t ,]+\d{1,2}:.*)?",
            rf"{_YEAR}(?:[-/m]\d{{1,2}}|[- ]?q[1-4]|-?w\d\d)|(?:\d{{1,2}}[-/]|q[1-4][-/ ]){_YEAR}",
            rf"(?:[a-z]{{3,9}},? )?(?:{_DAY}[-/ ]?)?{_MONTH}[-/ ,]*\d.{{0,30}}",
            rf"{_YEAR}[-/ ]{_MONTH}(?:[-/ ]\d.*)?",
        ]
    ),
    "duration": rf"{_CLOCK}|-?\d+ days?(?:,? \+?{_CLOCK})?",
    "number": (
        r"[-+(<>~]? ?[$€£¥]?[-+]?(?:inf|[.,]?\d[\d.,' ]*(?:e[-+]?\d+)?) ?[$€£¥%)]?"
        r"|[-+]?\d+[.,]\d+ ?[a-z°/]{1,5}|true|false|yes|no"
    ),
}
_NEARLY_ALL = 0.8
# For each spelling of numbers: its decimal mark, and its marks between thousands.
_MARKS = {"decimal point": (".", ",' "), "decimal comma": (",", ".' ")}
# For each spelling of dates: the places of year, month and day.
_ORDERS = {"year first": (0, 1, 2), "day first": (2, 1, 0), "month first": (2, 0, 1)}


class UnreadableError(ValueError):
    """Says what is wrong with a column, to follow its name."""


@dataclass(frozen=True, eq=False)
class Parsed:
    values: np.ndarray  # Times and durations are in seconds.
    spelling: str | None = None  # If the texts allow only one.
    offset: float | None = None  # For times with a zone: the largest from UTC, in seconds.


def kind_of_text(texts: pd.Series, counts: np.ndarray) -> str:
    """ "time", "duration" or "number" if nearly all rows look like one, and else "level"."""
    for kind, pattern in _PATTERNS.items():
        looks_so = texts.str.fullmatch(pattern).to_numpy(bool)
        if counts[looks_so].sum() < _NEARLY_ALL * counts.sum():
            continue
        # "yes", "no" and a rare "maybe" are levels.
        is_answer = texts.isin(list(TRUTHS)).any() and not looks_so.all()
        return "level" if is_answer else kind
    return "level"


def parse_numbers(texts: pd.Series, known_spelling: str | None) -> Parsed:
    readings = {name: _numbers(texts, *marks) for name, marks in _MARKS.items()}
    if known_spelling not in readings and not texts.str.contains(",").any():
        del readings["decimal comma"]  # 1.234 is a fraction, as it is to every CSV reader.
    question = "whose comma may mark decimals or thousands. Read the file with decimal= set"
    return _only_reading(texts, readings, known_spelling, "numbers", question)


def parse_durations(texts: pd.Series, known_spelling: str | None) -> Parsed:
    clocks = texts.where(texts.str.fullmatch(_CLOCK))
    moments = pd.to_datetime("1970-01-01 " + clocks, format="mixed", errors="coerce")
    spans = pd.to_timedelta(texts.where(texts.str.contains("day|:.*:")), errors="coerce")
    seconds = as_seconds(moments.to_numpy())
    readings = {"duration": np.where(np.isnan(seconds), as_seconds(spans.to_numpy()), seconds)}
    return Parsed(_only_reading(texts, readings, None, "durations", "").values)


def parse_times(texts: pd.Series, known_spelling: str | None) -> Parsed:
    clocks = texts.str.replace(_ZONE, r"\1", regex=True)
    has_zone = (clocks != texts).to_numpy(bool)
    if has_zone.any() and not has_zone.all():
        raise UnreadableError(
            f"holds times with a zone, such as {texts[has_zone].iloc[0]!r}, and without, such as "
            f"{texts[~has_zone].iloc[0]!r}. Give all of them one."
        )
    readings = {name: _moments(texts, places) for name, places in _ORDERS.items()}
    question = "whose day may come first or second. Convert it with pandas.to_datetime(format=...)"
    parsed = _only_reading(texts, readings, known_spelling, "dates", question)
    if not has_zone.any():
        return parsed
    local = _moments(clocks, _ORDERS[parsed.spelling or known_spelling or "year first"])
    return Parsed(parsed.values, parsed.spelling, float(np.nanmax(local - parsed.values)))


def _only_reading(
    texts: pd.Series, readings: dict[str, np.ndarray], known: str | None, noun: str, question: str
) -> Parsed:
    """Of the spellings under which every text parses. ``known`` settles a doubt between them."""
    whole = {name: values for name, values in readings.items() if not np.isnan(values).any()}
    if not whole:
        failures = min(map(np.isnan, readings.values()), key=np.sum)
        raise UnreadableError(
            f"holds {noun}, but also {texts[failures].iloc[0][:40]!r}. Write them all one way, "
            "with gaps for what is missing; or make the column categorical."
        )
    name, first = next(iter(whole.items()))
    differs = np.any([values != first for values in whole.values()], axis=0)
    if not differs.any():
        return Parsed(first, name if len(whole) == 1 else None)
    if known in whole:
        return Parsed(whole[known], known)
    raise UnreadableError(f"holds {texts[differs].iloc[0]!r}, {question}.")


def _numbers(texts: pd.Series, decimal: str, thousands: str) -> np.ndarray:
    is_grouped = texts.str.fullmatch(
        rf"[-+]?[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+(?:[{decimal}]\d*)?"
    )
    plain = texts.mask(is_grouped, texts.str.replace(f"[{thousands}]", "", regex=True))
    plain = plain.mask(plain.str.contains(thousands[0], regex=False)).str.replace(decimal, ".")
    is_number = pd.to_numeric(plain, errors="coerce").notna()
    # Unlike to_numeric, a cast gives the very number that was written.
    numbers = plain.where(is_number).astype(np.float64)
    return numbers.fillna(texts.map(TRUTHS)).to_numpy(np.float64)


def _moments(texts: pd.Series, places: tuple[int, int, int]) -> np.ndarray:
    parts = texts.str.extract(_THREE_PARTS)
    year, month, day = (parts[place] for place in places)
    dashed = year + "-" + month + "-" + day
    dates = _dates(dashed, "%Y-%m-%d").fillna(_dates(dashed, "%y-%m-%d"))
    dates = dates.fillna(_dates(texts.str.replace("-", "") + "1", "%Gw%V%u"))
    days = dates.dt.strftime("%Y-%m-%d").astype("string")
    rewritten = days + " " + parts[3].astype("string").fillna("")
    others = texts.str.replace(r"^(q[1-4])[-/ ](\d{4})$", r"\2\1", regex=True)
    others = others.str.replace(
        r"^(\d{4})[- ]?q([1-4])$", lambda found: f"{found[1]}-{3 * int(found[2]) - 2}", regex=True
    )
    others = others.str.replace(r"^(\d{4})m(\d)", r"\1-\2", regex=True)
    # pandas would make up a year that is not written.
    has_year = texts.str.contains(rf"{_YEAR}|^\d\d?[-/ ]{_MONTH}[-/ ]\d\d")
    is_other = parts[0].isna() & has_year & texts.str.fullmatch(_PATTERNS["time"])
    spelled = rewritten.fillna(others.astype("string").where(is_other)).str.upper().str.strip()
    moments = pd.to_datetime(spelled, format="mixed", errors="coerce", utc=True)
    return as_seconds(moments.dt.tz_localize(None).to_numpy("datetime64[us]"))


def _dates(texts: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(texts, format=form, errors="coerce")
