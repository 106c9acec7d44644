"""A diagonal Gaussian prior and posterior over everything that is meta-learned."""

import numpy as np
import torch
from torch import Tensor, nn

from .body import Weights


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
