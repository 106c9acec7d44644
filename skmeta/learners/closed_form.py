"""Ridge regression under several penalties at once, with its exact leave-one-out errors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..networks.support import Support


def ridge_path(
    view: Tensor, residuals: Tensor, support: Support, penalties: Sequence[float], centred: bool
) -> tuple[Tensor, Tensor]:
    """Fit ``residuals`` (tasks, rows, outputs) from ``view`` (tasks, rows, width).

    Penalties are in units of the support's spread. Without ``centred`` there is no intercept.
    Returns heads (tasks, penalties, outputs, width + 1), whose last column is the bias, and each
    output's mean squared leave-one-out error (tasks, penalties, outputs).
    """
    centre = support.mean(view)
    spread = _mean_square(view - centre, support)
    # The floor keeps the rounding errors of a nearly constant view from being blown up.
    floor = (1e-10 if centred else 1e-4) * _mean_square(view, support) + 1e-30
    scale = (spread + floor).rsqrt()
    centre = centre * centred
    inputs = nn.functional.pad((view - centre) * scale, (0, 1), value=float(centred))
    inputs = inputs * support.is_labelled
    solve = _in_rows if inputs.shape[1] <= inputs.shape[2] else _in_columns
    solved, misses = solve(inputs, residuals * support.is_labelled, penalties)
    slopes = solved[..., :-1] * scale.unsqueeze(1)
    biases = solved[..., -1:] - slopes @ centre.mT.unsqueeze(1)
    errors = (misses.square() * support.row_weights.unsqueeze(1)).sum(2)
    return torch.cat([slopes, biases], dim=3), errors


def _in_rows(inputs: Tensor, targets: Tensor, penalties: Sequence[float]) -> tuple[Tensor, Tensor]:
    gram = (inputs @ inputs.mT).double()
    heads = []
    misses = []
    for penalty in penalties:
        inverse = _inverse(gram, penalty)
        duals = inverse @ targets.double()
        heads.append(duals.mT.to(inputs) @ inputs)
        misses.append(duals / inverse.diagonal(dim1=1, dim2=2).unsqueeze(2))
    return torch.stack(heads, 1), torch.stack(misses, 1).to(inputs)


def _in_columns(
    inputs: Tensor, targets: Tensor, penalties: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """The same answers, in time linear in the rows."""
    precise = inputs.double()
    gram = precise.mT @ precise
    heads = []
    misses = []
    for penalty in penalties:
        influences = precise @ _inverse(gram, penalty)
        heads.append(targets.double().mT @ influences)
        leverages = (influences * precise).sum(2, keepdim=True)
        misses.append((targets - precise @ heads[-1].mT) / (1 - leverages))
    return torch.stack(heads, 1).to(inputs), torch.stack(misses, 1).to(inputs)


def _inverse(gram: Tensor, penalty: float) -> Tensor:
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.inv_ex(gram + penalty * identity).inverse


def _mean_square(values: Tensor, support: Support) -> Tensor:
    return support.mean(values.square().sum(2, keepdim=True))
