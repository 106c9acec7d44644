"""The meta-learned network: a body, a linear head, and the Gaussian over their weights."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import cast

import numpy as np
import torch
from scipy.sparse import issparse
from torch import Tensor, nn

from ..likelihoods import Likelihood
from .batch import PADDING, Batch, Stage, Support, rows_as_tensor
from .body import PREFIX, Body, Weights
from .modules import MLP
from .sparse_features import sparse_features

HEAD = "head"  # (tasks, classes, width + 1); the last column is the bias.
# Past this, joining the gradients of support and queries costs more than a second pass.
_JOINT_ROWS = 2048
_MOST_DENSE_VALUES = 2**21


class Network(nn.Module):
    """Maps weights and rows to logits, or to standardised numbers.

    ``n_outputs`` is None if labels are per task; the head then exists only after adaptation.
    With ``unit_inputs``, what enters the adapted layers is rescaled to norm at most 1. With
    ``by_cosine``, a start from the class means compares their directions.
    """

    like: Tensor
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
        self.register_buffer("like", torch.zeros((), dtype=body.dtype), persistent=False)

    def inputs(
        self, weights: Weights, batch: Batch, *indices: np.ndarray, as_rows: bool = False
    ) -> list[Tensor]:
        """The rows at each (tasks, rows) index, after all of the network that does not adapt.

        ``as_rows`` stops before the body, after any frozen layers.
        """
        if self._keeps_sparse(batch, indices):
            own = {name.removeprefix(PREFIX): weights[name][0] for name in self.body.names}
            rows = batch.rows[np.maximum(indices[0][0], 0)]
            return [cast(Tensor, sparse_features(cast(MLP, self.body.module), own, rows))]
        if len(indices) > 1 and indices[1].size > _JOINT_ROWS and not self.body.updates_norms:
            return [self.inputs(weights, batch, index, as_rows=as_rows)[0] for index in indices]
        flat = np.concatenate([index.ravel() for index in indices])
        spread = None
        if flat.min() == PADDING:  # Padding is not worth a pass: it repeats the row before it.
            is_real = flat != PADDING
            spread = np.maximum(np.cumsum(is_real) - 1, 0)
            flat = flat[is_real] if is_real.any() else np.zeros(1, int)
        values = rows_as_tensor(batch.rows, flat, self.like.device)
        if batch.stage == Stage.RAW:
            values = self.body.encode(values)
        needs_body = batch.stage < Stage.FEATURES and not (self.body_adapts or as_rows)
        is_shared = all(len(weights[name]) == 1 for name in self.body.names)
        if needs_body and is_shared:
            values = self.body.shared(weights, values)
        if spread is not None:
            values = values.index_select(0, torch.from_numpy(spread).to(values.device))
        parts = values.split([index.size for index in indices]) if indices[1:] else [values]
        shaped = [p.view(*i.shape, *p.shape[1:]) for p, i in zip(parts, indices, strict=True)]
        if needs_body and not is_shared:
            return [self.body.per_task(weights, part) for part in shaped]
        return shaped

    def _keeps_sparse(self, batch: Batch, indices: Sequence[np.ndarray]) -> bool:
        """Whether these are one task's sparse rows, too many to make dense, outside training."""
        if not (self.may_keep_sparse and issparse(batch.rows) and len(indices) == 1):
            return False
        n_tasks, n_rows = indices[0].shape
        module = self.body.module
        is_large = n_tasks == 1 and n_rows * batch.rows.shape[1] > _MOST_DENSE_VALUES
        is_plain = type(module) is MLP and module.is_wide and not self.body.has_encoder
        is_fixed = not (self.body_adapts or self.unit_inputs or torch.is_grad_enabled())
        return is_large and is_plain and is_fixed and self.like.is_cpu

    def features(self, weights: Weights, inputs: Tensor) -> Tensor:
        if not self.body_adapts:
            return inputs
        if self.unit_inputs:
            inputs = inputs.flatten(2)
            inputs = inputs / inputs.norm(dim=2, keepdim=True).clamp_min(1)
        return self.body.per_task(weights, inputs)

    def head_inputs(self, features: Tensor) -> Tensor:
        """What the head's matrix multiplies."""
        with_one = nn.functional.pad(features, (0, 1), value=1.0)
        return with_one * self._rescaling(features) if self._rescales else with_one

    def outputs(self, weights: Weights, inputs: Tensor) -> Tensor:
        return self.apply_head(weights[HEAD], self.features(weights, inputs))

    def apply_head(self, head: Tensor, features: Tensor) -> Tensor:
        matrix, bias = head.expand(len(features), -1, -1).mT.split([self.width, 1], dim=1)
        logits = torch.baddbmm(bias, features, matrix)
        return logits * self._rescaling(features) if self._rescales else logits

    def shared_head(self, weights: Weights, support: Support) -> Tensor:
        """The head before it has seen the support: learned if labels are shared, else zero."""
        n_tasks, _, n_classes = support.targets.shape
        return weights.get(HEAD, self.like).expand(n_tasks, n_classes, self.width + 1)

    @property
    def _rescales(self) -> bool:
        return self.unit_inputs and not self.body_adapts

    @staticmethod
    def _rescaling(features: Tensor) -> Tensor:
        return (features.square().sum(2, keepdim=True) + 1).rsqrt()


