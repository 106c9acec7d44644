"""Bayesian inference on each support, by every member of an ensemble."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..gp.inference import MOST_ANCHORS, infer
from ..gp.observations import Observations
from ..gp.prior import HIDDEN, Described, Prior, initial_parameters
from ..likelihoods import Likelihood, Outputs
from ..networks.batch import PADDING
from ..networks.body import Weights
from ..networks.network import Network
from ..networks.support import Support
from .base import Adapted, Context, Learner

N_MEMBERS = 4
LONGEST_TRAINED = 4  # In typical supports.
PREFIX = "learner."
_STATE = "state."


@dataclass(frozen=True)
class BayesLearner(Learner):
    n_members: int = N_MEMBERS
    width: int = 0
    typical_support: float = 1.0
    trained_by: ClassVar[str] = "ensemble"
    has_linear_head: ClassVar[bool] = False
    takes_empty_support: ClassVar[bool] = True

    @property
    def values_per_row(self) -> int:
        return self.n_members * (4 * self.width + 4 * HIDDEN + 2 * MOST_ANCHORS)

    def prepared(self, context: Context) -> "BayesLearner":
        # Members that shared a body would train it on each other's validation tasks.
        n_members = 1 if context.network.body.names else self.n_members
        typical_support = max(1.0, context.typical_support or 1.0)
        return BayesLearner(n_members, context.network.width, typical_support)

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        n_latents = 1 if network.n_outputs == 2 else network.n_outputs
        parameters = initial_parameters(
            self.n_members, network.width, feature_norm, n_latents, network.likelihood
        )
        return {PREFIX + name: value for name, value in parameters.items()}

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        rows = support.inputs.to(_precision(network, train)).unsqueeze(0)
        prior = prior_of(network, weights, rows.dtype)
        described = prior.describe(rows)
        seen, context = self._observe(network, prior, described, support)
        n_latents = np.full(len(support.labels), seen.targets.shape[3])
        if support.class_mask is not None:
            n_latents = (support.class_mask == 0).sum((1, 2)).cpu().numpy()
        is_real = support.labels != PADDING
        anchors, mode = infer(prior.kernel, described.views, seen, is_real, n_latents, train)
        state = anchors | vars(mode) | {"context": context}
        if support.class_mask is not None:  # Padded classes must not sway the members' mixture.
            state["class_mask"] = support.class_mask.unsqueeze(0)
        own = {_STATE + k: value.transpose(0, 1) for k, value in state.items() if value is not None}
        return Adapted(weights | own)

    def predict(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        """The members' mixture."""
        return network.likelihood.mixture(self.predict_by_member(network, weights, inputs))

    def predict_by_member(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        """Outputs with a first axis of members."""
        state = {
            name.removeprefix(_STATE): value.transpose(0, 1)
            for name, value in weights.items()
            if name.startswith(_STATE)
        }
        rows = inputs.to(state["coefficients"].dtype).unsqueeze(0)
        prior = prior_of(network, weights, rows.dtype)
        described = prior.describe(rows)
        across = prior.kernel(described.views, state)
        latents = across @ state["coefficients"]
        if prior.has_base:
            latents = latents + prior.mean(described, state["context"])
        if "class_mask" in state:
            latents = latents + state["class_mask"]
        uncertainty = None
        if "explained" in state:
            explained = (across @ state["explained"] * across).sum(3, keepdim=True)
            uncertainty = (prior.kernel.diagonal(described.views) - explained).clamp_min(0)
        return _likelihood(network).predictive(latents, uncertainty, prior.noise)

    def scales(self, network: Network, weights: Weights) -> dict[str, np.ndarray]:
        """By name, as geometric means over the members, for standardised rows and targets."""
        prior = prior_of(network, weights, torch.float64)
        unused = {"noise"} - set(prior.noise)
        return {
            name: scale.log().mean((0, 1, 2)).exp().numpy()
            for name, scale in prior.scales.items()
            if name not in unused
        }

    def _observe(
        self, network: Network, prior: Prior, rows: Described, support: Support
    ) -> tuple[Observations, Tensor | None]:
        """The support beside the prior's mean for it, and the context that this mean depends on."""
        likelihood = _likelihood(network)
        targets = likelihood.latent_targets(support.targets.to(rows.base).unsqueeze(0))
        weights = support.is_labelled.to(rows.base).unsqueeze(0)
        if support.sample_weights is not None:
            weights = weights * support.sample_weights.to(weights)
        if not prior.has_base:
            mean = support.masked(torch.zeros_like(targets))
            return Observations(likelihood, targets, weights, mean, prior.noise), None
        count = weights.sum(2, keepdim=True).clamp_max(LONGEST_TRAINED * self.typical_support)
        fullness = count.log1p() / math.log1p(self.typical_support)
        context = prior.context(rows, likelihood.shortfalls(rows.base, targets), weights, fullness)
        mean = prior.mean(rows, context)
        seen = Observations(likelihood, targets, weights, mean, prior.noise, prior.class_factor)
        return seen, context


def prior_of(network: Network, weights: Weights, dtype: torch.dtype) -> Prior:
    parameters = {name.removeprefix(PREFIX): value for name, value in weights.items()}
    return Prior(parameters, network.likelihood, dtype)


def _likelihood(network: Network) -> Likelihood:
    return network.likelihood.for_latents(network.n_outputs)


def _precision(network: Network, train: bool) -> torch.dtype:
    like = network.like
    # In single precision, rounding makes the covariance indefinite by more than a small noise.
    has_noise = bool(network.likelihood.noise_scales) and like.device.type != "mps"
    # It also lets the rest of a batch show in a task's sixth digit.
    is_answering = not train and like.device.type == "cpu"
    return torch.float64 if has_noise or is_answering else like.dtype
