"""A Gaussian process in time for each id. With a moving mean, it starts a forecast of classes.

An id's series is a mean that all ids share, plus a function of its own: a level, slopes on the
features, two terms that fade with time, a smooth trend, a season, and a shock for each moment.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .windows import PaddedSeries, Windows

PROCESS_WINDOW = 26  # The most labelled rows that the process looks at.
_HIDDEN = 24
_STEPS = 80
_WINDOWS_PER_STEP = 32
_INITIAL_VARIANCES = {
    "level": 0.3,
    "short": 0.1,
    "long": 0.1,
    "trend": 0.03,
    "season": 0.03,
    "moment": 0.01,
    "noise": 0.2,
}
_INITIAL_LENGTHS = {"short": 1.5, "long": 15.0, "trend": 15.0, "season": 60.0, "phase": 1.0}


class TimeProcess(nn.Module):
    """A Gaussian process over each id's series, whose parameters all ids share.

    The shared mean is linear in the inputs (``line``), plus a perceptron (``first``, ``bias``
    and ``curve``). Both work on the series less ``centre``, in units of ``scale``.
    """

    def __init__(
        self, varies: np.ndarray, n_outputs: int, season: int, rng: np.random.Generator
    ) -> None:
        """Draw the starting parameters. ``varies`` marks the inputs that change within ids."""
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
        self.log_variances = nn.Parameter(torch.tensor([*_INITIAL_VARIANCES.values()]).log())
        self.log_lengths = nn.Parameter(torch.tensor([*_INITIAL_LENGTHS.values()]).log())
        self.log_slopes = nn.Parameter(torch.full((n_inputs,), -2.5))
        self.centre = nn.Parameter(torch.zeros(n_outputs), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)

    def fit(
        self, series: PaddedSeries, windows: Windows, n_ids: int, rng: np.random.Generator
    ) -> None:
        """Learn the parameters by maximising the marginal likelihood of the windows."""
        n_rows = len(series.values) - 1  # The last row is padding.
        # For an input that describes the id, each id is one sample.
        shrinkage = np.where(self.varies.numpy(), 10 / n_rows, 10 / n_ids)
        self._start_from_ridge(series.inputs[:n_rows], series.values[:n_rows], shrinkage)
        decay = torch.tensor(shrinkage[:, None], dtype=torch.float32) / windows.ages.shape[1]

        means = [self.first, self.bias, self.curve, self.line]
        scales = [self.log_variances, self.log_lengths, self.log_slopes]
        optimizer = torch.optim.Adam([{"params": means}, {"params": scales}], betas=(0.8, 0.99))
        tensors = self._window_tensors(series, windows)
        for step in range(_STEPS):
            for group, rate in zip(optimizer.param_groups, (0.02, 0.25), strict=True):
                group["lr"] = rate * (1 - step / _STEPS)
            chosen = torch.from_numpy(rng.integers(len(windows.index), size=_WINDOWS_PER_STEP))
            loss = self._loss(*(tensor[chosen] for tensor in tensors))
            penalty = 100 * self.curve.square().sum() + 5 * self.first.square().sum()
            optimizer.zero_grad()
            (loss + penalty / n_rows + (decay * self.line.square()).sum()).backward()
            if nn.utils.clip_grad_norm_(self.parameters(), 3.0).isfinite():
                optimizer.step()
        self.zero_grad()
        self.double()  # So that a row's answer does not follow the other rows of a call.

    @torch.no_grad()
    def _start_from_ridge(
        self, inputs: np.ndarray, values: np.ndarray, shrinkage: np.ndarray
    ) -> None:
        """Set the series' centre and scale, and start the line at a ridge regression."""
        centre = values.mean(0)
        scale = float((values - centre).std()) or 1.0
        gram = inputs.T @ inputs + len(inputs) * np.diag(shrinkage + 0.01)
        line = np.linalg.solve(gram, inputs.T @ (values - centre) / scale)
        self.centre.copy_(torch.from_numpy(centre))
        self.scale.fill_(scale)
        self.line.copy_(torch.from_numpy(line))

    def _loss(self, inputs: Tensor, values: Tensor, ages: Tensor, weights: Tensor) -> Tensor:
        """Return minus the windows' log marginal likelihood, per labelled row."""
        root, whitened = self._whitened(inputs, values, ages, weights)
        log_volume = root.diagonal(dim1=1, dim2=2).log().sum() * whitened.shape[2]
        return (whitened.square().sum() / 2 + log_volume) / (weights > 0).sum()

    @torch.no_grad()
    def predict(
        self, series: PaddedSeries, windows: Windows, inputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's mean over all ids, its mean given its window, and its deviation."""
        past, values, ages, weights = self._window_tensors(series, windows)
        present = torch.from_numpy(inputs).to(past)[:, None]
        now = ages.new_zeros(len(ages), 1)
        root, whitened = self._whitened(past, values, ages, weights)
        across = self._covariance(past, ages, present, now) * (weights > 0)[..., None]
        across = torch.linalg.solve_triangular(root, across, upper=False)
        common = self._mean(present)[:, 0]
        unexplained = self._covariance(present, now, present, now)[:, 0] - across.square().sum(1)
        variance = unexplained.clamp_min(0) + self._noise()
        adapted = common + (across * whitened).sum(1)
        return (
            (self.centre + self.scale * common).numpy(),
            (self.centre + self.scale * adapted).numpy(),
            (self.scale * variance.sqrt()).numpy(),
        )

    def _window_tensors(self, series: PaddedSeries, windows: Windows) -> list[Tensor]:
        """Return the windows' inputs, standardised values, ages and weights."""
        arrays = (series.inputs[windows.index], windows.values, windows.ages, windows.weights)
        inputs, values, ages, weights = (
            torch.from_numpy(np.ascontiguousarray(array)).to(self.scale) for array in arrays
        )
        values = (values - self.centre) / self.scale * (weights > 0)[..., None]
        return [inputs, values, ages, weights]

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
        """Return the covariance's Cholesky factor, and the residuals divided by it."""
        mask = (weights > 0).to(values)[..., None]
        noise = torch.where(weights > 0, self._noise() / weights.clamp(1e-3, 1e2), 1)
        covariance = self._covariance(inputs, ages, inputs, ages) * (mask * mask.mT)
        root = torch.linalg.cholesky_ex(covariance + torch.diag_embed(noise)).L
        residuals = (values - self._mean(inputs)) * mask
        return root, torch.linalg.solve_triangular(root, residuals, upper=False)

    def _covariance(
        self, first: Tensor, first_ages: Tensor, second: Tensor, second_ages: Tensor
    ) -> Tensor:
        """Return the covariance between two sets of rows, given their inputs and ages."""
        # On a regular grid there are few distinct gaps, and each is worked out once.
        gaps = (first_ages[:, :, None] - second_ages[:, None]).abs()
        whole = gaps.round()
        if gaps.numel() and gaps.max() < 1000 and torch.equal(whole, gaps):
            grid = torch.arange(int(whole.max()) + 1).to(gaps)
            in_time = self._covariance_in_time(grid).take(whole.long())
        else:
            in_time = self._covariance_in_time(gaps)
        slopes = (2 * self.log_slopes).exp()
        return torch.baddbmm(in_time, first * slopes, second.mT)

    def _covariance_in_time(self, gaps: Tensor) -> Tensor:
        """Return the covariance between an id's rows that lie so many periods apart."""
        level, short, long, trend, season, moment, _ = self.log_variances.exp()
        short_rate, long_rate, trend_rate, season_rate, phase_rate = (-self.log_lengths).exp()
        total = level + moment * (gaps == 0) + trend * (-(trend_rate * gaps).square()).exp()
        total = total + short * (-short_rate * gaps).exp() + long * (-long_rate * gaps).exp()
        if not self.season:
            return total
        phases = (math.pi / self.season * gaps).sin().square()
        return total + season * (-season_rate * gaps - 2 * phase_rate * phases).exp()
