"""Telling rows of unknown classes from known ones, by how near they lie to a support's classes.

Nearness is measured among the network's features. The largest probability is a poor sign of an
unknown class: it is high whenever one class is nearest, however far that is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..learners.blurring import Blur, Kept, entry_sizes
from ..networks.batch import rows_as_tensor
from ..networks.body import Weights
from ..networks.modules import WIDE
from ..networks.network import Network
from ..networks.runtime import autograd_enabled

_VALUES_PER_PASS = 2**20
_ROWS_PER_PASS = 256


@dataclass(frozen=True, eq=False)
class Familiarity:
    """A Familiarity scores a row by its largest cosine to a class's mean, or minus its distance."""

    means: np.ndarray  # (classes, features). Each has length 1 if `by_cosine`, before any blur.
    by_cosine: bool

    @classmethod
    def of(cls, network: Network, weights: Weights, rows: Any, codes: np.ndarray) -> "Familiarity":
        """Find the means of a support's classes, which ``codes`` number from 0."""
        by_cosine = network.by_cosine or network.width >= WIDE
        sums = np.zeros((codes.max() + 1, network.width))
        entries = np.zeros(len(sums))
        for index, features in features_of(network, weights, rows):
            np.add.at(sums, codes[index], features.numpy())
            if network.blurs:
                np.maximum.at(entries, codes[index], entry_sizes(features).numpy())
        sizes = np.linalg.norm(sums, axis=1) + 1e-30 if by_cosine else np.bincount(codes)
        if network.blurs:
            blur = Blur.of_one(rows, Kept.CLASS_MEANS)
            sums = blur.of_sums(torch.tensor(sums)[None], torch.tensor(entries)[:, None])[0].numpy()
        return cls(sums / sizes[:, None], by_cosine)

    def of_features(self, features: Tensor) -> Tensor:
        """Score features of shape (rows, width), which are in double precision."""
        means = torch.from_numpy(self.means)
        dot_products = features @ means.T
        square_norms = (features * features).sum(1)
        if self.by_cosine:
            return dot_products.amax(1) / (square_norms + 1e-30).sqrt()
        # |x - m|² = |x|² + |m|² - 2 x·m, which rounding can make a little negative.
        least_square_distance = square_norms + ((means * means).sum(1) - 2 * dot_products).amin(1)
        return -least_square_distance.abs().sqrt()


def features_of(
    network: Network, weights: Weights, rows: Any
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield the positions and the features of a few rows at a time, in double precision."""
    n_rows = rows.shape[0]
    step = int(np.clip(_VALUES_PER_PASS // np.prod(rows.shape[1:]), 1, _ROWS_PER_PASS))
    body = network.body
    for start in range(0, n_rows, step):
        index = np.arange(start, min(start + step, n_rows))
        with autograd_enabled(), torch.no_grad():
            values = body.encode(rows_as_tensor(rows, index, network.like.device))
            features = body.shared(weights, values).cpu().double()
        yield index, features
