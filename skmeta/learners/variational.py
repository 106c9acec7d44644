"""Gaussian posteriors by gradient descent, with meta-adaptation (Friedman and Meir 2023).

`TaskPrior` and `StochasticLearner` serve the particle learner too.
"""

import math
from copy import copy
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..data.fingerprints import mix
from ..networks.batch import PADDING, Support
from ..networks.body import Weights
from ..networks.network import HEAD, Network, log_density_ratio, standard_kl
from ..networks.runtime import SeedUse, derive_seed, normal
from .base import Adapted, Context, Learner, new_settings
from .closed_form import SHARPNESS, starting_head

_LOG_STD = "log_std."
_ROWS_TO_SPLIT = 100
_ROWS_OF_A_CLASS_TO_SPLIT = 50
# The multiples of `kl_weight` that tuning tries. With no row to judge by, the first is taken.
_KL_FACTORS = (1, 0.1, 10, 100)


class NoiseUse(IntEnum):
    """The independent uses of a stochastic learner's seed. Saved models rely on these numbers."""

    HELD_OUT_ROWS = 0
    FINAL_DRAW = 1
    META_ADAPTATION_ROWS = 3
    META_ADAPTATION = 4
    POSTERIOR = 5
    PARTICLES = 6
    TUNING = 7


class TaskPrior:
    """The learned Gaussian over the weights that adapt, in coordinates where it is N(0, I).

    Points have shape (tasks, samples, size). The head comes last, class by class, so that a
    task's coordinates keep their places however many classes the batch is padded to.

    ``start`` is the point where adaptation starts, and ``origin`` the one where all weights are
    zero. ``active`` is 0 at the coordinates of padded classes, and else 1.
    """

    def __init__(self, network: Network, weights: Weights, support: Support) -> None:
        self.network = network
        self.support = support
        self.weights = weights | {HEAD: network.shared_head(weights, support)}
        self.shapes = {name: self.weights[name].shape[1:] for name in network.adapted}
        self.mean = self._flattened(self.weights)
        self.std = self._flattened({name: weights[_LOG_STD + name].exp() for name in self.shapes})
        is_active = dict.fromkeys(self.shapes, torch.ones_like(network.like))
        if support.class_mask is not None:
            is_active[HEAD] = (support.class_mask.mT == 0).to(network.like)
        self.active = self._flattened(is_active)
        self.origin = -self.mean / self.std
        self.start = torch.zeros_like(self.mean)
        if SHARPNESS in weights:
            head = starting_head(network, weights, support, may_separate=True)
            self.start = (self._flattened(self.weights | {HEAD: head}) - self.mean) / self.std

    def _flattened(self, values: Weights) -> Tensor:
        """Join values for the weights that adapt into one tensor (tasks, 1, size)."""
        n_tasks = len(self.support.targets)
        pieces = [values[name].expand(n_tasks, *shape) for name, shape in self.shapes.items()]
        return torch.cat([piece.reshape(n_tasks, 1, -1) for piece in pieces], dim=2)

    def noise(self, seed: int, count: int) -> Tensor:
        """Return noise (count, size). All tasks share it, so a task's result ignores its batch."""
        return normal(seed, self.mean.shape[2], count, like=self.mean).T

    def weights_at(self, points: Tensor) -> Weights:
        """Return the weights at these points, with one entry for each task and sample."""
        flat = torch.addcmul(self.mean, self.std, points).flatten(0, 1)
        pieces = flat.split([shape.numel() for shape in self.shapes.values()], dim=1)
        weights = {}
        for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True):
            weights[name] = piece.view(-1, *shape)
        n_samples = points.shape[1]
        for name, value in self.weights.items():
            if name not in self.shapes:
                is_shared = len(value) == 1
                weights[name] = value if is_shared else value.repeat_interleave(n_samples, dim=0)
        return weights

    def support_outputs(self, points: Tensor) -> Tensor:
        """Return the support's outputs at these points, as (tasks, samples, classes, rows).

        With classes last, a softmax would be several times slower.
        """
        n_tasks, n_samples, _ = points.shape
        inputs = self.support.inputs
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
    """The base of the learners that have a Gaussian prior over a task's weights."""

    hyper_prior: str  # "learned", "zero" or "adaptive".
    meta_steps: int  # The rounds in which the prior itself adapts to the support.
    kl_weight: float
    hyper_kl_weight: float
    holdout: float | None  # The share of each class kept out of adaptation, to certify it.
    splits_only_large: bool = False  # Whether small supports keep all their rows to adapt to.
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
        if self.from_prototypes:
            return log_stds | new_settings(SHARPNESS)
        return log_stds

    def split(self, support: Support) -> tuple[Support, np.ndarray]:
        """Return the rows to adapt to, and a mask of those that the task's certificate scores."""
        if self.holdout is None:
            return support, support.labels != PADDING
        scored = pick_within_classes(
            support.labels, self.holdout, derive_seed(self.seed, NoiseUse.HELD_OUT_ROWS)
        )
        if self.splits_only_large:
            ordered = np.sort(support.labels, axis=1)
            n_classes = (np.diff(ordered, axis=1, prepend=PADDING) != 0).sum(1)
            scored &= is_worth_splitting((ordered != PADDING).sum(1), n_classes)[:, None]
        return support.only(~scored), scored

    def draw_seeds(self, support: Support) -> list[int]:
        """Return seeds for the final draw, from a stream that adaptation never uses.

        They follow the support's fingerprint, so that tasks get independent draws. With held-out
        rows, nothing may depend on those, and the draw plays no part in the bound.
        """
        seeds = support.seeds if self.holdout is None else np.zeros_like(support.seeds)
        return [derive_seed(self.seed, NoiseUse.FINAL_DRAW, seed) for seed in seeds]


