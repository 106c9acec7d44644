"""Choosing which of the ids' rows to score, and a sample of them if they are too many."""

from dataclasses import dataclass, replace

import numpy as np

from ..tasks.predictions import Predicted, ranks_within
from .history import Panel, RowsWithHistory
from .predictors import RowPredictor


@dataclass(frozen=True, eq=False)
class RowsToScore:
    """Some of a panel's rows, with the labels that they are to be predicted from."""

    panel: Panel
    places: np.ndarray
    rows: RowsWithHistory
    weights: np.ndarray  # Of all the rows that each one stands for.

    @classmethod
    def of(cls, panel: Panel, places: np.ndarray, rows: RowsWithHistory) -> "RowsToScore":
        """Return the rows at these places, each of which stands for itself."""
        return cls(panel, places, rows, panel.rows.weights[places])

    @property
    def owners(self) -> np.ndarray:
        """The place of each row's id in the panel."""
        return self.panel.owners[self.places]

    @property
    def is_whole(self) -> bool:
        """Whether no row was left out of a sample."""
        return np.array_equal(self.weights, self.panel.rows.weights[self.places])

    def predicted_by(self, predictor: RowPredictor) -> Predicted:
        """Return the predictions beside the truth, with each id as a task."""
        sizes = np.unique(self.owners, return_counts=True)[1]
        return predictor.predict(self.rows).as_tasks(sizes, self.panel.rows.y[self.places])

    def typical_sample(self, most_rows: int, rng: np.random.Generator) -> "RowsToScore":
        """Keep random rows, spread over the ids. They serve to choose by, but not for a bound."""
        owners, allowance = self.owners, self._allowance(most_rows)
        is_kept = ranks_within(owners, rng.random(len(owners))) < allowance
        if is_kept.sum() > most_rows:  # There are more ids than that.
            is_kept[rng.permutation(np.flatnonzero(is_kept))[most_rows:]] = False
        stands_for = np.maximum(1, np.bincount(owners)[owners] / allowance)
        return self._with_weights(is_kept * stands_for * self.weights)

    def unbiased_sample(
        self, most_rows: int, by_class: bool, rng: np.random.Generator
    ) -> "RowsToScore":
        """Keep a few rows of each id, so that every loss of the id keeps its expected value.

        Each of an id's classes is sampled apart, since recall and AUC need even its rarest one.
        """
        owners, allowance = self.owners, self._allowance(most_rows)
        classes = self.panel.rows.y[self.places].astype(int) if by_class else np.zeros_like(owners)
        # A stratum is one class of one id.
        pairs = owners * (classes.max() + 1) + classes
        _, first_rows, strata = np.unique(pairs, return_index=True, return_inverse=True)
        ids = owners[first_rows]

        n_rows, n_classes = np.bincount(owners)[ids], np.bincount(ids)[ids]
        quotas = np.where(n_rows <= allowance, n_rows, np.maximum(1, allowance // n_classes))
        return self._with_weights(sampled_weights(strata, self.weights, quotas, rng))

    def _allowance(self, most_rows: int) -> int:
        """Return the rows for each id. That follows the count of ids, and none of their rows."""
        return max(1, most_rows // len(np.unique(self.panel.owners)))

    def _with_weights(self, weights: np.ndarray) -> "RowsToScore":
        is_kept = weights > 0
        rows = self.rows.take(is_kept)
        return replace(self, places=self.places[is_kept], rows=rows, weights=weights[is_kept])


def sampled_weights(
    strata: np.ndarray, weights: np.ndarray, quotas: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Move each stratum's weight onto at most its quota of rows, and give the others 0.

    A stratum's total stays exactly as it is, and each row's weight stays so on average. For that,
    the rows' weights are laid end to end and cut into ``quota`` equal slices. Each slice goes whole
    to the row at a random point in it.
    """
    order = np.argsort(strata, kind="stable")
    sizes, totals = np.bincount(strata), np.bincount(strata, weights)
    starts = np.cumsum(sizes) - sizes
    is_sampled = sizes > quotas
    # On this scale, stratum s reaches from s to s + 1.
    row_ends = np.cumsum((weights / totals[strata])[order])

    n_slices = np.where(is_sampled, quotas, 0)
    of_slice = np.repeat(np.arange(len(sizes)), n_slices)
    rank = np.arange(len(of_slice)) - (np.cumsum(n_slices) - n_slices)[of_slice]
    fractions = rng.random(len(strata))[starts[of_slice] + rank]
    hit = row_ends.searchsorted(of_slice + (rank + fractions) / quotas[of_slice])
    hit = hit.clip(starts[of_slice], (starts + sizes - 1)[of_slice])  # Against rounding.

    received = np.bincount(order[hit], (totals / quotas)[of_slice], minlength=len(strata))
    return np.where(is_sampled[strata], received, weights)
