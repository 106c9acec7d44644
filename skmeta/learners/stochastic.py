"""What the learners with a Gaussian prior over a task's weights have in common."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..data.fingerprints import mix
from ..networks.batch import PADDING
from ..networks.body import Weights
from ..networks.network import HEAD, Network
from ..networks.runtime import SeedUse, derive_seed, normal
from ..networks.support import Support
from .base import Context, Learner, new_settings
from .prototype import SHARPNESS, starting_head

_LOG_STD = "log_std."
_ROWS_TO_SPLIT = 100
_ROWS_OF_A_CLASS_TO_SPLIT = 50


class TaskPrior:
    """The learned Gaussian over the weights that adapt, in coordinates where it is N(0, I).

    Points have shape (tasks, samples, size). The head comes last, class by class, so that a
    task's coordinates keep their places however many classes the batch is padded to.
    """

    def __init__(self, network: Network, weights: Weights, support: Support) -> None:
        self.network, self.support = network, support
        self.weights = weights | {HEAD: network.shared_head(weights, support)}
        n_tasks = len(support.targets)
        self.shapes = {name: self.weights[name].shape[1:] for name in network.adapted}

        def flat(values: Weights) -> Tensor:
            parts = [values[name].expand(n_tasks, *shape) for name, shape in self.shapes.items()]
            return torch.cat([part.reshape(n_tasks, 1, -1) for part in parts], dim=2)

        self.mean = flat(self.weights)
        self.std = flat({name: weights[_LOG_STD + name].exp() for name in self.shapes})
        has_class = network.like if support.class_mask is None else support.class_mask.mT
        self.active = flat(dict.fromkeys(self.shapes, network.like + 1) | {HEAD: has_class == 0})
        self.origin = -self.mean / self.std  # Where all weights are zero.
        self.start = torch.zeros_like(self.mean)
        if SHARPNESS in weights:
            head = starting_head(network, weights, support, may_separate=True)
            self.start = (flat(self.weights | {HEAD: head}) - self.mean) / self.std

    def noise(self, seed: int, count: int) -> Tensor:
        """(count, size), shared by all tasks, so that a task's result ignores its batch."""
        return normal(seed, self.mean.shape[2], count, like=self.mean).T

    def weights_at(self, points: Tensor) -> Weights:
        """Weights with one entry for each task and sample."""
        flat = torch.addcmul(self.mean, self.std, points).flatten(0, 1)
        parts = flat.split([shape.numel() for shape in self.shapes.values()], dim=1)
        own = {
            n: p.view(-1, *shape) for (n, shape), p in zip(self.shapes.items(), parts, strict=True)
        }
        return own | {
            name: value if len(value) == 1 else value.repeat_interleave(points.shape[1], dim=0)
            for name, value in self.weights.items()
            if name not in own
        }

    def support_outputs(self, points: Tensor) -> Tensor:
        """(tasks, samples, classes, rows): with classes last, a softmax is several times slower."""
        (n_tasks, n_samples, _), inputs = points.shape, self.support.inputs
        weights = self.weights_at(points)
        if self.network.body_adapts:
            logits = self.network.outputs(weights, inputs.repeat_interleave(n_samples, dim=0)).mT
        else:
            heads = weights[HEAD].reshape(n_tasks, -1, self.network.width + 1)
            logits = heads @ self.network.head_inputs(inputs).mT
        logits = logits.reshape(n_tasks, n_samples, -1, inputs.shape[1])
        mask = self.support.class_mask
        return logits if mask is None else logits + mask.unsqueeze(3)


@dataclass(frozen=True, kw_only=True)
class StochasticLearner(Learner):
    hyper_prior: str
    meta_steps: int
    kl_weight: float
    hyper_kl_weight: float
    holdout: float | None  # The share of each class kept out of adaptation, to certify it.
    splits_only_large: bool = False
    seed: int = 0
    from_prototypes: bool = False

    takes_sparse_features = True

    def prepared(self, context: Context) -> Self:
        seed = derive_seed(context.seed, SeedUse.LEARNER)
        return replace(self, seed=seed, from_prototypes=context.from_prototypes)

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        # The head's noise starts at about 1 on a logit, and the body's at a tenth of its weights.
        head = torch.full((network.n_outputs or 1, network.width + 1), -math.log(feature_norm))
        log_stds = {_LOG_STD + HEAD: head}
        for name, value in network.body.initial_weights().items():
            if name in network.adapted:
                size = value.square().mean().sqrt().clamp_min(0.05)
                log_stds[_LOG_STD + name] = (0.1 * size).log().expand(value.shape)
        return log_stds | (new_settings(SHARPNESS) if self.from_prototypes else {})

    def split(self, support: Support) -> tuple[Support, np.ndarray]:
        """The rows to adapt to, and a mask of those that the task's certificate scores."""
        if self.holdout is None:
            return support, support.labels != PADDING
        scored = pick_within_classes(support.labels, self.holdout, derive_seed(self.seed, 0))
        if self.splits_only_large:
            ordered = np.sort(support.labels, axis=1)
            n_classes = (np.diff(ordered, axis=1, prepend=PADDING) != 0).sum(1)
            scored &= is_worth_splitting((ordered != PADDING).sum(1), n_classes)[:, None]
        return support.only(~scored), scored

    def draw_seeds(self, support: Support) -> list[int]:
        """Seeds for the final draw, from a stream that adaptation never uses.

        They follow the support's fingerprint, so that tasks get independent draws. With held-out
        rows, nothing may depend on those, and the draw plays no part in the bound.
        """
        seeds = support.seeds if self.holdout is None else np.zeros_like(support.seeds)
        return [derive_seed(self.seed, 1, seed) for seed in seeds]


def is_worth_splitting(n_rows: np.ndarray, n_classes: np.ndarray) -> np.ndarray:
    """Whether half of a support adapts about as well as all of it, and half certifies well."""
    return n_rows >= np.maximum(_ROWS_TO_SPLIT, _ROWS_OF_A_CLASS_TO_SPLIT * n_classes)


def pick_within_classes(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Mask a share of each class's rows, rounded down, at random and blind to their features."""
    n_rows = labels.shape[1]
    shuffle = np.argsort(mix(np.arange(n_rows, dtype=np.uint64) + np.uint64(seed)))
    order = shuffle[np.argsort(labels[:, shuffle], axis=1, kind="stable")]
    ordered = np.take_along_axis(labels, order, axis=1)
    # Lift each task's labels above the last one's, so that one search finds every class's run.
    runs = (ordered + np.arange(len(labels))[:, None] * (labels.max() - PADDING + 1)).ravel()
    first, end = runs.searchsorted(runs), runs.searchsorted(runs, side="right")
    count = np.minimum(share * (end - first) + 1e-9, end - first - 1).astype(int)
    picked = np.empty(labels.shape, dtype=bool)
    np.put_along_axis(picked, order, (np.arange(len(runs)) - first < count).reshape(-1, n_rows), 1)
    return picked & (labels != PADDING)
