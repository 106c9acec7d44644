"""The Gaussian head with a memory, in which a new task draws on the earlier tasks like it.

Training uses kernels. Outside it, a posterior is folded into heads on features, so that an adapted
model holds sums over its support's rows, and not the rows. A sum of sparse rows is blurred too.
"""

import operator
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..data.fingerprints import mix
from ..networks.batch import Support
from ..networks.body import Weights
from ..networks.likelihoods import Outputs
from ..networks.memory import N_FOLDS, Memory
from ..networks.modules import WIDE
from ..networks.network import Network
from .base import Adapted, Context
from .bayes import (
    LONGEST_TRAINED,
    PREFIX,
    BayesLearner,
    inference_dtype,
    latent_likelihood,
    parameters_of,
    predictive,
    state_of,
    with_state,
)
from .blurring import Blur, Kept, entry_sizes
from .function_posterior import MOST_ANCHORS
from .function_prior import HIDDEN, Constant, Linear, RowDescriptions
from .remembering_prior import (
    STEADINESS,
    RememberingPrior,
    relevance_of,
    shared_product,
    sizes_of_scales,
    with_recall,
)

LONGEST_TRAINING_SUPPORT = MOST_ANCHORS // LONGEST_TRAINED  # Before a step lengthens it.
RELEVANCE = "relevance"  # Its name in the report of adapting: the mean over the members.
_DROPPED_SLOTS = 5  # On average, at each step of training.
_MOST_DROPPED_SHARE = 0.3
_LEAST_GAIN_IF_WIDE = 0.001  # An epoch on wide rows costs several times as much.
_ROWS_PER_PASS = 512  # Each has a thousand features or more for each member.
_HEAD = "head."


