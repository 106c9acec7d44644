"""The meta-learned network: a body, a linear head, and the Gaussian over their weights."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, cast

import numpy as np
import torch
from scipy.sparse import issparse
from torch import Tensor, nn

from .batch import PADDING, Batch, Stage, Support, rows_as_tensor
from .body import PREFIX, Body, Weights
from .likelihoods import Likelihood
from .memory import Memory
from .modules import MLP
from .sparse_features import sparse_features

HEAD = "head"  # (tasks, classes, width + 1); the last column is the bias.
# Past this, joining the gradients of support and queries costs more than a second pass.
_MOST_JOINT_QUERIES = 2048
_MOST_DENSE_VALUES = 2**21  # Sparse rows with more cells than this are not made dense.


class Network(nn.Module):
    """Maps weights and rows to logits, or to standardised numbers.

    ``adapted`` names the weights that adapt to a task, and ``width`` counts the body's features.
    ``n_outputs`` is None if labels are per task; the head then exists only after adaptation.
    With ``unit_inputs``, what enters the adapted layers is rescaled to norm at most 1. With
    ``by_cosine``, a start from the class means compares their directions. A ``memory`` reads the
    body's features. A ``partner`` is a whole trained model that joins a family of priors. With
    ``blurs``, what is kept of a support gets noise that hides its rows.
    """

    like: Tensor  # A scalar zero with the network's dtype and device, as in `tensor.to(like)`.
    may_keep_sparse = False  # Whether its learner takes `SparseFeatures` in place of a tensor.

    def __init__(
        self,
        body: Body,
        width: int,
        n_outputs: int | None,
        likelihood: Likelihood,
        adapt_params: str | Sequence[str],
        unit_inputs: bool = False,
        by_cosine: bool = False,
        memory: Memory | None = None,
        partner: Any = None,
        blurs: bool = False,
    ) -> None:
        super().__init__()
        self.body = body
        self.width = width
        self.n_outputs = n_outputs
        self.likelihood = likelihood
        self.adapted = _matching_names(adapt_params, body.names)
        self.body_adapts = self.adapted != [HEAD]
        self.unit_inputs = unit_inputs
        self.by_cosine = by_cosine
        self.memory = memory
        self.partner = partner
        self.blurs = blurs
        self.register_buffer("like", torch.zeros((), dtype=body.dtype), persistent=False)

    def inputs(
        self, weights: Weights, batch: Batch, *indices: np.ndarray, as_rows: bool = False
    ) -> list[Tensor]:
        """Return what a learner starts from: a tensor (tasks, rows, ...) for each index.

        An index, such as ``batch.support.index``, has shape (tasks, rows). The tensor holds the
        body's features if only the head adapts. It holds rows that have passed just the frozen
        layers if the body adapts too, or with ``as_rows``, for a learner that runs the body itself.
        ``batch.stage`` says which layers the batch's rows have passed already.
        """
        # Two shortcuts, which save memory or time and give the same values.
        if self._keeps_sparse(batch, indices):
            return [self._sparse_inputs(weights, batch, indices[0])]
        if self._is_faster_in_separate_passes(indices):
            return [self.inputs(weights, batch, index, as_rows=as_rows)[0] for index in indices]

        # Padding is left out of the work, and `places` puts it back.
        rows, places = self._through_frozen_layers(batch, indices)
        are_features = batch.stage == Stage.FEATURES  # Computed in advance; never with `as_rows`.
        learner_runs_body = self.body_adapts or as_rows
        if are_features or learner_runs_body:
            return _arranged_by_task(rows, places, indices)
        return self._through_body(weights, rows, places, indices)

    def _through_frozen_layers(
        self, batch: Batch, indices: Sequence[np.ndarray]
    ) -> tuple[Tensor, np.ndarray | None]:
        """Return the indexed rows end to end, and the places that `_arranged_by_task` needs."""
        real_index, places = _without_padding(indices)
        rows = rows_as_tensor(batch.rows, real_index, self.like.device)
        if batch.stage == Stage.RAW:  # At any later stage, they have passed those layers already.
            rows = self.body.encode(rows)
        return rows, places

    def _through_body(
        self,
        weights: Weights,
        rows: Tensor,
        places: np.ndarray | None,
        indices: Sequence[np.ndarray],
    ) -> list[Tensor]:
        """Return the rows' features by task: in one pass if all tasks have the same weights."""
        if all(len(weights[name]) == 1 for name in self.body.names):
            return _arranged_by_task(self.body.shared(weights, rows), places, indices)
        rows_by_index = _arranged_by_task(rows, places, indices)
        return [self.body.per_task(weights, task_rows) for task_rows in rows_by_index]

    def _is_faster_in_separate_passes(self, indices: Sequence[np.ndarray]) -> bool:
        """Return whether supports and queries should go through the body apart."""
        if len(indices) == 1 or self.body.updates_norms:  # Batch statistics need all rows at once.
            return False
        return indices[1].size > _MOST_JOINT_QUERIES

    def _sparse_inputs(self, weights: Weights, batch: Batch, index: np.ndarray) -> Tensor:
        """Return one task's features as `SparseFeatures`, which stand in for a tensor."""
        parameters = {name.removeprefix(PREFIX): weights[name][0] for name in self.body.names}
        rows = batch.rows[np.maximum(index[0], 0)]
        return cast(Tensor, sparse_features(cast(MLP, self.body.module), parameters, rows))

    def _keeps_sparse(self, batch: Batch, indices: Sequence[np.ndarray]) -> bool:
        """Return whether these are one task's many sparse rows, which need not be made dense."""
        if not (self.may_keep_sparse and issparse(batch.rows) and len(indices) == 1):
            return False
        n_tasks, n_rows = indices[0].shape
        module = self.body.module
        is_large = n_tasks == 1 and n_rows * batch.rows.shape[1] > _MOST_DENSE_VALUES
        is_plain = type(module) is MLP and module.is_wide and not self.body.has_encoder
        is_fixed = not (self.body_adapts or self.unit_inputs or torch.is_grad_enabled())
        return is_large and is_plain and is_fixed and self.like.is_cpu

    def features(self, weights: Weights, inputs: Tensor) -> Tensor:
        """Return the features (tasks, rows, width) of what `inputs` gave."""
        if not self.body_adapts:
            return inputs
        if self.unit_inputs:
            inputs = inputs.flatten(2)
            inputs = inputs / inputs.norm(dim=2, keepdim=True).clamp_min(1)
        return self.body.per_task(weights, inputs)

    def head_inputs(self, features: Tensor) -> Tensor:
        """Return what the head's matrix multiplies: the features, and a 1 for the bias."""
        with_one = nn.functional.pad(features, (0, 1), value=1.0)
        return with_one * self._rescaling(features) if self._rescales else with_one

    def outputs(self, weights: Weights, inputs: Tensor) -> Tensor:
        """Return the outputs (tasks, rows, outputs) for what `inputs` gave."""
        return self.apply_head(weights[HEAD], self.features(weights, inputs))

    def apply_head(self, head: Tensor, features: Tensor) -> Tensor:
        """Return the outputs (tasks, rows, outputs) of each task's head on its features."""
        matrix, bias = head.expand(len(features), -1, -1).mT.split([self.width, 1], dim=1)
        logits = torch.baddbmm(bias, features, matrix)
        return logits * self._rescaling(features) if self._rescales else logits

    def shared_head(self, weights: Weights, support: Support) -> Tensor:
        """Return the head before adaptation: the learned one if labels are shared, else zero."""
        n_tasks, _, n_classes = support.targets.shape
        return weights.get(HEAD, self.like).expand(n_tasks, n_classes, self.width + 1)

    @property
    def _rescales(self) -> bool:
        return self.unit_inputs and not self.body_adapts

    @staticmethod
    def _rescaling(features: Tensor) -> Tensor:
        """Return the factor that gives each row's features, with the bias's 1, a norm of 1."""
        return (features.square().sum(2, keepdim=True) + 1).rsqrt()


