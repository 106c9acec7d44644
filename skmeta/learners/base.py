"""The interface of a base learner."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from ..likelihoods import Outputs
from ..networks.batch import Support
from ..networks.body import Weights
from ..networks.network import Network

# A learner's own settings are stored as logarithms divided by this, so that they can travel a
# few orders of magnitude at the learning rate that suits a network's weights.
_SETTING_SPEED = 5.0


@dataclass(frozen=True, eq=False)
class Adapted:
    weights: Weights
    report: dict[str, Tensor] = field(default_factory=dict)  # Each with a leading task axis.


@dataclass(frozen=True)
class Context:
    """What a learner may know of a fit. All of it comes from the prior's tasks."""

    network: Network
    seed: int
    from_prototypes: bool
    typical_support: float | None  # None: steps take no notice of a support's size.
    layers: tuple[str, ...] = ()  # Of the body, whose inputs a learner may look at.


class Learner(ABC):
    """Adapts all tasks of a batch at once. No task's result depends on another's."""

    trained_by: ClassVar[str] = "descent"  # The name of its trainer, in `fitting.phases`.
    has_linear_head: ClassVar[bool] = True
    bounds_weights: ClassVar[bool] = False
    takes_empty_support: ClassVar[bool] = False
    needs_float64: ClassVar[bool] = True  # For a step of its own, which not every device has.
    reads_rows: ClassVar[bool] = False  # Outside training it gets rows, and runs the body itself.

    @property
    def copies(self) -> int:
        """How many sets of weights a task holds at a time."""
        return 1

    @property
    def values_per_row(self) -> int:
        """Roughly what it holds for each row, besides the row's features and outputs."""
        return 0

    @property
    def derivative_order(self) -> int:
        """How often meta-training differentiates a body that adapts."""
        return 1

    def prepared(self, context: Context) -> "Learner":
        """This learner, completed for one network."""
        return self

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        """Settings that are meta-learned with the network, and paid for like its weights."""
        return {}

    @abstractmethod
    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        """With ``train``, the result can be differentiated with respect to ``weights``."""

    def without_support(self, network: Network, weights: Weights, support: Support) -> Adapted:
        """For tasks with shared labels whose supports are all empty."""
        if self.has_linear_head:
            return Adapted(weights)
        return self.adapt(network, weights, support, train=False)

    def predict(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        """The outputs for (tasks, rows, ...) inputs, each row alone, under adapted weights."""
        return Outputs(network.outputs(weights, inputs))

    def step_length(self, weights: Weights, head_inputs: Tensor, support: Support) -> Tensor | None:
        """How far a unit of gradient can move each task's head. None if there is no formula."""
        return None


def new_settings(*names: str) -> dict[str, Tensor]:
    return {name: torch.zeros(()) for name in names}


def setting(weights: Weights, name: str) -> Tensor:
    """A learned positive factor that starts at 1, with shape (1 or tasks, 1, 1)."""
    return (_SETTING_SPEED * weights[name]).exp().view(-1, 1, 1)


def mean_square_norm(head_inputs: Tensor, support: Support) -> Tensor:
    return support.mean(head_inputs.square().sum(2, keepdim=True)).clamp_min(1e-12)
