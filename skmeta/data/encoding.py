"""Encoding a table's columns as numbers, in a way that is learned from the ids that train.

The encoder keeps no value that only one id has. Such a value teaches nothing about other ids, and
it would outlive `forget`.

Each column is encoded by one or two `ColumnEncoder` objects. All have the name of their ``column``,
a ``width``, and an ``encode(values, folds)`` that returns an array of shape (rows, width).
``folds`` gives each row's fold, for the encoders that learn from the target.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from .._sharing import cached_property
from .fields import EQUIVALENT_LEVELS, GAP, Values, level_key
from .forecast_columns import Code, Phases, Workdays, cycles_of, with_id_parts
from .month_days import repeats_monthly
from .schema import Schema, Table
from .target_encoding import ALL_FOLDS, LevelTargets, Words, folds_of, is_free_text

MAX_WIDTH = 5000
MAX_VALUES = 2**30
_MOST_ONE_HOT_LEVELS = 30
_N_BINS = 8
_DAY = 86_400.0
_CYCLES = (_DAY, 7 * _DAY, 365.2425 * _DAY)
_FEWEST_GAPS = 20  # Fewer, and under a tenth of the rows, do not show what a gap means.


@dataclass(frozen=True)
class Number:
    """This encodes a number or a date: centred and scaled, and a date also by its phases.

    A gap becomes the centre, with a flag if there were any gaps to learn from.
    """

    column: str
    centre: float
    scale: float
    has_gaps: bool
    periods: tuple[float, ...]  # In seconds, for the phase of a date in the day, week or year.

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return 1 + self.has_gaps + 2 * len(self.periods)

    def encode(self, values: Values, folds: np.ndarray) -> np.ndarray:
        """Return the scaled value, the flag for gaps, and a sine and cosine for each period."""
        features = [np.clip((values - self.centre) / self.scale, -1e9, 1e9)]
        if self.has_gaps:
            features.append(np.isnan(values))
        for period in self.periods:
            angles = 2 * np.pi * (values % period) / period
            features += [np.sin(angles), np.cos(angles)]
        return np.nan_to_num(np.column_stack(features))

    def unlearned_gaps(self, values: Values) -> np.ndarray:
        """Return a mask of the gaps, if there were none to learn from."""
        return np.isnan(values) & (not self.has_gaps)


class _Lookup(ABC):
    """This base encodes a value by looking up a vector for it."""

    vectors: np.ndarray

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return self.vectors.shape[2]

    def encode(self, values: Values, folds: np.ndarray) -> np.ndarray:
        """Return each row's vector, as the other folds taught it."""
        return self.vectors[folds % len(self.vectors), self.codes(values)]

    @abstractmethod
    def codes(self, values: Values) -> np.ndarray:
        """Return the position of each row's vector."""


@dataclass(frozen=True, eq=False)
class Levels(_Lookup):
    """This encodes a categorical column by looking up a vector for each level.

    The vectors are one-hot, or the level's mean target. A last vector serves levels never seen.
    """

    column: str
    levels: list[str]
    vectors: np.ndarray  # (folds + 1, levels + 1, width), or only one for all folds.

    def codes(self, values: Values) -> np.ndarray:
        """Return each row's position in `levels`, or their count for a level never seen."""
        unseen = len(self.levels)
        codes = [self._code_by_key.get(level_key(level), unseen) for level in values.categories]
        return np.array(codes)[values.codes]

    def unlearned_gaps(self, values: Values) -> np.ndarray:
        """Return a mask of the gaps, if there were none to learn from."""
        is_gap = np.array([level_key(level) in EQUIVALENT_LEVELS[0] for level in values.categories])
        return is_gap[values.codes] & (GAP not in self._code_by_key)

    @cached_property
    def _code_by_key(self) -> dict[str, int]:
        """The code of each level, and of its equivalent spellings that are not levels too."""
        codes = {level: code for code, level in enumerate(self.levels)}
        for spellings in EQUIVALENT_LEVELS:
            known = [codes[spelling] for spelling in spellings if spelling in codes]
            if known:
                for spelling in spellings:
                    codes.setdefault(spelling, known[0])
        return codes


@dataclass(frozen=True, eq=False)
class ExactValues(_Lookup):
    """This encodes a number whose exact value tells more than its size, as a postcode's does.

    Each known value has a vector, as each level has in `Levels`.
    """

    column: str
    values: np.ndarray  # Sorted.
    vectors: np.ndarray

    def codes(self, values: Values) -> np.ndarray:
        """Return each row's position in `values`, or their count for a value never seen."""
        numbers = _rounded(values)
        places = self.values.searchsorted(numbers)
        is_known = self.values.take(places, mode="clip") == numbers
        return np.where(is_known, places, len(self.values))


