"""Full-batch gradient descent on the support's loss (Finn, Abbeel and Levine 2017)."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..networks.batch import Support
from ..networks.body import Weights
from ..networks.modules import separates_classes
from ..networks.network import HEAD, Network
from .base import Adapted, Context, Learner, mean_square_norm, new_settings, setting
from .prototype import SHARPNESS, starting_head

_STEP, _BIAS_STEP, _BODY_STEP = "learner.step", "learner.bias_step", "learner.body_step"
_BODY_SHARE = 0.1  # With the whole loss, descent is stable but its meta-gradient is too rough.
# A support that is fitted already has no slope, so training would let the step grow without end.
_MOST_AFTER_SEPARATING = 4.0


@dataclass(frozen=True)
class GradientLearner(Learner):
    steps: int
    step_size: float | None  # None: meta-learned, and relative to the size of the features.
    first_order: bool = False
    from_prototypes: bool = False
    typical_support: float | None = None  # None: steps take no notice of a support's size.

    takes_sparse_features = True
    needs_float64 = False

    @property
    def derivative_order(self) -> int:
        return 1 if self.first_order else 2

    def prepared(self, context: Context) -> "GradientLearner":
        is_learned = self.step_size is None and context.network.n_outputs is not None
        typical_support = context.typical_support if is_learned else None
        return replace(
            self, from_prototypes=context.from_prototypes, typical_support=typical_support
        )

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        names = [SHARPNESS] if self.from_prototypes else []
        if self.step_size is None:
            names += [_STEP, _BIAS_STEP] + [_BODY_STEP] * network.body_adapts
        return new_settings(*names)

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        weights = self.project(weights)
        may_separate = self.steps > 0 and self.step_size is None
        weights = weights | {HEAD: starting_head(network, weights, support, may_separate)}
        if self.typical_support:
            # Against what the shared head knows, one row should count for less than many.
            trust = 2 * support.sizes / (support.sizes + self.typical_support)
            support = replace(support, row_weights=support.row_weights * trust.view(-1, 1, 1))
        descend = self._descend_network if network.body_adapts else self._descend_head
        return Adapted(descend(network, weights, support, train))

    def project(self, weights: Weights) -> Weights:
        """Applied at the start and after each step."""
        return weights

    def step_length(self, weights: Weights, head_inputs: Tensor, support: Support) -> Tensor:
        if self.step_size is not None:
            return head_inputs.new_full((1, 1, 1), self.step_size * self.steps)
        return self.steps * 2 * setting(weights, _STEP) / mean_square_norm(head_inputs, support)

    def _head_steps(
        self, network: Network, weights: Weights, inputs: Tensor, support: Support
    ) -> Tensor | float:
        """The step size for each column of the head."""
        if self.step_size is not None:
            return self.step_size
        safe_step = 1 / network.likelihood.curvature
        factor = setting(weights, _STEP)
        if network.by_cosine and separates_classes(network.body.module):
            factor = factor.clamp_max(_MOST_AFTER_SEPARATING)
        step = safe_step * factor / mean_square_norm(inputs, support)
        bias_step = (safe_step / 4 * setting(weights, _BIAS_STEP)).expand_as(step)
        return torch.cat([step.expand(-1, -1, inputs.shape[2] - 1), bias_step], dim=2)

    def _descend_head(
        self, network: Network, weights: Weights, support: Support, train: bool
    ) -> Weights:
        """The head's gradient has a closed form, which is much cheaper than asking autograd."""
        inputs = network.head_inputs(support.inputs)
        steps = self._head_steps(network, weights, inputs, support)
        if self.first_order and torch.is_grad_enabled():
            start = weights[HEAD]
            with torch.no_grad():
                end = self._descend_head(network, weights, support, train)[HEAD].detach()
            return weights | {HEAD: _first_order(start, end, steps, end - start.detach())}
        is_dense = isinstance(inputs, Tensor)
        if is_dense:
            moves = inputs * (support.row_weights * steps)
        else:  # The product of the two factors would be dense.
            moves = inputs * support.row_weights * torch.as_tensor(steps).reshape(1, 1, -1)
        # Classes come before rows: a softmax over a short last axis is several times slower.
        targets = support.targets.mT.contiguous()
        columns = inputs.mT
        mask = network.like if support.class_mask is None else support.class_mask.mT

        def errors_of(logits: Tensor) -> Tensor:
            return network.likelihood.residuals(logits, targets, dim=1)

        has_few_rows = is_dense and inputs.shape[1] <= inputs.shape[2]
        if self.bounds_weights or not self.steps or not has_few_rows:
            for _ in range(self.steps):
                errors = errors_of(torch.baddbmm(mask, weights[HEAD], columns))
                weights = self.project(
                    weights | {HEAD: torch.baddbmm(weights[HEAD], errors, moves)}
                )
            return weights
        # With few rows it is cheaper to follow their logits, and to build the head only once.
        logits = torch.baddbmm(mask, weights[HEAD], columns)
        kernel = moves @ columns
        total = errors = errors_of(logits)
        for _ in range(self.steps - 1):
            logits = torch.baddbmm(logits, errors, kernel)
            errors = errors_of(logits)
            total = total + errors
        return weights | {HEAD: torch.baddbmm(weights[HEAD], total, moves)}

    def _descend_network(
        self, network: Network, weights: Weights, support: Support, train: bool
    ) -> Weights:
        names = network.adapted
        n_tasks = len(support.targets)
        steps = self._network_steps(network, weights, support)
        weights = weights | {n: weights[n].expand(n_tasks, *weights[n].shape[1:]) for n in names}
        if not (self.first_order and torch.is_grad_enabled()):
            for _ in range(self.steps):
                weights, _ = self._step_network(network, weights, support, steps, train)
            return weights
        end = weights
        moves: dict[str, Any] = dict.fromkeys(names, 0.0)
        with torch.no_grad():
            for _ in range(self.steps):
                before = end
                end, sizes = self._step_network(network, end, support, steps, keep_graph=False)
                if self.step_size is None:  # A step that was shortened no longer follows its size.
                    for n in names:
                        moves[n] = moves[n] + (end[n] - before[n]) * (sizes[n] == steps[n])
        return weights | {n: _first_order(weights[n], end[n], steps[n], moves[n]) for n in names}

    def _step_network(
        self,
        network: Network,
        weights: Weights,
        support: Support,
        steps: dict[str, Tensor | float],
        keep_graph: bool,
    ) -> tuple[Weights, dict[str, Tensor | float]]:
        """The weights after one step, and the sizes that it took."""
        names = network.adapted
        # A view hides how the starting head depends on the body: this step must not see that.
        points = {
            n: w.view_as(w) if keep_graph and w.requires_grad else w.detach().requires_grad_()
            for n, w in ((n, weights[n]) for n in names)
        }
        with torch.enable_grad():
            outputs = network.outputs(weights | points, support.inputs)
            losses = support.loss(network.likelihood, outputs)
            found = torch.autograd.grad(
                losses.sum(), [*points.values()], create_graph=keep_graph, materialize_grads=True
            )
        slopes = dict(zip(names, found, strict=True))
        sizes = steps
        if self.step_size is None:
            sizes = _without_overshoot(steps, slopes, losses if keep_graph else losses.detach())
        moved = {n: _step(weights[n], sizes[n], slopes[n]) for n in names}
        return self.project(weights | moved), sizes

    def _network_steps(
        self, network: Network, weights: Weights, support: Support
    ) -> dict[str, Tensor | float]:
        if self.step_size is not None:
            return dict.fromkeys(network.adapted, self.step_size)
        inputs = network.head_inputs(network.features(weights, support.inputs))
        step = 0.02 * setting(weights, _BODY_STEP)
        body = {name: step.view(-1, *[1] * (weights[name].ndim - 1)) for name in network.adapted}
        return {**body, HEAD: self._head_steps(network, weights, inputs, support)}


