"""The posterior over a task's function, given its support.

A posterior is expressed in some of the support's rows, its *anchors*: all rows of a small
support, or evenly spaced rows of a large one. Its mode is found by reweighted least squares for
numbers, and by Newton's method for classes. Both iterate without gradients, and differentiate
only one last step. At the mode, that gives the exact derivative of the mode.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..networks.batch import MASKED_LOGIT
from ..networks.likelihoods import Likelihood, Noise, NumericLikelihood
from .base import identity_like
from .function_prior import Kernel, Views


@dataclass(frozen=True, eq=False)
class Observations:
    """A support's targets, beside what the prior says of them.

    Tensors have shape (members or 1, tasks or 1, rows or 1, latents or 1).
    """

    likelihood: Likelihood
    targets: Tensor
    weights: Tensor  # How many times each row counts; 0 where there is no target.
    mean: Tensor  # The prior's, at these rows. Padded classes are far below the others.
    noise: Noise
    class_factor: Tensor | None = None  # L, where the classes' functions have covariance L Lᵀ.

    def map(self, change: Callable[[Tensor], Tensor]) -> "Observations":
        """Return these observations with ``change`` applied to every tensor."""
        return Observations(
            self.likelihood,
            change(self.targets),
            change(self.weights),
            change(self.mean),
            {name: change(value) for name, value in self.noise.items()},
            None if self.class_factor is None else change(self.class_factor),
        )


@dataclass(frozen=True, eq=False)
class Mode:
    """A posterior's mode, as coefficients on the covariance k of a row with the anchors."""

    coefficients: Tensor  # (members, tasks, anchors, latents)
    # For numbers, (members, tasks, anchors, anchors): kᵀ (this) k is the variance explained.
    explained: Tensor | None = None


MOST_ANCHORS = 128


def infer(
    kernel: Kernel,
    rows: Views,
    observed: Observations,
    is_real: np.ndarray,
    n_latents: np.ndarray,
    train: bool,
) -> tuple[Views, Mode]:
    """Return each task's anchors and its posterior's mode.

    ``is_real`` (tasks, rows) marks the rows that are no padding. A task's own size alone decides
    which method finds its mode, so its result does not depend on the batch.
    """
    is_large = is_real.sum(1) * n_latents > MOST_ANCHORS
    if is_real.shape[1] <= MOST_ANCHORS and not is_large.any():
        return rows, exact_mode(kernel(rows, rows), observed, train)

    device = observed.mean.device
    positions, is_anchor = _spread_anchors(is_real)
    anchor_index = torch.from_numpy(positions).to(device)[None, :, :, None]
    anchor_mask = torch.from_numpy(is_anchor).to(observed.mean)[None, :, :, None]
    anchors = {name: view.take_along_dim(anchor_index, 2) for name, view in rows.items()}
    rows_by_anchors = kernel(rows, anchors) * anchor_mask.mT
    among_anchors = rows_by_anchors.take_along_dim(anchor_index, 2) * anchor_mask

    modes = []
    if is_large.any():
        large = torch.from_numpy(np.flatnonzero(is_large)).to(device)
        mode = low_rank_mode(
            among_anchors[:, large].double(),
            rows_by_anchors[:, large].double(),
            observed.map(lambda value: _of_tasks(value, large).double()),
        )
        modes.append((large, mode))
    if not is_large.all():  # Every real row of these tasks is an anchor.
        small = torch.from_numpy(np.flatnonzero(~is_large)).to(device)
        size = max(1, int(is_anchor[~is_large].sum(1).max()))
        at_anchors = _at_anchors(
            observed.map(lambda value: _of_tasks(value, small)),
            anchor_index[:, small, :size],
            anchor_mask[:, small, :size],
        )
        modes.append((small, exact_mode(among_anchors[:, small, :size, :size], at_anchors, train)))
    return anchors, _joined(modes, among_anchors)


