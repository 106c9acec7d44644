"""Bounds on the risk when future tasks are distributed differently, within a stated limit."""

import math

import numpy as np
from numpy.typing import ArrayLike

from .checks import as_losses, check_at_least, check_unit
from .inequality import Inequality
from .kl import binary_kl, first_above


def kl_shift_bound(bound: float, kl: float) -> float:
    """The largest ``q`` with ``binary_kl(q, bound) <= kl``.

    If the old risk is at most ``bound`` and ``KL(new tasks || old tasks) <= kl``, this bounds the
    new risk, by data processing. It holds for every ``kl`` at once. `kl_inverse` is for the
    divergence the other way round.
    """
    check_unit(bound=bound)
    check_at_least(0, kl=kl)
    if kl == 0:
        return float(bound)
    if kl == math.inf:
        return 1.0
    return first_above(lambda q: binary_kl(q, bound) >= kl, float(bound), 1.0)


def likelihood_shift_bound(
    losses: ArrayLike, factor: float, pivot: float, delta: float, inequality: Inequality
) -> float:
    """Bound the new risk if no task becomes more than ``factor`` times as likely.

    ``pivot + factor (1 - pivot) B``, where ``B`` bounds the old mean of
    ``max(loss - pivot, 0) / (1 - pivot)``: no loss exceeds the pivot plus its part above it. Fix
    ``pivot`` without these losses; the best is their ``1 - 1 / factor`` quantile.
    """
    values = as_losses(losses)
    check_at_least(1, factor=factor)
    check_unit(pivot=pivot)
    if pivot == 1:
        return 1.0
    above = inequality.bound(np.maximum(values - pivot, 0) / (1 - pivot), delta)
    return min(1.0, pivot + factor * (1 - pivot) * above)
