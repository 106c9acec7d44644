"""How much worse than a baseline a model can be."""

from numpy.typing import ArrayLike

from .checks import as_losses
from .inequality import Inequality


def difference_bound(
    losses: ArrayLike, baseline_losses: ArrayLike, delta: float, inequality: Inequality
) -> float:
    """Bound the expected loss minus the baseline's, in [-1, 1]. Below 0 the model is better.

    Both were scored on the same samples, none of which the baseline trained on. The paired losses
    ``(1 + loss - baseline) / 2`` lie in [0, 1], so ``inequality`` bounds their mean.
    """
    own = as_losses(losses)
    other = as_losses(baseline_losses)
    if own.shape != other.shape:
        raise ValueError(f"Losses must come in pairs; got {len(own)} and {len(other)}.")
    return 2 * inequality.bound((1 + own - other) / 2, delta) - 1
