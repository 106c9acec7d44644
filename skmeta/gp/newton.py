"""The posterior's mode for classes, by Newton's method.

Steps are taken without gradients, and then one more whose residual is differentiated. At the mode,
that is the exact derivative of the mode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .observations import Mode, Observations, identity_like

# For small supports. A fixed count keeps a task's result its own.
_STEPS = 5
_STEPS_IN_TRAINING = 3
_MOST_STEPS = 15
_MOST_INNER_STEPS = 40


def exact_mode(covariance: Tensor, seen: Observations, train: bool) -> Mode:
    """With every row as an anchor. Cubic in rows times latents."""

    def newton_step(slopes: Tensor) -> Tensor:
        found, fitted = _slopes(seen, covariance @ _correlated(seen, slopes))
        with torch.no_grad():
            system = _newton_system(covariance, fitted, seen)
        return _solve(system, found - slopes)

    slopes = covariance.new_zeros(*covariance.shape[:3], seen.targets.shape[3])
    with torch.no_grad():
        for _ in range((_STEPS_IN_TRAINING if train else _STEPS) - 1):
            step = newton_step(slopes)
            move = covariance @ _correlated(seen, step) * (seen.weights > 0)
            slopes = slopes + _shortened(step, move)
    return Mode(_correlated(seen, slopes + newton_step(slopes)))


def whitened_mode(features: Tensor, seen: Observations) -> Mode:
    """Of a regression on features, whose weights have a standard normal prior."""
    problem = _WhitenedProblem(features * (seen.weights > 0), seen)
    weights = features.new_zeros(*features.shape[:2], features.shape[3], seen.targets.shape[3])
    # A device would wait for the host to look. That pays only if each step has a loop of its own.
    may_stop = features.is_cpu or weights.shape[3] > 1
    with torch.no_grad():
        for _ in range(_MOST_STEPS):
            step = problem.newton_step(weights)
            move = problem.offsets(step)
            weights = weights + _shortened(step, move)
            if may_stop and move.abs().max() < 1e-2:  # The last step squares what is left.
                break
    return Mode(problem.by_class(weights + problem.newton_step(weights)))


def _slopes(seen: Observations, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The log-likelihood's slope at the mean plus ``offsets``, and the probabilities there."""
    probabilities = seen.likelihood.means(seen.mean + offsets, -1)
    return (seen.targets - probabilities) * seen.weights, probabilities


def _correlated(seen: Observations, values: Tensor) -> Tensor:
    """Times the covariance between the classes."""
    factor = seen.class_factor
    return values if factor is None else values @ (factor @ factor.mT)


def _shortened(step: Tensor, move: Tensor) -> Tensor:
    """A Newton step, cut so that it moves no logit by more than 3. A full one may overshoot."""
    longest = move.abs().amax((2, 3), keepdim=True)
    return step * torch.clamp_max(3 / longest, 1)


def _newton_system(covariance: Tensor, fitted: Tensor, seen: Observations) -> Tensor:
    """I + D (K ⊗ L Lᵀ), where D is the log-loss's Hessian.

    A row's slopes add up to 0, so the last class is left out, and solving takes half the time.
    """
    weighted = fitted * seen.weights
    if fitted.shape[3] == 1:
        system = weighted * (1 - fitted) * covariance
    else:
        hessians = torch.diag_embed(weighted) - weighted.unsqueeze(4) * fitted.unsqueeze(3)
        hessians = _correlated(seen, hessians.flatten(2, 3)).view(hessians.shape)
        hessians = hessians[..., :-1, :-1] - hessians[..., :-1, -1:]
        blocks = hessians.unsqueeze(4) * covariance[:, :, :, None, :, None]
        system = blocks.flatten(4).flatten(2, 3)
    system.diagonal(dim1=2, dim2=3).add_(1)
    return system


def _solve(system: Tensor, residual: Tensor) -> Tensor:
    free = residual[..., : max(1, residual.shape[3] - 1)]
    step = torch.linalg.solve_ex(system, free.flatten(2).unsqueeze(3)).result.view(free.shape)
    return step if residual.shape[3] == 1 else torch.cat([step, -step.sum(3, keepdim=True)], 3)


@dataclass(frozen=True, eq=False)
class _WhitenedProblem:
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
        slopes, fitted = _slopes(self.seen, self.offsets(weights))
        with torch.no_grad():
            solve = self._solver(fitted.detach())
        return _SymmetricSolve.apply(self.pulled_back(slopes) - weights, solve)

    def _solver(self, fitted: Tensor) -> Callable[[Tensor], Tensor]:
        weighted = fitted * self.seen.weights
        n_classes = (fitted > 0).sum(3, keepdim=True).clamp_min(1)
        curvature = (weighted * (1 - fitted)).sum(3, keepdim=True) / n_classes
        gram = self.features.mT @ (curvature * self.features)
        # With one latent value this is the Hessian's inverse. With more it is a first guess at it.
        guess = torch.linalg.inv_ex(gram + identity_like(gram)).inverse
        if fitted.shape[3] == 1:
            return guess.matmul

        def hessian(values: Tensor) -> Tensor:
            moves = self.offsets(values)
            centred = moves - (fitted * moves).sum(3, keepdim=True)
            return values + self.pulled_back(weighted * centred)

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
