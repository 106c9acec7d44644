"""The certificate that another number of tasks would give."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..bounds.base import check_count
from ..evidence.evidence import Doubts, Evidence
from .canvas import from_zero, literal, panel
from .certified import evidence_of, label_bound_axis
from .display import Display

_MOST_SAMPLES = 10_000_000  # Each is held in memory.


def plot_certificate_vs_tasks(
    fitted: Any,
    n_tasks: ArrayLike | None = None,
    *,
    delta: float = 0.05,
    tasks: Any = None,
    loss: Any = None,
    pos_label: Any = None,
    n_candidates: int = 1,
    label: str | None = None,
    ax: Any = None,
) -> Display:
    """Project the certificate to other numbers of tasks. A projection is a plan, not a bound.

    It keeps the kind of bound, the divergence and the distribution of the measured losses, and
    changes only their number. A new fit would change the others too.

    Parameters
    ----------
    fitted : skmeta estimator, a pipeline or search that ends in one, or an adapted model
        With ``tasks``, anything that `skmeta.certify` takes.
    n_tasks : array-like of int, optional
        Counts of independent samples in the bound, as in ``Certificate.n``: tasks, groups or
        rows, without the prior's. The default runs from an eighth of the present count to 32 times
        it.
    tasks : list of tasks, optional
        Held-out tasks to certify on, in place of the fitted certificate.
    delta, loss, pos_label, n_candidates
        As in `skmeta.get_certificate`.
    label : str, optional
        Names the curve, for several on one ``ax``.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has the arrays ``"n_tasks"`` and ``"projection"``, and the real ``"certificate"``.
    """
    evidence, n_candidates = evidence_of(fitted, tasks, loss, pos_label, n_candidates)
    if not isinstance(evidence, Evidence):
        raise ValueError(
            "A calibrated bound does not follow the number of this task's rows by a formula, so it "
            "cannot be projected. Use plot_certificate, or task_bound='split'."
        )
    real = evidence.certificate(delta, n_candidates)
    counts = _counts(n_tasks, real.n)
    projection = np.array(
        [_resized(evidence, n).certificate(delta, real.n_candidates) for n in counts.tolist()]
    )
    unit = (
        "Rows"
        if evidence.design.per_row
        else "Groups"
        if real.n < len(evidence.groups)
        else "Tasks"
    )

    ax, name = panel(ax), "" if label is None else f"{literal(label)}: "
    (line,) = ax.plot(counts, projection, "--", label=f"{name}projection, not a bound")
    colour, measured = line.get_color(), np.full(len(counts), real.empirical)
    ax.plot(real.n, float(real), "o", color=colour, label=f"{name}certificate of this fit")
    ax.plot(counts, measured, ":", color=colour, label=f"{name}measured {literal(real.loss)}")
    ax.set(xscale="log", xlabel=f"{unit} in the bound")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    label_bound_axis(ax.yaxis, real)
    from_zero(ax)
    ax.legend(loc="lower left", frameon=False)
    return Display(ax, {"n_tasks": counts, "projection": projection, "certificate": real})


def _counts(n_tasks: ArrayLike | None, present: int) -> np.ndarray:
    if n_tasks is None:
        counts = np.unique(np.ceil(present * 2.0 ** np.arange(-3, 6)).astype(int))
        return counts[counts <= max(present, _MOST_SAMPLES)]
    counts = np.unique(n_tasks)
    for count in counts.tolist():
        check_count(1, n_tasks=count)
    if len(counts) == 0 or counts[-1] > _MOST_SAMPLES:
        raise ValueError(f"n_tasks must list at least one count, and none above {_MOST_SAMPLES:,}.")
    return counts


def _resized(evidence: Evidence, n: int) -> Evidence:
    """``n`` even quantiles of the samples: at a multiple of their number, exact copies."""
    samples = evidence.group_means(evidence.losses)
    ranks = (2 * np.arange(n) + 1) * samples.shape[1] // (2 * n)
    if evidence.totals is None:
        resized = replace(evidence, losses=samples[:, samples.mean(0).argsort()[ranks]])
    else:
        (totals,) = evidence.group_means(evidence.totals[None])
        chosen = np.lexsort((samples[0], totals))[ranks]
        resized = replace(evidence, losses=samples[:, chosen], totals=totals[chosen])
    return replace(resized, groups=np.arange(n), doubts=Doubts())
