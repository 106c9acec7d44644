"""The Gaussian head: Bayesian inference on each support, by every member of an ensemble."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..networks.batch import PADDING, Support
from ..networks.body import Weights
from ..networks.likelihoods import Likelihood, Outputs
from ..networks.memory import N_FOLDS
from ..networks.network import Network
from .base import Adapted, Context, Learner
from .function_posterior import MOST_ANCHORS, Observations, infer, with_absent_classes_pooled
from .function_prior import (
    HIDDEN,
    MOST_CORRELATED_CLASSES,
    FunctionPrior,
    RowDescriptions,
    initial_parameters,
    scale_sizes,
)

N_MEMBERS = N_FOLDS  # Each is validated on a fold of its own.
LONGEST_TRAINED = 4  # Training supports are at most so many times as long as a typical one.
PREFIX = "learner."
_MANY_TASKS = 128
_STATE = "state."  # Starts the names under which adapted weights hold a posterior.


@dataclass(frozen=True)
class BayesLearner(Learner):
    """Conditions an ensemble of learned Gaussian processes on each support, and mixes them."""

    n_members: int = N_MEMBERS
    width: int = 0
    typical_support: float = 1.0
    least_gain: float = 0.0  # In nats. To early stopping, an epoch that gains no more is a miss.
    pools_absent_classes: bool = False  # Those that a support lacks share one function.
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
        has_many_classes = (context.network.n_outputs or 0) > MOST_CORRELATED_CLASSES
        return replace(
            self,
            n_members=n_members,
            width=context.network.width,
            typical_support=typical_support,
            pools_absent_classes=context.pools_classes and has_many_classes,
        )

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        n_latents = count_latents(network.n_outputs)
        sizes = self.scale_sizes(network)
        parameters = initial_parameters(
            self.n_members, network.width, feature_norm, n_latents, sizes, network.likelihood
        )
        return {PREFIX + name: value for name, value in parameters.items()}

    def scale_sizes(self, network: Network) -> dict[str, int]:
        """Return how many values each named scale has, in the order in which they are stored."""
        return scale_sizes(network.width, network.likelihood)

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        rows = _rows_for_members(network, support.inputs, train)
        prior = self._prior(network, weights, inference_dtype(network, rows))
        state = self._posterior(network, prior, prior.describe(rows), support, train)
        return Adapted(with_state(weights, state))

    def predict(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        """Return the even mixture of the members' predictions."""
        state = state_of(weights)
        dtype = state["coefficients"].dtype
        # The queries use single precision if the support did.
        rows = _rows_for_members(network, inputs, train=dtype != torch.float64)
        prior = self._prior(network, weights, dtype)
        members = predictive(network, prior, prior.describe(rows), state)
        return network.likelihood.mixture(members)

    def train_members(
        self, network: Network, weights: Weights, support: Support, queries: Tensor
    ) -> Outputs:
        """Adapt and predict in one pass of the perceptron. The outputs' first axis is members."""
        rows = _rows_for_members(network, torch.cat([support.inputs, queries], dim=1), train=True)
        prior = self._prior(network, weights, inference_dtype(network, rows))
        return self._adapt_and_predict(network, prior, rows, support)

    def _adapt_and_predict(
        self, network: Network, prior: FunctionPrior, rows: Tensor, support: Support
    ) -> Outputs:
        """Condition on the first rows, which are the support's, and predict the others."""
        n_support = support.inputs.shape[1]
        sizes = [n_support, rows.shape[2] - n_support]
        support_rows, query_rows = prior.describe(rows).split(sizes)
        state = self._posterior(network, prior, support_rows, support, train=True)
        return predictive(network, prior, query_rows, state)

    def _prior(self, network: Network, weights: Weights, dtype: torch.dtype) -> FunctionPrior:
        sizes = self.scale_sizes(network)
        return FunctionPrior(parameters_of(weights), sizes, network.likelihood, dtype)

    def scales(self, network: Network, weights: Weights) -> dict[str, np.ndarray]:
        """Return the learned scales by name, for standardised rows and targets.

        Each is a geometric mean over the members.
        """
        prior = self._prior(network, weights, torch.float64)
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
        """Return all that predicting needs of a support. Stored models keep these names."""
        observed, context = self._observe(network, prior, rows, support)
        is_real = support.labels != PADDING
        n_latents = np.full(len(is_real), observed.targets.shape[3])
        if support.class_mask is not None:
            n_latents = support.labels.max(1) + 1
        pooled = None
        if self.pools_absent_classes:
            observed, n_latents, pooled = with_absent_classes_pooled(observed, support.labels)
        anchors, mode = infer(prior.kernel, rows.views, observed, is_real, n_latents, train)
        state = {**anchors, "coefficients": mode.coefficients}
        if pooled is not None:
            state["coefficients"] = mode.coefficients.take_along_dim(pooled, 3)
        if mode.explained is not None:
            state["explained"] = mode.explained
        if context is not None:
            state["context"] = context
        if support.class_mask is not None:  # Padded classes must not sway the members' mixture.
            state["class_mask"] = support.class_mask.unsqueeze(0)
        return state

    def _observe(
        self, network: Network, prior: FunctionPrior, rows: RowDescriptions, support: Support
    ) -> tuple[Observations, Tensor | None]:
        """Return the support's observations, and the context that the prior's mean depends on."""
        likelihood = latent_likelihood(network)
        targets = likelihood.latent_targets(support.targets.to(prior.dtype).unsqueeze(0))
        weights = support.is_labelled.to(prior.dtype).unsqueeze(0)
        if support.sample_weights is not None:
            weights = weights * support.sample_weights.to(weights)
        if not prior.has_base:
            mean = support.masked(torch.zeros_like(targets))
            return Observations(likelihood, targets, weights, mean, prior.noise), None
        count = weights.sum(2, keepdim=True).clamp_max(LONGEST_TRAINED * self.typical_support)
        relative_size = count.log1p() / math.log1p(self.typical_support)  # 1 if it is typical.
        shortfalls = likelihood.shortfalls(rows.base, targets)
        context = prior.context(
            rows, shortfalls.to(rows.base), weights.to(rows.base), relative_size.to(rows.base)
        )
        mean = prior.mean(rows, context)
        observed = Observations(likelihood, targets, weights, mean, prior.noise, prior.class_factor)
        return observed, context


