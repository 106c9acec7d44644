"""Covariances between rows. Kernels add and multiply.

A kernel reads rows through named views, each of shape (members, tasks, rows, width).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

Views = dict[str, Tensor]


class Kernel(ABC):
    """A Kernel gives the prior covariance between a function's values at two rows."""

    @abstractmethod
    def __call__(self, first: Views, second: Views) -> Tensor:
        """Return covariances that broadcast to (members, tasks, first's rows, second's rows)."""

    @abstractmethod
    def diagonal(self, rows: Views) -> Tensor:
        """Return each row's variance, which broadcasts to (members, tasks, rows, 1)."""

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other)

    def __mul__(self, other: "Kernel") -> "Kernel":
        return Product(self, other)


@dataclass(frozen=True, eq=False)
class Sum(Kernel):
    """The sum of two kernels."""

    left: Kernel
    right: Kernel

    def __call__(self, first: Views, second: Views) -> Tensor:
        return self.left(first, second) + self.right(first, second)

    def diagonal(self, rows: Views) -> Tensor:
        return self.left.diagonal(rows) + self.right.diagonal(rows)


@dataclass(frozen=True, eq=False)
class Product(Kernel):
    """The product of two kernels."""

    left: Kernel
    right: Kernel

    def __call__(self, first: Views, second: Views) -> Tensor:
        return self.left(first, second) * self.right(first, second)

    def diagonal(self, rows: Views) -> Tensor:
        return self.left.diagonal(rows) * self.right.diagonal(rows)


@dataclass(frozen=True, eq=False)
class Constant(Kernel):
    """The kernel of a random intercept: the same covariance between all rows."""

    deviation: Tensor

    def __call__(self, first: Views, second: Views) -> Tensor:
        return self.deviation.square()

    def diagonal(self, rows: Views) -> Tensor:
        return self.deviation.square()


@dataclass(frozen=True, eq=False)
class Linear(Kernel):
    """The kernel of random slopes, of deviation 1, on the columns of a view."""

    view: str

    def __call__(self, first: Views, second: Views) -> Tensor:
        return first[self.view] @ second[self.view].mT

    def diagonal(self, rows: Views) -> Tensor:
        return rows[self.view].square().sum(3, keepdim=True)


@dataclass(frozen=True, eq=False)
class Exponential(Kernel):
    """A kernel that falls by a factor of e with each unit of distance in a view."""

    view: str

    def __call__(self, first: Views, second: Views) -> Tensor:
        linear = Linear(self.view)
        norms = linear.diagonal(first) + linear.diagonal(second).mT
        return _closeness(torch.add(norms, linear(first, second), alpha=-2).clamp_min(0))

    def diagonal(self, rows: Views) -> Tensor:
        return _closeness(rows[self.view].new_zeros(()))


def _closeness(square_distances: Tensor) -> Tensor:
    # The offset keeps the slope finite between equal rows.
    return (-(square_distances + 1e-4).sqrt()).exp()
