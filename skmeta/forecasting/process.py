"""A Gaussian process in time for each id, which gives every forecast its starting value.

An id's series is a mean that all ids share, plus a function of its own: a level, slopes on the
features, two terms that fade with time, a smooth trend, a season, and a shock for each moment.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .windows import Series, Windows

PROCESS_WINDOW = 26
_HIDDEN = 24
_STEPS = 80
_WINDOWS_PER_STEP = 32
_VARIANCES = {
    "level": 0.3,
    "short": 0.1,
    "long": 0.1,
    "trend": 0.03,
    "season": 0.03,
    "moment": 0.01,
    "noise": 0.2,
}
_LENGTHS = {"short": 1.5, "long": 15.0, "trend": 15.0, "season": 60.0, "phase": 1.0}


class Process(nn.Module):
    def __init__(
        self, varies: np.ndarray, n_outputs: int, season: int, rng: np.random.Generator
    ) -> None:
        """``varies`` marks the inputs that change within ids."""
        super().__init__()
        n_inputs = len(varies)
        # A curve through the other inputs would learn each id's level by heart.
        self.varies = nn.Parameter(torch.tensor(varies, dtype=torch.float32), requires_grad=False)
        self.season = season
        first = rng.normal(size=(n_inputs, _HIDDEN)) / math.sqrt(max(1, n_inputs))
        self.first = nn.Parameter(torch.tensor(first, dtype=torch.float32))
        self.bias = nn.Parameter(torch.linspace(-1.5, 1.5, _HIDDEN))
        self.curve = nn.Parameter(torch.zeros(_HIDDEN, n_outputs))
        self.line = nn.Parameter(torch.zeros(n_inputs, n_outputs))
        self.log_variances = nn.Parameter(torch.tensor([*_VARIANCES.values()]).log())
        self.log_lengths = nn.Parameter(torch.tensor([*_LENGTHS.values()]).log())
        self.log_slopes = nn.Parameter(torch.full((n_inputs,), -2.5))
        self.centre = nn.Parameter(torch.zeros(n_outputs), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)

    def fit(self, series: Series, windows: Windows, n_ids: int, rng: np.random.Generator) -> None:
        """By the marginal likelihood of the windows."""
        values, inputs = series.values[:-1], series.inputs[:-1]
        centre = values.mean(0)
        scale = float((values - centre).std()) or 1.0
        # For an input that describes the id, each id is one sample.
        shrinkage = np.where(self.varies.numpy(), 10 / len(inputs), 10 / n_ids)
        gram = inputs.T @ inputs + len(inputs) * np.diag(shrinkage + 0.01)
        decay = torch.tensor(shrinkage[:, None], dtype=torch.float32) / windows.ages.shape[1]
        line = np.linalg.solve(gram, inputs.T @ (values - centre) / scale)
        with torch.no_grad():
            self.centre.copy_(torch.from_numpy(centre))
            self.scale.fill_(scale)
            self.line.copy_(torch.from_numpy(line))
        means = [self.first, self.bias, self.curve, self.line]
        scales = [self.log_variances, self.log_lengths, self.log_slopes]
        optimizer = torch.optim.Adam([{"params": means}, {"params": scales}], betas=(0.8, 0.99))
        parts = self._tensors(series.inputs[windows.index], windows)
        for step in range(_STEPS):
            for group, rate in zip(optimizer.param_groups, (0.02, 0.25), strict=True):
                group["lr"] = rate * (1 - step / _STEPS)
            chosen = torch.from_numpy(rng.integers(len(parts[0]), size=_WINDOWS_PER_STEP))
            inputs_of_step, values_of_step, ages, weights = (part[chosen] for part in parts)
            root, whitened = self._whitened(inputs_of_step, values_of_step, ages, weights)
            volume = root.diagonal(dim1=1, dim2=2).log().sum() * whitened.shape[2]
            loss = (whitened.square().sum() / 2 + volume) / (weights > 0).sum()
            penalty = 100 * self.curve.square().sum() + 5 * self.first.square().sum()
            optimizer.zero_grad()
            (loss + penalty / len(values) + (decay * self.line.square()).sum()).backward()
            if nn.utils.clip_grad_norm_(self.parameters(), 3.0).isfinite():
                optimizer.step()
        self.zero_grad()
        self.double()  # So that a row's answer does not follow the other rows of a call.

    @torch.no_grad()
    def predict(
        self, series: Series, windows: Windows, inputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row: the mean of all ids, the mean given its window, and the deviation."""
        past, values, ages, weights = self._tensors(series.inputs[windows.index], windows)
        own = torch.from_numpy(inputs).to(past)[:, None]
        now = ages.new_zeros(len(ages), 1)
        root, whitened = self._whitened(past, values, ages, weights)
        across = self._covariance(past, ages, own, now) * (weights > 0)[..., None]
        across = torch.linalg.solve_triangular(root, across, upper=False)
        common = self._mean(own)[:, 0]
        left = self._covariance(own, now, own, now)[:, 0] - across.square().sum(1)
        variance = left.clamp_min(0) + self._noise()
        adapted = common + (across * whitened).sum(1)
        return (
            (self.centre + self.scale * common).numpy(),
            (self.centre + self.scale * adapted).numpy(),
            (self.scale * variance.sqrt()).numpy(),
        )

    def _tensors(self, inputs: np.ndarray, windows: Windows) -> list[Tensor]:
        arrays = (inputs, windows.values, windows.ages, windows.weights)
        parts = [torch.from_numpy(np.ascontiguousarray(array)).to(self.scale) for array in arrays]
        parts[1] = (parts[1] - self.centre) / self.scale * (parts[3] > 0)[..., None]
        return parts

    def _mean(self, inputs: Tensor) -> Tensor:
        return (
            inputs @ self.line
            + silu(inputs @ (self.varies[:, None] * self.first) + self.bias) @ self.curve
        )

    def _noise(self) -> Tensor:
        return self.log_variances[-1].exp() + 1e-4

    def _whitened(
        self, inputs: Tensor, values: Tensor, ages: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The covariance's Cholesky factor, and the residuals divided by it."""
        mask = (weights > 0).to(values)[..., None]
        noise = torch.where(weights > 0, self._noise() / weights.clamp(1e-3, 1e2), 1)
        covariance = self._covariance(inputs, ages, inputs, ages) * (mask * mask.mT)
        root = torch.linalg.cholesky_ex(covariance + torch.diag_embed(noise)).L
        residuals = (values - self._mean(inputs)) * mask
        return root, torch.linalg.solve_triangular(root, residuals, upper=False)

    def _covariance(self, first: Tensor, ages: Tensor, second: Tensor, others: Tensor) -> Tensor:
        # On a regular grid there are few distinct gaps, and each is worked out once.
        gaps = (ages[:, :, None] - others[:, None]).abs()
        whole = gaps.round()
        if gaps.numel() and gaps.max() < 1000 and torch.equal(whole, gaps):
            grid = torch.arange(int(whole.max()) + 1).to(gaps)
            in_time = self._in_time(grid).take(whole.long())
        else:
            in_time = self._in_time(gaps)
        slopes = (2 * self.log_slopes).exp()
        return torch.baddbmm(in_time, first * slopes, second.mT)

    def _in_time(self, gaps: Tensor) -> Tensor:
        level, short, long, trend, season, moment, _ = self.log_variances.exp()
        rates = (-self.log_lengths).exp()
        total = level + moment * (gaps == 0) + trend * (-(rates[2] * gaps).square()).exp()
        total = total + short * (-rates[0] * gaps).exp() + long * (-rates[1] * gaps).exp()
        if not self.season:
            return total
        phases = (math.pi / self.season * gaps).sin().square()
        return total + season * (-rates[3] * gaps - 2 * rates[4] * phases).exp()