def count_latents(n_outputs: int | None) -> int | None:
    """Return how many values a task's function has for a row. Two classes need only one."""
    return 1 if n_outputs == 2 else n_outputs


def parameters_of(weights: Weights) -> dict[str, Tensor]:
    """Return the weights under the names that a `FunctionPrior` knows them by."""
    return {name.removeprefix(PREFIX): value for name, value in weights.items()}


def with_state(weights: Weights, state: dict[str, Tensor]) -> Weights:
    """Add a posterior's state, whose first axis is members, to weights, whose first is tasks."""
    return weights | {_STATE + name: value.transpose(0, 1) for name, value in state.items()}


def state_of(weights: Weights) -> dict[str, Tensor]:
    """Return the state that `with_state` added."""
    return {
        name.removeprefix(_STATE): value.transpose(0, 1)
        for name, value in weights.items()
        if name.startswith(_STATE)
    }


def latent_likelihood(network: Network) -> Likelihood:
    """Return the likelihood of the values that `count_latents` counts."""
    return network.likelihood.for_latents(network.n_outputs)


def predictive(
    network: Network, prior: FunctionPrior, rows: RowDescriptions, state: dict[str, Tensor]
) -> Outputs:
    """Return each member's prediction for the rows, given the state of its posterior."""
    rows_by_anchors = prior.kernel(rows.views, state)
    latents = rows_by_anchors @ state["coefficients"]
    if prior.has_base:
        latents = latents + prior.mean(rows, state["context"])
    if "class_mask" in state:
        latents = latents + state["class_mask"]
    uncertainty = None
    if "explained" in state:
        explained = (rows_by_anchors @ state["explained"] * rows_by_anchors).sum(3, keepdim=True)
        uncertainty = (prior.kernel.diagonal(rows.views) - explained).clamp_min(0)
    return latent_likelihood(network).predictive(latents, uncertainty, prior.noise)


def _rows_for_members(network: Network, inputs: Tensor, train: bool) -> Tensor:
    """Give the inputs an axis of members, and double precision where that is cheap.

    Single precision is three times as fast, but lets the rest of a batch show in a task's sixth
    digit.
    """
    is_cheap = not train and inputs.is_cpu and len(inputs) < _MANY_TASKS
    return inputs.to(torch.float64 if is_cheap else network.like.dtype).unsqueeze(0)


def inference_dtype(network: Network, rows: Tensor) -> torch.dtype:
    """Return the precision in which a posterior is found.

    In single precision, rounding makes the covariance indefinite by more than a small noise.
    """
    return torch.float64 if network.likelihood.noise_scales else rows.dtype
