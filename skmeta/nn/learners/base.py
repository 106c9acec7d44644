"""The interface of a base learner."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..batch import Support
from ..body import Weights
from ..network import Network

# A learner's own settings are stored as logarithms divided by this, so that they can travel a
# few orders of magnitude at the learning rate that suits a network's weights.
_SETTING_SPEED = 5.0


@dataclass(frozen=True, eq=False)
class Adapted:
    weights: Weights
    report: dict[str, Tensor] = field(default_factory=dict)  # Each with a leading task axis.


class Learner(ABC):
    """Adapts all tasks of a batch at once. No task's result depends on another's."""

    copies = 1  # How many sets of weights a task holds at a time.

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        """Settings that are meta-learned with the network, and paid for like its weights."""
        return {}

    @abstractmethod
    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        """With ``train``, the result can be differentiated with respect to ``weights``."""

    def reach(self, weights: Weights, head_inputs: Tensor, support: Support) -> Tensor:
        """How far a unit of gradient can move each task's weights: step size times steps."""
        raise NotImplementedError


def new_settings(*names: str) -> dict[str, Tensor]:
    return {name: torch.zeros(()) for name in names}


def setting(weights: Weights, name: str) -> Tensor:
    """A learned positive factor that starts at 1, with shape (1 or tasks, 1, 1)."""
    return (_SETTING_SPEED * weights[name]).exp().view(-1, 1, 1)


def mean_square_norm(head_inputs: Tensor, support: Support) -> Tensor:
    return support.mean(head_inputs.square().sum(2, keepdim=True)).clamp_min(1e-12)
