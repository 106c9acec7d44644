"""Which base bound a design gets. The choice never depends on the losses."""

from .betting import Betting, even_betting
from .dirichlet import MOST_SAMPLES, Dirichlet
from .inequality import Inequality


def choose_inequality(
    n: int,
    *,
    stopped: bool = False,
    identical: bool = True,
    divergence: float | None = None,
    elementary: bool = False,
) -> Inequality:
    """The tightest inequality that holds for ``n`` independent samples.

    ``stopped``: a stopping rule set ``n``. ``identical``: the samples' losses have one
    distribution, which is not so for stages or for rows in class quotas. ``divergence``: the log
    density ratio at one draw, if a posterior was trained on the samples. ``elementary``: use
    nothing that rests on a preprint.
    """
    nats = 0.0 if divergence is None else float(divergence)
    if stopped:  # Switching by a stopped count would give the samples two chances to mislead.
        return Betting(nats)
    if n > MOST_SAMPLES:
        return even_betting(nats)
    if elementary or not identical or divergence is not None:
        return Betting(nats)
    return Dirichlet()
