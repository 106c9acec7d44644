"""The Dirichlet bound (Gaffke 2005; Learned-Miller and Thomas 2019).

That it holds was long a conjecture. The proof is in a preprint (Vlassis and Thomas 2026,
arXiv:2607.08415), which skmeta has not checked; the betting bounds do not rest on it.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from .base import Inequality
from .betting import Betting

MOST_SAMPLES = 5000  # The time is quadratic: about a third of a second here.
_ROUNDING = 1e-10  # Far above the relative error of `chance_of_positive_sum`.


class Dirichlet(Inequality):
    """This inequality needs i.i.d. samples, fixed in number, that the model was chosen without."""

    name = "Dirichlet"

    def margin(
        self, losses: np.ndarray, totals: np.ndarray | None, delta: float
    ) -> Callable[[float], float]:
        """Return the function that compares, for a level, ``delta`` with the chance above it."""

        def margin_at(level: float) -> float:
            excesses = losses - (level if totals is None else level * totals)
            chance = chance_of_positive_sum(np.append(excesses, 1 - level)) * (1 + _ROUNDING)
            # In normal scores the margin is nearly linear, which halves the search.
            return float(ndtri(delta) - ndtri(np.clip(chance, 1e-300, 1 - 1e-16)))

        return margin_at

    def _ceiling(self, losses: np.ndarray, totals: np.ndarray | None, delta: float) -> float:
        # By Chernoff's inequality, the chance above is at most one over any bet's gain.
        return Betting().bound(losses, delta, totals)


def chance_of_positive_sum(coefficients: np.ndarray) -> float:
    """Return the chance that ``sum_i coefficients_i E_i > 0``, for i.i.d. exponentials ``E_i``.

    The positive terms race the negative ones, one pair at a time. Of sizes ``a`` and ``c``, the
    first outlasts the second with probability ``a / (a + c)``, and having no memory starts afresh.
    With ``i`` positive and ``j`` negative terms left, the chance is therefore
    ``T(i, j) = (a_i T(i, j - 1) + c_j T(i - 1, j)) / (a_i + c_j)``; ``T(i, 0) = 1, T(0, j) = 0``.
    """
    positive = coefficients[coefficients > 0]
    negative = -coefficients[coefficients < 0]
    n_positive = len(positive)
    n_negative = len(negative)
    chances = np.ones(n_positive + 1)  # Entry i is T(i, j) for the latest j reached.
    chances[0] = 0
    for step in range(1, n_positive + n_negative):  # All cells with i + j = step + 1 at once.
        first = max(0, step - n_negative)
        last = min(n_positive, step)
        a = positive[first:last]
        c = negative[n_negative - step + first : n_negative - step + last]
        if_won = chances[first + 1 : last + 1]
        if_lost = chances[first:last]
        np.divide(a * if_won + c * if_lost, a + c, out=if_won)
    return float(chances[-1])


def dirichlet_bound(losses: ArrayLike, delta: float) -> float:
    """Bound the expected loss, with probability ``1 - delta``, from i.i.d. losses in [0, 1].

    The bound is the ``1 - delta`` quantile of ``w_0 + sum_i w_i loss_i``, for weights uniform on
    the simplex. It is never above `held_out_bound` or either betting bound. On equal losses no
    bound can be lower, and on losses of 0 and 1 it is `binomial_bound`. Its proof is a preprint
    (Vlassis and Thomas 2026); `weighted_betting_bound` has an elementary one.

    Parameters
    ----------
    losses : array of shape (n,)
        Of a model chosen without these samples. ``n`` was fixed in advance, and is at most 5,000.
    delta : float
        The chance that the bound fails.

    Examples
    --------
    >>> round(dirichlet_bound([0, 0.05, 0.1, 0.1, 0.2] * 20, 0.05), 4)
    0.1193
    """
    if np.size(losses) > MOST_SAMPLES:
        raise ValueError(
            f"dirichlet_bound takes at most {MOST_SAMPLES} losses, as its time is quadratic; got "
            f"{np.size(losses)}. Use betting_bound."
        )
    return Dirichlet().bound(losses, delta)
