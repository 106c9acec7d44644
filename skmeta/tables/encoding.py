"""From a table's columns to numbers, as learned from the ids that train.

It keeps no value that only one id has. Such a value teaches nothing about other ids, and it would
outlive `forget`.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .fields import GAP, Values, level_key
from .parsing import GAPS, TRUTHS
from .schema import Schema, Table
from .target_encoding import ALL_FOLDS, LevelTargets, Words, folds_of, is_free_text

MAX_WIDTH = 5000
MAX_VALUES = 2**30
_MOST_ONE_HOT_LEVELS = 30
_N_BINS = 8
_DAY = 86_400.0
_SPELLINGS_OF = {v: [f"{v:g}", *(t for t in TRUTHS if TRUTHS[t] == v)] for v in (0.0, 1.0)}
_PERIODS = (_DAY, 7 * _DAY, 365.2425 * _DAY)


@dataclass(frozen=True)
class Number:
    """A gap becomes the centre, with a flag if there were any to learn from."""

    column: str
    centre: float
    scale: float
    has_gaps: bool
    periods: tuple[float, ...]  # In seconds, for the phase of a date in the day, week or year.

    @property
    def width(self) -> int:
        return 1 + self.has_gaps + 2 * len(self.periods)

    def encode(self, values: Values, folds: np.ndarray) -> np.ndarray:
        parts = [np.clip((values - self.centre) / self.scale, -1e9, 1e9)]
        if self.has_gaps:
            parts.append(np.isnan(values))
        for period in self.periods:
            angles = 2 * np.pi * (values % period) / period
            parts += [np.sin(angles), np.cos(angles)]
        return np.nan_to_num(np.column_stack(parts))


@dataclass(frozen=True, eq=False)
class Levels:
    """Each level has a row of ``vectors``. A last row serves those never seen."""

    column: str
    levels: list[str]
    vectors: np.ndarray  # (folds + 1, levels + 1, width), or only one for all folds.

    @property
    def width(self) -> int:
        return self.vectors.shape[2]

    def encode(self, values: Values, folds: np.ndarray) -> np.ndarray:
        return self.vectors[folds % len(self.vectors), self.codes(values)]

    def codes(self, values: Values) -> np.ndarray:
        places = [self._places.get(level_key(v), len(self.levels)) for v in values.categories]
        return np.array(places)[values.codes]

    @cached_property
    def _places(self) -> dict[str, int]:
        """A CSV file turns "NA" into a gap, and "true" into a boolean."""
        places = {level: place for place, level in enumerate(self.levels)}
        for alike in ([GAP, *sorted(GAPS)], _SPELLINGS_OF[0.0], _SPELLINGS_OF[1.0]):
            if found := [places[level] for level in alike if level in places]:
                places = dict.fromkeys(alike, found[0]) | places
        return places


@dataclass(frozen=True, eq=False)
class ExactValues:
    """As `Levels`, for a number whose exact value tells more than its size, as a code's does."""

    column: str
    values: np.ndarray  # Sorted.
    vectors: np.ndarray

    @property
    def width(self) -> int:
        return self.vectors.shape[2]

    def encode(self, values: Values, folds: np.ndarray) -> np.ndarray:
        return self.vectors[folds % len(self.vectors), self.codes(values)]

    def codes(self, values: Values) -> np.ndarray:
        numbers = _rounded(values)
        places = self.values.searchsorted(numbers)
        is_known = self.values.take(places, mode="clip") == numbers
        return np.where(is_known, places, len(self.values))


Part = Number | Levels | ExactValues | Words