def _matching_names(adapt_params: str | Sequence[str], body_names: list[str]) -> list[str]:
    if isinstance(adapt_params, str):
        adapt_params = ["*" if adapt_params == "all" else adapt_params]
    shown = {name: name.removeprefix(PREFIX) for name in [*body_names, HEAD]}
    chosen: set[str] = set()
    for pattern in adapt_params:
        found = {
            name
            for name, short in shown.items()
            if fnmatchcase(short, pattern)
            or (pattern != HEAD and fnmatchcase(short, pattern + ".*"))
        }
        if not found and pattern.startswith(HEAD + "."):
            found = {HEAD} if pattern == "head.*" else set()
        if not found:
            raise ValueError(
                f"adapt_params pattern {pattern!r} matches no trainable parameter. The names are "
                f"{list(shown.values())}."
            )
        chosen |= found
    return [name for name in shown if name in chosen]


class GaussianWeights(nn.Module):
    """All weights as one flat vector, so that an optimizer step is a few large operations.

    The posterior's mean is ``prior_mean + prior_std * shift_unit * shift``. Adam moves every
    coordinate by about its learning rate whatever the gradient, and counting the shift in prior
    widths keeps that jitter from running up the KL.
    """

    prior_std: Tensor
    shift_unit: Tensor

    def __init__(self, initial: dict[str, Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.shapes = {name: tuple(value.shape) for name, value in initial.items()}
        self.sizes = [value.numel() for value in initial.values()]
        flat = torch.cat([torch.zeros(0), *(value.flatten() for value in initial.values())]).to(
            dtype
        )
        self.prior_mean = nn.Parameter(flat)
        self.shift = nn.Parameter(torch.zeros_like(flat))
        self.log_scale = nn.Parameter(torch.zeros_like(flat))
        self.register_buffer("prior_std", torch.zeros_like(flat))
        self.register_buffer("shift_unit", flat.new_tensor(1.0))

    def __len__(self) -> int:
        return len(self.prior_mean)

    def named(self, flat: Tensor) -> Weights:
        """Views of flat weights, which have shape (size,) or (tasks, size)."""
        flat = flat.unsqueeze(0) if flat.ndim == 1 else flat
        parts = zip(self.shapes.items(), flat.split(self.sizes, dim=1), strict=True)
        return {name: part.view(len(flat), *shape) for (name, shape), part in parts}

    def typical_sizes(self) -> Tensor:
        """For each weight, the root mean square of its tensor under the prior's mean."""
        parts = self.prior_mean.detach().split(self.sizes)
        sizes = [part.square().mean().sqrt().clamp_min(0.05).expand(len(part)) for part in parts]
        return torch.cat([self.prior_std[:0], *sizes])

    def draw(self, noise: Tensor) -> Tensor:
        standard = torch.addcmul(self.shift_unit * self.shift, self.log_scale.exp(), noise)
        return torch.addcmul(self.prior_mean.detach(), self.prior_std, standard)

    def kl(self) -> Tensor:
        return standard_kl(self.shift_unit * self.shift, self.log_scale).sum()

    def exact_kl(self) -> float:
        return float(standard_kl(*self._in_float64()).sum())

    def final_draw(self, seed: int) -> tuple[Tensor, float]:
        """One draw, and the log of the posterior's density over the prior's there."""
        shift, log_scale = self._in_float64()
        noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(len(self)))
        with torch.no_grad():
            weights = self.draw(noise.to(self.shift))
        return weights, float(log_density_ratio(shift, log_scale, noise).sum())

    def _in_float64(self) -> tuple[Tensor, Tensor]:
        shift, log_scale = self.shift_unit * self.shift, self.log_scale
        return shift.detach().cpu().double(), log_scale.detach().cpu().double()


def standard_kl(shift: Tensor, log_scale: Tensor) -> Tensor:
    """KL from N(shift, exp(log_scale)^2) to N(0, 1), for each coordinate."""
    return (shift.square() + (2 * log_scale).expm1()) / 2 - log_scale


def log_density_ratio(shift: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor:
    """The log ratio of those two densities at the point ``shift + exp(log_scale) noise``."""
    return ((shift + log_scale.exp() * noise).square() - noise.square()) / 2 - log_scale
