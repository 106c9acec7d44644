"""Projected gradient descent, whose uniform stability can be proved."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from scipy.optimize import brentq
from torch import nn

from .. import bounds
from ..networks.body import PREFIX, Weights
from ..networks.network import HEAD, Network
from ..networks.stacks import is_customized
from .base import Context, along_tasks
from .gd import GradientLearner

# The head's input has norm 1, so the unscaled loss has curvature 1/2 at most.
MAX_HEAD_STEP = 4.0
_CURVATURES = {nn.ELU: 1.0, nn.Tanh: 0.77}


@dataclass(frozen=True)
class ProjectedLearner(GradientLearner):
    """Gradient descent that keeps each layer, weights and bias together, in a Frobenius ball."""

    layers: tuple[tuple[str, ...], ...] = ()  # The names of each layer's weights.
    radius: float = 1.0  # Every layer's ball has this radius.
    n_classes: int = 2
    logit_norm: float = 1.0  # No row's logits can have a larger norm.
    curvature: float = 0.0  # The largest second derivative of the activations.
    bounds_weights: ClassVar[bool] = True

    def prepared(self, context: Context) -> "ProjectedLearner":
        """Return this learner with balls that keep the logits within ``logit_norm``."""
        n_classes = max(2, context.network.n_outputs or 2)
        if not context.network.body_adapts:
            if (self.step_size or 0) > MAX_HEAD_STEP:
                raise ValueError(
                    f"bound='stability' needs inner_lr <= {MAX_HEAD_STEP:g}, beyond which a step "
                    f"can push two runs apart; got inner_lr={self.step_size}."
                )
            return replace(self, layers=((HEAD,),), radius=self.logit_norm, n_classes=n_classes)
        layers, curvature = _smooth_layers(context.network)

        def excess(radius: float) -> float:
            radii = [radius] * len(layers)
            return bounds.mlp_constants(n_classes, 1.0, radii, curvature)[0] - self.logit_norm

        radius = brentq(excess, 1e-9, self.logit_norm) * (1 - 1e-9)
        return replace(self, layers=layers, radius=radius, n_classes=n_classes, curvature=curvature)

    def smoothness(self) -> float:
        """Return the smoothness constant of the unscaled loss of a network with hidden layers."""
        radii = [self.radius] * len(self.layers)
        low, high = bounds.cross_entropy_range(self.n_classes, self.logit_norm)
        return bounds.mlp_constants(self.n_classes, 1.0, radii, self.curvature)[2] * (high - low)

    def project(self, weights: Weights) -> Weights:
        """Shrink each task's layers back into their balls."""
        projected = dict(weights)
        for names in self.layers:
            by_name = [weights[name].flatten(1).square().sum(1) for name in names]
            squares = torch.stack(by_name).sum(0)
            shrink = self.radius * squares.clamp_min(self.radius**2).rsqrt()
            for name in names:
                projected[name] = weights[name] * along_tasks(shrink, weights[name])
        return projected

    def scaled_loss(self, cross_entropy: torch.Tensor) -> torch.Tensor:
        """Map the cross-entropy from the range that the balls allow onto [0, 1]."""
        low, high = bounds.cross_entropy_range(self.n_classes, self.logit_norm)
        return (cross_entropy - low) / (high - low)

    def beta(self, m: int) -> float:
        """Return the most that replacing one of ``m`` support rows can change the scaled loss."""
        low, high = bounds.cross_entropy_range(self.n_classes, self.logit_norm)
        assert self.step_size is not None
        step = self.step_size * (high - low)  # The same step, taken on the scaled loss.
        if len(self.layers) == 1:
            lipschitz, smoothness = bounds.linear_constants(self.n_classes, 1.0, self.radius)
            return bounds.convex_stability(lipschitz, smoothness, step, self.steps, m)
        radii = [self.radius] * len(self.layers)
        _, lipschitz, smoothness = bounds.mlp_constants(self.n_classes, 1.0, radii, self.curvature)
        return bounds.smooth_stability(lipschitz, smoothness, step, self.steps, m)


def _smooth_layers(network: Network) -> tuple[tuple[tuple[str, ...], ...], float]:
    """Return the parameter names of each layer, and the curvature of the activations.

    A module for which the stability bound has no constants is refused.
    """
    module = network.body.module
    if network.adapted != [*network.body.names, HEAD]:
        raise ValueError("bound='stability' needs adapt_params='head' or 'all', not name patterns.")
    remedy = (
        "Use an nn.Sequential of distinct, trainable Linear layers, each followed by at most one "
        "ELU or Tanh, or pass adapt_params='head'."
    )
    if type(module) is not nn.Sequential or any(is_customized(layer) for layer in module.modules()):
        raise ValueError(f"bound='stability' cannot adapt a {type(module).__name__}. {remedy}")
    layers: list[tuple[str, ...]] = []
    curvature = 0.0
    follows_linear = False
    for name, layer in module._modules.items():
        assert layer is not None
        names = tuple(f"{PREFIX}{name}.{key}" for key, _ in layer.named_parameters())
        if type(layer) is nn.Linear and set(names) <= set(network.body.names):
            layers.append(names)
        elif type(layer) in _CURVATURES and follows_linear and getattr(layer, "alpha", 1) == 1:
            curvature = max(curvature, _CURVATURES[type(layer)])
        elif type(layer) not in (nn.Flatten, nn.Identity):
            raise ValueError(f"bound='stability' has no constants for {layer!r} here. {remedy}")
        follows_linear = type(layer) is nn.Linear
    return (*layers, (HEAD,)), curvature