ColumnEncoder = Number | Phases | Workdays | Code | Levels | ExactValues | Words


@dataclass(frozen=True, eq=False)
class TableEncoder:
    """A TableEncoder turns a table into one float32 matrix, column by column."""

    parts: list[ColumnEncoder]
    id_parts: tuple[str, ...] = ()  # The columns of an id of several, if they are features too.
    keeps_gaps: bool = False  # A gap stays NaN if its column had none to learn from.
    whole_unit: str | None = None  # Each time of the order names one of these, such as a month.

    @classmethod
    def learn(
        cls, table: Table, schema: Schema, targets: np.ndarray, whole_unit: str | None = None
    ) -> "TableEncoder":
        """Learn an encoder from a table and its targets, of shape (rows, outputs).

        Columns that never vary are left out.
        """
        table = table.in_whole(whole_unit)
        encoders: list[ColumnEncoder | None] = []
        dates = schema.names_of("time")
        level_targets = LevelTargets.of(targets, table.ids)
        for name, values in sorted(table.values.items()):
            if not isinstance(values, pd.Categorical):
                encoders.append(_learn_number(name, values, is_date=name in dates))
                # The exact times of the rows to come have not been seen.
                if name not in (*dates, schema.order_column):
                    encoders.append(_learn_exact_values(name, values, level_targets))
            elif is_free_text(values):
                encoders.append(Words.learn(name, values, level_targets))
            else:
                encoders.append(_learn_levels(name, values, level_targets))
        learned = cls(
            [encoder for encoder in encoders if encoder is not None], whole_unit=whole_unit
        )
        if learned.width > MAX_WIDTH:
            raise ValueError(
                f"The columns encode to {learned.width:,} numbers; the limit is {MAX_WIDTH:,}. "
                "Drop some, or use a task estimator, which takes wide and sparse rows."
            )
        return learned

    @classmethod
    def learn_for_forecasts(
        cls,
        table: Table,
        schema: Schema,
        targets: np.ndarray,
        whole_unit: str | None,
        line_columns: list[str],
    ) -> "TableEncoder":
        """Learn an encoder that adds an id's parts, the calendar and, last, the lines' codes."""
        assert schema.order is not None
        id_parts = tuple(schema.id_columns) if len(schema.id_columns) > 1 else ()
        table = with_id_parts(table, id_parts).in_whole(whole_unit)
        order = schema.order
        parts = [
            _for_forecasts(part, table, order.name)
            for part in cls.learn(table, schema, targets).parts
        ]
        cycles = cycles_of(table.times) if order.kind == "time" else ()
        if "month" in cycles and "year" not in cycles:  # Over more months, luck averages out.
            features = cls(parts).encode(table, has_trained=True)
            if not repeats_monthly(table, targets, features):
                cycles = tuple(cycle for cycle in cycles if cycle != "month")
        if cycles:
            parts.append(Phases(order.name, cycles))
        if whole_unit == "month":
            parts.append(Workdays(order.name))
        parts += [Code(name) for name in line_columns]
        return cls(parts, id_parts, keeps_gaps=True, whole_unit=whole_unit)

    @property
    def width(self) -> int:
        """The number of encoded columns. With nothing to encode, there is one of zeros."""
        return max(1, sum(part.width for part in self.parts))

    @property
    def has_folds(self) -> bool:
        """Whether a column is encoded by the target, and so otherwise for an id that trained."""
        lookups = [part for part in self.parts if isinstance(part, _Lookup)]
        has_words = any(isinstance(part, Words) for part in self.parts)
        return has_words or any(len(part.vectors) > 1 for part in lookups)

    def encode(self, table: Table, has_trained: bool) -> np.ndarray:
        """Return the table as numbers, of shape (rows, width).

        ``has_trained`` says that its ids are among those that this encoder learned from. Each is
        then encoded with what the other folds taught.
        """
        if len(table) * self.width > MAX_VALUES:
            raise ValueError(
                f"{len(table):,} rows of {self.width:,} encoded numbers exceed the limit of "
                f"{MAX_VALUES:,} values. Pass fewer rows at a time, or fewer columns."
            )
        rows = np.zeros((len(table), self.width), np.float32)
        folds = folds_of(table.ids) if has_trained else np.full(len(table), ALL_FOLDS)
        columns = with_id_parts(table, self.id_parts).in_whole(self.whole_unit).values
        for encoder, span in self._spans():
            values = columns[encoder.column]
            rows[:, span] = encoder.encode(values, folds)
            if self.keeps_gaps and isinstance(encoder, Number | Levels):
                rows[encoder.unlearned_gaps(values), span] = np.nan
        return rows

    def mostly_blank(self, rows: np.ndarray) -> list[str]:
        """Return the columns whose gaps were kept in most of these encoded rows."""
        is_blank = 2 * np.isnan(rows).sum(0) > len(rows)
        return [encoder.column for encoder, span in self._spans() if is_blank[span.start]]

    def columns_of(self, name: str | None) -> list[int]:
        """Return the positions of the encoded columns that were made from the column ``name``."""
        positions: list[int] = []
        for encoder, span in self._spans():
            if encoder.column == name:
                positions += range(span.start, span.stop)
        return positions

    def workdays_column(self) -> int | None:
        """Return the position of the encoded column that counts a month's workdays, if any."""
        return next(
            (span.start for part, span in self._spans() if isinstance(part, Workdays)), None
        )

    def derived_columns(self) -> tuple[int, ...]:
        """Return the positions of all encoded columns but the first of each table column."""
        first_position: dict[str, int] = {}
        for encoder, span in self._spans():
            first_position.setdefault(encoder.column, span.start)
        return tuple(sorted(set(range(1, self.width)) - set(first_position.values())))

    def _spans(self) -> Iterator[tuple[ColumnEncoder, slice]]:
        """Yield each column encoder with the slice of encoded columns that it fills."""
        start = 0
        for encoder in self.parts:
            yield encoder, slice(start, start + encoder.width)
            start += encoder.width


