"""A table's season, and each series' own pattern over it."""

from dataclasses import dataclass

import numpy as np

from ..history import Panel
from ..periods import Calendar
from .units import levels_and_changes
from .windows import medians, weighted_means

_SEASONS = (4, 5, 7, 12, 24, 52)  # The lengths that are tried, in periods.
_FEWEST_PAIRS = 30  # Fewer pairs of changes, one season apart, cannot show a season.
_N_SEASONS = 8
_WINDOW_RANGE = (40, 210)  # In periods.
_HALF_LIFE = 6  # In seasons.
_FARTHEST = 4  # A season's value counts up to so many usual distances from the others' median.
_OFF_SEASON = -0.6  # A phase that lies so far below the level says little of it.
_DOUBT = 1.5  # A pattern must exceed so many times what noise alone would give.


def periods_to_read(season: int) -> int:
    """Return how many of the latest periods a forecast of numbers looks at."""
    return int(np.clip(_N_SEASONS * season, *_WINDOW_RANGE))


def season_of(panel: Panel, calendar: Calendar) -> int:
    """Return the season of numbers: the calendar's, or for an order without dates what is found."""
    if calendar.is_dated:
        return calendar.season
    units = levels_and_changes(panel)[1][panel.owners]
    return find_season(panel, panel.rows.y / np.where(units > 0, units, 1), calendar)


def find_season(panel: Panel, values: np.ndarray, calendar: Calendar) -> int:
    """Return the number of periods after which ids' changes repeat most clearly, or 0 if never."""
    periods = calendar.period_of(panel.rows.times)
    periods -= periods.min()
    span = int(periods.max()) + 2 * max(_SEASONS)
    # A cell is one id in one period. Ids are numbered so far apart that no season spans two.
    cells, cell_of_row = np.unique(panel.owners * span + periods, return_inverse=True)
    means = np.bincount(cell_of_row, values) / np.bincount(cell_of_row)
    follows = np.diff(cells) == 1
    cells = cells[1:][follows]
    changes = np.diff(means)[follows]

    def repetition(lag: int) -> tuple[float, int]:
        _, later, earlier = np.intersect1d(cells, cells + lag, True, return_indices=True)
        if len(later) < _FEWEST_PAIRS or min(changes[later].std(), changes[earlier].std()) == 0:
            return 0.0, 1
        return float(np.corrcoef(changes[later], changes[earlier])[0, 1]), len(later)

    best, strongest = 0, 0.1
    for season in _SEASONS:
        strength, n_pairs = repetition(season)
        strength -= max(0.0, repetition(season - 1)[0])  # A trend repeats at every lag.
        # A season's multiples repeat too, so a longer one must be clearly better.
        if strength > max(1.2 * strongest if best else strongest, 4 / np.sqrt(n_pairs)):
            best, strongest = season, strength
    return best


@dataclass(frozen=True, eq=False)
class OwnSeasons:
    """Each window's seasonal pattern, as shares of its level.

    Periods and phases count back from the window's latest row. One odd season, such as a closure,
    does not enter the pattern.
    """

    grid: np.ndarray  # (windows, periods): each period's mean value, or NaN.
    sizes: np.ndarray  # (windows, periods): the level, which the shares multiply.
    shares: np.ndarray  # (windows, phases)
    latest_shares: np.ndarray  # Of the latest season alone.
    trust: np.ndarray  # (windows,): from 0 to 1, how much of the pattern is not noise.

    @classmethod
    def of(
        cls,
        values: np.ndarray,
        weights: np.ndarray,
        periods_back: np.ndarray,
        season: int,
        units: np.ndarray,
    ) -> "OwnSeasons":
        """Find the pattern in windows of shape (windows, rows)."""
        n_seasons = max(3, -(-periods_to_read(season) // season))
        grid = _on_grid(values, weights, periods_back, n_seasons * season)
        trend = _trend(grid, season)
        sizes = np.abs(trend) + units[:, None]

        shares = ((grid - trend) / sizes).reshape(len(grid), n_seasons, season)
        is_known = ~np.isnan(shares)
        centres = medians(shares.transpose(0, 2, 1))[:, None]
        offsets = shares - centres
        distances = np.where(np.abs(offsets) > 1e-12, np.abs(offsets), np.nan)
        limits = _FARTHEST * np.nan_to_num(medians(distances.reshape(len(grid), -1)))[:, None, None]
        shares = np.where(is_known, centres + offsets.clip(-limits, limits), 0)

        recency = is_known * np.exp2(-np.arange(n_seasons) / _HALF_LIFE)[:, None]
        pattern = (shares * recency).sum(1) / np.maximum(recency.sum(1), 1e-9)
        # The shrinkage of James and Stein, from an analysis of variance by phase.
        counts = is_known.sum(1)
        n_phases = np.count_nonzero(counts, axis=1)
        n_free = counts.sum(1) - n_phases
        noise = (np.square(shares - pattern[:, None]) * is_known).sum((1, 2)) / n_free.clip(1)
        signal = (np.square(pattern) * counts).sum(1) / (n_phases - 1).clip(1)
        trust = np.where(n_free >= 2, np.clip(1 - _DOUBT * noise / (signal + 1e-18), 0, 1), 0)
        return cls(grid, sizes, pattern, shares[:, 0], trust)

    def parts(self, periods_back: np.ndarray, own_sizes: np.ndarray | None) -> np.ndarray:
        """Return the part of each row's value that is due to the season.

        With ``own_sizes``, each row shows its own level, which thus follows a break at once.
        """
        phases = periods_back % self.shares.shape[1]
        shares = self.trust[:, None] * np.take_along_axis(self.shares, phases, axis=1)
        cells = np.minimum(periods_back, self.sizes.shape[1] - 1)
        sizes = np.take_along_axis(self.sizes, cells, axis=1)
        if own_sizes is None:
            return shares * sizes
        shows_level = shares > _OFF_SEASON
        return shares * np.where(shows_level, own_sizes / (1 + shares * shows_level), sizes)


def _on_grid(
    values: np.ndarray, weights: np.ndarray, periods_back: np.ndarray, n_periods: int
) -> np.ndarray:
    is_used = (periods_back < n_periods) & (weights > 0)
    cells = (n_periods * np.arange(len(values))[:, None] + periods_back)[is_used]
    n_cells = len(values) * n_periods
    totals = np.bincount(cells, weights[is_used], n_cells)
    with np.errstate(invalid="ignore"):
        grid = np.bincount(cells, (weights * values)[is_used], n_cells) / totals
    return grid.reshape(len(values), n_periods)


def _trend(grid: np.ndarray, season: int) -> np.ndarray:
    """Return the mean over the season around each period, which at the ends goes on as a line."""
    is_known = ~np.isnan(grid)
    known = np.nan_to_num(grid)
    has_pair = is_known[:, season:] & is_known[:, :-season]
    slopes = weighted_means(known[:, season:] - known[:, :-season], has_pair) / season
    periods = np.arange(grid.shape[1])
    line = slopes[:, None] * periods
    spans = (is_known * periods).max(1, keepdims=True) + 1
    firsts = np.clip(periods - season // 2, 0, np.maximum(spans - season, 0))

    def sums(cells: np.ndarray) -> np.ndarray:
        running = np.cumsum(np.pad(cells, ((0, 0), (1, 0))), axis=1)
        return np.take_along_axis(running[:, season:] - running[:, :-season], firsts, axis=1)

    return line + sums((known - line) * is_known) / np.maximum(sums(is_known), 1)
