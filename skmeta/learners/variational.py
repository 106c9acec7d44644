"""What the learners with a Gaussian prior over a task's weights have in common."""

import math
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..data.hashing import mix
from ..networks.batch import PADDING, Support
from ..networks.body import Weights
from ..networks.network import HEAD, Network, log_density_ratio, standard_kl
from ..networks.runtime import SeedUse, derive_seed, normal
from .base import Adapted, Context, Learner, new_settings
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


_KL_FACTORS = (1, 0.1, 10, 100)  # With no row to judge by, the first is taken.

# A Gaussian is a tensor (tasks, count, 2, size): its mean and log deviation, in the coordinates of
# `TaskPrior`. All zeros is the learned prior.


@dataclass(frozen=True, kw_only=True)
class VariationalLearner(StochasticLearner):
    steps: int
    step_size: float | None  # None until the fit has chosen it.
    norm_weight: float
    n_posteriors: int
    n_draws: int
    eval_size: float
    tunes_kl_weight: bool = False

    @property
    def copies(self) -> int:
        return 2 * self.n_posteriors * (self.n_draws + 2)

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        if train:
            return self._adapt_for_meta_training(network, weights, support)
        support, scored = self.split(support)
        prior, course = TaskPrior(network, weights, support), list[Tensor]()
        adapted = _around(prior.start)
        tuned = self._with_tuned_kl_weight(prior) if self.tunes_kl_weight else self
        for number in range(self.meta_steps):
            adapted = tuned._meta_adapt(prior, adapted, number, course)
        reference = adapted if self.meta_steps else torch.zeros_like(adapted)
        shift, log_scale = tuned._meta_test(prior, adapted, reference, course).unbind(2)
        trace = torch.stack(course, dim=2)
        report = dict(zip(("loss", "kl_to_learned", "kl_to_zero"), trace.unbind(1), strict=True))
        report["scored"] = torch.from_numpy(scored)
        if self.tunes_kl_weight:
            report["kl_weight"] = torch.as_tensor(tuned.kl_weight)
        if self.holdout is not None:  # Held-out rows certify any predictor, so take the mean.
            return Adapted(prior.weights_at(shift), report)
        noise = _noise_by_task(self.draw_seeds(support), shift)
        ratios = log_density_ratio(shift.cpu().double(), log_scale.cpu().double(), noise)
        report["divergence"] = (ratios * prior.active.cpu()).sum((1, 2))
        return Adapted(prior.weights_at(shift + log_scale.exp() * noise.to(shift)), report)

    def _with_tuned_kl_weight(self, prior: TaskPrior) -> "VariationalLearner":
        """With a weight for each task: that whose posterior best predicts rows that it left out."""
        support = prior.support
        aside = pick_within_classes(support.labels, 1 - self.eval_size, derive_seed(self.seed, 7))
        rest = copy(prior)
        rest.support = support.only(~aside)
        start = _around(prior.start)
        judges = support.only(aside).row_weights.mT
        candidates = [self.kl_weight * factor for factor in _KL_FACTORS]
        losses = []
        for candidate in candidates:
            trial = replace(self, kl_weight=candidate)
            posterior = trial._meta_test(rest, start, torch.zeros_like(start), None)
            losses.append(self._loss(prior, posterior, judges, (7,)))
        chosen: Any = torch.tensor(candidates).to(start)[torch.stack(losses).argmin(0)]
        return replace(self, kl_weight=chosen)

    def _adapt_for_meta_training(
        self, network: Network, weights: Weights, support: Support
    ) -> Adapted:
        """A draw from each task's posterior, which moves with the prior that it started from."""
        prior = TaskPrior(network, weights, support)
        with torch.no_grad():
            fixed = TaskPrior(
                network, {n: w.detach() for n, w in weights.items()}, support.detached()
            )
            start = _around(fixed.start)
            moved = self._meta_test(fixed, start, torch.zeros_like(start), None) - start
        shift, log_scale = (_around(prior.start) + moved).unbind(2)
        noise = _noise_by_task(support.seeds.tolist(), shift).to(shift)
        kl = (standard_kl(shift, log_scale) * prior.active).sum((1, 2))
        return Adapted(prior.weights_at(shift + log_scale.exp() * noise), {"kl": kl})

    def _meta_adapt(
        self, prior: TaskPrior, adapted: Tensor, number: int, course: list[Tensor]
    ) -> Tensor:
        """One round: posteriors fit random parts of the support, and pull the prior after them."""
        support = prior.support
        reference = {
            "learned": torch.zeros_like(adapted),
            "zero": _around(prior.origin),
            "adaptive": adapted,
        }[self.hyper_prior]
        seeds = [derive_seed(self.seed, 3, number, i) for i in range(self.n_posteriors)]
        aside = [pick_within_classes(support.labels, 1 - self.eval_size, seed) for seed in seeds]
        parts = torch.from_numpy(~np.stack(aside, 1) & (support.labels != PADDING)[:, None])
        row_weights = parts.to(adapted) / parts.sum(2, keepdim=True).to(adapted)
        descent = _Descent(adapted.repeat(1, 1 + self.n_posteriors, 1, 1), self.step_size)
        for step in range(self.steps):
            with torch.enable_grad():
                own, posteriors = descent.gaussians.split([1, self.n_posteriors], dim=1)
                loss = self._loss(prior, posteriors, row_weights, (4, number, step))
                penalty = self.kl_weight * _kl(posteriors, own, prior)
                penalty = penalty + self.hyper_kl_weight * _kl(own, reference, prior)
                descent.step(loss + penalty / support.sizes)
            course.append(_progress(prior, loss, descent.gaussians[:, :1]))
        return descent.gaussians.detach()[:, :1]

    def _meta_test(
        self, prior: TaskPrior, start: Tensor, reference: Tensor, course: list[Tensor] | None
    ) -> Tensor:
        """One posterior, fitted to all the rows."""
        descent, row_weights = _Descent(start, self.step_size), prior.support.row_weights.mT
        for step in range(self.steps):
            with torch.enable_grad():
                loss = self._loss(prior, descent.gaussians, row_weights, (5, step))
                penalty = self.kl_weight * _kl(descent.gaussians, reference, prior)
                if self.norm_weight:
                    zero = _around(prior.origin)
                    penalty = penalty + self.norm_weight * _kl(descent.gaussians, zero, prior)
                descent.step(loss + penalty / prior.support.sizes)
            if course is not None:
                course.append(_progress(prior, loss, descent.gaussians))
        return descent.gaussians.detach()

    def _loss(
        self, prior: TaskPrior, gaussians: Tensor, row_weights: Tensor, key: tuple[int, ...]
    ) -> Tensor:
        """Each task's loss, averaged over its Gaussians and over draws from them."""
        count = gaussians.shape[1]
        noise = prior.noise(derive_seed(self.seed, *key), count * self.n_draws)
        shift, log_scale = gaussians.unsqueeze(3).unbind(2)
        points = torch.addcmul(shift, log_scale.exp(), noise.reshape(count, self.n_draws, -1))
        outputs = prior.support_outputs(points.flatten(1, 2))
        targets = prior.support.targets.mT.unsqueeze(1)
        by_row = prior.network.likelihood.losses(outputs, targets, dim=2)
        return (by_row.unflatten(1, (count, -1)).mean(2) * row_weights).sum(2).mean(1)


