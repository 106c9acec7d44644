"""The certificate against the chance that it fails."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .canvas import from_zero, literal, panel
from .certified import evidence_of, label_bound_axis
from .display import Display


def plot_certificate_vs_delta(
    fitted: Any,
    deltas: ArrayLike | None = None,
    *,
    tasks: Any = None,
    loss: Any = None,
    pos_label: Any = None,
    n_candidates: int = 1,
    label: str | None = None,
    ax: Any = None,
) -> Display:
    """Draw what more confidence costs: the certificate at each ``delta``.

    Parameters
    ----------
    fitted : skmeta estimator, a pipeline or search that ends in one, or an adapted model
        With ``tasks``, anything that `skmeta.certify` takes.
    deltas : array-like of floats in (0, 1), optional
        The default is 11 values from 1e-6 to 0.1.
    tasks : list of tasks, optional
        Held-out tasks to certify on, in place of the fitted certificate.
    loss, pos_label, n_candidates
        As in `skmeta.get_certificate`.
    label : str, optional
        Names the curve, for several on one ``ax``.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has the arrays ``"delta"`` and ``"certificate"``, and ``"empirical"``.
    """
    levels = np.unique(np.logspace(-6, -1, 11) if deltas is None else np.asarray(deltas, float))
    if len(levels) == 0:
        raise ValueError("deltas is empty. Pass at least one value between 0 and 1.")
    evidence, n_candidates = evidence_of(fitted, tasks, loss, pos_label, n_candidates)
    certificates = [evidence.certificate(delta, n_candidates) for delta in levels.tolist()]
    values, first = np.array(certificates), certificates[0]

    ax, name = panel(ax), "" if label is None else f"{literal(label)}: "
    (line,) = ax.plot(levels, values, marker=".", label=f"{name}certificate")
    measured = np.full(len(levels), first.empirical)
    what = literal(first.loss)
    ax.plot(levels, measured, ":", color=line.get_color(), label=f"{name}measured {what}")
    ax.set(xscale="log", xlabel="δ, the chance that the bound fails")
    label_bound_axis(ax.yaxis, first)
    from_zero(ax)
    ax.legend(loc="lower left", frameon=False)
    return Display(ax, {"delta": levels, "certificate": values, "empirical": first.empirical})