@dataclass(frozen=True)
class MemoryLearner(BayesLearner):
    """Conditions the Gaussian head on each support, under a prior that remembers earlier tasks."""

    trained_by: ClassVar[str] = "memory"
    shift_units: ClassVar[dict[str, float]] = {STEADINESS: 40.0}

    @property
    def values_per_row(self) -> int:
        return self.n_members * (self.width + 8 * HIDDEN)

    def prepared(self, context: Context) -> BayesLearner:
        typical = min(context.typical_support or 1.0, LONGEST_TRAINING_SUPPORT)
        learner = super().prepared(replace(context, typical_support=typical))
        memory = memory_of(context.network)
        least_gain = _LEAST_GAIN_IF_WIDE if memory.n_columns >= WIDE else 0.0
        return replace(learner, width=memory.reading_width, least_gain=least_gain)

    def scale_sizes(self, network: Network) -> dict[str, int]:
        return sizes_of_scales(memory_of(network), network.likelihood)

    def scales(self, network: Network, weights: Weights) -> dict[str, np.ndarray]:
        scales = super().scales(network, weights)
        if memory_of(network).local_waves is None:
            del scales["local"], scales["stretches"]
        return scales

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        parameters = parameters_of(super().initial_weights(network, feature_norm))
        parameters = with_recall(parameters, memory_of(network))
        weights = {PREFIX + name: value for name, value in parameters.items()}
        return weights | {STEADINESS: torch.zeros(())}

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        readings = memory_of(network).read(support.inputs)
        relevance = _relevance(network, weights, replace(support, inputs=readings))
        dtype = inference_dtype(network, readings) if train else torch.float64
        prior = _prior(network, weights, relevance, dtype)
        rows = prior.describe(readings.unsqueeze(0))
        if train:
            state = self._posterior(network, prior, rows, support, train)
        else:
            state = self._heads(network, prior, rows, support)
        report = {RELEVANCE: relevance.detach().mean((0, 2))}
        return Adapted(with_state(weights, state | {RELEVANCE: relevance}), report)

    def predict(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        state = state_of(weights)
        memory = memory_of(network)
        if "coefficients" in state:  # In training.
            prior = _prior(network, weights, state[RELEVANCE], state["coefficients"].dtype)
            rows = prior.describe(memory.read(inputs).unsqueeze(0))
            return network.likelihood.mixture(predictive(network, prior, rows, state))

        prior = _prior(network, weights, state[RELEVANCE], inputs.dtype)
        parts = []
        for some in memory.read(inputs).split(max(1, _ROWS_PER_PASS // len(inputs)), dim=1):
            members = _apply_heads(network, prior, prior.describe(some.unsqueeze(0)), state)
            parts.append(network.likelihood.mixture(members))
        variances = [part.variance for part in parts if part.variance is not None]
        values = torch.cat([part.values for part in parts], dim=1)
        return Outputs(values, torch.cat(variances, dim=1) if variances else None)

    def train_members(
        self, network: Network, weights: Weights, support: Support, queries: Tensor
    ) -> Outputs:
        """Adapt and predict as the Gaussian head does. The rows must be readings."""
        weights = weights | {STEADINESS: weights[STEADINESS].detach()}
        is_hidden = self._hidden_slots(memory_of(network), support)
        relevance = _relevance(network, weights, support, is_hidden)
        rows = torch.cat([support.inputs, queries], dim=1).unsqueeze(0)
        prior = _prior(network, weights, relevance, inference_dtype(network, rows), is_rough=True)
        return self._adapt_and_predict(network, prior, rows, support)

    def _hidden_slots(self, memory: Memory, support: Support) -> Tensor:
        """Return a mask (members, tasks, 1, slots) of the slots that training does not draw on.

        If only a task's own slot were missing, the perceptron could tell which it is, and learn the
        task by heart. So others are dropped at random. A member also lacks its own fold, which then
        validates it as new tasks would.
        """
        slots = np.arange(memory.n_slots, dtype=np.uint64)
        share = min(_MOST_DROPPED_SHARE, _DROPPED_SLOTS / memory.n_slots)
        is_dropped = mix(mix(support.seeds)[:, None, None] + slots) < share * 2.0**64
        is_in_fold = slots % N_FOLDS == np.arange(self.n_members)[:, None, None, None]
        return torch.from_numpy(is_dropped | is_in_fold).to(support.inputs.device)

    def _heads(
        self, network: Network, prior: RememberingPrior, rows: RowDescriptions, support: Support
    ) -> dict[str, Tensor]:
        """Return the state of a posterior as a head for each block of the prior's features."""
        blocks = prior.features(rows.views)
        kernels = [Constant(deviation) * Linear(name) for name, (_, deviation) in blocks.items()]
        prior.kernel = reduce(operator.add, kernels)
        rows = replace(rows, views={name: features for name, (features, _) in blocks.items()})
        posterior = self._posterior(network, prior, rows, support, train=False)

        state = {"context": posterior["context"]}
        for name, (_, deviation) in blocks.items():
            head = shared_product(posterior[name].mT, posterior["coefficients"])
            state[_HEAD + name] = (deviation.square() * head).to(network.like)
        if network.blurs:
            blur = Blur.of(rows.views["columns"][0] * support.is_labelled, Kept.MEMORY_HEADS)
            weights = blocks["columns"][1].square() * posterior["coefficients"]
            parts = weights * entry_sizes(posterior["columns"]).unsqueeze(3)
            state[_HEAD + "columns"] = _blurred(state[_HEAD + "columns"], parts, blur)
        if "explained" in posterior:
            share = _unexplained_share(network, prior, rows, posterior, support)
            state["unexplained"] = share.to(network.like)
        return state


def memory_of(network: Network) -> Memory:
    """Return the memory of a network that is known to have one."""
    assert network.memory is not None
    return network.memory


def _prior(
    network: Network,
    weights: Weights,
    relevance: Tensor,
    dtype: torch.dtype,
    is_rough: bool = False,
) -> RememberingPrior:
    parameters = parameters_of(weights)
    return RememberingPrior(
        parameters, memory_of(network), relevance, network.likelihood, dtype, is_rough
    )


def _relevance(
    network: Network, weights: Weights, support: Support, is_hidden: Tensor | None = None
) -> Tensor:
    support = replace(support, targets=latent_likelihood(network).latent_targets(support.targets))
    return relevance_of(parameters_of(weights), memory_of(network), support, is_hidden)


def _blurred(heads: Tensor, parts: Tensor, blur: Blur) -> Tensor:
    """Blur heads (members, tasks, columns, latents). ``parts`` has rows in the columns' place."""
    heads, parts = heads.permute(1, 0, 3, 2), parts.permute(1, 0, 3, 2)
    blurred = blur.of_heads(heads.flatten(1, 2), parts.flatten(1, 2))
    return blurred.view_as(heads).permute(1, 0, 3, 2)


def _apply_heads(
    network: Network, prior: RememberingPrior, rows: RowDescriptions, state: dict[str, Tensor]
) -> Outputs:
    """Return each member's prediction for the rows, from the state that `_heads` gave."""
    latents = prior.mean(rows, state["context"])
    for name, (features, _) in prior.features(rows.views).items():
        latents = latents + shared_product(features, state[_HEAD + name])
    uncertainty = None
    if "unexplained" in state:
        uncertainty = state["unexplained"] * prior.kernel.diagonal(rows.views)
    return latent_likelihood(network).predictive(latents, uncertainty, prior.noise)


def _unexplained_share(
    network: Network,
    prior: RememberingPrior,
    rows: RowDescriptions,
    posterior: dict[str, Tensor],
    support: Support,
) -> Tensor:
    """Return the share of the prior's variance that is left at a support row if it is left out.

    That stands in for the share at a new row, which could be found only from the support's rows.
    """
    likelihood = latent_likelihood(network)
    variances = predictive(network, prior, rows, posterior).variance
    noise = likelihood.predictive(rows.base, rows.base.new_zeros(()), prior.noise).variance
    assert variances is not None and noise is not None
    leverages = (variances / noise - 1).clamp(0, 1 - 1e-9)
    shares = noise * leverages / (1 - leverages) / prior.kernel.diagonal(rows.views)
    explained = (1 - shares.clamp_max(1)) * support.row_weights.to(shares)
    return 1 - explained.sum(2, keepdim=True)
