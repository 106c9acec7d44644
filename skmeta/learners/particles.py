"""The exact Gibbs rule on particles, under a Gibbs hyper-posterior (Friedman and Meir 2023)."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..networks.batch import PADDING, Support
from ..networks.body import Weights
from ..networks.network import Network
from ..networks.runtime import derive_seed
from .base import Adapted, Context
from .variational import StochasticLearner, TaskPrior, VariationalLearner

_SHARPEST = 1e6  # Stands in for the infinite inverse temperature of a weight of zero.


@dataclass(frozen=True, kw_only=True)
class ParticleLearner(StochasticLearner):
    """Draws priors from the hyper-prior, and particles from each, with noise fixed at fit."""

    n_priors: int
    particles_per_prior: int
    trainer: VariationalLearner  # Weights on particles have no gradient to meta-train with.

    @property
    def copies(self) -> int:
        return 2 * self.particles_per_prior

    def prepared(self, context: Context) -> Self:
        if self.holdout is None:  # Particles are then drawn before the support is seen.
            context = replace(context, from_prototypes=False)
        return replace(super().prepared(context), trainer=self.trainer.prepared(context))

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        if train:
            return self.trainer.adapt(network, weights, support, train)
        support, scored = self.split(support)
        prior = TaskPrior(network, weights, support)
        centre = prior.start + prior.origin if self.hyper_prior == "zero" else prior.start
        offsets = torch.stack([self._offsets(prior, i) for i in range(self.n_priors)])
        errors = torch.stack([self._errors(prior, centre + offset) for offset in offsets], dim=1)

        sizes = support.sizes.cpu().double()
        tau = sizes * min(_SHARPEST, 1 / (self.kl_weight or 1e-300))
        rounds = self.meta_steps if self.hyper_prior == "adaptive" else min(1, self.meta_steps)
        gamma = rounds * sizes * min(_SHARPEST, 1 / (self.hyper_kl_weight or 1e-300))
        log_posteriors = (-tau[:, None, None] * errors).log_softmax(2)
        prior_losses = (log_posteriors.exp() * errors).sum(2)
        log_hyper = (-gamma[:, None] * prior_losses).log_softmax(1)
        log_joint = (log_hyper.unsqueeze(2) + log_posteriors).flatten(1)

        uniforms = [np.random.default_rng(seed).random() for seed in self.draw_seeds(support)]
        totals = log_joint.exp().cumsum(1)
        chosen = torch.searchsorted(totals, totals.new_tensor(uniforms)[:, None] * totals[:, -1:])
        log_ratios = log_joint + math.log(log_joint.shape[1])
        report = {
            "scored": torch.from_numpy(scored),
            "adapted_meta_loss": (log_hyper.exp() * prior_losses).sum(1).clamp(0, 1),
            "standard_meta_loss": prior_losses.mean(1).clamp(0, 1),
            "hyper_kl": (log_hyper.exp() * (log_hyper + math.log(self.n_priors))).sum(1).clamp(0),
            "kl": (log_joint.exp() * log_ratios).sum(1).clamp(0),
            "tau": tau,
            "gamma": gamma,
        }
        if self.holdout is None:
            report["divergence"] = log_ratios.gather(1, chosen)[:, 0]
        point = centre + offsets.flatten(0, 1)[chosen.to(offsets.device)]
        return Adapted(prior.weights_at(point), report)

    def _offsets(self, prior: TaskPrior, number: int) -> Tensor:
        """Half of the learned variance lies between the priors, and half within each."""
        noise = prior.noise(derive_seed(self.seed, 6, number), 1 + self.particles_per_prior)
        return (noise[:1] + noise[1:]) / math.sqrt(2)

    @staticmethod
    def _errors(prior: TaskPrior, points: Tensor) -> Tensor:
        """(tasks, particles): the mean error on the rows to adapt to."""
        support = prior.support
        targets = support.targets.mT.unsqueeze(1)
        errors = prior.network.likelihood.errors(prior.support_outputs(points), targets, dim=2)
        is_real = torch.from_numpy(support.labels != PADDING).unsqueeze(1)
        return (errors.cpu().double() * is_real).sum(2) / is_real.sum(2)
