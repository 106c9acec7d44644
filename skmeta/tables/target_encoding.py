"""The mean target of each level of a column, as a feature that does not leak.

Ids are dealt into folds by a hash. An id that trains is always encoded with what the other folds
taught, in `fit` and ever after, so its features never hold its own targets.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge

from ..data.fingerprints import hash_name
from ..data.ids import Ids

N_FOLDS = 8
ALL_FOLDS = -1  # The place of what all ids taught, for ids that did not train.


def folds_of(ids: Ids) -> np.ndarray:
    """Of each row."""
    return np.array([hash_name(key) % N_FOLDS for key in ids.keys])[ids.of_row]


@dataclass(frozen=True, eq=False)
class LevelTargets:
    within: np.ndarray  # (rows, outputs): without the id's own level, which adapting finds.
    between: np.ndarray  # (rows, outputs): that level.
    groups: np.ndarray  # Numbered from 0.
    folds: np.ndarray

    @classmethod
    def of(cls, targets: np.ndarray, ids: Ids) -> "LevelTargets":
        """The level of a small id is shrunk, so its rows keep more of it."""
        groups = ids.of_row
        centred = targets - targets.mean(0)
        centred /= centred.std() or 1
        means = _sums(groups, len(ids.keys), centred) / (np.bincount(groups)[:, None] + 1)
        return cls(centred - means[groups], means[groups], groups, folds_of(ids))

    def teachers(self) -> Iterator[np.ndarray]:
        """For each fold a mask of the other folds' rows, and then one of all rows."""
        return (self.folds != fold for fold in range(N_FOLDS + 1))

    def shared_codes(self, codes: np.ndarray) -> np.ndarray:
        """The codes that several ids have, or all if there is only one id."""
        holders = np.bincount(codes[self._first_rows(codes)])
        return np.flatnonzero(holders >= min(2, self.groups.max() + 1))

    def means(self, codes: np.ndarray, n_levels: int) -> np.ndarray:
        """(folds + 1, levels + 1, outputs). The last level, for those never seen, is 0."""
        is_first = np.zeros(len(codes), bool)
        is_first[self._first_rows(codes)] = True
        # A column that describes the id, such as its region, tells how ids differ.
        describes_id = is_first.sum() < 2 * (self.groups.max() + 1)
        targets, counted = (self.between, is_first) if describes_id else (self.within, True)
        masks = (mask & counted for mask in self.teachers())
        return np.stack([_shrunk_means(codes[mask], n_levels, targets[mask]) for mask in masks])

    def adds_to_bins(self, codes: np.ndarray, n_levels: int, bins: np.ndarray) -> bool:
        """Whether levels explain, in other ids, much of what their bins leave unexplained."""
        left = self.within - self._cross_fitted(bins, bins.max() + 1)
        still_left = left - replace(self, within=left)._cross_fitted(codes, n_levels)
        gains = (np.square(left) - np.square(still_left)).sum(1)
        noise = np.sqrt(np.square(np.bincount(self.groups, gains - gains.mean())).sum())
        return bool(gains.sum() > max(2 * noise, 0.005 * np.square(self.within).sum()))

    def _cross_fitted(self, codes: np.ndarray, n_levels: int) -> np.ndarray:
        means = [
            _shrunk_means(codes[mask], n_levels, self.within[mask]) for mask in self.teachers()
        ]
        return np.stack(means)[self.folds, codes]

    def _first_rows(self, codes: np.ndarray) -> np.ndarray:
        """One for each code of each id."""
        return np.unique(codes.astype(np.int64) * len(codes) + self.groups, return_index=True)[1]


def _sums(codes: np.ndarray, n_codes: int, values: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(codes, column, n_codes) for column in values.T])


def _shrunk_means(codes: np.ndarray, n_levels: int, targets: np.ndarray) -> np.ndarray:
    """Towards 0, as far as the spread between levels is explained by noise."""
    is_known = codes < n_levels
    targets = targets[is_known]
    counts = np.bincount(codes[is_known], minlength=n_levels + 1)[:, None]
    sums = _sums(codes[is_known], n_levels + 1, targets)
    squares = np.square(targets).sum()
    # Two rows of one level agree, on average, by the variance between levels.
    between = (np.square(sums).sum() - squares) / max(1, (counts * (counts - 1)).sum())
    total = squares / max(1, len(targets)) + 1e-12
    smoothing = np.clip(total / max(between, 1e-3 * total) - 1, 0.5, 30)
    return (sums / (counts + smoothing)).astype(np.float32)


_N_BUCKETS = 2**18
_FEWEST_TEXTS = 30
_PENALTY = 3.0


def is_free_text(values: pd.Categorical) -> bool:
    """Many different values, most of them of several words, that seldom recur."""
    used = values.categories[np.unique(values.codes)]
    n_written = np.sum(values != "")
    if len(used) <= max(_FEWEST_TEXTS, n_written / 10):
        return False
    return bool(np.median([len(text.split()) for text in used]) >= 3)


@dataclass(frozen=True, eq=False)
class Words:
    """Words are hashed into buckets, so the model holds none of them."""

    column: str
    buckets: np.ndarray  # Those of the words that several ids use.
    slopes: np.ndarray  # (folds + 1, buckets, outputs)

    @classmethod
    def learn(cls, name: str, values: pd.Categorical, targets: LevelTargets) -> "Words | None":
        bags = _bags(values)
        rows = np.arange(len(values))
        members = sparse.csr_matrix((np.ones(len(rows)), (targets.groups, rows)))
        buckets = np.flatnonzero((members @ bags).getnnz(axis=0) > 1)
        if len(buckets) == 0:
            return None
        bags = bags[:, buckets]
        wanted = targets.within + targets.between
        slopes = np.zeros((N_FOLDS + 1, len(buckets), wanted.shape[1]), np.float32)
        for fold, mask in enumerate(targets.teachers()):
            if mask.any():
                ridge = Ridge(_PENALTY, solver="lsqr").fit(bags[mask], wanted[mask])
                slopes[fold] = ridge.coef_.reshape(wanted.shape[1], -1).T
        return cls(name, buckets, slopes)

    @property
    def width(self) -> int:
        return self.slopes.shape[2]

    def encode(self, values: pd.Categorical, folds: np.ndarray) -> np.ndarray:
        bags = _bags(values)[:, self.buckets]
        encoded = np.zeros((len(folds), self.width))
        for fold in np.unique(folds):
            encoded[folds == fold] = bags[folds == fold] @ self.slopes[fold]
        return encoded


def _bags(values: pd.Categorical) -> Any:
    hasher = HashingVectorizer(n_features=_N_BUCKETS, binary=True, alternate_sign=False)
    return hasher.transform(values.categories)[values.codes]
