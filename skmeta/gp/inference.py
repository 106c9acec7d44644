"""The mode of a task's posterior, as coefficients on the covariance with some support rows.

Both ways take Newton steps without gradients, and then one more whose residual is differentiated.
At the mode, that is the exact derivative of the mode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .observations import Observations, shortened

_MOST_STEPS = 15
_MOST_INNER_STEPS = 40


@dataclass(frozen=True, eq=False)
class Mode:
    coefficients: Tensor  # (members, tasks, anchors, latents)
    # For numbers, (members, tasks, anchors, anchors): kᵀ (this) k is the variance explained.
    explained: Tensor | None


def exact_mode(covariance: Tensor, seen: Observations, n_steps: int) -> Mode:
    """With every row as an anchor. Cubic in rows times latents."""
    if seen.noise_variance is not None:
        pairs = seen.mask * seen.mask.mT
        system = covariance * pairs + seen.noise_variance * _identity(covariance)
        inverse = torch.linalg.inv_ex(system).inverse * pairs
        return Mode(inverse @ (seen.targets - seen.mean), inverse)

    def residual_and_system(slopes: Tensor) -> tuple[Tensor, Tensor]:
        found, fitted = seen.slopes(covariance @ seen.correlated(slopes))
        with torch.no_grad():
            system = _newton_system(covariance, fitted, seen)
        return found - slopes, system

    def solve(residual: Tensor, system: Tensor) -> Tensor:
        flat = residual.flatten(2).unsqueeze(3)
        return torch.linalg.solve_ex(system, flat).result.view(residual.shape)

    slopes = covariance.new_zeros(*covariance.shape[:3], seen.targets.shape[3])
    with torch.no_grad():
        for _ in range(n_steps - 1):
            step = solve(*residual_and_system(slopes))
            slopes = slopes + shortened(step, covariance @ seen.correlated(step) * seen.mask)
    return Mode(seen.correlated(slopes + solve(*residual_and_system(slopes))), None)


def _newton_system(covariance: Tensor, fitted: Tensor, seen: Observations) -> Tensor:
    """I + D (K ⊗ L Lᵀ), where D is the log-loss's Hessian."""
    if fitted.shape[3] == 1:
        system = fitted * (1 - fitted) * covariance
    else:
        hessians = torch.diag_embed(fitted) - fitted.unsqueeze(4) * fitted.unsqueeze(3)
        hessians = seen.correlated(hessians.flatten(2, 3)).view(hessians.shape)
        blocks = hessians.unsqueeze(4) * covariance[:, :, :, None, :, None]
        system = blocks.flatten(4).flatten(2, 3)
    system.diagonal(dim1=2, dim2=3).add_(1)
    return system


def low_rank_mode(among: Tensor, across: Tensor, seen: Observations) -> Mode:
    """Within the span of a few anchors (Williams and Seeger 2001). Linear in the rows.

    ``among`` is the covariance among the anchors, and ``across`` that of the rows with them. Both
    are zero for padded anchors.
    """
    identity = _identity(among)
    jitter = 1e-6 * among.detach().diagonal(dim1=2, dim2=3).amax(2)[..., None, None] + 1e-12
    root = torch.linalg.cholesky_ex(among + jitter * identity).L
    whitening = torch.linalg.solve_triangular(root, identity, upper=False)
    problem = _WhitenedProblem(across @ whitening.mT * seen.mask, seen)
    weights = among.new_zeros(*among.shape[:3], seen.targets.shape[3])
    is_numeric = seen.noise_variance is not None
    with torch.no_grad():
        for _ in range(1 if is_numeric else _MOST_STEPS):
            step = problem.newton_step(weights)
            move = problem.offsets(step)
            weights = weights + (step if is_numeric else shortened(step, move))
            if move.abs().max() < 1e-2:  # The last step squares what is left.
                break
    weights = weights + problem.newton_step(weights)
    coefficients = whitening.mT @ problem.by_class(weights)
    if seen.noise_variance is None:
        return Mode(coefficients, None)
    precision = identity + problem.features.mT @ problem.features / seen.noise_variance
    left = torch.linalg.inv_ex(precision).inverse
    return Mode(coefficients, whitening.mT @ (identity - left) @ whitening)


@dataclass(frozen=True, eq=False)
class _WhitenedProblem:
    """A regression on features, whose weights have a standard normal prior."""

    features: Tensor  # (members, tasks, rows, anchors)
    seen: Observations

    def by_class(self, weights: Tensor) -> Tensor:
        factor = self.seen.class_factor
        return weights if factor is None else weights @ factor.mT

    def offsets(self, weights: Tensor) -> Tensor:
        return self.features @ self.by_class(weights)

    def pulled_back(self, slopes: Tensor) -> Tensor:
        factor = self.seen.class_factor
        return self.features.mT @ (slopes if factor is None else slopes @ factor)

    def newton_step(self, weights: Tensor) -> Tensor:
        slopes, fitted = self.seen.slopes(self.offsets(weights))
        with torch.no_grad():
            solve = self._solver(fitted.detach())
        return _SymmetricSolve.apply(self.pulled_back(slopes) - weights, solve)

    def _solver(self, fitted: Tensor) -> Callable[[Tensor], Tensor]:
        if fitted.shape[3] == 1:
            curvature = self.seen.bend(fitted, torch.ones_like(fitted))
        else:
            n_classes = (fitted > 0).sum(3, keepdim=True).clamp_min(1)
            curvature = (fitted * (1 - fitted)).sum(3, keepdim=True) / n_classes
        gram = self.features.mT @ (curvature * self.features)
        # With one latent value this is the Hessian's inverse. With more it is a first guess at it.
        guess = torch.linalg.inv_ex(gram + _identity(gram)).inverse
        if fitted.shape[3] == 1:
            return guess.matmul

        def hessian(values: Tensor) -> Tensor:
            return values + self.pulled_back(self.seen.bend(fitted, self.offsets(values)))

        return lambda right: _conjugate_gradients(hessian, guess, right)


def _conjugate_gradients(
    matrix: Callable[[Tensor], Tensor], guess: Tensor, right: Tensor
) -> Tensor:
    def inner(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum((2, 3), keepdim=True)

    solution = torch.zeros_like(right)
    residual = right
    direction = guess @ right
    size = inner(residual, direction)
    enough = 1e-8 * size
    for _ in range(_MOST_INNER_STEPS):
        if (size <= enough).all():
            break
        image = matrix(direction)
        length = size / (inner(direction, image) + 1e-300)
        solution = solution + length * direction
        residual = residual - length * image
        guessed = guess @ residual
        earlier = size
        size = inner(residual, guessed)
        direction = guessed + size / (earlier + 1e-300) * direction
    return solution


class _SymmetricSolve(torch.autograd.Function):
    """Solves with a constant symmetric matrix, whose derivative is the same solve."""

    @staticmethod
    def forward(ctx: Any, right: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.solve = solve
        return solve(right)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        return ctx.solve(slope), None


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
