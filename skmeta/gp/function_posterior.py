"""The posterior over a task's function, given its support.

Only the last pass is differentiated. At the mode, that is the exact derivative of the mode.

Steps are taken without gradients, and then one more whose residual is differentiated. At the mode,
that is the exact derivative of the mode.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..likelihoods import Likelihood, Noise, NumericLikelihood
from .kernels import Kernel, Views


@dataclass(frozen=True, eq=False)
class Observations:
    """Tensors have shape (members or 1, tasks or 1, rows or 1, latents or 1)."""

    likelihood: Likelihood
    targets: Tensor
    weights: Tensor  # How many times each row counts; 0 where there is no target.
    mean: Tensor  # The prior's, at these rows. Padded classes are far below the others.
    noise: Noise
    class_factor: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Observations":
        tensors: dict[str, Any] = {
            k: change(v) for k, v in vars(self).items() if isinstance(v, Tensor)
        }
        return replace(self, noise={k: change(v) for k, v in self.noise.items()}, **tensors)


@dataclass(frozen=True, eq=False)
class Mode:
    """As coefficients on the covariance k of a row with some support rows, the *anchors*."""

    coefficients: Tensor  # (members, tasks, anchors, latents)
    # For numbers, (members, tasks, anchors, anchors): kᵀ (this) k is the variance explained.
    explained: Tensor | None = None


def identity_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


MOST_ANCHORS = 128


def infer(
    kernel: Kernel,
    rows: Views,
    seen: Observations,
    is_real: np.ndarray,
    n_latents: np.ndarray,
    train: bool,
) -> tuple[Views, Mode]:
    """Each task's anchors and mode. Its own size alone decides which way finds them."""
    is_large = is_real.sum(1) * n_latents > MOST_ANCHORS
    if is_real.shape[1] <= MOST_ANCHORS and not is_large.any():
        return rows, exact_mode(kernel(rows, rows), seen, train)
    index, is_anchor = _spread_anchors(is_real)
    device = seen.mean.device
    at = torch.from_numpy(index).to(device)[None, :, :, None]
    anchors = {name: view.take_along_dim(at, 2) for name, view in rows.items()}
    in_use = torch.from_numpy(is_anchor).to(seen.mean)[None, :, None]
    across = kernel(rows, anchors) * in_use
    among = across.take_along_dim(at, 2) * in_use.mT
    parts = []
    if is_large.any():
        tasks = torch.from_numpy(np.flatnonzero(is_large)).to(device)
        part = seen.map(lambda value: _of_tasks(value, tasks).double())
        mode = low_rank_mode(among[:, tasks].double(), across[:, tasks].double(), part)
        parts.append((tasks, mode))
    if not is_large.all():
        tasks = torch.from_numpy(np.flatnonzero(~is_large)).to(device)
        size = max(1, int(is_anchor[~is_large].sum(1).max()))
        part = seen.map(lambda value: _of_tasks(value, tasks))
        own = at[:, tasks, :size]
        part = replace(
            part,
            targets=part.targets.take_along_dim(own, 2),
            weights=part.weights.take_along_dim(own, 2) * in_use.mT[:, tasks, :size],
            mean=part.mean.take_along_dim(own, 2),
        )
        parts.append((tasks, exact_mode(among[:, tasks, :size, :size], part, train)))
    return anchors, _joined(parts, among)


def exact_mode(covariance: Tensor, seen: Observations, train: bool) -> Mode:
    """With every row as an anchor."""
    if isinstance(seen.likelihood, NumericLikelihood):
        return _least_squares_exact_mode(covariance, seen, train)
    return _newton_exact_mode(covariance, seen, train)


def low_rank_mode(among: Tensor, across: Tensor, seen: Observations) -> Mode:
    """Within the span of a few anchors (Williams and Seeger 2001). Linear in the rows.

    ``among`` is the covariance among the anchors, and ``across`` that of the rows with them. Both
    are zero for padded anchors.
    """
    identity = identity_like(among)
    jitter = 1e-6 * among.detach().diagonal(dim1=2, dim2=3).amax(2)[..., None, None] + 1e-12
    root = torch.linalg.cholesky_ex(among + jitter * identity).L
    whitening = torch.linalg.solve_triangular(root, identity, upper=False)
    if isinstance(seen.likelihood, NumericLikelihood):
        mode = _least_squares_whitened_mode(across @ whitening.mT, seen)
    else:
        mode = _newton_whitened_mode(across @ whitening.mT, seen)
    explained = None if mode.explained is None else whitening.mT @ mode.explained @ whitening
    return Mode(whitening.mT @ mode.coefficients, explained)


def _spread_anchors(is_real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(tasks, anchors): all of a support's rows, or evenly spaced ones; and which are used."""
    counts = is_real.sum(1, keepdims=True)
    steps = np.arange(min(MOST_ANCHORS, is_real.shape[1]))
    ranks = steps * np.maximum(counts, len(steps)) // len(steps)
    real_first = np.argsort(~is_real, axis=1, kind="stable")
    return np.take_along_axis(real_first, ranks, axis=1), steps < counts


def _of_tasks(value: Tensor, tasks: Tensor) -> Tensor:
    return value if value.shape[1] == 1 else value[:, tasks]


def _joined(parts: list[tuple[Tensor, Mode]], among: Tensor) -> Mode:
    """The modes of some tasks each, padded to all anchors."""
    first = parts[0][1]
    coefficients = among.new_zeros(*among.shape[:3], first.coefficients.shape[3])
    explained = None if first.explained is None else torch.zeros_like(among)
    for tasks, part in parts:
        size = part.coefficients.shape[2]
        coefficients[:, tasks, :size] = part.coefficients.to(among)
        if explained is not None and part.explained is not None:
            explained[:, tasks, :size, :size] = part.explained.to(among)
    return Mode(coefficients, explained)


_LONGEST_MOVE = 2.0  # Of a latent value in one pass. A full step may overshoot.


def _least_squares_exact_mode(covariance: Tensor, seen: Observations, train: bool) -> Mode:
    """With every row as an anchor."""

    def solve(offsets: Tensor, roots: Tensor) -> Mode:
        pairs = roots * roots.mT
        system = covariance * pairs + identity_like(covariance)
        inverse = torch.linalg.inv_ex(system).inverse * pairs
        return Mode(inverse @ offsets, inverse)

    return _reweighted(solve, covariance, seen)


def _least_squares_whitened_mode(features: Tensor, seen: Observations) -> Mode:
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


# For small supports. A fixed count keeps a task's result its own.
_STEPS = 5
_STEPS_IN_TRAINING = 3
_MOST_STEPS = 15
_MOST_INNER_STEPS = 40


def _newton_exact_mode(covariance: Tensor, seen: Observations, train: bool) -> Mode:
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


def _newton_whitened_mode(features: Tensor, seen: Observations) -> Mode:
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
