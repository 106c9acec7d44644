"""What a certificate is made of, beside the test error."""

from textwrap import fill
from typing import Any

from ..bounds._certificate import SCALED_LOSS, Certificate, as_percentage
from ..estimators.few_shot import FewShotClassifier
from ..estimators.wrappers import unwrap_fitted
from ._canvas import BLUE, GREY, ORANGE, PINK, as_percent, literal, panel
from ._certified import certificate_of
from ._display import Display


def plot_certificate(
    fitted: Any,
    X: Any = None,
    y: Any = None,
    *,
    delta: float = 0.05,
    n_candidates: int = 1,
    ax: Any = None,
) -> Display:
    """Draw a certificate as the sum of its parts, beside the error on test data.

    Parameters
    ----------
    fitted : skmeta estimator, a pipeline or search that ends in one, or FewShotClassifier
        Or a finished `skmeta.Certificate`, as from `skmeta.certify`, which is drawn as it is.
    X, y : optional
        Test tasks; or test rows and their labels, if ``fitted`` classifies rows.
    delta, n_candidates
        As in `skmeta.get_certificate`.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"certificate"`` and ``"test_error"``, which is None without ``X``.
    """
    is_finished = isinstance(fitted, Certificate)
    if is_finished and (X is not None or n_candidates != 1):
        raise ValueError("A Certificate is drawn as it is. Leave out X and n_candidates.")
    certificate = fitted if is_finished else certificate_of(fitted, delta, n_candidates)
    test_error = None if X is None else 1 - _accuracy(fitted, X, y)
    is_scaled = certificate.loss == SCALED_LOSS
    parts = [
        (f"Measured {'loss' if is_scaled else 'error'}", certificate.empirical, BLUE),
        ("Complexity", certificate.complexity, ORANGE),
        *([("Stability", certificate.stability, PINK)] if is_scaled else []),
    ]
    heading = "Certificate\n(scaled loss)" if is_scaled else "Certificate"
    rows = [(heading, float(certificate), f"≤ {as_percentage(certificate)}")]
    if is_scaled and (implied := certificate.error_bound) is not None:
        # A scaled loss does not compare with the test error, but this does.
        rows.append(("Implied error bound", implied, f"≤ {as_percentage(implied)}"))
    if test_error is not None:
        rows.append(("Test error", test_error, f"{test_error:.1%}"))
    title = [fill(line, 72) for line in str(certificate).splitlines()]

    ax = panel(ax, (6.4, 1.1 + 0.5 * len(rows) + 0.25 * len(title)))
    left = 0.0
    for name, width, colour in parts:
        ax.barh(0, width, 0.6, left, color=colour, label=f"{name} {width:.1%}")
        left += width
    for place, (_, value, text) in enumerate(rows):
        if place:
            ax.barh(place, value, 0.6, color=GREY)
        ax.annotate(text, (value, place), (4, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(rows)), [name for name, *_ in rows])
    # The empty band under the last bar holds the legend.
    ax.set(xlim=(0, 1.2 * max(value for _, value, _ in rows)), ylim=(len(rows) + 0.2, -0.5))
    as_percent(ax.xaxis)
    ax.legend(loc="lower left", ncols=3, frameon=False, fontsize="small", columnspacing=1)
    ax.set_title(literal("\n".join(title)), loc="left", fontsize="small")
    return Display(ax, {"certificate": certificate, "test_error": test_error})


def _accuracy(fitted: Any, X: Any, y: Any) -> float:
    if isinstance(fitted, FewShotClassifier):
        if y is None:
            raise ValueError("An adapted classifier is tested on rows. Pass both X and y.")
        return float(fitted.score(X, y))
    # A search's own `score` is its scorer's, which need not be the accuracy.
    found = unwrap_fitted(fitted, "plot_certificate")
    return found.estimator.score(found.transform(X), y)
