"""Features that are learned from the target without leaking it: mean targets, and free text.

Ids are dealt into folds by a hash. An id that trains is always encoded with what the other folds
taught, in `fit` and ever after, so its features never hold its own targets.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge

from .fingerprints import hash_name
from .ids import Ids

N_FOLDS = 8
ALL_FOLDS = -1  # After the folds comes what all ids taught. It serves ids that did not train.


def folds_of(ids: Ids) -> np.ndarray:
    """Return each row's fold, which depends on its id alone."""
    return np.array([hash_name(key) % N_FOLDS for key in ids.keys])[ids.of_row]


@dataclass(frozen=True, eq=False)
class LevelTargets:
    """The standardised targets of a table, split into each id's mean and the rest.

    The methods take ``codes``: for each row, the number of its level in some column.
    """

    within: np.ndarray  # (rows, outputs): the target less its id's mean, since adapting finds that.
    between: np.ndarray  # (rows, outputs): that mean.
    groups: np.ndarray  # Each row's id, numbered from 0.
    folds: np.ndarray  # Each row's fold.

    @classmethod
    def of(cls, targets: np.ndarray, ids: Ids) -> "LevelTargets":
        """Split the targets. A small id's mean is shrunk, so more stays in ``within``."""
        groups = ids.of_row
        centred = targets - targets.mean(0)
        centred /= centred.std() or 1
        means = _sums_by_code(groups, len(ids.keys), centred) / (np.bincount(groups)[:, None] + 1)
        return cls(centred - means[groups], means[groups], groups, folds_of(ids))

    def training_masks(self) -> Iterator[np.ndarray]:
        """Yield for each fold a mask of the other folds' rows, and last a mask of all rows."""
        return (self.folds != fold for fold in range(N_FOLDS + 1))

    def shared_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return the codes that several ids have, or all codes if there is only one id."""
        n_ids_by_code = np.bincount(codes[self._first_rows(codes)])
        return np.flatnonzero(n_ids_by_code >= min(2, self.groups.max() + 1))

    def means(self, codes: np.ndarray, n_levels: int) -> np.ndarray:
        """Return each level's mean target, of shape (folds + 1, levels + 1, outputs).

        The last level stands for those never seen, and its mean is 0.
        """
        is_first = np.zeros(len(codes), bool)
        is_first[self._first_rows(codes)] = True
        levels_per_id = is_first.sum() / (self.groups.max() + 1)
        describes_id = levels_per_id < 2
        if describes_id:  # A column such as the id's region tells how ids differ.
            return self._means_by_fold(codes, n_levels, self.between, is_first)
        return self._means_by_fold(codes, n_levels, self.within)

    def adds_to_bins(self, codes: np.ndarray, n_levels: int, bins: np.ndarray) -> bool:
        """Return whether exact values predict other ids' targets much better than bins alone."""
        after_bins = self._residuals(self.within, bins, bins.max() + 1)
        after_levels = self._residuals(after_bins, codes, n_levels)
        gains = (np.square(after_bins) - np.square(after_levels)).sum(1)
        noise = np.sqrt(np.square(np.bincount(self.groups, gains - gains.mean())).sum())
        return bool(gains.sum() > max(2 * noise, 0.005 * np.square(self.within).sum()))

    def _residuals(self, targets: np.ndarray, codes: np.ndarray, n_levels: int) -> np.ndarray:
        """Return each target less the mean that its level has in the other folds."""
        return targets - self._means_by_fold(codes, n_levels, targets)[self.folds, codes]

    def _means_by_fold(
        self,
        codes: np.ndarray,
        n_levels: int,
        targets: np.ndarray,
        is_counted: np.ndarray | bool = True,
    ) -> np.ndarray:
        means = []
        for is_training in self.training_masks():
            mask = is_training & is_counted
            means.append(_shrunk_means(codes[mask], n_levels, targets[mask]))
        return np.stack(means)

    def _first_rows(self, codes: np.ndarray) -> np.ndarray:
        """Return the position of one row for each pair of an id and a code."""
        return np.unique(codes.astype(np.int64) * len(codes) + self.groups, return_index=True)[1]


