"""The public interface for a user's own base learner, and the checks that it does not leak."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from sklearn.base import BaseEstimator
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ..networks.batch import Support
from ..networks.body import Weights
from ..networks.likelihoods import Outputs
from ..networks.network import Network
from ..networks.runtime import PrivateRandomness, torch_settings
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
        """Return starting values, without the task axis, of anything else to meta-learn.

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
        """Return logits or standardised numbers (tasks, rows, outputs) for the queries' features.

        A regressor may return a pair: the means, and the variances of the targets around them.
        """


@dataclass(frozen=True)
class UsersLearner(Learner):
    """Runs a user's `HeadLearner` as a `Learner`."""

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
        return _as_outputs(self.head.predict(parameters, state, inputs))


def _as_outputs(result: Any) -> Outputs:
    return Outputs(*result) if isinstance(result, tuple) else Outputs(result)


def _for_each_task(weights: Mapping[str, Tensor], prefix: str, n_tasks: int) -> dict[str, Tensor]:
    """Return the weights with this prefix, without it, and expanded to every task."""
    return {
        name.removeprefix(prefix): value.expand(n_tasks, *value.shape[1:])
        for name, value in weights.items()
        if name.startswith(prefix)
    }


_N_OUTPUTS_BY_TARGET = {"per_task": None, "shared": 3, "numbers": 1}
_N_TASKS = 3
_N_SUPPORT = 7
_N_QUERIES = 5


def check_learner(learner: HeadLearner, *, target: str = "per_task", n_features: int = 6) -> None:
    """Raise a ValueError if a `HeadLearner` leaks between tasks, from padding or between queries.

    It also checks shapes, that results repeat, that arguments are left unchanged, and that
    gradients are finite. ``fit`` runs it too. It tries made-up tasks, so passing is no proof.

    Parameters
    ----------
    learner : HeadLearner
    target : {"per_task", "shared", "numbers"}
        Classes of each task's own, classes that all tasks share, or a regressor's numbers.
    n_features : int
        The width of the made-up features.
    """
    if not isinstance(learner, HeadLearner):
        raise TypeError(f"check_learner takes an instance of a HeadLearner; got {learner!r}.")
    if target not in _N_OUTPUTS_BY_TARGET:
        raise ValueError(f"target must be one of {list(_N_OUTPUTS_BY_TARGET)}; got {target!r}.")
    with torch_settings(), PrivateRandomness(0):
        _LearnerCheck(deepcopy(learner), target, n_features).run()


@dataclass(frozen=True)
class _MadeUpTasks:
    """The arguments that a `HeadLearner` gets for a batch of tasks."""

    parameters: dict[str, Tensor]
    features: Tensor
    targets: Tensor
    mask: Tensor
    queries: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.features, self.targets, self.mask, self.queries, *self.parameters.values()]

    def map(self, change: Callable[[Tensor], Tensor]) -> "_MadeUpTasks":
        """Return these tasks with ``change`` applied to every tensor."""
        return _MadeUpTasks(
            {name: change(value) for name, value in self.parameters.items()},
            change(self.features),
            change(self.targets),
            change(self.mask),
            change(self.queries),
        )