def _without_overshoot(steps: dict[str, Any], slopes: Weights, losses: Tensor) -> dict[str, Any]:
    """Shorten the body's step so that its slope promises at most a share of the loss (Polyak 1969).

    A head at the class means is steep where features are close, and a fixed step would diverge.
    """
    body = [name for name in slopes if name != HEAD]
    promised: Any = sum(
        steps[n].flatten() * slopes[n].reshape(len(losses), -1).square().sum(1) for n in body
    )
    allowed = _BODY_SHARE * losses + 1e-6
    share = allowed / torch.maximum(promised, allowed)
    return steps | {n: steps[n] * share.view(-1, *[1] * (slopes[n].ndim - 1)) for n in body}


def _first_order(start: Tensor, end: Tensor, size: Tensor | float, move: Tensor) -> Tensor:
    """``end``, which follows ``start``, and whose part ``move`` is in proportion to ``size``.

    That is all that first order keeps of a descent, so no step needs a graph of its own.
    """
    result = end.detach() + (start - start.detach())
    if isinstance(size, Tensor):
        result = result + move * (size / size.detach() - 1)
    return result


def _step(value: Tensor, size: Tensor | float, slope: Tensor) -> Tensor:
    if isinstance(size, Tensor):
        return torch.addcmul(value, size, slope, value=-1)
    return torch.add(value, slope, alpha=-size)
