"""The interface of a base learner."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from ..networks.batch import Support
from ..networks.body import Weights
from ..networks.likelihoods import Outputs
from ..networks.network import Network

# A learner's own settings are stored as logarithms divided by this, so that they can travel a
# few orders of magnitude at the learning rate that suits a network's weights.
_SETTING_SPEED = 5.0


@dataclass(frozen=True, eq=False)
class Adapted:
    """The result of adapting to a batch of supports: each task's weights, and facts to report."""

    weights: Weights
    report: dict[str, Tensor] = field(default_factory=dict)  # Each with a leading task axis.


@dataclass(frozen=True)
class Context:
    """What a learner may know of a fit. All of it comes from the prior's tasks."""

    network: Network
    seed: int
    from_prototypes: bool  # Whether the head starts from the support's class means.
    typical_support: float | None  # None: steps take no notice of a support's size.
    layers: tuple[str, ...] = ()  # The body's layers whose inputs a learner may look at.
    limits_steps: bool = False  # Whether gradient descent shortens a step that would diverge.
    pools_classes: bool = False  # Whether the Gaussian head pools the classes that a support lacks.


class Learner(ABC):
    """A Learner adapts all tasks of a batch at once. No task's result depends on another's."""

    trained_by: ClassVar[str] = "descent"  # The name of its trainer, in `fitting.phases`.
    has_linear_head: ClassVar[bool] = True
    bounds_weights: ClassVar[bool] = False  # It keeps them in balls, for the stability bound.
    takes_empty_support: ClassVar[bool] = False
    takes_sparse_features: ClassVar[bool] = False  # `SparseFeatures` may stand in for a tensor.
    needs_float64: ClassVar[bool] = True  # Some of its work is in float64, which a device may lack.
    reads_rows: ClassVar[bool] = False  # Outside training it gets rows, and runs the body itself.
    # In place of a tensor it gets a list, with each support's rows as an array or a CSR matrix.
    takes_stored_rows: ClassVar[bool] = False
    # By name, the weights whose posterior moves so many times faster than the others'.
    shift_units: ClassVar[dict[str, float]] = {}

    @property
    def inner_steps(self) -> int | None:
        """How many gradient steps it takes on a support. None if it has no such setting."""
        return None

    @property
    def inner_lr(self) -> float | None:
        """The size of those steps. None if it is meta-learned, or if there is no such setting."""
        return None

    @property
    def copies(self) -> int:
        """How many sets of weights a task holds at a time."""
        return 1

    @property
    def values_per_row(self) -> int:
        """Roughly how many values it holds for each row, besides its features and outputs."""
        return 0

    @property
    def derivative_order(self) -> int:
        """How often meta-training differentiates a body that adapts."""
        return 1

    @property
    def can_blur(self) -> bool:
        """Whether it adds a sum of rows to a head, and its bounds allow noise on that sum."""
        return False

    def prepared(self, context: Context) -> "Learner":
        """Return this learner, completed with the settings that depend on the network or data."""
        return self

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        """Return the starting values of the learner's own meta-learned settings.

        They are trained with the network, and the certificate pays for them like for its
        weights.
        """
        return {}

    @abstractmethod
    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        """Adapt the weights to each task's support.

        With ``train``, the result can be differentiated with respect to ``weights``.
        """

    def without_support(self, network: Network, weights: Weights, support: Support) -> Adapted:
        """Return the weights that predict for tasks with shared labels and empty supports."""
        if self.has_linear_head:
            return Adapted(weights)
        return self.adapt(network, weights, support, train=False)

    def predict(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        """Return the outputs for inputs (tasks, rows, ...) under adapted weights, row by row."""
        return Outputs(network.outputs(weights, inputs))

    def step_length(self, weights: Weights, head_inputs: Tensor, support: Support) -> Tensor | None:
        """Return how far a unit of gradient can move each task's head, or None if unknown."""
        return None


def new_settings(*names: str) -> dict[str, Tensor]:
    """Return the stored starting values of settings, which `setting` reads as 1."""
    return {name: torch.zeros(()) for name in names}


def setting(weights: Weights, name: str) -> Tensor:
    """Return a learned positive factor that starts at 1, with shape (1 or tasks, 1, 1)."""
    return (_SETTING_SPEED * weights[name]).exp().view(-1, 1, 1)


def along_tasks(factors: Tensor, weight: Tensor) -> Tensor:
    """Shape one factor for each task so that it broadcasts against a weight (tasks, ...)."""
    trailing_axes = [1] * (weight.ndim - 1)
    return factors.view(-1, *trailing_axes)


def identity_like(matrix: Tensor) -> Tensor:
    """Return the identity with the size, dtype and device of a batch of square matrices."""
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def mean_square_norm(head_inputs: Tensor, support: Support) -> Tensor:
    """Return the mean squared norm of each support's rows, with shape (tasks, 1, 1)."""
    return support.mean(head_inputs.square().sum(2, keepdim=True)).clamp_min(1e-12)