class _LearnerCheck:
    """Tries a user's learner on made-up tasks, for the leaks that would void a certificate."""

    def __init__(self, learner: HeadLearner, target: str, n_features: int) -> None:
        self.learner = learner
        self.target = target
        self.n_features = n_features
        self.n_outputs = _N_OUTPUTS_BY_TARGET[target] or 3
        self.generator = torch.Generator().manual_seed(0)

    def run(self) -> None:
        """Raise a ValueError that names the first fault found."""
        tasks = self._made_up_tasks()
        given = tasks.map(torch.clone)
        expected = self._answers(given)
        if not all(map(torch.equal, given.tensors(), tasks.tensors())):
            raise self._fault("changes its arguments in place", "Work on new tensors.")
        self._compare(expected, self._answers(tasks), "is random", "Leave out any noise.")
        self._check_memory(tasks, expected)
        self._compare(
            expected[1:2],
            self._answers(tasks.map(lambda value: value[1:2])),
            "leaks between tasks: one alone gets other answers than in a batch",
            "Never reduce over the first axis.",
        )
        self._compare(
            expected[:, 1:2],
            self._answers(replace(tasks, queries=tasks.queries[:, 1:2])),
            "leaks between queries: one alone gets another answer than among others",
            "In predict, never reduce over the rows.",
        )
        self._check_padding(tasks, expected)
        self._check_gradients(tasks)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def _made_up_tasks(self) -> _MadeUpTasks:
        initial = self.learner.initial_parameters(
            self.n_features, _N_OUTPUTS_BY_TARGET[self.target]
        )
        # A parameter that starts at zero could hide a leak until it is trained.
        parameters = {
            name: value.detach().cpu().float() + 0.1 * self._noise(_N_TASKS, *value.shape)
            for name, value in initial.items()
        }
        targets = self._noise(_N_TASKS, _N_SUPPORT, self.n_outputs)
        if self.target != "numbers":
            labels = targets.argmax(2)
            labels[:, : self.n_outputs] = torch.arange(self.n_outputs)
            targets = one_hot(labels).float()
        offsets = self._noise(_N_TASKS, 1, self.n_features)
        return _MadeUpTasks(
            parameters,
            features=offsets + self._noise(_N_TASKS, _N_SUPPORT, self.n_features),
            targets=targets,
            mask=torch.ones(_N_TASKS, _N_SUPPORT, 1, dtype=torch.float32),
            queries=offsets + self._noise(_N_TASKS, _N_QUERIES, self.n_features),
        )

    def _state(self, tasks: _MadeUpTasks) -> dict[str, Tensor]:
        """Adapt to the tasks, and check the form of the state."""
        state = self.learner.adapt(tasks.parameters, tasks.features, tasks.targets, tasks.mask)
        if not isinstance(state, dict) or not all(
            isinstance(value, Tensor) and value.shape[:1] == tasks.mask.shape[:1]
            for value in state.values()
        ):
            raise self._fault(
                "returns a state of the wrong form",
                "adapt must return a dict of tensors whose first axis is the tasks.",
            )
        return state

    def _answers(self, tasks: _MadeUpTasks, state: dict[str, Tensor] | None = None) -> Tensor:
        """Predict the queries, check the outputs, and return them in a comparable form."""
        state = self._state(tasks) if state is None else state
        outputs = _as_outputs(self.learner.predict(tasks.parameters, state, tasks.queries))
        tensors = (
            [outputs.values] if outputs.variance is None else [outputs.values, outputs.variance]
        )
        shape = (*tasks.queries.shape[:2], tasks.targets.shape[2])
        if any(getattr(tensor, "shape", None) != shape for tensor in tensors):
            raise self._fault(
                f"predicts the shape {tuple(getattr(tensors[0], 'shape', ()))}",
                f"It must be (tasks, rows, outputs), here {shape}.",
            )
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise self._fault(
                "predicts NaN or infinity", "Guard its divisions: a class may have no row."
            )
        if self.target == "numbers":
            return torch.cat(tensors, dim=2)
        return outputs.values[..., : self.n_outputs].log_softmax(2)

    def _check_memory(self, tasks: _MadeUpTasks, expected: Tensor) -> None:
        state = self._state(tasks)
        self._answers(self._made_up_tasks())
        self._compare(
            expected,
            self._answers(tasks, state),
            "remembers other tasks from one call to the next",
            "Keep nothing on self; return it from adapt.",
        )

    def _check_padding(self, tasks: _MadeUpTasks, expected: Tensor) -> None:
        junk = 3 * self._noise(_N_TASKS, 4, self.n_features)
        padded = replace(
            tasks,
            features=torch.cat([tasks.features, junk], dim=1),
            targets=pad(tasks.targets, (0, 0, 0, 4)),
            mask=pad(tasks.mask, (0, 0, 0, 4)),
        )
        self._compare(
            expected,
            self._answers(padded),
            "leaks from padded rows, which hold other tasks' features",
            "Multiply by the mask, and count rows with mask.sum(1).",
        )
        if self.target == "per_task":
            self._compare(
                expected,
                self._answers(replace(tasks, targets=pad(tasks.targets, (0, 2)))),
                "leaks from padded classes, whose number other tasks set",
                "Let a class without rows have no effect on the others.",
            )

    def _check_gradients(self, tasks: _MadeUpTasks) -> None:
        tasks = tasks.map(torch.clone)
        leaves = [tasks.features, tasks.queries, *tasks.parameters.values()]
        for leaf in leaves:
            leaf.requires_grad_()
        total = self._answers(tasks).square().sum()
        if not total.requires_grad:
            raise self._fault("has no gradient", "Use torch operations, and do not detach.")
        slopes = torch.autograd.grad(total, leaves, materialize_grads=True)
        if not all(slope.isfinite().all() for slope in slopes):
            raise self._fault("has gradients that are not finite", "Guard its roots and norms.")

    def _compare(self, expected: Tensor, actual: Tensor, fault: str, remedy: str) -> None:
        if (expected - actual).abs().max() > 1e-3 * (1 + expected.abs().max()):
            raise self._fault(fault, remedy)

    def _fault(self, fault: str, remedy: str) -> ValueError:
        return ValueError(f"The learner {type(self.learner).__name__} {fault}. {remedy}")