class _Descent:
    """Adam with one second moment for each Gaussian, not for each weight.

    A step then has about the same length in KL whatever the network's size, and weights that do
    not matter stay put, which keeps the KL small.
    """

    def __init__(self, start: Tensor, step_size: float | None) -> None:
        assert step_size is not None
        self.gaussians = start.detach().clone().requires_grad_()
        self.step_size = step_size
        self.mean = torch.zeros_like(start)
        self.square = torch.zeros_like(start[..., :1, :1])
        self.count = 0

    def step(self, objectives: Tensor) -> None:
        (slope,) = torch.autograd.grad(objectives.sum(), self.gaussians)
        self.count += 1
        self.mean.lerp_(slope, 0.5)
        self.square.lerp_(slope.square().sum((2, 3), keepdim=True), 0.01)
        length = (self.square / (1 - 0.99**self.count)).sqrt() + 1e-3
        self.gaussians.data.addcdiv_(
            self.mean, length, value=-self.step_size / (1 - 0.5**self.count)
        )


def _noise_by_task(seeds: list[int], like: Tensor) -> Tensor:
    draws = [np.random.default_rng(seed).standard_normal(like.shape[1:]) for seed in seeds]
    return torch.from_numpy(np.stack(draws))


def _around(mean: Tensor) -> Tensor:
    return torch.stack([mean, torch.zeros_like(mean)], dim=2)


def _kl(gaussians: Tensor, reference: Tensor, prior: TaskPrior) -> Tensor:
    """For each task, the mean KL from its Gaussians to its reference."""
    shift, log_scale = (gaussians - reference).unbind(2)
    terms = standard_kl(shift * (-reference[:, :, 1]).exp(), log_scale)
    return (terms * prior.active).sum(2).mean(1)


def _progress(prior: TaskPrior, loss: Tensor, gaussian: Tensor) -> Tensor:
    gaussian = gaussian.detach()
    references = torch.zeros_like(gaussian), _around(prior.origin)
    return torch.stack([loss.detach(), *(_kl(gaussian, r, prior) for r in references)], dim=1)
