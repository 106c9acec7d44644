"""Ridge regression on what the shared head gets wrong (after Bertinetto et al. 2019)."""

import torch
from torch import Tensor

from ..batch import Support
from ..body import Weights
from ..network import HEAD, Network
from .base import Adapted, Learner, mean_square_norm, new_settings, setting

_PENALTY, _GAIN = "learner.penalty", "learner.gain"


class RidgeLearner(Learner):
    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        return new_settings(_PENALTY, _GAIN)

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        head, inputs = network.shared_head(weights, support), network.head_inputs(support.inputs)
        is_labelled = support.targets.sum(2, keepdim=True)
        residuals = (support.targets - support.masked(inputs @ head.mT).softmax(2)) * is_labelled
        penalty, inputs = self._penalty(weights, inputs, support), inputs * is_labelled
        if inputs.shape[1] <= inputs.shape[2]:  # Solve the smaller of two equivalent systems.
            update = _solve(inputs @ inputs.mT, penalty, residuals).mT @ inputs
        else:
            update = _solve(inputs.mT @ inputs, penalty, inputs.mT @ residuals).mT
        return Adapted(weights | {HEAD: head + 6 * setting(weights, _GAIN) * update})

    def reach(self, weights: Weights, head_inputs: Tensor, support: Support) -> Tensor:
        gain = 6 * setting(weights, _GAIN) * support.sizes.view(-1, 1, 1)
        return gain / self._penalty(weights, head_inputs, support)

    @staticmethod
    def _penalty(weights: Weights, head_inputs: Tensor, support: Support) -> Tensor:
        return (0.5 * setting(weights, _PENALTY) + 1e-3) * mean_square_norm(head_inputs, support)


def _solve(gram: Tensor, penalty: Tensor, right: Tensor) -> Tensor:
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    # The system is positive definite, and checking that would wait for the device.
    return torch.linalg.solve_ex(gram + penalty * identity, right, check_errors=False).result
