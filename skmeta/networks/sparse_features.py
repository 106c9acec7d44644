"""The built-in perceptron's features of many wide, sparse rows, without making them dense.

Centring fills every cell, but with the same value down a column. So the features stay a sparse
matrix plus one of low rank, and a linear head needs only products with them.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .modules import MLP

_ROWS_PER_BLOCK = 32


@dataclass(frozen=True, eq=False)
class SparseFeatures:
    """Stands in for a tensor (1, rows, features), which is ``[cells + left @ right | dense]``.

    The wide columns come from the rows, and the narrow ``dense`` ones from the hidden layers.
    It can be scaled, shifted by a row, padded, summed and multiplied, and nothing else.
    """

    coordinates: Tensor  # (2, cells): the row and the column of each.
    cells: Tensor
    left: Tensor  # (rows, rank)
    right: Tensor  # (rank, columns)
    dense: Tensor  # (rows, narrow columns)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([1, len(self.dense), self.right.shape[1] + self.dense.shape[1]])

    @property
    def mT(self) -> "_Transposed":
        return _Transposed(self)

    def __len__(self) -> int:
        return 1

    def detach(self) -> "SparseFeatures":
        return self

    def __mul__(self, factors: Tensor) -> "SparseFeatures":
        """Multiply by a factor for each row, or by one for each column."""
        if factors.shape[-1] == 1:
            by_row = factors.reshape(-1, 1).expand(len(self.dense), 1)
            cells = self.cells * by_row[self.coordinates[0], 0]
            return replace(self, cells=cells, left=self.left * by_row, dense=self.dense * by_row)
        wide, narrow = self._split_columns(factors.reshape(1, self.shape[2]))
        cells = self.cells * wide[0, self.coordinates[1]]
        return replace(self, cells=cells, right=self.right * wide, dense=self.dense * narrow)

    def __sub__(self, row: Tensor) -> "SparseFeatures":
        """Subtract one row from every row, which raises the rank by one."""
        wide, narrow = self._split_columns(row.reshape(1, self.shape[2]))
        left = nn.functional.pad(self.left, (0, 1), value=-1.0)
        return replace(
            self, left=left, right=torch.cat([self.right, wide]), dense=self.dense - narrow
        )

    def sum(self, dim: int, keepdim: bool) -> Tensor:
        """Sum over the rows, which is the only sum supported."""
        assert dim == 1 and keepdim
        return self.dense.new_ones(1, 1, len(self.dense)) @ self

    def square(self) -> "_Squares":
        """Return the squares, which can only be summed along each row."""
        return _Squares(self)

    def __matmul__(self, other: Any) -> Tensor:
        if isinstance(other, _Transposed):
            starts = range(0, other.features.shape[1], _ROWS_PER_BLOCK)
            return torch.cat(
                [self @ other.features.dense_rows(start).mT for start in starts], dim=2
            )
        wide, narrow = (piece.T for piece in self._split_columns(other[0].T))
        product = torch.sparse.mm(self._sparse_cells(), wide) + self.left @ (self.right @ wide)
        return (product + self.dense @ narrow)[None]

    def __rmatmul__(self, other: Tensor) -> Tensor:
        weights = other[0]
        wide = (
            torch.sparse.mm(self._sparse_cells().T, weights.T).T + weights @ self.left @ self.right
        )
        return torch.cat([wide, weights @ self.dense], dim=1)[None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is torch.baddbmm:
            return args[0] + args[1] @ args[2]
        if function is nn.functional.pad and args[1] == (0, 1):
            return replace(args[0], dense=function(args[0].dense, *args[1:], **kwargs))
        return NotImplemented  # Python then tries `__rmatmul__`.

    def _split_columns(self, columns: Tensor) -> tuple[Tensor, ...]:
        return columns.split([self.right.shape[1], self.dense.shape[1]], dim=1)

    def _sparse_cells(self) -> Tensor:
        shape = len(self.dense), self.right.shape[1]
        return torch.sparse_coo_tensor(self.coordinates, self.cells, shape, check_invariants=False)

    def dense_rows(self, start: int) -> Tensor:
        """Return one block of rows, from ``start``, as a real tensor (1, rows, features)."""
        rows = slice(start, start + _ROWS_PER_BLOCK)
        block = self.left[rows] @ self.right
        inside = (self.coordinates[0] >= start) & (self.coordinates[0] < rows.stop)
        block[self.coordinates[0, inside] - start, self.coordinates[1, inside]] += self.cells[
            inside
        ]
        return torch.cat([block, self.dense[rows]], dim=1)[None]


@dataclass(frozen=True, eq=False)
class _Transposed:
    """The transpose of sparse features, which can only be multiplied."""

    features: SparseFeatures
    __torch_function__ = SparseFeatures.__torch_function__

    def __matmul__(self, other: Any) -> Tensor:
        if isinstance(other, SparseFeatures):
            starts = range(0, other.shape[1], _ROWS_PER_BLOCK)
            return sum(self.features.dense_rows(i).mT @ other.dense_rows(i) for i in starts)  # type: ignore[return-value]
        return (other.mT @ self.features).mT

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return (self.features @ other.mT).mT


@dataclass(frozen=True, eq=False)
class _Squares:
    """The squares of sparse features, which can only be summed along each row."""

    features: SparseFeatures

    def sum(self, dim: int, keepdim: bool) -> Tensor:
        assert dim == 2 and keepdim
        features = self.features
        rows, columns = features.coordinates
        left = features.left.double()
        right = features.right.double()
        low_rank_at_cells = (left[rows] * right.T[columns]).sum(1)
        totals = ((left @ (right @ right.T)) * left).sum(1) + features.dense.square().sum(1)
        totals.index_add_(0, rows, features.cells * (features.cells + 2 * low_rank_at_cells))
        return totals.clamp_min(0).to(features.dense).view(1, -1, 1)


def sparse_features(module: MLP, weights: dict[str, Tensor], rows: Any) -> SparseFeatures:
    """Return a wide module's features of a CSR matrix, in evaluation mode, under these weights."""
    like = weights["log_gain"]
    rows = rows.tocoo()
    rows.sum_duplicates()
    coordinates = (
        torch.stack([torch.tensor(rows.row), torch.tensor(rows.col)]).to(like.device).long()
    )
    standardized_zeros = module.standardize(torch.zeros_like(like))
    standardized_cells = module.standardize.of_cells(
        torch.tensor(rows.data).to(like), coordinates[1]
    )
    ones = like.new_ones(rows.shape[0], 1)
    scaled = SparseFeatures(
        coordinates,
        standardized_cells - standardized_zeros[coordinates[1]],
        ones,
        standardized_zeros[None],
        ones[:, :0],
    )
    columns = scaled * like.exp()
    lengths = columns.square().sum(2, keepdim=True).sqrt().clamp_min(1e-12)
    columns = columns * (math.sqrt(len(like)) / lengths)
    hidden: Any = scaled
    for layer in range(0, len(module.layers), 2):  # Each linear layer is followed by a ReLU.
        matrix = weights[f"layers.{layer}.weight"]
        hidden = (hidden @ matrix.T[None] + weights[f"layers.{layer}.bias"]).relu()
    return replace(columns, dense=hidden[0]) if len(module.layers) else columns
