"""The public interface for a user's own base learner, and what makes one a `Learner`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from sklearn.base import BaseEstimator
from torch import Tensor

from ..likelihoods import Outputs
from ..networks.body import Weights
from ..networks.network import Network
from ..networks.support import Support
from .base import Adapted, Learner

_PARAMETER = "learner."
_STATE = "state."


class HeadLearner(BaseEstimator, ABC):
    """Subclass this to adapt to a task in your own way, on top of the network's features.

    Pass an instance as ``base_learner``. As for any scikit-learn estimator, ``__init__`` only
    stores its arguments, which can then be searched as ``base_learner__name``.

    Every tensor has a leading axis of tasks. Meta-training differentiates through `adapt` and
    `predict`, which must not be random, and must keep nothing on ``self``. No task's result may
    depend on another task, on padding, or on other queries; `check_learner` tests that.
    """

    def initial_parameters(self, n_features: int, n_outputs: int | None) -> dict[str, Tensor]:
        """Starting values of what is meta-learned besides the network, without the task axis.

        ``n_outputs`` is the number of shared classes, 1 for a regressor, or None if each task
        has classes of its own. The certificate pays for these like for the network's weights.
        """
        return {}

    @abstractmethod
    def adapt(
        self, parameters: dict[str, Tensor], features: Tensor, targets: Tensor, mask: Tensor
    ) -> dict[str, Tensor]:
        """Fit each task's support, and return all that `predict` needs of it.

        ``features`` is (tasks, rows, features). ``targets`` is (tasks, rows, outputs): one-hot,
        or a standardised number. ``mask`` is (tasks, rows, 1). Padded rows have a mask and
        targets of 0, and any features. A class may have no row, and may be padding too.
        """

    @abstractmethod
    def predict(
        self, parameters: dict[str, Tensor], state: dict[str, Tensor], features: Tensor
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Logits or standardised numbers, (tasks, rows, outputs), for the queries' features.

        A regressor may return a pair: the means, and the variances of the targets around them.
        """


@dataclass(frozen=True)
class UsersLearner(Learner):
    head: HeadLearner
    has_linear_head: ClassVar[bool] = False

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        parameters = self.head.initial_parameters(network.width, network.n_outputs)
        return {_PARAMETER + name: value.detach().cpu() for name, value in parameters.items()}

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        parameters = _for_each_task(weights, _PARAMETER, len(support.inputs))
        state = self.head.adapt(parameters, support.inputs, support.targets, support.is_labelled)
        return Adapted(weights | {_STATE + name: value for name, value in state.items()})

    def predict(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        parameters = _for_each_task(weights, _PARAMETER, len(inputs))
        state = _for_each_task(weights, _STATE, len(inputs))
        return as_outputs(self.head.predict(parameters, state, inputs))


def as_outputs(result: Any) -> Outputs:
    return Outputs(*result) if isinstance(result, tuple) else Outputs(result)


def _for_each_task(weights: Mapping[str, Tensor], prefix: str, n_tasks: int) -> dict[str, Tensor]:
    return {
        name.removeprefix(prefix): value.expand(n_tasks, *value.shape[1:])
        for name, value in weights.items()
        if name.startswith(prefix)
    }
