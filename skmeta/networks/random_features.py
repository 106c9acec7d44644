"""Fixed random features, whose dot products stand in for a kernel between rows.

A function in their span is one vector of weights, a *head*, and so needs no row to be kept. They
are drawn from torch's generator when they are built, and are stored as buffers.
"""

import math

import torch
from torch import Tensor, nn

_N_HASHES = 256
_BINS_PER_HASH = 32
_N_RANKS = 1024  # Three to the power of half as many still fits in a double.


class Waves(nn.Module):
    """Sines and cosines for the kernel exp(-sqrt(distance² + ``smoothing``²)).

    That kernel is a mixture of Gaussian ones, each of which has waves of one length (Rahimi and
    Recht 2007). Every octave gets as many, so that near rows are told apart as well as far ones.
    """

    frequencies: Tensor
    phases: Tensor
    amplitudes: Tensor

    def __init__(self, n_columns: int, n_waves: int, smoothing: float) -> None:
        super().__init__()
        lengths = torch.logspace(math.log10(smoothing / 2), math.log10(3), n_waves)
        shares = lengths * (-(lengths.square() + (smoothing / lengths).square()) / 2).exp()
        variances = math.exp(-smoothing) * shares / shares.sum()
        self.register_buffer(
            "frequencies", (torch.randn(n_columns, n_waves) / lengths).repeat(1, 2)
        )
        self.register_buffer("phases", torch.tensor([0, math.pi / 2]).repeat_interleave(n_waves))
        self.register_buffer("amplitudes", variances.sqrt().repeat(2))
        self.width = 2 * n_waves

    def forward(self, rows: Tensor) -> Tensor:
        """Return the features of rows (..., columns). They have no gradient."""
        angles = rows.detach() @ self.frequencies.to(rows)
        return angles.add_(self.phases.to(rows)).cos_().mul_(self.amplitudes.to(rows))


class MinHashes(nn.Module):
    """Signs in bins, for the square of the Tanimoto similarity of two rows' nonzero columns.

    Under a random ranking of the columns, two rows have the same top column with a chance equal
    to that similarity (Broder 1997). Each hash joins the top columns of two rankings.
    """

    powers: Tensor
    codes: Tensor  # For each rank and hash, two random numbers. Their sum is a bin and a sign.
    width = _N_HASHES * _BINS_PER_HASH

    def __init__(self) -> None:
        super().__init__()
        ranks = torch.rand(_N_RANKS, _N_HASHES).argsort(0)
        self.register_buffer("powers", 3.0 ** (ranks.double() - _N_RANKS // 2))
        codes = torch.randint(2 * _BINS_PER_HASH, (2, _N_RANKS, _N_HASHES))
        self.register_buffer("codes", codes.to(torch.uint8))

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the places and the values of the nonzero features, each as (rows, hashes)."""
        is_present = folded(rows.abs(), _N_RANKS) > 0
        # A sum of distinct powers of 3 is under 1.5 times the largest, so it shows the top rank.
        sums = is_present.double() @ self.powers[: is_present.shape[1]]
        exponents = (sums + (sums == 0)).log() / math.log(3)
        tops = (exponents + (_N_RANKS // 2 + 0.3)).long().clamp(0, _N_RANKS - 1)
        first, second = self.codes
        codes = first.gather(0, tops).long() + second.gather(0, tops.roll(1, 1)).long()
        first_bins = _BINS_PER_HASH * torch.arange(_N_HASHES, device=rows.device)
        signs = (1 - 2 * (codes & 1)).to(rows)
        return first_bins + (codes // 2 & _BINS_PER_HASH - 1), signs / math.sqrt(_N_HASHES)


def folded(rows: Tensor, width: int) -> Tensor:
    """Add up the columns whose positions differ by ``width``, so that at most so many are left."""
    if rows.shape[1] <= width:
        return rows
    padded = nn.functional.pad(rows, (0, -rows.shape[1] % width))
    return padded.unflatten(1, (-1, width)).sum(1)
