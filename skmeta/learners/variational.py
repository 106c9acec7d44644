"""Gaussian posteriors by gradient descent, with meta-adaptation (Friedman and Meir 2023)."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..networks.batch import PADDING
from ..networks.body import Weights
from ..networks.network import Network
from ..networks.runtime import derive_seed
from ..networks.support import Support
from ..networks.weight_distribution import log_density_ratio, standard_kl
from .base import Adapted
from .stochastic import StochasticLearner, TaskPrior, pick_within_classes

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
