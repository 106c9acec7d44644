"""The rows that a forecaster's members learn from, each with the history that it is shown."""

from typing import NamedTuple

import numpy as np

from ..tables.history import Panel, Question
from .reader import HistoryReader

N_FOLDS = 8
_MOST_ROWS = 60_000
_STALE_SHARE = 0.1
_SHORT_HISTORY = 15


class Examples(NamedTuple):
    features: np.ndarray  # NaN where a history is too short.
    starts: np.ndarray  # (rows, outputs): what a member adds its step to.
    labels: np.ndarray
    weights: np.ndarray
    folds: np.ndarray  # Copies of one row share a fold.
    is_held: np.ndarray  # The rows on which the number of trees is chosen.


def for_known_ids(
    panel: Panel, reader: HistoryReader, horizon: int, rng: np.random.Generator
) -> Examples:
    """Each row as it looked up to ``horizon`` periods before, and a few from further back."""
    calendar = reader.calendar
    places = _sample(panel, rng)
    stale = places[rng.random(len(places)) < _STALE_SHARE]
    n_copies = min(horizon, 3, max(1, _MOST_ROWS // len(places)))
    lags = (rng.integers(horizon, size=len(places)) + np.arange(n_copies)[:, None]) % horizon
    lags = np.append(lags, ((6 * horizon + 6) ** rng.random(len(stale))).astype(int))
    places = np.append(np.tile(places, n_copies), stale)
    periods = calendar.period_of(panel.rows.times[places])
    # Within a period, labels may come row by row.
    is_prompt = (lags == 0) & (rng.random(len(lags)) < 0.5)
    cutoffs = np.where(is_prompt, panel.rows.times[places], calendar.start_of(periods - lags))
    folds = rng.integers(N_FOLDS, size=len(panel))[places]
    is_held = periods >= np.quantile(periods, 0.8)
    if is_held.mean() > 0.6:  # Too few periods to spare one.
        is_held = folds >= N_FOLDS - 2
    return _read(
        panel, reader, places, panel.ask(places, cutoffs), _recency(periods), folds, is_held
    )


def for_new_ids(
    panel: Panel, reader: HistoryReader, are_staggered: bool, rng: np.random.Generator
) -> Examples:
    """Each row with all earlier labels, and again with only an id's first few, or none."""
    places = _sample(panel, rng)[:: 1 + 2 * len(panel) // _MOST_ROWS]
    periods = reader.calendar.period_of(panel.rows.times)
    # If ids start at any time, a row without labels is a first row, and those may be special.
    has_labels = rng.random(len(places)) < (0.98 if are_staggered else 0.6)
    short = rng.integers(1, _SHORT_HISTORY, len(places)) * has_labels
    is_cut = short < panel.ranks[places]
    counts = np.append(np.full(len(places), len(panel)), short[is_cut])
    places = np.append(places, places[is_cut])
    folds = rng.permutation(len(panel.keys))[panel.owners[places]] % N_FOLDS
    question = panel.ask(places).with_first(counts)
    emphasis = _recency(periods[places]) if are_staggered else 1.0
    return _read(panel, reader, places, question, emphasis, folds, folds >= N_FOLDS - 2)


def _recency(periods: np.ndarray) -> np.ndarray:
    return np.exp2((periods - periods.max()) / max(1, np.ptp(periods) / 2))


def _sample(panel: Panel, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.permutation(len(panel))[:_MOST_ROWS])


def _read(
    panel: Panel,
    reader: HistoryReader,
    places: np.ndarray,
    question: Question,
    emphasis: np.ndarray | float,
    folds: np.ndarray,
    is_held: np.ndarray,
) -> Examples:
    link = reader.link
    features, starts = reader.read(question)
    weights = emphasis * panel.rows.weights[places] * link.importance(link.means(starts)[:, 0])
    labels = link.labels(panel.rows.y[places])
    return Examples(features, starts, labels, weights / weights.mean(), folds, is_held)