@dataclass(frozen=True, eq=False)
class TableEncoder:
    parts: list[Part]

    @classmethod
    def learn(cls, table: Table, schema: Schema, targets: np.ndarray) -> "TableEncoder":
        """``targets`` is (rows, outputs). Columns that never vary are left out."""
        parts: list[Part | None] = []
        dates = schema.names_of("time")
        level_targets = LevelTargets.of(targets, table.ids)
        for name, values in sorted(table.values.items()):
            if not isinstance(values, pd.Categorical):
                parts.append(_learn_number(name, values, is_date=name in dates))
                # The exact times of the rows to come have not been seen.
                if name not in (*dates, schema.order_column):
                    parts.append(_learn_exact_values(name, values, level_targets))
            elif is_free_text(values):
                parts.append(Words.learn(name, values, level_targets))
            else:
                parts.append(_learn_levels(name, values, level_targets))
        encoder = cls([part for part in parts if part is not None])
        if encoder.width > MAX_WIDTH:
            raise ValueError(
                f"The columns encode to {encoder.width:,} numbers; the limit is {MAX_WIDTH:,}. "
                "Drop some, or use a task estimator, which takes wide and sparse rows."
            )
        return encoder

    @property
    def width(self) -> int:
        return max(1, sum(part.width for part in self.parts))

    def encode(self, table: Table, has_trained: bool) -> np.ndarray:
        """``has_trained``: these ids are among those that this learned from."""
        if len(table) * self.width > MAX_VALUES:
            raise ValueError(
                f"{len(table):,} rows of {self.width:,} encoded numbers exceed the limit of "
                f"{MAX_VALUES:,} values. Pass fewer rows at a time, or fewer columns."
            )
        rows = np.zeros((len(table), self.width), np.float32)
        folds = folds_of(table.ids) if has_trained else np.full(len(table), ALL_FOLDS)
        for part, places in self._places():
            rows[:, places] = part.encode(table.values[part.column], folds)
        return rows

    def columns_of(self, name: str | None) -> list[int]:
        """The encoded columns that were made of this one."""
        spans = [places for part, places in self._places() if part.column == name]
        return [column for span in spans for column in range(span.start, span.stop)]

    def derived_columns(self) -> tuple[int, ...]:
        """All of the encoded columns but the first for each of the table's own."""
        firsts = {part.column: places.start for part, places in reversed(self._places())}
        return tuple(sorted(set(range(self.width)) - {0, *firsts.values()}))

    def to_document(self) -> list[dict[str, Any]]:
        return [asdict(part) for part in self.parts]

    @classmethod
    def from_document(cls, parts: list[dict[str, Any]]) -> "TableEncoder":
        kinds = {"centre": Number, "levels": Levels, "values": ExactValues, "slopes": Words}
        return cls([kinds[key](**part) for part in parts for key in kinds if key in part])

    def _places(self) -> list[tuple[Part, slice]]:
        ends = np.cumsum([part.width for part in self.parts], dtype=int).tolist()
        return [(p, slice(end - p.width, end)) for p, end in zip(self.parts, ends, strict=True)]


def _learn_number(name: str, values: np.ndarray, is_date: bool) -> Number | None:
    present = values[~np.isnan(values)]
    has_gaps = len(present) < len(values)
    if len(present) == 0 or (np.ptp(present) == 0 and not has_gaps):
        return None
    median = float(np.median(present))
    deviations = np.abs(present - median)
    scale = float(np.median(deviations[deviations > 0])) if deviations.any() else 1.0
    scale = float(f"{scale:.2g}")
    centre = round(median / scale, 1) * scale  # The median itself may be one id's value.
    periods = tuple(
        period
        for period in _PERIODS
        if is_date and np.ptp(present) > 2 * period and len(np.unique(present % period)) > 2
    )
    return Number(name, centre, scale, has_gaps, periods)


def _learn_levels(name: str, values: pd.Categorical, targets: LevelTargets) -> Levels | None:
    keys = np.array([level_key(level) for level in values.categories], object)
    distinct, places = np.unique(keys, return_inverse=True)
    codes = places[values.codes]
    levels = distinct[targets.shared_codes(codes)].tolist()
    if not levels or np.ptp(codes) == 0:
        return None
    if len(levels) <= _MOST_ONE_HOT_LEVELS:
        return Levels(name, levels, np.eye(len(levels) + 1, len(levels), dtype=np.float32)[None])
    part = Levels(name, levels, np.empty((0, 0)))
    return replace(part, vectors=targets.means(part.codes(values), len(levels)))


def _learn_exact_values(name: str, values: np.ndarray, targets: LevelTargets) -> ExactValues | None:
    """Only if they predict other groups' targets clearly better than the number's size does."""
    distinct, codes = np.unique(_rounded(values), return_inverse=True)
    if not _N_BINS < len(distinct) <= len(values) / 4:
        return None
    shared = distinct[targets.shared_codes(codes)]
    part = ExactValues(name, shared[~np.isnan(shared)], np.empty((0, 0)))
    if len(part.values) <= _N_BINS:
        return None
    bins = np.quantile(codes, np.linspace(0, 1, _N_BINS + 1)[1:-1]).searchsorted(codes)
    codes = part.codes(values)
    if not targets.adds_to_bins(codes, len(part.values), bins):
        return None
    return replace(part, vectors=targets.means(codes, len(part.values)))


def _rounded(numbers: np.ndarray) -> np.ndarray:
    """To 40 bits, so that a value is still itself after a trip through a CSV file."""
    fractions, exponents = np.frexp(numbers)
    return np.ldexp(np.round(fractions * 2.0**40), exponents - 40)