def _for_forecasts(part: ColumnEncoder, table: Table, order_column: str) -> ColumnEncoder:
    """Drop a number's flag if its gaps are rare, and the order's phases, which `Phases` gives."""
    if not isinstance(part, Number):
        return part
    n_gaps = int(np.isnan(table.values[part.column]).sum())
    periods = () if part.column == order_column else part.periods
    return replace(part, has_gaps=n_gaps >= min(_FEWEST_GAPS, len(table) / 10), periods=periods)


def _learn_number(name: str, values: np.ndarray, is_date: bool) -> Number | None:
    """Learn a robust centre and scale, and which cycles a date spans. None if it never varies."""
    present = values[~np.isnan(values)]
    has_gaps = len(present) < len(values)
    if len(present) == 0 or (np.ptp(present) == 0 and not has_gaps):
        return None
    median = float(np.median(present))
    deviations = np.abs(present - median)
    scale = float(np.median(deviations[deviations > 0])) if deviations.any() else 1.0
    scale = float(f"{scale:.2g}")
    centre = round(median / scale, 1) * scale  # The median itself may be one id's value.
    periods = []
    if is_date:
        for period in _CYCLES:
            if np.ptp(present) > 2 * period and len(np.unique(present % period)) > 2:
                periods.append(period)
    return Number(name, centre, scale, has_gaps, tuple(periods))


def _learn_levels(name: str, values: pd.Categorical, targets: LevelTargets) -> Levels | None:
    """Encode a few levels one-hot, and many by their mean target. None if there is nothing."""
    keys = np.array([level_key(level) for level in values.categories], object)
    distinct, places = np.unique(keys, return_inverse=True)
    codes = places[values.codes]
    levels = distinct[targets.shared_codes(codes)].tolist()
    if not levels or np.ptp(codes) == 0:
        return None
    if len(levels) <= _MOST_ONE_HOT_LEVELS:
        return Levels(name, levels, np.eye(len(levels) + 1, len(levels), dtype=np.float32)[None])
    encoder = Levels(name, levels, vectors=np.empty((0, 0)))
    return replace(encoder, vectors=targets.means(encoder.codes(values), len(levels)))


def _learn_exact_values(name: str, values: np.ndarray, targets: LevelTargets) -> ExactValues | None:
    """Encode exact values if they predict other ids' targets clearly better than size does."""
    distinct, codes = np.unique(_rounded(values), return_inverse=True)
    if not _N_BINS < len(distinct) <= len(values) / 4:
        return None
    shared = distinct[targets.shared_codes(codes)]
    shared = shared[~np.isnan(shared)]
    if len(shared) <= _N_BINS:
        return None
    bins_by_size = np.quantile(codes, np.linspace(0, 1, _N_BINS + 1)[1:-1]).searchsorted(codes)
    encoder = ExactValues(name, shared, vectors=np.empty((0, 0)))
    codes = encoder.codes(values)
    if not targets.adds_to_bins(codes, len(shared), bins_by_size):
        return None
    return replace(encoder, vectors=targets.means(codes, len(shared)))


def _rounded(numbers: np.ndarray) -> np.ndarray:
    """Round to 40 bits, so that a value is still itself after a trip through a CSV file."""
    fractions, exponents = np.frexp(numbers)
    return np.ldexp(np.round(fractions * 2.0**40), exponents - 40)
