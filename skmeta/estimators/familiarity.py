"""Telling rows of unknown classes from known ones.

A stranger lies far from the labelled rows, or between several classes. Each sign misses strangers
that the other catches, so the score adds them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.fingerprints import hash_rows
from ..learners.blurring import Blur, Kept, entry_sizes
from ..learners.linear import SCALES
from ..learners.predictor import Predictor
from ..networks.batch import rows_as_tensor
from ..networks.body import Weights
from ..networks.modules import WIDE, are_sets

_VALUES_PER_PASS = 2**20
_ROWS_PER_PASS = 256
_FEWEST_IN_CLUSTER = 3  # Distinct rows, so that no centre is a row.
_MOST_CLUSTERS = 64  # Of one class.
_MOST_CLUSTERED_VALUES = 2**22
_SHARPNESS = 8  # The usual lead of a labelled row's class over the others, once they are rescaled.
_SURE_LEAD = 0.5  # In such leads. Past it a row is no more familiar, so far rows stay strangers.
_LONE_MEAN_NOISE = 3  # It has no classes to tell apart, so it bears more noise than theirs.
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Familiarity:
    """A row's score is minus its distance from the nearest centre, plus its best class's lead."""

    means: np.ndarray  # (centres, features): of small clusters of each class's rows.
    by_cosine: bool  # Only the features' directions count.
    scales: np.ndarray | None = None  # Factors on the features.
    spread: float = 1.0  # Of the labelled rows. It is the unit of distance.
    usual_lead: float = 0.0  # In log probability. At 0, the classes' probabilities do not count.

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        weights: Weights,
        rows: Any,
        codes: np.ndarray,
        probabilities: np.ndarray | None,
    ) -> "Familiarity":
        """Describe a support, given its classes numbered from 0, and its own predictions."""
        network = predictor.model.network
        scales = weights[SCALES][0].double().numpy() if SCALES in weights else None
        blank = cls(np.zeros(0), network.by_cosine or network.width >= WIDE, scales)

        def points_of(places: np.ndarray) -> Iterator[np.ndarray]:
            return map_features(predictor, weights, rows[places], lambda f, _: blank.points(f))

        with predictor.answering(rows, rows.shape[0]):
            # The mean of a few sparse rows would show each of them.
            sample = np.arange(min(len(codes), _rows_per_pass(rows)))
            is_sparse = network.blurs or are_sets(rows_as_tensor(rows, sample, torch.device("cpu")))
            classes = [np.flatnonzero(codes == code) for code in np.unique(codes)]
            means, counts, sizes, squares = zip(
                *(_moments(points_of(places)) for places in classes), strict=True
            )
            centres = np.stack(means)
            middle = np.average(centres, 0, counts)
            spread = np.sqrt(max(0, sum(squares) / sum(counts) - middle @ middle)) or 1.0
            if network.blurs:
                parts = torch.tensor(np.divide(sizes, counts))[:, None]
                parts *= _LONE_MEAN_NOISE if len(classes) == 1 else 1
                blur = Blur.of_one(rows, Kept.CLASS_MEANS)
                centres = blur.of_sums(torch.tensor(centres)[None], parts)[0].numpy()
        if not is_sparse:
            hashes, most = hash_rows(rows), max(1, _MOST_CLUSTERED_VALUES // network.width)
            distinct = [each[np.unique(hashes[each], return_index=True)[1]] for each in classes]
            centres = np.concatenate(
                [_centres(np.concatenate(list(points_of(each[:most])))) for each in distinct]
            )
        lead = 0.0
        if probabilities is not None and len(classes) > 2:
            logs = np.log(probabilities + _TINY)
            lead = float(np.mean(logs.max(1) - np.median(logs, axis=1)))
        return cls(centres.astype(np.float32), blank.by_cosine, scales, float(spread), lead)

    def points(self, features: Tensor) -> Tensor:
        """Return features (rows, width) in the space where distances are measured."""
        if self.scales is not None:
            features = features * torch.from_numpy(self.scales)
        if self.by_cosine:
            features = features / ((features * features).sum(1, keepdim=True) + _TINY).sqrt()
        return features

    def score(self, features: Tensor, probabilities: Tensor | None) -> Tensor:
        """Score rows by their features and their classes' probabilities, in double precision."""
        points, means = self.points(features), torch.from_numpy(self.means).double()
        # |x - m|² = |x|² + |m|² - 2 x·m, which rounding can make a little negative.
        squares = (points * points).sum(1) + ((means * means).sum(1) - 2 * points @ means.T).amin(1)
        nearness = -squares.abs().sqrt() / self.spread
        if probabilities is None or not self.usual_lead:
            return nearness
        logits = (probabilities + _TINY).log() * (_SHARPNESS / self.usual_lead)
        odds_against = (logits - logits.amax(1, keepdim=True)).exp().sum(1) - 1
        lead = -odds_against.clamp_min(np.exp(-_SHARPNESS * _SURE_LEAD)).log() / _SHARPNESS
        # Between few classes, an unsure row is seldom a stranger.
        return nearness + (1 - 2 / probabilities.shape[1]) * lead


def _moments(parts: Iterator[np.ndarray]) -> tuple[np.ndarray, int, float, float]:
    """Return the points' mean, count, largest `entry_sizes` and sum of squares."""
    total: Any = 0.0
    count, size, squares = 0, 0.0, 0.0
    for points in parts:
        total, count = total + points.sum(0), count + len(points)
        size = max(size, float(entry_sizes(torch.from_numpy(points)).max()))
        squares += float(np.square(points).sum())
    return total / count, count, size, squares


def _centres(points: np.ndarray, fewest: int = 0) -> np.ndarray:
    """Split the points in two again and again, and return the means of the smallest clusters."""
    fewest = fewest or max(_FEWEST_IN_CLUSTER, -(-len(points) // _MOST_CLUSTERS))
    if len(points) < 2 * fewest:
        return points.mean(0, keepdims=True)
    centred = points - points.mean(0)
    direction = centred[np.square(centred).sum(1).argmax()]
    for _ in range(8):  # Towards the main axis.
        direction = centred @ direction @ centred
        direction /= np.linalg.norm(direction) + _TINY
    sizes = np.arange(fewest, len(points) - fewest + 1)
    for _ in range(3):  # Towards the line between the two halves' means.
        along = centred @ direction
        order = np.argsort(along, kind="stable")
        gains = np.cumsum(along[order])[sizes - 1] ** 2 / (sizes * (len(points) - sizes))
        halves = np.split(order, [sizes[gains.argmax()]])
        direction = centred[halves[1]].mean(0)
    return np.concatenate([_centres(points[half], fewest) for half in halves])


def map_features(
    predictor: Predictor,
    weights: Weights,
    rows: Any,
    function: Callable[[Tensor, np.ndarray], Tensor],
) -> Iterator[np.ndarray]:
    """Yield ``function(features, positions)`` for a few rows at a time, in double precision."""
    network, n_rows, step = predictor.model.network, rows.shape[0], _rows_per_pass(rows)
    for start in range(0, n_rows, step):
        index = np.arange(start, min(start + step, n_rows))
        with predictor.answering(rows, len(index)):
            values = network.body.encode(rows_as_tensor(rows, index, network.like.device))
            features = network.body.shared(predictor.all_weights(weights), values)
            result = function(features.cpu().double(), index).numpy()
        yield result


def _rows_per_pass(rows: Any) -> int:
    return int(np.clip(_VALUES_PER_PASS // np.prod(rows.shape[1:]), 1, _ROWS_PER_PASS))
