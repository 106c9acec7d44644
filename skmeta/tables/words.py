"""Free text as features: what its words say of the target, by ridge regression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge

from .level_means import N_FOLDS, LevelTargets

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
