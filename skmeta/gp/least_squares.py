"""The posterior for numbers, by reweighted least squares. A Gaussian likelihood needs one pass.

Only the last pass is differentiated. At the mode, that is the exact derivative of the mode.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..likelihoods import NumericLikelihood
from .observations import Mode, Observations, identity_like

_LONGEST_MOVE = 2.0  # Of a latent value in one pass. A full step may overshoot.


def exact_mode(covariance: Tensor, seen: Observations, train: bool) -> Mode:
    """With every row as an anchor."""

    def solve(offsets: Tensor, roots: Tensor) -> Mode:
        pairs = roots * roots.mT
        system = covariance * pairs + identity_like(covariance)
        inverse = torch.linalg.inv_ex(system).inverse * pairs
        return Mode(inverse @ offsets, inverse)

    return _reweighted(solve, covariance, seen)


def whitened_mode(features: Tensor, seen: Observations) -> Mode:
    """Of a regression on features, whose weights have a standard normal prior."""

    def solve(offsets: Tensor, roots: Tensor) -> Mode:
        scaled = features * roots
        gram = scaled.mT @ scaled
        left = torch.linalg.inv_ex(gram + identity_like(gram)).inverse
        return Mode(left @ (scaled.mT @ (offsets * roots)), identity_like(gram) - left)

    return _reweighted(solve, features, seen)


def _reweighted(
    solve: Callable[[Tensor, Tensor], Mode], design: Tensor, seen: Observations
) -> Mode:
    """``solve`` takes targets less the prior's mean, and the square roots of their precisions."""
    likelihood = seen.likelihood
    assert isinstance(likelihood, NumericLikelihood)

    def solve_near(latents: Tensor) -> Mode:
        targets, precisions = likelihood.as_regression(latents, seen.targets, seen.noise)
        return solve(targets - seen.mean, seen.weights.sqrt() * precisions.sqrt())

    with torch.no_grad():
        latents = seen.mean + likelihood.shortfalls(seen.mean, seen.targets)
        for _ in range(likelihood.n_reweightings):
            move = seen.mean + design @ solve_near(latents).coefficients - latents
            latents = latents + move.clamp(-_LONGEST_MOVE, _LONGEST_MOVE)
    return solve_near(latents)