def is_worth_splitting(n_rows: np.ndarray, n_classes: np.ndarray) -> np.ndarray:
    """Return whether half of a support adapts about as well as all, and half certifies well."""
    return n_rows >= np.maximum(_ROWS_TO_SPLIT, _ROWS_OF_A_CLASS_TO_SPLIT * n_classes)


def pick_within_classes(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Mask a share of each class's rows, rounded down, at random and blind to their features."""
    n_rows = labels.shape[1]
    shuffle = np.argsort(mix(np.arange(n_rows, dtype=np.uint64) + np.uint64(seed)))
    order = shuffle[np.argsort(labels[:, shuffle], axis=1, kind="stable")]
    ordered = np.take_along_axis(labels, order, axis=1)
    # Lift each task's labels above the last one's, so that one search finds every class's run.
    runs = (ordered + np.arange(len(labels))[:, None] * (labels.max() - PADDING + 1)).ravel()
    class_starts = runs.searchsorted(runs)
    class_sizes = runs.searchsorted(runs, side="right") - class_starts
    n_picked = np.minimum(share * class_sizes + 1e-9, class_sizes - 1).astype(int)
    rank_in_class = np.arange(len(runs)) - class_starts
    picked = np.empty(labels.shape, dtype=bool)
    np.put_along_axis(picked, order, (rank_in_class < n_picked).reshape(-1, n_rows), 1)
    return picked & (labels != PADDING)


@dataclass(frozen=True, kw_only=True)
class VariationalLearner(StochasticLearner):
    """Adapts the prior to each support, and then fits a Gaussian posterior under it.

    Gaussians are tensors (tasks, count, 2, size), which hold means and log deviations in the
    coordinates of `TaskPrior`. All zeros is the learned prior.
    """

    steps: int
    step_size: float | None  # None until the fit has chosen it.
    norm_weight: float  # The weight of the KL to a Gaussian around zero weights.
    n_posteriors: int  # In each round of meta-adaptation.
    n_draws: int  # From each posterior, to estimate its loss.
    eval_size: float  # The share of the support that each of those posteriors fits.
    tunes_kl_weight: bool = False

    @property
    def inner_steps(self) -> int:
        return self.steps

    @property
    def inner_lr(self) -> float | None:
        return self.step_size

    @property
    def copies(self) -> int:
        return 2 * self.n_posteriors * (self.n_draws + 2)

    @property
    def can_blur(self) -> bool:
        return self.holdout is not None  # Else the bound is about the very draw.

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        if train:
            return self._adapt_for_meta_training(network, weights, support)
        support, scored = self.split(support)
        prior = TaskPrior(network, weights, support)
        progress: list[Tensor] = []  # Each step of descent adds its loss and KLs.
        adapted_prior = _unit_gaussian_at(prior.start)
        tuned = self._with_tuned_kl_weight(prior) if self.tunes_kl_weight else self
        for number in range(self.meta_steps):
            adapted_prior = tuned._meta_adapt(prior, adapted_prior, number, progress)
        reference = adapted_prior if self.meta_steps else torch.zeros_like(adapted_prior)
        shift, log_scale = tuned._fit_posterior(prior, adapted_prior, reference, progress).unbind(2)

        loss, kl_to_learned, kl_to_zero = torch.stack(progress, dim=2).unbind(1)
        report = {
            "loss": loss,
            "kl_to_learned": kl_to_learned,
            "kl_to_zero": kl_to_zero,
            "scored": torch.from_numpy(scored),
        }
        if self.tunes_kl_weight:
            report["kl_weight"] = torch.as_tensor(tuned.kl_weight)
        if self.holdout is not None:  # Held-out rows certify any predictor, so take the mean.
            return Adapted(prior.weights_at(shift), report)
        noise = _noise_by_task(self.draw_seeds(support), shift)
        ratios = log_density_ratio(shift.cpu().double(), log_scale.cpu().double(), noise)
        report["divergence"] = (ratios * prior.active.cpu()).sum((1, 2))
        return Adapted(prior.weights_at(shift + log_scale.exp() * noise.to(shift)), report)

    def _with_tuned_kl_weight(self, prior: TaskPrior) -> "VariationalLearner":
        """Return this learner with, for each task, the KL weight that best predicts unseen rows."""
        support = prior.support
        aside = pick_within_classes(
            support.labels, 1 - self.eval_size, derive_seed(self.seed, NoiseUse.TUNING)
        )
        prior_on_rest = copy(prior)
        prior_on_rest.support = support.only(~aside)
        start = _unit_gaussian_at(prior.start)
        aside_weights = support.only(aside).row_weights.mT
        candidates = [self.kl_weight * factor for factor in _KL_FACTORS]
        losses = []
        for candidate in candidates:
            trial = replace(self, kl_weight=candidate)
            posterior = trial._fit_posterior(prior_on_rest, start, torch.zeros_like(start), None)
            losses.append(self._loss(prior, posterior, aside_weights, (NoiseUse.TUNING,)))
        chosen: Any = torch.tensor(candidates).to(start)[torch.stack(losses).argmin(0)]
        return replace(self, kl_weight=chosen)

    def _adapt_for_meta_training(
        self, network: Network, weights: Weights, support: Support
    ) -> Adapted:
        """Return a draw from each task's posterior, which moves with the prior it started from."""
        prior = TaskPrior(network, weights, support)
        with torch.no_grad():
            detached = {name: value.detach() for name, value in weights.items()}
            fixed = TaskPrior(network, detached, support.detached())
            start = _unit_gaussian_at(fixed.start)
            moved = self._fit_posterior(fixed, start, torch.zeros_like(start), None) - start
        shift, log_scale = (_unit_gaussian_at(prior.start) + moved).unbind(2)
        noise = _noise_by_task(support.seeds.tolist(), shift).to(shift)
        kl = (standard_kl(shift, log_scale) * prior.active).sum((1, 2))
        return Adapted(prior.weights_at(shift + log_scale.exp() * noise), {"kl": kl})

    def _meta_adapt(
        self, prior: TaskPrior, adapted_prior: Tensor, round_number: int, progress: list[Tensor]
    ) -> Tensor:
        """Run one round, in which posteriors fit random parts of the support and pull the prior."""
        support = prior.support
        reference = {
            "learned": torch.zeros_like(adapted_prior),
            "zero": _unit_gaussian_at(prior.origin),
            "adaptive": adapted_prior,
        }[self.hyper_prior]
        seeds = [
            derive_seed(self.seed, NoiseUse.META_ADAPTATION_ROWS, round_number, i)
            for i in range(self.n_posteriors)
        ]
        aside = [pick_within_classes(support.labels, 1 - self.eval_size, seed) for seed in seeds]
        is_fitted = torch.from_numpy(~np.stack(aside, 1) & (support.labels != PADDING)[:, None])
        row_weights = is_fitted.to(adapted_prior) / is_fitted.sum(2, keepdim=True).to(adapted_prior)
        descent = _AdamByGaussian(
            adapted_prior.repeat(1, 1 + self.n_posteriors, 1, 1), self.step_size
        )
        for step in range(self.steps):
            with torch.enable_grad():
                moving_prior, posteriors = descent.gaussians.split([1, self.n_posteriors], dim=1)
                loss = self._loss(
                    prior, posteriors, row_weights, (NoiseUse.META_ADAPTATION, round_number, step)
                )
                penalty = self.kl_weight * _kl(posteriors, moving_prior, prior)
                penalty = penalty + self.hyper_kl_weight * _kl(moving_prior, reference, prior)
                descent.step(loss + penalty / support.sizes)
            progress.append(_loss_and_kls(prior, loss, descent.gaussians[:, :1]))
        return descent.gaussians.detach()[:, :1]

    def _fit_posterior(
        self, prior: TaskPrior, start: Tensor, reference: Tensor, progress: list[Tensor] | None
    ) -> Tensor:
        """Fit one posterior to all the rows, paying for its KL to ``reference``."""
        descent = _AdamByGaussian(start, self.step_size)
        row_weights = prior.support.row_weights.mT
        for step in range(self.steps):
            with torch.enable_grad():
                loss = self._loss(prior, descent.gaussians, row_weights, (NoiseUse.POSTERIOR, step))
                penalty = self.kl_weight * _kl(descent.gaussians, reference, prior)
                if self.norm_weight:
                    zero = _unit_gaussian_at(prior.origin)
                    penalty = penalty + self.norm_weight * _kl(descent.gaussians, zero, prior)
                descent.step(loss + penalty / prior.support.sizes)
            if progress is not None:
                progress.append(_loss_and_kls(prior, loss, descent.gaussians))
        return descent.gaussians.detach()

    def _loss(
        self, prior: TaskPrior, gaussians: Tensor, row_weights: Tensor, key: tuple[int, ...]
    ) -> Tensor:
        """Return each task's loss, averaged over its Gaussians and over draws from them.

        ``key`` picks the stream of noise.
        """
        count = gaussians.shape[1]
        noise = prior.noise(derive_seed(self.seed, *key), count * self.n_draws)
        shift, log_scale = gaussians.unsqueeze(3).unbind(2)
        points = torch.addcmul(shift, log_scale.exp(), noise.reshape(count, self.n_draws, -1))
        outputs = prior.support_outputs(points.flatten(1, 2))
        targets = prior.support.targets.mT.unsqueeze(1)
        by_row = prior.network.likelihood.losses(outputs, targets, dim=2)
        return (by_row.unflatten(1, (count, -1)).mean(2) * row_weights).sum(2).mean(1)


class _AdamByGaussian:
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
        """Take one step down each task's objective."""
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


def _unit_gaussian_at(mean: Tensor) -> Tensor:
    return torch.stack([mean, torch.zeros_like(mean)], dim=2)


def _kl(gaussians: Tensor, reference: Tensor, prior: TaskPrior) -> Tensor:
    """Return, for each task, the mean KL from its Gaussians to its reference."""
    shift, log_scale = (gaussians - reference).unbind(2)
    terms = standard_kl(shift * (-reference[:, :, 1]).exp(), log_scale)
    return (terms * prior.active).sum(2).mean(1)


def _loss_and_kls(prior: TaskPrior, loss: Tensor, gaussian: Tensor) -> Tensor:
    """Return (tasks, 3): the loss, and the KLs to the learned prior and to one around zero."""
    gaussian = gaussian.detach()
    kl_to_learned = _kl(gaussian, torch.zeros_like(gaussian), prior)
    kl_to_zero = _kl(gaussian, _unit_gaussian_at(prior.origin), prior)
    return torch.stack([loss.detach(), kl_to_learned, kl_to_zero], dim=1)
