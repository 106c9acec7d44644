"""Which support rows a task's posterior is expressed in, and which way it is found."""

from dataclasses import replace
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from ..likelihoods import NumericLikelihood
from . import least_squares, newton
from .kernels import Kernel, Views
from .observations import Mode, Observations, identity_like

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
    return _method(seen).exact_mode(covariance, seen, train)


def low_rank_mode(among: Tensor, across: Tensor, seen: Observations) -> Mode:
    """Within the span of a few anchors (Williams and Seeger 2001). Linear in the rows.

    ``among`` is the covariance among the anchors, and ``across`` that of the rows with them. Both
    are zero for padded anchors.
    """
    identity = identity_like(among)
    jitter = 1e-6 * among.detach().diagonal(dim1=2, dim2=3).amax(2)[..., None, None] + 1e-12
    root = torch.linalg.cholesky_ex(among + jitter * identity).L
    whitening = torch.linalg.solve_triangular(root, identity, upper=False)
    mode = _method(seen).whitened_mode(across @ whitening.mT, seen)
    explained = None if mode.explained is None else whitening.mT @ mode.explained @ whitening
    return Mode(whitening.mT @ mode.coefficients, explained)


def _method(seen: Observations) -> ModuleType:
    return least_squares if isinstance(seen.likelihood, NumericLikelihood) else newton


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
