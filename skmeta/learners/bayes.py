"""Bayesian inference on each support, by every member of an ensemble."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..gp.function_posterior import MOST_ANCHORS, Observations, infer
from ..gp.function_prior import HIDDEN, FunctionPrior, RowDescriptions, initial_parameters
from ..likelihoods import Likelihood, Outputs
from ..networks.batch import PADDING, Support
from ..networks.body import Weights
from ..networks.network import Network
from .base import Adapted, Context, Learner

N_MEMBERS = 4
LONGEST_TRAINED = 4  # In typical supports.
PREFIX = "learner."
_MANY_TASKS = 128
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
        rows = _as_rows(network, support.inputs, train)
        prior = prior_of(network, weights, _precision(network, rows))
        state = self._posterior(network, prior, prior.describe(rows), support, train)
        return Adapted(weights | {_STATE + k: value.transpose(0, 1) for k, value in state.items()})

    def predict(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        """The members' mixture."""
        state = {
            name.removeprefix(_STATE): value.transpose(0, 1)
            for name, value in weights.items()
            if name.startswith(_STATE)
        }
        dtype = state["coefficients"].dtype
        rows = _as_rows(network, inputs, train=dtype != torch.float64)
        prior = prior_of(network, weights, dtype)
        members = _predictive(network, prior, prior.describe(rows), state)
        return network.likelihood.mixture(members)

    def train_members(
        self, network: Network, weights: Weights, support: Support, queries: Tensor
    ) -> Outputs:
        """`adapt` and `predict` in one pass of the perceptron, with a first axis of members."""
        rows = _as_rows(network, torch.cat([support.inputs, queries], dim=1), train=True)
        prior = prior_of(network, weights, _precision(network, rows))
        seen, asked = prior.describe(rows).split([support.inputs.shape[1], queries.shape[1]])
        state = self._posterior(network, prior, seen, support, train=True)
        return _predictive(network, prior, asked, state)

    def scales(self, network: Network, weights: Weights) -> dict[str, np.ndarray]:
        """By name, as geometric means over the members, for standardised rows and targets."""
        prior = prior_of(network, weights, torch.float64)
        unused = {"noise"} - set(prior.noise)
        return {
            name: scale.log().mean((0, 1, 2)).exp().numpy()
            for name, scale in prior.scales.items()
            if name not in unused
        }

    def _posterior(
        self,
        network: Network,
        prior: FunctionPrior,
        rows: RowDescriptions,
        support: Support,
        train: bool,
    ) -> dict[str, Tensor]:
        """All that predicting needs of a support. Adapted models store it under these names."""
        seen, context = self._observe(network, prior, rows, support)
        is_real = support.labels != PADDING
        n_latents = np.full(len(is_real), seen.targets.shape[3])
        if support.class_mask is not None:
            n_latents = support.labels.max(1) + 1
        anchors, mode = infer(prior.kernel, rows.views, seen, is_real, n_latents, train)
        state = anchors | vars(mode) | {"context": context}
        if support.class_mask is not None:  # Padded classes must not sway the members' mixture.
            state["class_mask"] = support.class_mask.unsqueeze(0)
        return {name: value for name, value in state.items() if value is not None}

    def _observe(
        self, network: Network, prior: FunctionPrior, rows: RowDescriptions, support: Support
    ) -> tuple[Observations, Tensor | None]:
        """The support beside the prior's mean for it, and the context that this mean depends on."""
        likelihood = _likelihood(network)
        targets = likelihood.latent_targets(support.targets.to(prior.dtype).unsqueeze(0))
        weights = support.is_labelled.to(prior.dtype).unsqueeze(0)
        if support.sample_weights is not None:
            weights = weights * support.sample_weights.to(weights)
        if not prior.has_base:
            mean = support.masked(torch.zeros_like(targets))
            return Observations(likelihood, targets, weights, mean, prior.noise), None
        count = weights.sum(2, keepdim=True).clamp_max(LONGEST_TRAINED * self.typical_support)
        fullness = count.log1p() / math.log1p(self.typical_support)
        summarised = likelihood.shortfalls(rows.base, targets), weights, fullness
        context = prior.context(rows, *(part.to(rows.base) for part in summarised))
        mean = prior.mean(rows, context)
        seen = Observations(likelihood, targets, weights, mean, prior.noise, prior.class_factor)
        return seen, context


def prior_of(network: Network, weights: Weights, dtype: torch.dtype) -> FunctionPrior:
    parameters = {name.removeprefix(PREFIX): value for name, value in weights.items()}
    return FunctionPrior(parameters, network.likelihood, dtype)


def _likelihood(network: Network) -> Likelihood:
    return network.likelihood.for_latents(network.n_outputs)


def _predictive(
    network: Network, prior: FunctionPrior, rows: RowDescriptions, state: dict[str, Tensor]
) -> Outputs:
    across = prior.kernel(rows.views, state)
    latents = across @ state["coefficients"]
    if prior.has_base:
        latents = latents + prior.mean(rows, state["context"])
    if "class_mask" in state:
        latents = latents + state["class_mask"]
    uncertainty = None
    if "explained" in state:
        explained = (across @ state["explained"] * across).sum(3, keepdim=True)
        uncertainty = (prior.kernel.diagonal(rows.views) - explained).clamp_min(0)
    return _likelihood(network).predictive(latents, uncertainty, prior.noise)


def _as_rows(network: Network, inputs: Tensor, train: bool) -> Tensor:
    """Single precision is three times as fast, but lets a batch show in a task's sixth digit."""
    is_cheap = not train and inputs.is_cpu and len(inputs) < _MANY_TASKS
    return inputs.to(torch.float64 if is_cheap else network.like.dtype).unsqueeze(0)


def _precision(network: Network, rows: Tensor) -> torch.dtype:
    # In single precision, rounding makes the covariance indefinite by more than a small noise.
    return torch.float64 if network.likelihood.noise_scales else rows.dtype
