"""Multi-label prediction, by ridge regression of each label on the network's features.

A softmax over the labels would make them compete. One logistic link, which all labels share, turns
the scores into probabilities. It and the penalty are fitted to leave-one-out scores.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from ..data.containers import column_names, in_column_order, is_table, spelled, to_numpy
from ..learners.blurring import Blur, entry_sizes, parts_of_rows

_PENALTIES = (1.0, 3.0, 0.3, 10.0, 0.1)  # With no row to judge by, the first is taken.
# Until rows say otherwise, a row gets its best label and any that is nearly as good.
_USUAL_LINK = np.array([0.0, 30.0, 3.0])
_PULL = 0.01  # The weight of the penalty that draws a fitted link towards the usual one.
_NOT_INDICATORS = (
    "A 2-D y must hold only 0 and 1, with a column for each label. For lists of labels, use "
    "scikit-learn's MultiLabelBinarizer."
)


@dataclass(frozen=True, eq=False)
class LabelHeads:
    """LabelHeads hold a linear score for each label, and the link from scores to log odds."""

    slopes: np.ndarray  # (features, labels)
    centre: np.ndarray  # The mean of the support's features.
    link: np.ndarray  # Weights of a label's score, of its gap to the row's best, and of 1.

    @classmethod
    def of(cls, features: np.ndarray, indicators: np.ndarray) -> "LabelHeads":
        """Fit the heads under each penalty, and return those that do best on left-out rows."""
        centre = features.mean(0)
        scale = np.sqrt(np.square(features - centre).sum(1).mean()) + 1e-30
        svd = np.linalg.svd((features - centre) / scale, full_matrices=False)
        targets = indicators - indicators.mean(0)
        is_judged = indicators.sum(0) > 1  # A label's only row says nothing when it is left out.
        candidates, losses = [], []
        for penalty in _PENALTIES:
            slopes, left_out_scores = _ridge(svd, targets, penalty)
            # With slopes of one length, a label with few rows can win against those with many.
            lengths = np.linalg.norm(slopes, axis=0) + 1e-12
            inputs = _link_inputs(torch.from_numpy(left_out_scores / lengths)).numpy()
            loss, link = _fit_link(inputs[:, is_judged], indicators[:, is_judged])
            candidates.append(cls(slopes / lengths / scale, centre, link))
            losses.append(loss)
        return candidates[losses.index(min(losses))]

    def blurred(self, features: np.ndarray, blur: Blur) -> "LabelHeads":
        """Return the heads that were fitted to these features, with noise that hides each row."""
        rows = torch.tensor(features)[None]
        heads = torch.tensor(self.slopes).T[None]
        slopes = blur.of_heads(heads, parts_of_rows(heads, rows))[0].T
        part = entry_sizes(rows).max() / len(features)
        centre = blur.of_sums(torch.tensor(self.centre)[None, None], part)[0, 0]
        return replace(self, slopes=slopes.contiguous().numpy(), centre=centre.numpy())

    def logits(self, features: Tensor) -> Tensor:
        """Return log odds (rows, labels) from features (rows, width) in double precision."""
        scores = (features - torch.from_numpy(self.centre)) @ torch.from_numpy(self.slopes)
        return (_link_inputs(scores) * torch.from_numpy(self.link)).sum(2)


def is_multilabel(y: Any) -> bool:
    """Return whether ``y`` has a column for each of several labels. Refuse lists of labels."""
    if hasattr(y, "shape"):
        return len(y.shape) == 2 and y.shape[1] > 1
    is_list = isinstance(y, list | tuple) and len(y) > 0
    if not (is_list and isinstance(y[0], list | tuple | set | np.ndarray)):
        return False
    widths = {np.size(row) for row in y}
    if len(widths) > 1 or isinstance(y[0], set):
        raise ValueError(_NOT_INDICATORS)
    (width,) = widths
    return width > 1


def label_names(y: Any) -> np.ndarray:
    """Return the names of a multi-label target's columns, or their numbers."""
    return np.array(column_names(y)) if is_table(y) else np.arange(np.shape(y)[1])


def read_indicators(y: Any, n_rows: int, names: np.ndarray) -> np.ndarray:
    """Check a multi-label target, and return it as a mask of shape (rows, labels)."""
    if is_table(y) and names.dtype.kind == "U":
        y = in_column_order(y, spelled(names.tolist()))
    values = y.toarray() if hasattr(y, "toarray") else to_numpy(y)
    if values.shape != (n_rows, len(names)):
        raise ValueError(
            f"y has shape {values.shape}, but there are {n_rows} rows and {len(names)} labels. "
            "Give a column of 0 and 1 for each label."
        )
    if not np.isin(values, (0, 1)).all():
        raise ValueError(_NOT_INDICATORS)
    return values.astype(bool)


def _ridge(svd: Any, targets: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """Regress the targets on the features, given the features' singular value decomposition.

    Return the slopes (features, labels), and the scores (rows, labels) that each row would get from
    a fit without it. Those are exact, and need no refit.
    """
    left, singular_values, right = svd
    projected = left.T @ targets
    slopes = right.T @ (projected * (singular_values / (singular_values**2 + penalty))[:, None])
    shrinkage = singular_values**2 / (singular_values**2 + penalty)
    residuals = targets - (left * shrinkage) @ projected
    leverages = left**2 @ shrinkage
    return slopes, targets - residuals / (1 - leverages)[:, None]


def _link_inputs(scores: Tensor) -> Tensor:
    """Return what the link weighs, as (rows, labels, 3): the score, its gap to the best, and 1."""
    behind_best = scores - scores.amax(1, keepdim=True)
    return torch.stack([scores, behind_best, torch.ones_like(scores)], dim=2)


def _fit_link(inputs: np.ndarray, indicators: np.ndarray) -> tuple[float, np.ndarray]:
    """Fit the link by logistic regression, and return its loss and its weights."""
    X, y = inputs.reshape(-1, len(_USUAL_LINK)), indicators.ravel()

    def loss_and_gradient(link: np.ndarray) -> tuple[float, np.ndarray]:
        logits = X @ link
        moved = link - _USUAL_LINK
        loss = (np.logaddexp(0, logits) - y * logits).sum() + _PULL * moved @ moved / 2
        return loss, X.T @ (expit(logits) - y) + _PULL * moved

    bounds = [(0, None), (0, None), (None, None)]  # A higher score never makes a label less likely.
    best = minimize(loss_and_gradient, _USUAL_LINK, jac=True, bounds=bounds)
    return float(best.fun), best.x
