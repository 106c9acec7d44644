"""From a raw table's columns to numbers. All that this knows, it learns from the prior's rows."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .columns import Column, RawTable
from .level_means import LevelTargets

MAX_WIDTH = 5000
MAX_VALUES = 2**30
_MOST_ONE_HOT_LEVELS = 30
_N_BINS = 8
_DAY = 86_400.0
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

    def encode(self, column: Column) -> np.ndarray:
        values = column.numbers()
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
    vectors: np.ndarray

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    def encode(self, column: Column) -> np.ndarray:
        return self.vectors[self.codes(column)]

    def codes(self, column: Column) -> np.ndarray:
        levels, codes = column.levels()
        return np.array([self._places.get(level, len(self.levels)) for level in levels])[codes]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {level: place for place, level in enumerate(self.levels)}


@dataclass(frozen=True, eq=False)
class ExactValues:
    """As `Levels`, for a number whose exact value tells more than its size, as a code's does."""

    column: str
    values: np.ndarray  # Sorted.
    vectors: np.ndarray

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    def encode(self, column: Column) -> np.ndarray:
        return self.vectors[self.codes(column)]

    def codes(self, column: Column) -> np.ndarray:
        numbers = _rounded(column.numbers())
        places = self.values.searchsorted(numbers)
        is_known = self.values.take(places, mode="clip") == numbers
        return np.where(is_known, places, len(self.values))


Part = Number | Levels | ExactValues


@dataclass(frozen=True, eq=False)
class TableEncoder:
    parts: list[Part]

    @classmethod
    def learn(
        cls, columns: list[Column], targets: np.ndarray, groups: np.ndarray
    ) -> "TableEncoder":
        """``targets`` is (rows, outputs). Columns that never vary are left out."""
        parts: list[Part | None] = []
        level_targets = LevelTargets.of(targets, groups)
        for column in sorted(columns, key=lambda column: column.name):
            kind = column.kind()
            if kind == "level":
                parts.append(_learn_levels(column, level_targets))
            else:
                parts.append(_learn_number(column, is_date=kind == "date"))
            if kind == "number":
                parts.append(_learn_exact_values(column, level_targets))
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

    def encode(self, table: RawTable) -> np.ndarray:
        if len(table) * self.width > MAX_VALUES:
            raise ValueError(
                f"{len(table):,} rows of {self.width:,} encoded numbers exceed the limit of "
                f"{MAX_VALUES:,} values. Pass fewer rows at a time, or fewer columns."
            )
        rows = np.zeros((len(table), self.width), np.float32)
        for part, places in self._places():
            rows[:, places] = part.encode(table.columns[part.column])
        return rows

    def cross_fitted(
        self, rows: np.ndarray, table: RawTable, targets: np.ndarray, groups: np.ndarray
    ) -> np.ndarray:
        """The encoded rows that this learned from, with no group's own targets in its features."""
        rows = rows.copy()
        level_targets = LevelTargets.of(targets, groups)
        for part, places in self._places():
            has_means = isinstance(part, Levels) and len(part.levels) > _MOST_ONE_HOT_LEVELS
            if not isinstance(part, Number) and (has_means or isinstance(part, ExactValues)):
                codes = part.codes(table.columns[part.column])
                rows[:, places] = level_targets.cross_fitted(codes, len(part.vectors) - 1)
        return rows

    def derived_columns(self) -> tuple[int, ...]:
        """All of the encoded columns but the first for each of the table's own."""
        firsts = {part.column: places.start for part, places in reversed(self._places())}
        return tuple(sorted(set(range(self.width)) - {0, *firsts.values()}))

    def to_document(self) -> list[dict[str, Any]]:
        return [asdict(part) for part in self.parts]

    @classmethod
    def from_document(cls, parts: list[dict[str, Any]]) -> "TableEncoder":
        kinds = {"centre": Number, "levels": Levels, "values": ExactValues}
        return cls([kinds[key](**part) for part in parts for key in kinds if key in part])

    def _places(self) -> list[tuple[Part, slice]]:
        ends = np.cumsum([part.width for part in self.parts], dtype=int).tolist()
        return [(p, slice(end - p.width, end)) for p, end in zip(self.parts, ends, strict=True)]


def _learn_number(column: Column, is_date: bool) -> Number | None:
    values = column.numbers()
    present = values[~np.isnan(values)]
    has_gaps = len(present) < len(values)
    if len(present) == 0 or (np.ptp(present) == 0 and not has_gaps):
        return None
    centre = float(np.median(present))
    deviations = np.abs(present - centre)
    scale = float(np.median(deviations[deviations > 0])) if deviations.any() else 1.0
    periods = tuple(
        period
        for period in _PERIODS
        if is_date and np.ptp(present) > 2 * period and len(np.unique(present % period)) > 2
    )
    return Number(column.name, centre, scale, has_gaps, periods)


def _learn_levels(column: Column, targets: LevelTargets) -> Levels | None:
    levels = sorted(set(column.levels()[0]))
    if len(levels) < 2:
        return None
    if len(levels) <= _MOST_ONE_HOT_LEVELS:
        return Levels(column.name, levels, np.eye(len(levels) + 1, len(levels), dtype=np.float32))
    part = Levels(column.name, levels, np.empty((0, 0)))
    return replace(part, vectors=targets.means(part.codes(column), len(levels)))


def _learn_exact_values(column: Column, targets: LevelTargets) -> ExactValues | None:
    """Only if they predict other groups' targets clearly better than the number's size does."""
    numbers = _rounded(column.numbers())
    values = np.unique(numbers[~np.isnan(numbers)])
    if not _N_BINS < len(values) <= len(numbers) / 4:
        return None
    part = ExactValues(column.name, values, np.empty((0, 0)))
    codes = part.codes(column)
    bins = np.quantile(codes, np.linspace(0, 1, _N_BINS + 1)[1:-1]).searchsorted(codes)
    if not targets.adds_to_bins(codes, len(values), bins):
        return None
    return replace(part, vectors=targets.means(codes, len(values)))


def _rounded(numbers: np.ndarray) -> np.ndarray:
    """To 40 bits, so that a value is still itself after a trip through a CSV file."""
    fractions, exponents = np.frexp(numbers)
    return np.ldexp(np.round(fractions * 2.0**40), exponents - 40)
