"""Bounds on the risk when future tasks are distributed differently, within a stated limit."""

import math

from .checks import check_at_least, check_unit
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
