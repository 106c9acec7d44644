"""Uniform stability of gradient descent on the scaled cross-entropy.

A learner is ``beta``-stable if replacing one of its ``m`` rows changes the loss at any point by at
most ``beta``. Its loss on those rows is then, on average, at most ``beta`` below its true loss
(Bousquet and Elisseeff 2002). Steps are taken on the scaled loss, which lies in [0, 1].
"""

import math
from collections.abc import Sequence

from .base import check_at_least, check_count, check_positive, check_unit


def cross_entropy_range(n_classes: int, logit_norm: float) -> tuple[float, float]:
    """Return the least and greatest cross-entropy of logits of Euclidean norm up to ``logit_norm``.

    The scaled loss is ``(cross_entropy - low) / (high - low)``. ``low`` is always attained;
    ``high`` is attained for two classes and is an upper bound for more.
    """
    check_count(2, n_classes=n_classes)
    check_positive(logit_norm=logit_norm)
    others = n_classes - 1
    widest = math.sqrt(2) * logit_norm  # The largest gap between two logits.
    low = math.log1p(others * math.exp(-logit_norm * math.sqrt(n_classes / others)))
    return low, widest + math.log(others + math.exp(-widest))


def linear_constants(
    n_classes: int, feature_norm: float, weight_norm: float
) -> tuple[float, float]:
    """Return the Lipschitz and smoothness constants of a linear head's scaled loss, in its weights.

    Every possible feature vector, with a 1 appended if there is a bias, has norm at most
    ``feature_norm``. The weights stay in a Frobenius ball of radius ``weight_norm``. In the logits,
    the cross-entropy has slope at most ``sqrt(2)`` and curvature at most 1/2.
    """
    check_positive(feature_norm=feature_norm, weight_norm=weight_norm)
    low, high = cross_entropy_range(n_classes, feature_norm * weight_norm)
    return math.sqrt(2) * feature_norm / (high - low), feature_norm**2 / (2 * (high - low))


def mlp_constants(
    n_classes: int, input_norm: float, layer_norms: Sequence[float], curvature: float = 1.0
) -> tuple[float, float, float]:
    """Return the logit norm, and the Lipschitz and smoothness constants, of a small network.

    The constants are those of its scaled loss.

    Layer ``i`` keeps its weights and bias together in a Frobenius ball of radius
    ``layer_norms[i]``. The activation is 0 at 0, its slope is at most 1 in size, and that slope is
    ``curvature``-Lipschitz: 1 for ELU, 0.77 for tanh. ReLU has no such constant.
    """
    check_positive(input_norm=input_norm)
    check_count(1, n_layers=len(layer_norms))
    check_at_least(0, curvature=curvature)
    # Bounds on the norms of the output, and of its first and second derivatives in the weights.
    output, first, second = input_norm, 0.0, 0.0
    for depth, radius in enumerate(layer_norms, start=1):
        check_positive(layer_norm=radius)
        with_bias = math.hypot(output, 1)
        second = first + radius * second
        first = math.hypot(with_bias, radius * first)
        output = radius * with_bias
        if depth < len(layer_norms):
            second += curvature * first**2
    low, high = cross_entropy_range(n_classes, output)
    span = high - low
    return output, math.sqrt(2) * first / span, (first**2 / 2 + math.sqrt(2) * second) / span


def convex_stability(lipschitz: float, smoothness: float, step: float, steps: int, m: int) -> float:
    """Return ``beta = 2 lipschitz^2 step steps / m``, the stability of descent on a convex loss.

    The source is Hardt, Recht and Singer (2016).

    Holds for projected full-batch descent, and in expectation for SGD on uniformly drawn rows,
    from a start that ignores the rows. It needs ``step <= 2 / smoothness``, which makes each step
    non-expansive.
    """
    _check_descent(lipschitz, smoothness, step, steps, m)
    if step * smoothness > 2 * (1 + 1e-12):
        raise ValueError(f"The step must be at most 2 / smoothness = {2 / smoothness:.6g}.")
    return 2 * lipschitz**2 * step * steps / m


def smooth_stability(lipschitz: float, smoothness: float, step: float, steps: int, m: int) -> float:
    """Return ``beta = 2 lipschitz^2 ((1 + step smoothness)^steps - 1) / (m smoothness)``.

    Holds for projected full-batch descent on any smooth loss, with any step: each step stretches
    the gap between two runs by at most ``1 + step smoothness``.
    """
    _check_descent(lipschitz, smoothness, step, steps, m)
    growth = steps * math.log1p(step * smoothness)
    return math.inf if growth > 700 else 2 * lipschitz**2 * math.expm1(growth) / (m * smoothness)


def _check_descent(lipschitz: float, smoothness: float, step: float, steps: int, m: int) -> None:
    check_positive(lipschitz=lipschitz, smoothness=smoothness, step=step)
    check_count(0, steps=steps)
    check_count(1, m=m)


def stability_term(beta: float, m: int, n_queries: int) -> float:
    """Return what a bound adds for scoring support rows too: ``m beta / (m + n_queries)``.

    A task's loss must be the plain mean over its ``m + n_queries`` i.i.d. rows (Farid and Majumdar
    2021). Add the result to any bound on the mean of those losses.
    """
    check_at_least(0, beta=beta)
    check_count(1, m=m)
    check_count(0, n_queries=n_queries)
    return m * beta / (m + n_queries)


def error_from_scaled_loss(loss: float, n_classes: int, logit_norm: float) -> float:
    """Bound the error rate from the expected scaled cross-entropy.

    A wrong answer gives the true class at most probability 1/2, so it costs at least ``log 2``.
    Markov's inequality does the rest.
    """
    check_unit(loss=loss)
    low, high = cross_entropy_range(n_classes, logit_norm)
    return min(1.0, loss * (high - low) / (math.log(2) - low)) if low < math.log(2) else 1.0


def nonconvex_sgd_stability(
    lipschitz: float, smoothness: float, step: float, steps: int, m: int
) -> float:
    """Return the stability of SGD on a smooth loss in [0, 1] (Hardt, Recht and Singer 2016).

    With ``a = smoothness step``, it is
    ``(1 + 1/a) / (m - 1) (2 step lipschitz^2)^(1 / (a+1)) steps^(a / (a+1))``. Rows must be visited
    in random order, and step ``t`` must be at most ``step / t``. It does not cover full batches.
    """
    check_positive(lipschitz=lipschitz, smoothness=smoothness, step=step)
    check_count(1, steps=steps)
    check_count(2, m=m)
    a = smoothness * step
    return (1 + 1 / a) / (m - 1) * (2 * step * lipschitz**2 * steps**a) ** (1 / (a + 1))
