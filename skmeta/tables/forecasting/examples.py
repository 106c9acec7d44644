"""The forecaster's training rows, each shown with a history that is whole, cut short or stale."""

from typing import NamedTuple

import numpy as np

from ..history import Panel, RowsWithHistory
from ..periods import Calendar
from .job import ForecastJob

_N_FOLDS = 8
_MANY_IDS = 16
_MOST_EXAMPLES = 60_000
_ENOUGH_EXAMPLES = 10_000
_LATEST_ROWS = 2000
_STALE_SHARE = 0.1  # This share of the rows is also shown with labels that end long before.
_SHORT_HISTORY = 15  # A history that is cut short keeps fewer labels than this.


class Examples(NamedTuple):
    """Rows of a panel to learn from, each with some of its history. A row may come repeatedly."""

    positions: np.ndarray  # In the panel.
    rows: RowsWithHistory
    weights: np.ndarray
    folds: np.ndarray  # Copies of one row share a fold.
    is_held_out: np.ndarray  # The rows on which the number of trees is chosen.


def examples_for(job: ForecastJob) -> Examples:
    """Show the panel's rows as those that the forecaster is aimed at will look."""
    return _for_new_ids(job) if job.horizon is None else _for_known_ids(job, job.horizon)


def latest_rows(
    panel: Panel, calendar: Calendar, horizon: int
) -> tuple[np.ndarray, RowsWithHistory]:
    """Return a sample of the last third of the rows, each as it looked up to ``horizon`` before."""
    periods = calendar.period_of(panel.rows.times)
    rng = np.random.default_rng(0)
    places = rng.permutation(np.flatnonzero(periods >= np.quantile(periods, 2 / 3)))[:_LATEST_ROWS]
    lags = rng.integers(horizon, size=len(places))
    return places, panel.with_history(places, calendar.start_of(periods[places] - lags))


def _for_known_ids(job: ForecastJob, horizon: int) -> Examples:
    """Show each row as it looked up to ``horizon`` periods before, and a few from further back."""
    panel, rng = job.panel, job.rng
    sampled = _sample_positions(job)
    stale = sampled[rng.random(len(sampled)) < _STALE_SHARE]
    # A lag is the number of whole periods before its own whose labels a row does not see.
    n_copies = min(horizon, 3, max(1, _MOST_EXAMPLES // len(sampled)))
    first_lags = rng.integers(horizon, size=len(sampled))
    usual_lags = (first_lags + horizon * np.arange(n_copies)[:, None] // n_copies) % horizon
    stale_lags = ((6 * horizon + 6) ** rng.random(len(stale))).astype(int)
    lags = np.append(usual_lags, stale_lags)
    positions = np.append(np.tile(sampled, n_copies), stale)

    periods = job.periods[positions]
    # Within a period, labels may come row by row.
    is_prompt = (lags == 0) & (rng.random(len(lags)) < 0.5)
    starts = job.calendar.start_of(periods - lags)
    rows = panel.with_history(positions, np.where(is_prompt, panel.rows.times[positions], starts))

    # An id's rows share most of their windows, so whole ids are held out if there are enough.
    has_many_ids = len(panel.keys) >= _MANY_IDS
    folds = job.id_folds(_N_FOLDS) if has_many_ids else rng.integers(_N_FOLDS, size=len(panel))
    folds = folds[positions]
    is_held_out = periods >= np.quantile(periods, 0.8)
    if is_held_out.mean() > 0.6:  # There are too few periods to spare one.
        is_held_out = folds >= _N_FOLDS - 2
    weights = _recency_weights(periods) * panel.rows.weights[positions]
    return Examples(positions, rows, weights, folds, is_held_out)


def _for_new_ids(job: ForecastJob) -> Examples:
    """Show each row with all earlier labels, and again with only its id's first few, or none."""
    panel, rng = job.panel, job.rng
    sampled = _sample_positions(job)[:: 1 + 2 * len(panel) // _MOST_EXAMPLES]
    copies = np.tile(sampled, np.clip(_ENOUGH_EXAMPLES // len(sampled), 1, 5))
    # If ids start at any time, a row without labels is a first row, and those may be special.
    has_labels = rng.random(len(copies)) < (0.98 if job.are_staggered else 0.6)
    few_labels = np.where(has_labels, rng.integers(1, _SHORT_HISTORY, len(copies)), 0)
    is_cut_short = few_labels < panel.ranks[copies]
    positions = np.append(sampled, copies[is_cut_short])
    counts = np.append(np.full(len(sampled), len(panel)), few_labels[is_cut_short])
    rows = panel.with_history(positions).with_first(counts)

    folds = job.id_folds(_N_FOLDS)[positions]
    weights = panel.rows.weights[positions]
    if job.are_staggered:
        weights = weights * _recency_weights(job.periods[positions])
    return Examples(positions, rows, weights, folds, is_held_out=folds >= _N_FOLDS - 2)


def _recency_weights(periods: np.ndarray) -> np.ndarray:
    """Return weights that fall from 1 at the latest period to a quarter at the earliest."""
    ranks = np.unique(periods, return_inverse=True)[1]
    return np.exp2((ranks - ranks.max()) / max(1, ranks.max() / 2))


def _sample_positions(job: ForecastJob) -> np.ndarray:
    return np.sort(job.rng.permutation(len(job.panel))[:_MOST_EXAMPLES])