def _without_padding(indices: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """Join the indices into one, leaving out the padding, which is not worth computing.

    Also return, for every entry of the indices, which of the kept rows fills it: padding repeats
    the row before it. That is None if there is no padding.
    """
    joined = np.concatenate([index.ravel() for index in indices])
    is_real = joined != PADDING
    if is_real.all():
        return joined, None
    places = np.maximum(np.cumsum(is_real) - 1, 0)
    if not is_real.any():  # Any row can fill the padding.
        return np.zeros(1, int), places
    return joined[is_real], places


def _arranged_by_task(
    values: Tensor, places: np.ndarray | None, indices: Sequence[np.ndarray]
) -> list[Tensor]:
    """Undo `_without_padding` for the rows' values: return (tasks, rows, ...) for each index."""
    if places is not None:
        values = values.index_select(0, torch.from_numpy(places).to(values.device))
    row_shape = values.shape[1:]
    if len(indices) == 1:
        return [values.view(*indices[0].shape, *row_shape)]
    pieces = values.split([index.size for index in indices])
    return [
        piece.view(*index.shape, *row_shape) for piece, index in zip(pieces, indices, strict=True)
    ]


def _matching_names(adapt_params: str | Sequence[str], body_names: list[str]) -> list[str]:
    """Return the names of the weights that ``adapt_params`` selects, with the head last."""
    if isinstance(adapt_params, str):
        adapt_params = ["*" if adapt_params == "all" else adapt_params]
    users_names = {name: name.removeprefix(PREFIX) for name in [*body_names, HEAD]}
    chosen: set[str] = set()
    for pattern in adapt_params:
        matches = {
            name for name, users_name in users_names.items() if _matches(users_name, pattern)
        }
        if not matches and pattern == "head.*":
            matches = {HEAD}
        if not matches:
            raise ValueError(
                f"adapt_params pattern {pattern!r} matches no trainable parameter. The names are "
                f"{list(users_names.values())}."
            )
        chosen |= matches
    return [name for name in users_names if name in chosen]


def _matches(name: str, pattern: str) -> bool:
    """Return whether the pattern names this parameter, or a layer that holds it."""
    if fnmatchcase(name, pattern):
        return True
    return pattern != HEAD and fnmatchcase(name, pattern + ".*")


class GaussianWeights(nn.Module):
    """A diagonal Gaussian prior and posterior over everything that is meta-learned.

    All weights form one flat vector, so that an optimizer step is a few large operations.

    The posterior's mean is ``prior_mean + prior_std * shift_unit * shift``. Adam moves every
    coordinate by about its learning rate whatever the gradient, and counting the shift in prior
    widths keeps that jitter from running up the KL.
    """

    prior_std: Tensor
    shift_unit: Tensor

    def __init__(
        self,
        initial: dict[str, Tensor],
        dtype: torch.dtype,
        shift_units: dict[str, float] | None = None,
    ) -> None:
        super().__init__()
        self.shapes = {name: tuple(value.shape) for name, value in initial.items()}
        self.sizes = [value.numel() for value in initial.values()]
        pieces = [value.flatten() for value in initial.values()]
        flat = torch.cat([torch.zeros(0), *pieces]).to(dtype)  # There may be no weights at all.
        self.prior_mean = nn.Parameter(flat)
        self.shift = nn.Parameter(torch.zeros_like(flat))
        self.log_scale = nn.Parameter(torch.zeros_like(flat))
        self.register_buffer("prior_std", torch.zeros_like(flat))
        self.register_buffer("shift_unit", flat.new_ones(len(flat) if shift_units else ()))
        for name, unit in (shift_units or {}).items():
            self.named(self.shift_unit)[name].fill_(unit)

    def __len__(self) -> int:
        return len(self.prior_mean)

    def named(self, flat: Tensor) -> Weights:
        """Return views, by name, of flat weights of shape (size,) or (tasks, size)."""
        flat = flat.unsqueeze(0) if flat.ndim == 1 else flat
        pieces = zip(self.shapes.items(), flat.split(self.sizes, dim=1), strict=True)
        return {name: piece.view(len(flat), *shape) for (name, shape), piece in pieces}

    def typical_sizes(self) -> Tensor:
        """Return, for each weight, the root mean square of its tensor under the prior's mean."""
        pieces = self.prior_mean.detach().split(self.sizes)
        sizes = [
            piece.square().mean().sqrt().clamp_min(0.05).expand(len(piece)) for piece in pieces
        ]
        return torch.cat([self.prior_std[:0], *sizes])

    def draw(self, noise: Tensor) -> Tensor:
        """Turn standard normal noise into flat weights drawn from the posterior."""
        standard = torch.addcmul(self.shift_unit * self.shift, self.log_scale.exp(), noise)
        return torch.addcmul(self.prior_mean.detach(), self.prior_std, standard)

    def kl(self) -> Tensor:
        """Return the KL from the posterior to the prior, as a tensor to train on."""
        return standard_kl(self.shift_unit * self.shift, self.log_scale).sum()

    def exact_kl(self) -> float:
        """Return the KL from the posterior to the prior in float64, for a certificate."""
        return float(standard_kl(*self._in_float64()).sum())

    def final_draw(self, seed: int) -> tuple[Tensor, float]:
        """Return one draw, and the log of the posterior's density over the prior's there."""
        shift, log_scale = self._in_float64()
        noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(len(self)))
        with torch.no_grad():
            weights = self.draw(noise.to(self.shift))
        return weights, float(log_density_ratio(shift, log_scale, noise).sum())

    def _in_float64(self) -> tuple[Tensor, Tensor]:
        shift, log_scale = self.shift_unit * self.shift, self.log_scale
        return shift.detach().cpu().double(), log_scale.detach().cpu().double()


def standard_kl(shift: Tensor, log_scale: Tensor) -> Tensor:
    """Return the KL from N(shift, exp(log_scale)^2) to N(0, 1), for each coordinate."""
    return (shift.square() + (2 * log_scale).expm1()) / 2 - log_scale


def log_density_ratio(shift: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor:
    """Return the log of the density of N(shift, exp(log_scale)^2) over that of N(0, 1).

    It is taken for each coordinate, at the point ``shift + exp(log_scale) * noise``.
    """
    return ((shift + log_scale.exp() * noise).square() - noise.square()) / 2 - log_scale
