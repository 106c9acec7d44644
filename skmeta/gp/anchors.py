"""Which support rows a task's posterior is expressed in, and which way it is found."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..networks.batch import PADDING
from .inference import Mode, exact_mode, low_rank_mode
from .observations import Observations
from .prior import Embedded, Prior

MOST_ANCHORS = 128
# Of Newton's method, for small supports. A fixed count keeps a task's result its own.
_STEPS = 5
_STEPS_IN_TRAINING = 3


def infer(
    prior: Prior,
    rows: Embedded,
    seen: Observations,
    labels: np.ndarray,
    n_latents: np.ndarray,
    train: bool,
) -> tuple[Embedded, Mode]:
    """Each task's anchors and mode. Its own size alone decides which way finds them."""
    n_steps = _STEPS_IN_TRAINING if train else _STEPS
    is_real = labels != PADDING
    is_large = is_real.sum(1) * n_latents > MOST_ANCHORS
    if labels.shape[1] <= MOST_ANCHORS and not is_large.any():
        return rows, exact_mode(prior.covariance(rows, rows), seen, n_steps)
    index, is_anchor = _spread_anchors(is_real)
    device = seen.mean.device
    index_tensor = torch.from_numpy(index).to(device)
    anchors = rows.take(index_tensor)
    in_use = torch.from_numpy(is_anchor).to(seen.mean)[None, :, None]
    across = prior.covariance(rows, anchors) * in_use
    among = across.take_along_dim(index_tensor[None, :, :, None], 2) * in_use.mT
    mode = Mode(
        among.new_zeros(*among.shape[:3], seen.targets.shape[3]),
        None if seen.noise_variance is None else torch.zeros_like(among),
    )
    if is_large.any():
        tasks = torch.from_numpy(np.flatnonzero(is_large)).to(device)
        part = seen.map(lambda value: _of_tasks(value, tasks).double())
        _fill(mode, tasks, low_rank_mode(among[:, tasks].double(), across[:, tasks].double(), part))
    if not is_large.all():
        tasks = torch.from_numpy(np.flatnonzero(~is_large)).to(device)
        size = max(1, int(is_anchor[~is_large].sum(1).max()))
        part = seen.map(lambda value: _of_tasks(value, tasks))
        at = index_tensor[None, tasks, :size, None]
        kept = in_use.mT[:, tasks, :size]
        part = replace(
            part,
            targets=part.targets.take_along_dim(at, 2) * kept,
            mask=part.mask.take_along_dim(at, 2) * kept,
            mean=part.mean.take_along_dim(at, 2),
        )
        _fill(mode, tasks, exact_mode(among[:, tasks, :size, :size], part, n_steps))
    return anchors, mode


def _spread_anchors(is_real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(tasks, anchors): all of a support's rows, or evenly spaced ones; and which are used."""
    counts = is_real.sum(1, keepdims=True)
    steps = np.arange(min(MOST_ANCHORS, is_real.shape[1]))
    ranks = steps * np.maximum(counts, len(steps)) // len(steps)
    real_first = np.argsort(~is_real, axis=1, kind="stable")
    return np.take_along_axis(real_first, ranks, axis=1), steps < counts


def _of_tasks(value: Tensor, tasks: Tensor) -> Tensor:
    return value if value.shape[1] == 1 else value[:, tasks]


def _fill(mode: Mode, tasks: Tensor, part: Mode) -> None:
    size = part.coefficients.shape[2]
    mode.coefficients[:, tasks, :size] = part.coefficients.to(mode.coefficients)
    if mode.explained is not None and part.explained is not None:
        mode.explained[:, tasks, :size, :size] = part.explained.to(mode.explained)
