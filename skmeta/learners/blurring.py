"""Noise on what a model keeps of a support whose rows are wide and sparse.

A head, like a class's mean, is a weighted sum of the support's rows. The exact value in a column
shows which rows had that column, so every row could be read back. A little noise ends that.
"""

from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.fingerprints import mix
from ..networks.batch import PADDING, Batch, Support
from ..networks.body import Weights
from ..networks.network import HEAD
from .base import Adapted, identity_like

_STRENGTH = 0.6  # The noise on a sum of one row, over the size of that row's entries.
_TINY = 1e-30


class Kept(IntEnum):
    """The things that get noise of their own. Saved models rely on these numbers."""

    MEMORY_HEADS = 1
    FAMILY_HEADS = 2
    CLASS_MEANS = 3
    LABEL_HEADS = 4
    ONLY_HEAD = 5


class Blur:
    """A Blur adds noise to sums of the rows of some supports.

    ``counts`` (tasks, columns) say in how many rows each column is nonzero. They seed the noise, so
    that a support always gets the same model. A file must not hold them.
    """

    def __init__(self, counts: np.ndarray, kept: Kept) -> None:
        seeds = mix(mix(counts) + np.arange(counts.shape[1], dtype=np.uint64)).sum(1)
        self._generators = [np.random.default_rng([seed, kept]) for seed in seeds.tolist()]

    @classmethod
    def of(cls, rows: Tensor, kept: Kept) -> "Blur":
        """Return the blur for supports (tasks, rows, columns), whose padding is all zeros."""
        return cls(rows.count_nonzero(1).cpu().numpy(), kept)

    @classmethod
    def of_one(cls, rows: Any, kept: Kept) -> "Blur":
        """Return the blur for one support, as an array or a sparse matrix."""
        return cls(_counts(rows), kept)

    def of_heads(self, heads: Tensor, parts: Tensor) -> Tensor:
        """Blur heads (tasks, heads, width), given what each row adds to an entry of each.

        Rows of unequal weights help to hide each other, so more of them need less noise.
        """
        largest = parts.abs().amax(2, keepdim=True)
        squares = (parts / (largest + _TINY)).square()
        n_weighty_rows = squares.sum(2).square() / (squares.square().sum(2) + _TINY)
        # A reader could pool the heads that show a row, so together they may show as much as one.
        # Variances in proportion to the heads' sizes achieve that with the least noise.
        pooled = (largest * squares).sum(1, keepdim=True).amax(2, keepdim=True)
        sizes = (largest * pooled).sqrt()
        return self.of_sums(heads, sizes / n_weighty_rows.clamp_min(1).unsqueeze(2))

    def of_sums(self, sums: Tensor, sizes: Tensor) -> Tensor:
        """Add noise to sums (tasks, sums, width), to hide parts of these sizes (tasks, sums, 1)."""
        noise = np.stack([rng.standard_normal(sums.shape[1:]) for rng in self._generators])
        return sums + _STRENGTH * sizes.to(sums) * torch.from_numpy(noise).to(sums)


def with_blurred_head(start: Weights, adapted: Adapted, support: Support, batch: Batch) -> Adapted:
    """Blur what adapting has added to the network's head. A family and a memory blur their own.

    Wide rows are nearly at right angles, so a row's weight in that sum follows their dot product.
    Unlike `parts_of_rows`, that takes linear time, and lets the rows stay sparse.
    """
    if adapted.weights.get(HEAD) is start.get(HEAD):
        return adapted
    if "scored" in adapted.report:  # The rows that certify the task must not sway its noise.
        support = support.only(~adapted.report["scored"].numpy())
    indices = zip(batch.support.index, support.labels != PADDING, strict=True)
    counts = [_counts(batch.rows[index[is_used]]) for index, is_used in indices]
    blur = Blur(np.concatenate(counts), Kept.ONLY_HEAD)

    slopes, bias = adapted.weights[HEAD].split([support.inputs.shape[2], 1], dim=2)
    move = slopes - start[HEAD][..., :-1]
    products = (support.inputs @ move.mT * support.is_labelled).mT
    shares = products / (products.abs().amax(2, keepdim=True) + _TINY)
    slopes = blur.of_heads(slopes, shares * entry_sizes(move).unsqueeze(2))
    return replace(adapted, weights=adapted.weights | {HEAD: torch.cat([slopes, bias], dim=2)})


def _counts(rows: Any) -> np.ndarray:
    return np.reshape(np.asarray((rows != 0).sum(0)), (1, -1))


def parts_of_rows(heads: Tensor, features: Tensor) -> Tensor:
    """Return what each of the rows (tasks, rows, width) adds to an entry of each head.

    The rows' weights are found by least squares, on whichever side is the shorter.
    """
    heads, features = heads.double(), features.double()
    ridge = 1e-3 * features.square().sum(2, keepdim=True).amax(1, keepdim=True) + _TINY

    def solve(gram: Tensor, right: Tensor) -> Tensor:
        return torch.linalg.solve_ex(gram + ridge * identity_like(gram), right).result

    if features.shape[1] <= features.shape[2]:
        weights = solve(features @ features.mT, features @ heads.mT)
    else:
        weights = features @ solve(features.mT @ features, heads.mT)
    return weights.mT * entry_sizes(features).unsqueeze(1)


def entry_sizes(features: Tensor) -> Tensor:
    """Return the size of the entries that make up most of each row's length."""
    squares = features.square()
    return (squares.square().sum(-1) / (squares.sum(-1) + _TINY)).sqrt()
