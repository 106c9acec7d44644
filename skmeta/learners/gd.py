"""Full-batch gradient descent on the support's loss (Finn, Abbeel and Levine 2017)."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..networks.batch import Support
from ..networks.body import Weights
from ..networks.likelihoods import Gaussian
from ..networks.modules import separates_classes
from ..networks.network import HEAD, Network
from .base import Adapted, Context, Learner, along_tasks, mean_square_norm, new_settings, setting
from .closed_form import SHARPNESS, starting_head

# The names of the meta-learned step sizes.
_STEP = "learner.step"
_BIAS_STEP = "learner.bias_step"
_BODY_STEP = "learner.body_step"
# Caps a step of the body: step size * |gradient|^2 is at most this share of the loss. At 1,
# descent is stable but its meta-gradient is too rough.
_BODY_SHARE = 0.1
# Caps the learned step if the starting head has already fitted the support. The gradient is then
# near 0, so nothing else would keep the step from growing.
_MOST_AFTER_SEPARATING = 4.0
# Caps a step on numbers, as a multiple of the step to the lowest loss. Past 2, descent diverges.
_MOST_OVERSHOOT = 1.5

_StepSizes = dict[str, Tensor | float]  # For each weight that adapts.


@dataclass(frozen=True)
class GradientLearner(Learner):
    """Adapts the head, or the whole network, by a few steps of gradient descent."""

    steps: int
    step_size: float | None  # None: meta-learned, and relative to the size of the features.
    first_order: bool = False
    from_prototypes: bool = False
    typical_support: float | None = None  # None: steps take no notice of a support's size.
    limits_steps: bool = False  # A learned step is shortened on a support where it would diverge.

    takes_sparse_features = True
    needs_float64 = False

    @property
    def inner_steps(self) -> int:
        return self.steps

    @property
    def inner_lr(self) -> float | None:
        return self.step_size

    @property
    def derivative_order(self) -> int:
        return 1 if self.first_order else 2

    @property
    def can_blur(self) -> bool:
        return not self.bounds_weights  # The stability bound is about the very steps.

    def prepared(self, context: Context) -> "GradientLearner":
        is_learned = self.step_size is None and context.network.n_outputs is not None
        typical_support = context.typical_support if is_learned else None
        # The slope of a loss on classes is bounded, so its steps cannot grow.
        has_numbers = isinstance(context.network.likelihood, Gaussian)
        return replace(
            self,
            from_prototypes=context.from_prototypes,
            typical_support=typical_support,
            limits_steps=context.limits_steps and has_numbers,
        )

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        names = [SHARPNESS] if self.from_prototypes else []
        if self.step_size is None:
            names += [_STEP, _BIAS_STEP]
            if network.body_adapts:
                names.append(_BODY_STEP)
        return new_settings(*names)

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        weights = self.project(weights)
        may_separate = self.steps > 0 and self.step_size is None
        weights = weights | {HEAD: starting_head(network, weights, support, may_separate)}
        if self.typical_support:
            # Against what the shared head knows, one row should count for less than many.
            trust = 2 * support.sizes / (support.sizes + self.typical_support)
            support = replace(support, row_weights=support.row_weights * trust.view(-1, 1, 1))
        if network.body_adapts:
            return Adapted(self._descend_network(network, weights, support, train))
        return Adapted(self._descend_head(network, weights, support))

    def project(self, weights: Weights) -> Weights:
        """Constrain the weights, at the start and after each step. Plain descent does not."""
        return weights

    def step_length(self, weights: Weights, head_inputs: Tensor, support: Support) -> Tensor:
        if self.step_size is not None:
            return head_inputs.new_full((1, 1, 1), self.step_size * self.steps)
        return self.steps * 2 * setting(weights, _STEP) / mean_square_norm(head_inputs, support)

    def _head_step_sizes(
        self, network: Network, weights: Weights, inputs: Tensor, support: Support
    ) -> Tensor | float:
        """Return the step size for each column of the head."""
        if self.step_size is not None:
            return self.step_size
        safe_step = 1 / network.likelihood.curvature
        factor = setting(weights, _STEP)
        if network.by_cosine and separates_classes(network.body.module):
            factor = factor.clamp_max(_MOST_AFTER_SEPARATING)
        step = safe_step * factor / mean_square_norm(inputs, support)
        bias_step = (safe_step / 4 * setting(weights, _BIAS_STEP)).expand_as(step)
        sizes = torch.cat([step.expand(-1, -1, inputs.shape[2] - 1), bias_step], dim=2)
        if not self.limits_steps:
            return sizes
        overshoot = self._overshoot(weights[HEAD], inputs, support, sizes)
        return sizes / (overshoot / _MOST_OVERSHOOT).clamp_min(1)

    def _overshoot(self, head: Tensor, inputs: Tensor, support: Support, sizes: Tensor) -> Tensor:
        """Return how many times their own size (tasks, 1, 1) a step moves residuals, at worst.

        Rows that are much alike pull together, so a step that suits most supports is too long for
        them. Power iteration finds that in time linear in the rows.
        """
        row_weights = support.row_weights.mT
        moved = support.targets.mT - head @ inputs.mT
        for _ in range(self.steps):
            unit = moved / _weighted_norm(moved, row_weights)
            moved = (unit * row_weights) @ inputs * sizes @ inputs.mT
        return _weighted_norm(moved, row_weights)

    def _descend_head(self, network: Network, weights: Weights, support: Support) -> Weights:
        """Adapt the head alone. Its gradient has a closed form, much cheaper than autograd."""
        inputs = network.head_inputs(support.inputs)
        step_sizes = self._head_step_sizes(network, weights, inputs, support)
        if not (self.first_order and torch.is_grad_enabled()):
            return self._take_head_steps(network, weights, support, inputs, step_sizes)
        start = weights[HEAD]
        with torch.no_grad():
            end = self._take_head_steps(network, weights, support, inputs, step_sizes)[
                HEAD
            ].detach()
        return weights | {HEAD: _first_order(start, end, step_sizes, end - start.detach())}

    def _take_head_steps(
        self,
        network: Network,
        weights: Weights,
        support: Support,
        inputs: Tensor,
        step_sizes: Tensor | float,
    ) -> Weights:
        # A step adds to the head each row's residuals times that row's entry in `moves`.
        is_dense = isinstance(inputs, Tensor)
        if is_dense:
            moves = inputs * (support.row_weights * step_sizes)
        else:  # The product of the two factors would be dense.
            moves = inputs * support.row_weights * torch.as_tensor(step_sizes).reshape(1, 1, -1)
        # Classes come before rows: a softmax over a short last axis is several times slower.
        targets = support.targets.mT.contiguous()
        columns = inputs.mT
        mask = network.like if support.class_mask is None else support.class_mask.mT

        has_few_rows = is_dense and inputs.shape[1] <= inputs.shape[2]
        if self.bounds_weights or not self.steps or not has_few_rows:
            for _ in range(self.steps):
                logits = torch.baddbmm(mask, weights[HEAD], columns)
                residuals = network.likelihood.residuals(logits, targets, dim=1)
                head = torch.baddbmm(weights[HEAD], residuals, moves)
                weights = self.project(weights | {HEAD: head})
            return weights

        # With few rows it is cheaper to follow their logits, and to build the head only once.
        logits = torch.baddbmm(mask, weights[HEAD], columns)
        kernel = moves @ columns
        residuals = network.likelihood.residuals(logits, targets, dim=1)
        total = residuals
        for _ in range(self.steps - 1):
            logits = torch.baddbmm(logits, residuals, kernel)
            residuals = network.likelihood.residuals(logits, targets, dim=1)
            total = total + residuals
        return weights | {HEAD: torch.baddbmm(weights[HEAD], total, moves)}

    def _descend_network(
        self, network: Network, weights: Weights, support: Support, train: bool
    ) -> Weights:
        """Adapt the head and the chosen weights of the body, with gradients from autograd."""
        n_tasks = len(support.targets)
        step_sizes = self._network_step_sizes(network, weights, support)
        weights = dict(weights)
        for name in network.adapted:
            weights[name] = weights[name].expand(n_tasks, *weights[name].shape[1:])
        if self.first_order and torch.is_grad_enabled():
            return self._descend_network_first_order(network, weights, support, step_sizes)
        for _ in range(self.steps):
            weights, _ = self._step_network(network, weights, support, step_sizes, train)
        return weights

    def _descend_network_first_order(
        self, network: Network, start: Weights, support: Support, step_sizes: _StepSizes
    ) -> Weights:
        end = start
        # How far each weight has moved in proportion to its learned step size.
        moves: dict[str, Any] = dict.fromkeys(network.adapted, 0.0)
        with torch.no_grad():
            for _ in range(self.steps):
                before = end
                end, taken = self._step_network(network, end, support, step_sizes, keep_graph=False)
                if self.step_size is not None:
                    continue
                for name in network.adapted:
                    # A step that was shortened counts as independent of the learned size.
                    is_full_step = taken[name] == step_sizes[name]
                    moves[name] = moves[name] + (end[name] - before[name]) * is_full_step
        return start | {
            name: _first_order(start[name], end[name], step_sizes[name], moves[name])
            for name in network.adapted
        }

    def _step_network(
        self,
        network: Network,
        weights: Weights,
        support: Support,
        step_sizes: _StepSizes,
        keep_graph: bool,
    ) -> tuple[Weights, _StepSizes]:
        """Return the weights after one step, and the step sizes that it really took."""
        names = network.adapted
        variables = {name: _as_variable(weights[name], keep_graph) for name in names}
        with torch.enable_grad():
            outputs = network.outputs(weights | variables, support.inputs)
            losses = support.loss(network.likelihood, outputs)
            gradients = torch.autograd.grad(
                losses.sum(), [*variables.values()], create_graph=keep_graph, materialize_grads=True
            )
        slopes = dict(zip(names, gradients, strict=True))
        if self.step_size is None:
            losses = losses if keep_graph else losses.detach()
            step_sizes = _without_overshoot(step_sizes, slopes, losses)
        moved = {name: _step(weights[name], step_sizes[name], slopes[name]) for name in names}
        return self.project(weights | moved), step_sizes

    def _network_step_sizes(
        self, network: Network, weights: Weights, support: Support
    ) -> _StepSizes:
        if self.step_size is not None:
            return dict.fromkeys(network.adapted, self.step_size)
        inputs = network.head_inputs(network.features(weights, support.inputs))
        body_step = 0.02 * setting(weights, _BODY_STEP)
        step_sizes: _StepSizes = {
            name: along_tasks(body_step, weights[name]) for name in network.adapted
        }
        step_sizes[HEAD] = self._head_step_sizes(network, weights, inputs, support)
        return step_sizes


def _weighted_norm(values: Tensor, row_weights: Tensor) -> Tensor:
    return ((values.square() * row_weights).sum(2, keepdim=True) + 1e-20).sqrt()


def _as_variable(weight: Tensor, keep_graph: bool) -> Tensor:
    """Return the weight as a tensor of its own, to differentiate with respect to."""
    if keep_graph and weight.requires_grad:
        # A view hides how the starting head depends on the body, which a step must not see.
        return weight.view_as(weight)
    return weight.detach().requires_grad_()


def _without_overshoot(step_sizes: dict[str, Any], slopes: Weights, losses: Tensor) -> _StepSizes:
    """Shorten the body's step so that its slope promises at most a share of the loss (Polyak 1969).

    A head at the class means is steep where features are close, and a fixed step would diverge.
    """
    body = [name for name in slopes if name != HEAD]
    promised: Any = sum(
        step_sizes[name].flatten() * slopes[name].reshape(len(losses), -1).square().sum(1)
        for name in body
    )
    allowed = _BODY_SHARE * losses + 1e-6
    share = allowed / torch.maximum(promised, allowed)
    return step_sizes | {name: step_sizes[name] * along_tasks(share, slopes[name]) for name in body}


def _first_order(start: Tensor, end: Tensor, size: Tensor | float, move: Tensor) -> Tensor:
    """Return ``end``, with the derivatives that first order keeps of a descent from ``start``.

    The result shifts along with ``start``, and its part ``move`` is in proportion to the step
    size. So no step needs a graph of its own.
    """
    result = end.detach() + (start - start.detach())
    if isinstance(size, Tensor):
        # This adds 0, but gives the result the derivative move / size with respect to the size.
        result = result + move * (size / size.detach() - 1)
    return result


def _step(value: Tensor, size: Tensor | float, slope: Tensor) -> Tensor:
    if isinstance(size, Tensor):
        return torch.addcmul(value, size, slope, value=-1)
    return torch.add(value, slope, alpha=-size)