def _sums_by_code(codes: np.ndarray, n_codes: int, values: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(codes, column, n_codes) for column in values.T])


def _shrunk_means(codes: np.ndarray, n_levels: int, targets: np.ndarray) -> np.ndarray:
    """Return each level's mean, shrunk towards 0 as far as noise explains their spread."""
    is_known = codes < n_levels
    targets = targets[is_known]
    counts = np.bincount(codes[is_known], minlength=n_levels + 1)[:, None]
    sums = _sums_by_code(codes[is_known], n_levels + 1, targets)
    squares = np.square(targets).sum()
    # Two rows of one level agree, on average, by the variance between levels.
    between = (np.square(sums).sum() - squares) / max(1, (counts * (counts - 1)).sum())
    total = squares / max(1, len(targets)) + 1e-12
    smoothing = np.clip(total / max(between, 1e-3 * total) - 1, 0.5, 30)
    return (sums / (counts + smoothing)).astype(np.float32)


_N_BUCKETS = 2**18
_FEWEST_TEXTS = 30
_RIDGE_PENALTY = 3.0


def is_free_text(values: pd.Categorical) -> bool:
    """Return whether a column has many values, mostly of several words, that seldom recur."""
    used = values.categories[np.unique(values.codes)]
    n_written = np.sum(values != "")
    if len(used) <= max(_FEWEST_TEXTS, n_written / 10):
        return False
    return bool(np.median([len(text.split()) for text in used]) >= 3)


@dataclass(frozen=True, eq=False)
class Words:
    """This encodes free text by what its words say of the target, in a ridge regression.

    Words are hashed into buckets, so the model holds none of them.
    """

    column: str
    buckets: np.ndarray  # Those of the words that several ids use.
    slopes: np.ndarray  # (folds + 1, buckets, outputs)

    @classmethod
    def learn(cls, name: str, values: pd.Categorical, targets: LevelTargets) -> "Words | None":
        """Fit one regression for each fold. Return None if no two ids share a word."""
        bags = _word_bags(values)
        rows = np.arange(len(values))
        rows_by_id = sparse.csr_matrix((np.ones(len(rows)), (targets.groups, rows)))
        buckets = np.flatnonzero((rows_by_id @ bags).getnnz(axis=0) > 1)
        if len(buckets) == 0:
            return None
        bags = bags[:, buckets]
        whole_targets = targets.within + targets.between
        slopes = np.zeros((N_FOLDS + 1, len(buckets), whole_targets.shape[1]), np.float32)
        for fold, mask in enumerate(targets.training_masks()):
            if mask.any():
                ridge = Ridge(_RIDGE_PENALTY, solver="lsqr").fit(bags[mask], whole_targets[mask])
                slopes[fold] = ridge.coef_.reshape(whole_targets.shape[1], -1).T
        return cls(name, buckets, slopes)

    @property
    def width(self) -> int:
        """The number of encoded columns: one for each output."""
        return self.slopes.shape[2]

    def encode(self, values: pd.Categorical, folds: np.ndarray) -> np.ndarray:
        """Return each text's predicted target, as the other folds taught it."""
        bags = _word_bags(values)[:, self.buckets]
        encoded = np.zeros((len(folds), self.width))
        for fold in np.unique(folds):
            encoded[folds == fold] = bags[folds == fold] @ self.slopes[fold]
        return encoded


def _word_bags(values: pd.Categorical) -> Any:
    """Return a sparse matrix of shape (rows, buckets): which words each text has."""
    hasher = HashingVectorizer(n_features=_N_BUCKETS, binary=True, alternate_sign=False)
    return hasher.transform(values.categories)[values.codes]
