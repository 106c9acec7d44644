"""The built-in networks, from rows to features."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .scaling import WIDE, Standardize

# Buffers that exist only once the perceptron is calibrated, and never in earlier releases' models.
_SEPARATES = "separates_classes"
_MAIN_AXES = "main_axes"
_N_AXES = 64


class MLP(nn.Module):
    """Features of a table: its standardised columns, beside a perceptron's output on them.

    The columns alone give a linear model, which is hard to beat when data are few. Wide
    rows, such as embeddings, are compared by direction (as in SimpleShot; Wang et al. 2019).
    While the prior trains, the perceptron's inputs get Gaussian noise of deviation ``jitter``.
    """

    # Known once it is calibrated. Only training asks.
    reads_embeddings = False
    reads_words = False

    def __init__(
        self, n_inputs: int, hidden: Sequence[int] = (64, 64), jitter: float | None = None
    ) -> None:
        super().__init__()
        widths = [n_inputs, *hidden]
        self.standardize = Standardize(n_inputs)
        self.log_gain = nn.Parameter(torch.zeros(n_inputs))
        self.jitter = jitter
        self.is_wide = n_inputs >= WIDE
        self.layers = nn.Sequential()
        for fan_in, fan_out in pairwise(widths):
            self.layers.extend([nn.Linear(fan_in, fan_out), nn.ReLU(inplace=True)])

    def calibrate(self, rows: Tensor, same_classes: bool) -> None:
        self.standardize.calibrate(rows.flatten(1))
        if self.is_wide:
            self.register_buffer(_SEPARATES, torch.ones(()))
        self.reads_embeddings = self.is_wide and _are_embeddings(rows.flatten(1))
        self.reads_words = self.is_wide and bool(rows.count_nonzero() < rows.numel() / 20)
        if self.reads_embeddings:  # Their angles are their meaning.
            self.standardize.scale.fill_(self.standardize.scale.square().mean().sqrt())
            self.register_buffer(_MAIN_AXES, _main_axes(self.standardize(rows.flatten(1))))
        # A pool's rows come round again and again. With few columns, noise would blur the classes.
        if self.jitter is None and same_classes and len(self.log_gain) >= 32:
            self.jitter = 0.5

    def forward(self, rows: Tensor) -> Tensor:
        rows = self.standardize(rows.flatten(1))
        columns = rows * self.log_gain.exp()
        if self.training and self.jitter:
            rows = rows + self.jitter * torch.randn_like(rows)
        if self.is_wide:
            columns = nn.functional.normalize(columns) * math.sqrt(len(self.log_gain))
        return torch.cat([columns, self.layers(rows)], dim=1) if len(self.layers) else columns

    def _load_from_state_dict(self, state_dict: Any, prefix: Any, *args: Any, **more: Any) -> None:
        for name, shape in {_SEPARATES: (), _MAIN_AXES: (len(self.log_gain), _N_AXES)}.items():
            self._buffers.pop(name, None)
            if prefix + name in state_dict:
                self.register_buffer(name, self.log_gain.new_zeros(shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **more)


def separates_classes(module: nn.Module) -> bool:
    """Whether a head on its features is to push the class means apart."""
    return isinstance(module, MLP) and _SEPARATES in module._buffers


def usual_variance(module: nn.Module, directions: Tensor) -> Tensor | None:
    """How much the prior's embeddings vary along unit (..., features), against their minor axes.

    None for other rows.
    """
    axes = module._buffers.get(_MAIN_AXES) if isinstance(module, MLP) else None
    if axes is None:
        return None
    return 1 + (directions[..., : len(axes)] @ axes).square().sum(-1, keepdim=True)


def _main_axes(rows: Tensor) -> Tensor:
    """(columns, axes), each as long as the deviation that it has beyond the minor axes' mean."""
    _, sizes, axes = torch.linalg.svd(nn.functional.normalize(rows[:4096]), full_matrices=False)
    variances = sizes.square()
    # The second term stands in where the rows are too few to show any minor axis.
    minor = (variances[_N_AXES:].sum() + variances.sum() / 100) / (rows.shape[1] - _N_AXES)
    found = axes[:_N_AXES].T * (variances[:_N_AXES] / (minor + 1e-30) - 1).clamp_min(0).sqrt()
    return nn.functional.pad(found, (0, _N_AXES - found.shape[1]))


class Columns(nn.Module):
    """A table's standardised columns, with large values softened."""

    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        self.standardize = Standardize(n_inputs)

    def calibrate(self, rows: Tensor, same_classes: bool) -> None:
        self.standardize.calibrate(rows.flatten(1))

    def forward(self, rows: Tensor) -> Tensor:
        rows = self.standardize(rows.flatten(1))
        return rows / (1 + (rows / 5).square()).sqrt()


def _are_embeddings(rows: Tensor) -> bool:
    """Dense rows, nearly all of length 1."""
    is_unit = (rows.norm(dim=1) - 1).abs() < 0.01
    return bool(is_unit.float().mean() > 0.9 and rows.count_nonzero() > rows.numel() / 2)


def smooth_mlp(n_inputs: int, hidden: Sequence[int] = (16,)) -> nn.Sequential:
    """A plain perceptron whose slope is Lipschitz, as the stability bound needs."""
    layers = nn.Sequential(nn.Flatten())
    for fan_in, fan_out in pairwise([n_inputs, *hidden]):
        layers.extend([nn.Linear(fan_in, fan_out), nn.ELU()])
    return layers


class CNN(nn.Module):
    """Blocks of convolution, pooling, batch norm and ReLU (after Vinyals et al. 2016).

    While the prior trains, each image is warped at random by up to ``jitter`` of its size.
    """

    def __init__(
        self, shape: Sequence[int], filters: Sequence[int] = (32,) * 4, jitter: float = 0.0
    ) -> None:
        super().__init__()
        channels, side = shape[0], min(shape[1:])
        self.jitter = jitter
        self.standardize = Standardize(channels, 1, 1)
        self.layers = nn.Sequential()
        for width in filters:
            self.layers.append(nn.Conv2d(channels, width, 3, padding=1, bias=False))
            if side > 1:  # Pooling first leaves the next two layers a quarter of the work.
                self.layers.append(nn.MaxPool2d(2))
            self.layers.extend([nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
            channels, side = width, side // 2

    def calibrate(self, rows: Tensor, same_classes: bool) -> None:
        self.standardize.calibrate(rows.unsqueeze(1) if rows.ndim == 3 else rows)

    def forward(self, rows: Tensor) -> Tensor:
        images = self.standardize(rows)
        if self.training and self.jitter:
            noise = torch.rand(len(images), 2, 3, dtype=images.dtype, device=images.device)
            warp = torch.eye(2, 3).to(noise) + 2 * self.jitter * (2 * noise - 1)
            grid = nn.functional.affine_grid(warp, list(images.shape), align_corners=False)
            images = nn.functional.grid_sample(images, grid, "bilinear", "border", False)
        return self.layers(images_of(images.permute(0, 2, 3, 1))).flatten(1)


def images_of(pixels: Tensor) -> Tensor:
    """(rows, height, width, channels) as images that keep their channels last in memory.

    That halves the time on a CPU. Unlike `memory_format`, this way of asking works under vmap.
    """
    return pixels.flatten(1).view(pixels.shape).permute(0, 3, 1, 2)
