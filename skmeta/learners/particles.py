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
from .variational import NoiseUse, StochasticLearner, TaskPrior, VariationalLearner

_SHARPEST = 1e6  # Stands in for the infinite inverse temperature of a weight of zero.


@dataclass(frozen=True, kw_only=True)
class ParticleLearner(StochasticLearner):
    """Weighs fixed random weights, the particles, by their error on the support, and picks one.

    It draws priors from the hyper-prior, and particles from each, with noise that is fixed at
    fit.
    """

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
        # The shape is (tasks, priors, particles).
        errors = torch.stack([self._errors(prior, centre + offset) for offset in offsets], dim=1)

        tau, gamma = self._inverse_temperatures(support)
        log_posteriors = (-tau[:, None, None] * errors).log_softmax(2)
        prior_losses = (log_posteriors.exp() * errors).sum(2)
        log_hyper = (-gamma[:, None] * prior_losses).log_softmax(1)
        log_joint = (log_hyper.unsqueeze(2) + log_posteriors).flatten(1)
        chosen = self._draw_particles(log_joint, support)

        log_ratios = log_joint + math.log(log_joint.shape[1])  # Over the uniform law.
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

    def _inverse_temperatures(self, support: Support) -> tuple[Tensor, Tensor]:
        """Return each task's tau, which weighs the particles, and gamma, which weighs priors."""
        sizes = support.sizes.cpu().double()
        rounds = self.meta_steps if self.hyper_prior == "adaptive" else min(1, self.meta_steps)
        return sizes * _sharpness(self.kl_weight), rounds * sizes * _sharpness(self.hyper_kl_weight)

    def _draw_particles(self, log_probabilities: Tensor, support: Support) -> Tensor:
        """Draw the number of one particle for each task, with shape (tasks, 1)."""
        uniforms = [np.random.default_rng(seed).random() for seed in self.draw_seeds(support)]
        totals = log_probabilities.exp().cumsum(1)
        return torch.searchsorted(totals, totals.new_tensor(uniforms)[:, None] * totals[:, -1:])

    def _offsets(self, prior: TaskPrior, number: int) -> Tensor:
        """Return how far one prior's particles lie from the centre, as (particles, size).

        Half of the learned variance lies between the priors, and half within each.
        """
        seed = derive_seed(self.seed, NoiseUse.PARTICLES, number)
        noise = prior.noise(seed, 1 + self.particles_per_prior)
        return (noise[:1] + noise[1:]) / math.sqrt(2)

    @staticmethod
    def _errors(prior: TaskPrior, points: Tensor) -> Tensor:
        """Return the mean error (tasks, particles) on the rows to adapt to."""
        support = prior.support
        targets = support.targets.mT.unsqueeze(1)
        errors = prior.network.likelihood.errors(prior.support_outputs(points), targets, dim=2)
        is_real = torch.from_numpy(support.labels != PADDING).unsqueeze(1)
        return (errors.cpu().double() * is_real).sum(2) / is_real.sum(2)


def _sharpness(kl_weight: float) -> float:
    """Return the inverse temperature for each row that a weight on the KL amounts to."""
    return min(_SHARPEST, 1 / kl_weight) if kl_weight else _SHARPEST