def with_absent_classes_pooled(
    observed: Observations, labels: np.ndarray
) -> tuple[Observations, np.ndarray, Tensor]:
    """Join the classes that each support lacks into one, so that many classes cost as a few do.

    Also return each task's count of classes, and (1, tasks, 1, classes) where each now stands.
    """
    is_present = (labels[..., None] == np.arange(observed.targets.shape[3])).any(1)
    counts = is_present.sum(1)
    chosen = np.argsort(~is_present, axis=1, kind="stable")[:, : max(1, counts.max())]
    columns, is_present_at, places = (
        torch.from_numpy(each).to(observed.mean.device)[None, :, None]
        for each in (chosen, is_present, is_present.cumsum(1) * is_present)
    )
    of_absent = observed.mean.masked_fill(is_present_at, MASKED_LOGIT).logsumexp(3, keepdim=True)
    of_present = observed.mean.masked_fill(~is_present_at, MASKED_LOGIT).take_along_dim(columns, 3)
    targets = torch.nn.functional.pad(observed.targets.take_along_dim(columns, 3), (1, 0))
    pooled = replace(observed, targets=targets, mean=torch.cat([of_absent, of_present], dim=3))
    return pooled, counts + 1, places


def _at_anchors(observed: Observations, anchor_index: Tensor, anchor_mask: Tensor) -> Observations:
    """Keep only the observations at the anchors. Padded anchors get no weight."""
    return replace(
        observed,
        targets=observed.targets.take_along_dim(anchor_index, 2),
        weights=observed.weights.take_along_dim(anchor_index, 2) * anchor_mask,
        mean=observed.mean.take_along_dim(anchor_index, 2),
    )


def exact_mode(covariance: Tensor, observed: Observations, train: bool) -> Mode:
    """Return the mode with every row as an anchor."""
    if isinstance(observed.likelihood, NumericLikelihood):
        return _least_squares_exact_mode(covariance, observed, train)
    return _newton_exact_mode(covariance, observed, train)


def low_rank_mode(among_anchors: Tensor, rows_by_anchors: Tensor, observed: Observations) -> Mode:
    """Return the mode within the span of a few anchors (Williams and Seeger 2001).

    This takes time linear in the rows. Both covariances are zero for padded anchors.
    """
    identity = identity_like(among_anchors)
    jitter = 1e-6 * among_anchors.detach().diagonal(dim1=2, dim2=3).amax(2)[..., None, None] + 1e-12
    root = torch.linalg.cholesky_ex(among_anchors + jitter * identity).L
    whitening = torch.linalg.solve_triangular(root, identity, upper=False)
    features = rows_by_anchors @ whitening.mT
    if isinstance(observed.likelihood, NumericLikelihood):
        mode = _least_squares_whitened_mode(features, observed)
    else:
        mode = _newton_whitened_mode(features, observed)
    explained = None if mode.explained is None else whitening.mT @ mode.explained @ whitening
    return Mode(whitening.mT @ mode.coefficients, explained)


