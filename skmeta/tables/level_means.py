"""The mean target of each level of a column, as a feature that does not leak."""

from dataclasses import dataclass, replace

import numpy as np

_N_FOLDS = 5


@dataclass(frozen=True, eq=False)
class LevelTargets:
    targets: np.ndarray  # (rows, outputs)
    groups: np.ndarray  # Numbered from 0.

    @classmethod
    def of(cls, targets: np.ndarray, groups: np.ndarray) -> "LevelTargets":
        """Without each group's own level, which adapting finds. Small groups keep more of it."""
        groups = np.unique(groups, return_inverse=True)[1]
        centred = targets - targets.mean(0)
        centred /= centred.std() or 1
        means = _sums(groups, groups.max() + 1, centred) / (np.bincount(groups)[:, None] + 1)
        return cls(centred - means[groups], groups)

    def means(self, codes: np.ndarray, n_levels: int) -> np.ndarray:
        """(levels + 1, outputs). The last row, for levels never seen, is 0."""
        return _shrunk_means(codes, n_levels, self.targets)

    def cross_fitted(self, codes: np.ndarray, n_levels: int) -> np.ndarray:
        """(rows, outputs): each row's level's mean, among other groups than its own."""
        result = np.zeros_like(self.targets)
        for fold in range(_N_FOLDS):
            own = self.groups % _N_FOLDS == fold
            result[own] = _shrunk_means(codes[~own], n_levels, self.targets[~own])[codes[own]]
        return result

    def adds_to_bins(self, codes: np.ndarray, n_levels: int, bins: np.ndarray) -> bool:
        """Whether levels explain, in other groups, much of what their bins leave unexplained."""
        left = self.targets - self.cross_fitted(bins, bins.max() + 1)
        still_left = left - replace(self, targets=left).cross_fitted(codes, n_levels)
        gains = (np.square(left) - np.square(still_left)).sum(1)
        noise = np.sqrt(np.square(np.bincount(self.groups, gains - gains.mean())).sum())
        return bool(gains.sum() > max(2 * noise, 0.005 * np.square(self.targets).sum()))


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
