"""Reading an id's earlier numbers into a forecast's starting value, its unit and its features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..history import HistoryRows, RowsWithHistory
from ..periods import Calendar
from .breaks import rows_since_launch
from .effects import Effects
from .job import ForecastJob
from .lines import are_of_new_lines
from .origins import Origins, Past, rows_in_windows
from .pooled import PooledModel
from .seasons import periods_to_read, season_of
from .units import LONG_HISTORY, Units, shortness
from .windows import rows_per_period

_MOST_WINDOW = 256
_MOST_CHANGES = 32
_VALUES_PER_PASS = 2**16
_MOST_ROWS_PER_PASS = 2**14
_POOLED_SHARE_OF_NEW_IDS = 0.7
_POOLED_SHARE_OF_FITTED_IDS = 0.3


class Reading(NamedTuple):
    """All that a forecast needs to know of each of some rows."""

    features: np.ndarray  # Nothing in them depends on the size of a long series.
    starts: np.ndarray  # A forecast without any learned step, in the target's units.
    units: np.ndarray  # Of a step.
    noise: np.ndarray  # A first guess of the error's size.
    gaps: np.ndarray  # In periods after the latest label; at least 1.
    has_labels: np.ndarray
    n_nonzero: np.ndarray  # Among the labels.
    chances_of_going_on: np.ndarray
    floors: np.ndarray  # 0 for an amount that has not been negative; else minus infinity.


@dataclass(frozen=True, eq=False)
class SeriesReader:
    """A SeriesReader smooths each id's series in its own units, helped by what all ids share."""

    calendar: Calendar
    season: int  # In periods; 0 if there is none.
    window: int  # The most labelled rows that a forecast looks at.
    units: Units
    columns: np.ndarray  # The encoded columns that are read.
    changing: np.ndarray  # Those whose change since the latest row is a feature too.
    effects: Effects
    pooled: PooledModel
    # How far a short history starts from the course that other ids took, in place of its own.
    pooled_share: float

    @classmethod
    def fit(cls, job: ForecastJob, units: Units) -> "SeriesReader":
        """Find the season and the window, and learn what the ids share."""
        panel, calendar = job.panel, job.calendar
        rows = panel.rows
        season = season_of(panel, calendar)
        n_periods = periods_to_read(season)
        columns = np.array(
            [j for j in range(rows.features.shape[1]) if j != job.passing_time_column], int
        )
        varies = panel.varies_within_ids(rows.features[:, columns])
        inputs = _inputs(rows.features[:, columns], job.periods, season)
        # Together with the month, its workdays would single out a year, and repeat its one-offs.
        workdays = (
            None if job.workdays_column is None else columns.tolist().index(job.workdays_column)
        )
        effects = Effects.fit(job, inputs, units, season, lone_column=workdays)
        return cls(
            calendar=calendar,
            season=season,
            window=min(_MOST_WINDOW, round(n_periods * rows_per_period(panel, calendar))),
            units=units,
            columns=columns,
            changing=columns[varies][:_MOST_CHANGES],
            effects=effects,
            pooled=PooledModel.fit(job, np.column_stack([inputs, effects.of(inputs)]), units),
            pooled_share=_POOLED_SHARE_OF_FITTED_IDS if job.horizon else _POOLED_SHARE_OF_NEW_IDS,
        )

    def read(self, rows: RowsWithHistory) -> Reading:
        """Return the reading of all rows, in their order."""
        places, parts = zip(*self.read_in_chunks(rows), strict=True)
        order = np.argsort(np.concatenate(places))
        return Reading(*(np.concatenate(column)[order] for column in zip(*parts, strict=True)))

    def read_in_chunks(self, rows: RowsWithHistory) -> Iterator[tuple[np.ndarray, Reading]]:
        """Yield the positions of some rows, and their reading. Each window is smoothed once."""
        # A new line is a short history without labels: other lines show only how its id differs.
        most = np.where(are_of_new_lines(rows), LONG_HISTORY - 1, self.window)
        rows = replace(rows, counts=np.minimum(rows.counts, most))
        window_of_row, ends, counts = rows.distinct_windows(self.window)
        counts = rows_since_launch(rows.past.y, ends, counts)
        used = np.flatnonzero(rows_in_windows(len(rows.past.y), ends, counts))
        ends = used.searchsorted(ends)
        past = self._past(rows.past.take(used), ends, counts)
        by_window = np.argsort(window_of_row, kind="stable")
        step = _VALUES_PER_PASS // self.window
        edges = window_of_row[by_window].searchsorted(np.arange(0, len(ends) + step, step))
        for number, (first, last) in enumerate(pairwise(edges)):
            chunk = slice(number * step, (number + 1) * step)
            origins = Origins.of(past, ends[chunk], counts[chunk], self.units, self.season)
            for start in range(first, last, _MOST_ROWS_PER_PASS):
                places = by_window[start : min(last, start + _MOST_ROWS_PER_PASS)]
                windows = window_of_row[places] - chunk.start
                yield places, self._read_rows(origins, windows, rows.take(places))

    def _past(self, past: HistoryRows, ends: np.ndarray, counts: np.ndarray) -> Past:
        """Work out what these windows need of each labelled row."""
        periods = self.calendar.period_of(past.times)
        inputs = _inputs(past.features[:, self.columns], periods, self.season)
        effects, residuals = self.effects.of(inputs), np.zeros(len(periods))

        n_so_far = np.append(0, np.cumsum(past.y != 0))
        n_nonzero = n_so_far[ends] - n_so_far[ends - counts]
        is_short = rows_in_windows(len(periods), ends, counts * (n_nonzero < LONG_HISTORY))
        expected = self.pooled.predict(np.column_stack([inputs, effects])[is_short])
        residuals[is_short] = self.pooled.on_scale(past.y[is_short]) - expected

        positions = self.calendar.position_of(past.times)
        changing = past.features[:, self.changing]
        return Past(past.y, past.weights, effects, residuals, positions, periods, changing).padded()

    def _read_rows(self, origins: Origins, windows: np.ndarray, rows: RowsWithHistory) -> Reading:
        """Carry each row's window forward to the row. Until the end, values are in own units."""
        series, n_nonzero = origins.series, origins.n_nonzero[windows]
        has_labels = (rows.counts > 0) & ~are_of_new_lines(rows)
        periods = self.calendar.period_of(rows.times)
        elapsed = self.calendar.position_of(rows.times) - origins.latest.positions[windows]
        gaps = np.where(has_labels, np.maximum(elapsed, 0), 1)
        inputs = _inputs(rows.features[:, self.columns], periods, self.season)

        # A value v in own units is the target zeros + units * v.
        effects = self.effects.of(inputs)
        zeros, units, effect_sizes = origins.under(effects, windows, self.units.are_amounts)

        # What any id would have here, and the same moved by how this id differed so far.
        is_short = n_nonzero < LONG_HISTORY
        values = self.pooled.predict(np.column_stack([inputs, effects])[is_short])[:, None]
        values = np.hstack([values, values + origins.residuals[windows[is_short], None]])
        units[~has_labels] = self.pooled.errors_at(values[~has_labels[is_short], 1])

        periods_ahead = np.where(has_labels, periods - origins.latest.periods[windows], 1)
        seasonal, guesses, seasonal_parts = series.season_ahead(windows, periods_ahead)
        starts = series.smoothed.ahead(windows, gaps) + seasonal

        pooled = np.repeat(starts[:, None], 2, axis=1)
        offsets = self.pooled.in_units(values) - zeros[is_short, None]
        pooled[is_short] = offsets / units[is_short, None]
        heeded = 1 - (1 - shortness(n_nonzero)) ** 4
        starts += np.where(has_labels, self.pooled_share * heeded, 1) * (pooled[:, 1] - starts)

        distances = [
            series.other_levels[windows] + (seasonal - starts)[:, None],
            (pooled - starts[:, None]) * heeded[:, None],
            *(guess - starts for guess in guesses),
            *seasonal_parts,
            series.slope[windows] * gaps,
            effect_sizes / units,
            starts,
        ]
        spans = np.sqrt(np.maximum(gaps, 1))  # As a random walk spreads.
        of_history = [
            np.log1p(gaps),
            series.features[windows],
            np.arcsinh(np.column_stack(distances) / spans[:, None]),
            rows.features[:, self.changing] - origins.latest.changing[windows],
        ]
        known = np.where(has_labels[:, None], np.column_stack(of_history), np.nan)
        may_be_negative = origins.has_negatives[windows] | (not self.units.are_amounts)
        return Reading(
            # Trees split at zero, so rounding must not leave a trace there.
            features=np.hstack([known.round(6), inputs], dtype=np.float32),
            starts=zeros + units * starts,
            units=units * spans,
            noise=units * spans * np.where(has_labels, series.noise[windows], 1),
            gaps=spans**2,
            has_labels=has_labels,
            n_nonzero=n_nonzero,
            chances_of_going_on=series.chances_of_going_on[windows],
            floors=np.where(may_be_negative, -np.inf, 0),
        )


def _inputs(features: np.ndarray, periods: np.ndarray, season: int) -> np.ndarray:
    """Return a row's features and its phase in the season."""
    return np.column_stack([features, (periods % max(1, season)).astype(np.float32)])
