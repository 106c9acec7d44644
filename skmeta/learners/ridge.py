"""Ridge regression on what the shared head gets wrong (after Bertinetto et al. 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..likelihoods import Categorical
from ..networks.batch import Support
from ..networks.body import Weights
from ..networks.network import HEAD, Network
from .base import Adapted, Context, Learner, mean_square_norm, new_settings, setting

_PENALTY = "learner.penalty"
_GAIN = "learner.gain"


@dataclass(frozen=True)
class RidgeLearner(Learner):
    """Corrects the shared head in closed form, with a meta-learned penalty and gain."""

    gain: float = 1.0  # The factor from a fitted residual to an output.

    takes_sparse_features = True

    def prepared(self, context: Context) -> "RidgeLearner":
        return RidgeLearner(6.0 if isinstance(context.network.likelihood, Categorical) else 1.0)

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        return new_settings(_PENALTY, _GAIN)

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        head = network.shared_head(weights, support)
        inputs = network.head_inputs(support.inputs)
        outputs = support.masked(inputs @ head.mT)
        residuals = network.likelihood.residuals(outputs, support.targets, 2) * support.is_labelled
        penalty = self._penalty(weights, inputs, support)
        inputs = inputs * support.is_labelled
        if inputs.shape[1] <= inputs.shape[2]:  # Solve the smaller of two equivalent systems.
            update = _solve(inputs @ inputs.mT, penalty, residuals).mT @ inputs
        else:
            update = _solve(inputs.mT @ inputs, penalty, inputs.mT @ residuals).mT
        return Adapted(weights | {HEAD: head + self.gain * setting(weights, _GAIN) * update})

    def step_length(self, weights: Weights, head_inputs: Tensor, support: Support) -> Tensor:
        gain = self.gain * setting(weights, _GAIN) * support.sizes.view(-1, 1, 1)
        return gain / self._penalty(weights, head_inputs, support)

    @staticmethod
    def _penalty(weights: Weights, head_inputs: Tensor, support: Support) -> Tensor:
        return (0.5 * setting(weights, _PENALTY) + 1e-3) * mean_square_norm(head_inputs, support)


def _solve(gram: Tensor, penalty: Tensor, right: Tensor) -> Tensor:
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    # The system is positive definite, and checking that would wait for the device.
    return torch.linalg.solve_ex(gram + penalty * identity, right, check_errors=False).result