def _spread_anchors(is_real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions (tasks, anchors) of each support's anchors, and which are in use."""
    counts = is_real.sum(1, keepdims=True)
    steps = np.arange(min(MOST_ANCHORS, is_real.shape[1]))
    ranks = steps * np.maximum(counts, len(steps)) // len(steps)
    real_first = np.argsort(~is_real, axis=1, kind="stable")
    return np.take_along_axis(real_first, ranks, axis=1), steps < counts


def _of_tasks(value: Tensor, tasks: Tensor) -> Tensor:
    return value if value.shape[1] == 1 else value[:, tasks]


def _joined(modes: list[tuple[Tensor, Mode]], among_anchors: Tensor) -> Mode:
    """Join the modes of several sets of tasks into one, padded to all anchors."""
    first = modes[0][1]
    coefficients = among_anchors.new_zeros(*among_anchors.shape[:3], first.coefficients.shape[3])
    explained = None if first.explained is None else torch.zeros_like(among_anchors)
    for tasks, mode in modes:
        size = mode.coefficients.shape[2]
        coefficients[:, tasks, :size] = mode.coefficients.to(among_anchors)
        if explained is not None and mode.explained is not None:
            explained[:, tasks, :size, :size] = mode.explained.to(among_anchors)
    return Mode(coefficients, explained)


# Numbers and amounts: reweighted least squares. A Gaussian likelihood needs only one pass.

_LONGEST_MOVE = 2.0  # How far one pass may move a latent value. A full step may overshoot.


def _least_squares_exact_mode(covariance: Tensor, observed: Observations, train: bool) -> Mode:
    """Return the mode for numbers, with every row as an anchor."""

    def solve(offsets: Tensor, roots: Tensor) -> Mode:
        pairs = roots * roots.mT
        system = covariance * pairs + identity_like(covariance)
        inverse = torch.linalg.inv_ex(system).inverse * pairs
        return Mode(inverse @ offsets, inverse)

    return _reweighted_mode(solve, covariance, observed)


def _least_squares_whitened_mode(features: Tensor, observed: Observations) -> Mode:
    """Return the mode for numbers, as weights on features under a standard normal prior."""

    def solve(offsets: Tensor, roots: Tensor) -> Mode:
        scaled = features * roots
        gram = scaled.mT @ scaled
        weight_covariance = torch.linalg.inv_ex(gram + identity_like(gram)).inverse
        return Mode(
            weight_covariance @ (scaled.mT @ (offsets * roots)),
            identity_like(gram) - weight_covariance,
        )

    return _reweighted_mode(solve, features, observed)


def _reweighted_mode(
    solve: Callable[[Tensor, Tensor], Mode], design: Tensor, observed: Observations
) -> Mode:
    """Repeat weighted least squares, each time around the latest latent values.

    ``solve`` takes the targets less the prior's mean, and the square roots of their precisions.
    ``design`` turns the coefficients that it finds into latent values.
    """
    likelihood = observed.likelihood
    assert isinstance(likelihood, NumericLikelihood)

    def solve_near(latents: Tensor) -> Mode:
        targets, precisions = likelihood.as_regression(latents, observed.targets, observed.noise)
        return solve(targets - observed.mean, observed.weights.sqrt() * precisions.sqrt())

    with torch.no_grad():
        latents = observed.mean + likelihood.shortfalls(observed.mean, observed.targets)
        for _ in range(likelihood.n_reweightings):
            move = observed.mean + design @ solve_near(latents).coefficients - latents
            latents = latents + move.clamp(-_LONGEST_MOVE, _LONGEST_MOVE)
    return solve_near(latents)


# Classes: Newton's method.

# Small supports take a fixed number of steps, so that no task's result depends on another's.
_NEWTON_STEPS = 5
_STEPS_IN_TRAINING = 3
_MOST_NEWTON_STEPS = 15
_LONGEST_LOGIT_MOVE = 3
_MOST_INNER_STEPS = 40
# Where an inner loop ends: its squared residual over that at its start. Only the last is fine.
_ROUGH_RESIDUAL, _FINE_RESIDUAL = 1e-2, 1e-8
_MANY_SYSTEMS = 512


def _newton_exact_mode(covariance: Tensor, observed: Observations, train: bool) -> Mode:
    """Return the mode for classes, with every row as an anchor. It is cubic in rows x latents."""
    is_many = covariance.is_cpu and covariance.shape[:2].numel() >= _MANY_SYSTEMS
    if is_many and observed.targets.shape[3] == 1 and not torch.is_grad_enabled():
        return _newton_binary_modes(covariance, observed, train)

    def newton_step(slopes: Tensor) -> Tensor:
        new_slopes, probabilities = _slopes_and_probabilities(
            observed, covariance @ _times_class_covariance(observed, slopes)
        )
        with torch.no_grad():
            system = _newton_system(covariance, probabilities, observed)
        return _solve_newton_system(system, new_slopes - slopes)

    slopes = covariance.new_zeros(*covariance.shape[:3], observed.targets.shape[3])
    with torch.no_grad():
        for _ in range((_STEPS_IN_TRAINING if train else _NEWTON_STEPS) - 1):
            step = newton_step(slopes)
            move = covariance @ _times_class_covariance(observed, step) * (observed.weights > 0)
            slopes = slopes + _shortened(step, move)
    return Mode(_times_class_covariance(observed, slopes + newton_step(slopes)))


def _newton_binary_modes(covariance: Tensor, observed: Observations, train: bool) -> Mode:
    """Take the steps of `_newton_exact_mode` for two classes, with the tasks along the last axis.

    LAPACK solves small systems one by one. Eliminating in all at once is five times as fast, and
    needs no pivots, as each matrix is a rescaled positive definite one.
    """
    shape, size = (*covariance.shape[:3], 1), covariance.shape[2]
    kernel = covariance.flatten(0, 1).permute(1, 2, 0).contiguous()
    targets, weights, latents = (
        each.expand(shape).reshape(-1, size).T.clone(memory_format=torch.contiguous_format)
        for each in (observed.targets, observed.weights, observed.mean)
    )
    slopes, system = torch.zeros_like(latents), torch.empty_like(kernel)
    for n_left in reversed(range(_STEPS_IN_TRAINING if train else _NEWTON_STEPS)):
        probabilities = latents.sigmoid()
        step = (targets - probabilities) * weights - slopes
        torch.mul((weights * probabilities * (1 - probabilities)).unsqueeze(1), kernel, out=system)
        system.diagonal().add_(1)
        for row in range(size - 1):
            factors = system[row + 1 :, row] / system[row, row]
            rest = system[row + 1 :, row + 1 :]
            rest.addcmul_(factors.unsqueeze(1), system[row, row + 1 :], value=-1)
            step[row + 1 :].addcmul_(factors, step[row], value=-1)
        for row in reversed(range(size)):
            step[:row].addcmul_(system[:row, row], step[row].div_(system[row, row]), value=-1)
        if n_left:
            move = torch.mul(kernel, step, out=system).sum(1)
            share = torch.clamp_max(_LONGEST_LOGIT_MOVE / (move * (weights > 0)).abs().amax(0), 1)
            step *= share
            latents.addcmul_(move, share)
        slopes += step
    return Mode(slopes.T.reshape(shape))


def _newton_whitened_mode(features: Tensor, observed: Observations) -> Mode:
    """Return the mode for classes, as weights on features under a standard normal prior."""
    problem = _WhitenedClassification(features * (observed.weights > 0), observed)
    weights = features.new_zeros(*features.shape[:2], features.shape[3], observed.targets.shape[3])
    # Testing for convergence makes a GPU wait, which pays only if each step has an inner loop.
    may_stop = features.is_cpu or weights.shape[3] > 1
    with torch.no_grad():
        for _ in range(_MOST_NEWTON_STEPS):
            step = problem.newton_step(weights, _ROUGH_RESIDUAL)
            move = problem.offsets(step)
            weights = weights + _shortened(step, move)
            if may_stop and move.abs().max() < 1e-2:  # The last step squares what is left.
                break
    return Mode(problem.by_class(weights + problem.newton_step(weights, _FINE_RESIDUAL)))


def _slopes_and_probabilities(observed: Observations, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-likelihood's slope, and the probabilities, at the mean plus ``offsets``."""
    probabilities = observed.likelihood.means(observed.mean + offsets, -1)
    return (observed.targets - probabilities) * observed.weights, probabilities


def _times_class_covariance(observed: Observations, values: Tensor) -> Tensor:
    """Multiply by the covariance between the classes, if they are correlated."""
    factor = observed.class_factor
    return values if factor is None else values @ (factor @ factor.mT)


def _shortened(step: Tensor, move: Tensor) -> Tensor:
    """Shorten a Newton step so that it moves no logit far. A full one may overshoot."""
    longest = move.abs().amax((2, 3), keepdim=True)
    return step * torch.clamp_max(_LONGEST_LOGIT_MOVE / longest, 1)


def _newton_system(covariance: Tensor, probabilities: Tensor, observed: Observations) -> Tensor:
    """Return the matrix I + D (K ⊗ L Lᵀ), where D is the log-loss's Hessian.

    A row's slopes add up to 0, so the last class is left out, and solving takes half the time.
    """
    weighted = probabilities * observed.weights
    if probabilities.shape[3] == 1:
        system = weighted * (1 - probabilities) * covariance
    else:
        hessians = torch.diag_embed(weighted) - weighted.unsqueeze(4) * probabilities.unsqueeze(3)
        hessians = _times_class_covariance(observed, hessians.flatten(2, 3)).view(hessians.shape)
        hessians = hessians[..., :-1, :-1] - hessians[..., :-1, -1:]
        blocks = hessians.unsqueeze(4) * covariance[:, :, :, None, :, None]
        system = blocks.flatten(4).flatten(2, 3)
    system.diagonal(dim1=2, dim2=3).add_(1)
    return system


def _solve_newton_system(system: Tensor, residual: Tensor) -> Tensor:
    """Solve for the step of all classes but the last, which takes minus the sum of theirs."""
    free = residual[..., : max(1, residual.shape[3] - 1)]
    step = torch.linalg.solve_ex(system, free.flatten(2).unsqueeze(3)).result.view(free.shape)
    return step if residual.shape[3] == 1 else torch.cat([step, -step.sum(3, keepdim=True)], 3)


@dataclass(frozen=True, eq=False)
class _WhitenedClassification:
    """Logistic regression on features, whose weights have a standard normal prior."""

    features: Tensor  # (members, tasks, rows, anchors)
    observed: Observations

    def by_class(self, weights: Tensor) -> Tensor:
        """Turn independent weights into those of the correlated classes."""
        factor = self.observed.class_factor
        return weights if factor is None else weights @ factor.mT

    def offsets(self, weights: Tensor) -> Tensor:
        """Return how far the weights move each row's logits from the prior's mean."""
        return self.features @ self.by_class(weights)

    def pulled_back(self, slopes: Tensor) -> Tensor:
        """Turn slopes with respect to the logits into slopes with respect to the weights."""
        factor = self.observed.class_factor
        return self.features.mT @ (slopes if factor is None else slopes @ factor)

    def newton_step(self, weights: Tensor, tolerance: float) -> Tensor:
        """Return Newton's step from these weights. Its Hessian counts as a constant."""
        slopes, probabilities = _slopes_and_probabilities(self.observed, self.offsets(weights))
        with torch.no_grad():
            solve = self._solver(probabilities.detach(), tolerance)
        return _SymmetricSolve.apply(self.pulled_back(slopes) - weights, solve)

    def _solver(self, probabilities: Tensor, tolerance: float) -> Callable[[Tensor], Tensor]:
        """Return a function that multiplies by the inverse of the Hessian."""
        weighted = probabilities * self.observed.weights
        n_classes = (probabilities > 0).sum(3, keepdim=True).clamp_min(1)
        curvature = (weighted * (1 - probabilities)).sum(3, keepdim=True) / n_classes
        gram = self.features.mT @ (curvature * self.features)
        # With one latent value this is the Hessian's inverse. With more it is a first guess at it.
        guess = torch.linalg.inv_ex(gram + identity_like(gram)).inverse
        if probabilities.shape[3] == 1:
            return guess.matmul

        def hessian(values: Tensor) -> Tensor:
            moves = self.offsets(values)
            centred = moves - (probabilities * moves).sum(3, keepdim=True)
            return values + self.pulled_back(weighted * centred)

        return partial(_conjugate_gradients, hessian, guess, tolerance)


def _conjugate_gradients(
    matrix: Callable[[Tensor], Tensor],
    guess: Tensor,
    tolerance: float,
    right: Tensor,
) -> Tensor:
    """Solve ``matrix(x) = right`` for each member and task. ``guess`` is roughly its inverse."""

    def inner(first: Tensor, second: Tensor) -> Tensor:
        return first.flatten(2).unsqueeze(2) @ second.flatten(2).unsqueeze(3)

    solution = torch.zeros_like(right)
    residual = right
    direction = guess @ right
    size = inner(residual, direction)
    enough = tolerance * size
    for _ in range(_MOST_INNER_STEPS):
        if (size <= enough).all():
            break
        image = matrix(direction)
        length = size / (inner(direction, image) + 1e-300)
        solution = torch.addcmul(solution, length, direction)
        residual = torch.addcmul(residual, length, image, value=-1)
        preconditioned = guess @ residual
        previous_size = size
        size = inner(residual, preconditioned)
        direction = torch.addcmul(preconditioned, size / (previous_size + 1e-300), direction)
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
