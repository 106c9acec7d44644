"""How near a row lies to a support's classes, among the network's features.

The largest probability is a poor sign of a stranger: it is high whenever one class is nearest,
however far that is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..networks.batch import rows_as_tensor
from ..networks.body import Weights
from ..networks.modules import WIDE
from ..networks.network import Network
from ..networks.runtime import autograd_enabled

_VALUES_PER_PASS = 2**20
_ROWS_PER_PASS = 256


@dataclass(frozen=True, eq=False)
class Familiarity:
    """Scores a row by its largest cosine to a class's mean, or by minus its least distance."""

    means: np.ndarray  # (classes, features)
    by_cosine: bool

    @classmethod
    def of(cls, network: Network, weights: Weights, rows: Any, codes: np.ndarray) -> "Familiarity":
        """Find the means of a support's classes, which ``codes`` number from 0."""
        by_cosine = network.by_cosine or network.width >= WIDE
        sums = np.zeros((codes.max() + 1, network.width))
        for index, features in features_of(network, weights, rows):
            np.add.at(sums, codes[index], features.numpy())
        if by_cosine:
            return cls(sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-30), by_cosine)
        return cls(sums / np.bincount(codes)[:, None], by_cosine)

    def of_features(self, features: Tensor) -> Tensor:
        """Score features of shape (rows, width), which are in double precision."""
        means = torch.from_numpy(self.means)
        products = features @ means.T
        squares = (features * features).sum(1)
        if self.by_cosine:
            return products.amax(1) / (squares + 1e-30).sqrt()
        least_square_distance = squares + ((means * means).sum(1) - 2 * products).amin(1)
        return -least_square_distance.abs().sqrt()


def features_of(
    network: Network, weights: Weights, rows: Any
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield the places and the features of a few rows at a time, in double precision."""
    n_rows = rows.shape[0]
    step = int(np.clip(_VALUES_PER_PASS // np.prod(rows.shape[1:]), 1, _ROWS_PER_PASS))
    body = network.body
    for start in range(0, n_rows, step):
        index = np.arange(start, min(start + step, n_rows))
        with autograd_enabled(), torch.no_grad():
            values = body.encode(rows_as_tensor(rows, index, network.like.device))
            features = body.shared(weights, values).cpu().double()
        yield index, features
