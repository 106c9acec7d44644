"""The forecaster's training rows, each shown with a history that is whole, cut short or stale."""

from typing import NamedTuple

import numpy as np

from ..history import Panel, RowsWithHistory
from .history_reader import HistoryReader

_N_FOLDS = 8
_MOST_EXAMPLES = 60_000
_STALE_SHARE = 0.1  # This share of the rows is also shown with labels that end long before.
_SHORT_HISTORY = 15  # A history that is cut short keeps fewer labels than this.


class Examples(NamedTuple):
    """The rows that a forecaster's members learn from, each read with some of its history."""

    features: np.ndarray  # NaN where a history is too short.
    starts: np.ndarray  # (rows, outputs): what a member adds its step to.
    labels: np.ndarray
    weights: np.ndarray
    folds: np.ndarray  # Copies of one row share a fold.
    is_held_out: np.ndarray  # The rows on which the number of trees is chosen.

    def take(self, positions: np.ndarray) -> "Examples":
        """Return some of the examples."""
        return Examples(*(column[positions] for column in self))


def examples_for_known_ids(
    panel: Panel, reader: HistoryReader, horizon: int, rng: np.random.Generator
) -> Examples:
    """Show each row as it looked up to ``horizon`` periods before, and a few from further back."""
    calendar = reader.calendar
    sampled = _sample_positions(panel, rng)
    stale = sampled[rng.random(len(sampled)) < _STALE_SHARE]
    # A lag is the number of whole periods before its own whose labels a row does not see.
    n_copies = min(horizon, 3, max(1, _MOST_EXAMPLES // len(sampled)))
    first_lags = rng.integers(horizon, size=len(sampled))
    usual_lags = (first_lags + np.arange(n_copies)[:, None]) % horizon
    stale_lags = ((6 * horizon + 6) ** rng.random(len(stale))).astype(int)
    lags = np.append(usual_lags, stale_lags)
    positions = np.append(np.tile(sampled, n_copies), stale)

    times = panel.rows.times[positions]
    periods = calendar.period_of(times)
    # Within a period, labels may come row by row.
    is_prompt = (lags == 0) & (rng.random(len(lags)) < 0.5)
    cutoffs = np.where(is_prompt, times, calendar.start_of(periods - lags))

    folds = rng.integers(_N_FOLDS, size=len(panel))[positions]
    is_held_out = periods >= np.quantile(periods, 0.8)
    if is_held_out.mean() > 0.6:  # There are too few periods to spare one.
        is_held_out = folds >= _N_FOLDS - 2
    asked_rows = panel.with_history(positions, cutoffs)
    emphasis = _recency_weights(periods)
    return _read_examples(panel, reader, positions, asked_rows, emphasis, folds, is_held_out)


def examples_for_new_ids(
    panel: Panel, reader: HistoryReader, are_staggered: bool, rng: np.random.Generator
) -> Examples:
    """Show each row with all earlier labels, and again with only its id's first few, or none."""
    step = 1 + 2 * len(panel) // _MOST_EXAMPLES
    sampled = _sample_positions(panel, rng)[::step]
    # If ids start at any time, a row without labels is a first row, and those may be special.
    has_labels = rng.random(len(sampled)) < (0.98 if are_staggered else 0.6)
    few_labels = np.where(has_labels, rng.integers(1, _SHORT_HISTORY, len(sampled)), 0)
    is_cut_short = few_labels < panel.ranks[sampled]
    all_labels = np.full(len(sampled), len(panel))
    positions = np.append(sampled, sampled[is_cut_short])
    asked_rows = panel.with_history(positions).with_first(
        np.append(all_labels, few_labels[is_cut_short])
    )

    folds = rng.permutation(len(panel.keys))[panel.owners[positions]] % _N_FOLDS
    is_held_out = folds >= _N_FOLDS - 2
    periods = reader.calendar.period_of(panel.rows.times)[positions]
    emphasis = _recency_weights(periods) if are_staggered else 1.0
    return _read_examples(panel, reader, positions, asked_rows, emphasis, folds, is_held_out)


def _recency_weights(periods: np.ndarray) -> np.ndarray:
    """Return weights that fall from 1 at the latest period to a quarter at the earliest."""
    return np.exp2((periods - periods.max()) / max(1, np.ptp(periods) / 2))


def _sample_positions(panel: Panel, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.permutation(len(panel))[:_MOST_EXAMPLES])


def _read_examples(
    panel: Panel,
    reader: HistoryReader,
    positions: np.ndarray,
    asked_rows: RowsWithHistory,
    emphasis: np.ndarray | float,
    folds: np.ndarray,
    is_held_out: np.ndarray,
) -> Examples:
    link = reader.link
    features, starts = reader.read(asked_rows)
    weights = emphasis * panel.rows.weights[positions] * link.importance(link.means(starts)[:, 0])
    labels = link.labels(panel.rows.y[positions])
    return Examples(features, starts, labels, weights / weights.mean(), folds, is_held_out)
