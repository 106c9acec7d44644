"""Linear heads in closed form: the nearest class mean, and ridge regression."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..networks.batch import Support
from ..networks.body import Weights
from ..networks.likelihoods import Categorical
from ..networks.modules import separates_classes, usual_variance
from ..networks.network import HEAD, Network
from .base import Adapted, Context, Learner, identity_like, mean_square_norm, new_settings, setting

# The names of the meta-learned settings among the weights.
SHARPNESS = "learner.sharpness"
_PENALTY = "learner.penalty"
_GAIN = "learner.gain"

_COSINE_SHARPNESS = 20
# The descent that separates classes starts from a soft head, which leaves every row a say.
_SOFT_SHARPNESS = 10
_SEPARATING_STEPS = 10
_LONGEST_STEP = 20
_EVENING = 0.2  # A class's direction is divided by this power of the usual variance along it.


class PrototypeLearner(Learner):
    """Predicts the class whose mean in the support is nearest, with a learned sharpness."""

    takes_sparse_features = True
    can_blur = True
    needs_float64 = False

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        return new_settings(SHARPNESS)

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        return Adapted(weights | {HEAD: starting_head(network, weights, support)})

    def step_length(self, weights: Weights, head_inputs: Tensor, support: Support) -> Tensor:
        return 2 * _sharpness(weights, head_inputs - support.mean(head_inputs), support)


@dataclass(frozen=True)
class RidgeLearner(Learner):
    """Corrects the shared head in closed form, with a meta-learned penalty and gain."""

    gain: float = 1.0  # The factor from a fitted residual to an output.

    takes_sparse_features = True
    can_blur = True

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


def starting_head(
    network: Network, weights: Weights, support: Support, may_separate: bool = False
) -> Tensor:
    """Return the shared head, plus the class means' head if the weights hold its sharpness."""
    head = network.shared_head(weights, support)
    if SHARPNESS not in weights:
        return head
    features = network.features(weights, support.inputs)
    if network.by_cosine:
        separates = may_separate and separates_classes(network.body.module)
        return head + _cosine_head(network, weights, features, support, separates)
    centre = support.mean(features)
    centred = features - centre
    # A class that the support lacks sits at the centre, where it adds nothing to its logit.
    means = support.targets.mT @ centred / support.targets.sum(1).clamp_min(1).unsqueeze(2)
    # -|x - centre - mean|^2 is 2 mean.x - (2 centre + mean).mean, plus a term that classes share.
    bias = -((2 * centre + means) * means).sum(2, keepdim=True)
    return head + _sharpness(weights, centred, support) * torch.cat([2 * means, bias], dim=2)


def _cosine_head(
    network: Network, weights: Weights, features: Tensor, support: Support, separates: bool
) -> Tensor:
    """Return a head that compares each row's direction with those of the class means.

    In many dimensions the mean of a few rows is long, and would lose on distance for that alone.
    """
    directions = nn.functional.normalize(support.targets.mT @ features, dim=2)
    length = mean_square_norm(features, support).sqrt()
    if separates:
        directions = _evened(directions, usual_variance(network.body.module, directions), support)
        directions = _separated(directions, features * (1 / length), support)
    slopes = _COSINE_SHARPNESS * setting(weights, SHARPNESS) * directions / length
    return nn.functional.pad(slopes, (0, 1))


def _evened(directions: Tensor, variances: Tensor | None, support: Support) -> Tensor:
    """Shorten the class directions along which all embeddings vary much.

    A mean that points that way is near to many rows of other classes.
    """
    if variances is None:
        return directions
    has_rows = support.targets.amax(1).unsqueeze(2)
    scales = variances**-_EVENING * has_rows
    typical = scales.sum(1, keepdim=True) / has_rows.sum(1, keepdim=True).clamp_min(1)
    return directions * scales / typical.clamp_min(1e-12)


def _separated(directions: Tensor, features: Tensor, support: Support) -> Tensor:
    """Move the class directions apart by logistic regression, in which every class weighs alike.

    Among many classes, what tells a class from its neighbours matters more than its mean does.
    """
    targets = support.targets.mT  # (tasks, classes, rows)
    row_weights = (targets / targets.sum(2, keepdim=True).clamp_min(1)).sum(1, keepdim=True)
    head = _SOFT_SHARPNESS * directions
    logits = support.masked(features @ head.mT).mT
    for _ in range(_SEPARATING_STEPS):
        probabilities = logits.softmax(1)
        slope = ((targets - probabilities) * row_weights) @ features
        change = (features @ slope.mT).mT
        # Newton's step along the slope, where that is shorter, since rows may lie close together.
        spread = change - (probabilities * change).sum(1, keepdim=True)
        curvature = (row_weights * probabilities * spread.square()).sum((1, 2), keepdim=True)
        gain = slope.square().sum((1, 2), keepdim=True) + 1e-12
        step = gain / torch.maximum(curvature, gain / _LONGEST_STEP)
        head = head + step * slope
        logits = logits + step * change
    # The share is 1 - classes / rows: with one row a class keep the means, and from two the head.
    share = 1 - row_weights.sum(2, keepdim=True) / support.sizes.view(-1, 1, 1)
    return torch.lerp(directions, head / _SOFT_SHARPNESS, (2 * share).clamp(0, 1))


def _sharpness(weights: Weights, centred: Tensor, support: Support) -> Tensor:
    """Return the factor on squared distances, with shape (tasks, 1, 1)."""
    # Distances are in units of the support's spread, so features of any scale work alike.
    spread = support.mean(centred.square().sum(2, keepdim=True))
    return 4 * setting(weights, SHARPNESS) / (spread + 1e-8)


def _solve(gram: Tensor, penalty: Tensor, right: Tensor) -> Tensor:
    # The system is positive definite, and checking that would wait for the device.
    return torch.linalg.solve_ex(
        gram + penalty * identity_like(gram), right, check_errors=False
    ).result
