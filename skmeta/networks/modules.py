"""The built-in networks from rows to features, with their input scaling."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .random_features import folded

WIDE = 128  # Rows with at least so many columns count as wide.
_MAX_WEIGHTS = 2**28
_MIN_IMAGE_SIDE = 8
_MOST_UNIT_COLUMNS = 4096


def default_module(
    shape: tuple[int, ...], smooth: bool, params: dict[str, Any], is_bare: bool = False
) -> nn.Module:
    """Build the built-in network that suits rows of this shape, with checked ``module_params``.

    ``smooth`` asks for one that the stability bound covers. With ``is_bare``, a table's columns
    are only scaled.
    """
    build, name = _builder_and_name(shape, smooth, is_bare)
    known = list(signature(build).parameters)
    unknown = [key for key in params if key not in known]
    if unknown:
        raise ValueError(
            f"Rows of shape {shape} get the built-in {name}, whose module_params are {known}; got "
            f"{unknown}. The CNN is for square grey images, and for images with a channel axis."
        )
    checked = {
        key: _checked_jitter(value) if key == "jitter" else _checked_widths(key, value)
        for key, value in params.items()
    }
    with torch.device("meta"):  # Counts the weights without allocating them.
        size = sum(weight.numel() for weight in build(**checked).parameters())
    if size > _MAX_WEIGHTS:
        raise ValueError(
            f"The built-in network would have {size:,} weights; the limit is {_MAX_WEIGHTS:,}. Use "
            "fewer features, or smaller module_params."
        )
    return build(**checked).float()


def _builder_and_name(
    shape: tuple[int, ...], smooth: bool, is_bare: bool
) -> tuple[Callable[..., nn.Module], str]:
    if smooth:
        return partial(smooth_mlp, math.prod(shape)), "smooth perceptron"
    if len(shape) == 2 and shape[0] == shape[1] >= _MIN_IMAGE_SIDE:
        shape = (1, *shape)
    if len(shape) == 3:
        return partial(CNN, shape), "CNN"
    if is_bare:
        return partial(ScaledColumns, math.prod(shape)), "scaler"
    return partial(MLP, math.prod(shape)), "perceptron"


def _checked_widths(name: str, value: Any) -> list[int]:
    is_cnn = name == "filters"
    value = value.tolist() if isinstance(value, np.ndarray) else value
    default_depth = 4 if is_cnn else 1
    widths = value if isinstance(value, list | tuple) else [value] * default_depth
    are_counts = all(isinstance(w, Integral) and w is not True and int(w) > 0 for w in widths)
    if not are_counts or (is_cnn and not widths):
        raise ValueError(
            f"module_params: {name} must be a positive integer, or a list with one for each "
            f"layer; got {value!r}."
        )
    return [int(width) for width in widths]


def _checked_jitter(value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"module_params: jitter must be a number, at least 0; got {value!r}.")
    return None if value is None else float(value)


# Buffers that exist only if calibration has added them, so a stored model may lack them.
_SEPARATES = "separates_classes"
_MAIN_AXES = "main_axes"
_N_AXES = 64


class MLP(nn.Module):
    """The features of a table: its standardised columns, beside a perceptron's output on them.

    The columns alone give a linear model, which is hard to beat when data are few. Wide
    rows, such as embeddings, are compared by direction (as in SimpleShot; Wang et al. 2019).
    While the prior trains, the perceptron's inputs get Gaussian noise of deviation ``jitter``.
    """

    # `calibrate` sets these. Only training reads them, so they are not stored.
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
        """Fit the scaling to sample rows, and note whether they are embeddings or word counts.

        ``same_classes`` says that all tasks are drawn from the same classes.
        """
        rows = rows.flatten(1)
        self.standardize.calibrate(rows)
        if self.is_wide:
            self.register_buffer(_SEPARATES, torch.ones(()))
        self.reads_embeddings = self.is_wide and _are_embeddings(rows)
        self.reads_words = self.is_wide and bool(rows.count_nonzero() < rows.numel() / 20)
        if self.reads_embeddings:  # Their meaning lies in their angles, which one scale keeps.
            self.standardize.scale.fill_(self.standardize.scale.square().mean().sqrt())
            self.register_buffer(_MAIN_AXES, _main_axes(self.standardize(rows)))
        # A pool's rows come round again and again, so noise guards against memorising them.
        # With few columns it would blur the classes.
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
        """Give the module exactly the optional buffers that the state has, and then load it."""
        for name, shape in {_SEPARATES: (), _MAIN_AXES: (len(self.log_gain), _N_AXES)}.items():
            self._buffers.pop(name, None)
            if prefix + name in state_dict:
                self.register_buffer(name, self.log_gain.new_zeros(shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **more)


def separates_classes(module: nn.Module) -> bool:
    """Return whether a head on this module's features should push the class means apart."""
    return isinstance(module, MLP) and hasattr(module, _SEPARATES)


def usual_variance(module: nn.Module, directions: Tensor) -> Tensor | None:
    """Return how much the prior's embeddings vary along unit directions (..., features).

    The unit is their variance along their minor axes. Rows that are no embeddings give None.
    """
    axes = getattr(module, _MAIN_AXES, None) if isinstance(module, MLP) else None
    if axes is None:
        return None
    return 1 + (directions[..., : len(axes)] @ axes).square().sum(-1, keepdim=True)


def _main_axes(rows: Tensor) -> Tensor:
    """Return the principal axes of the rows' directions, with shape (columns, axes).

    Each is as long as the deviation that it has beyond the mean of the minor axes.
    """
    directions = nn.functional.normalize(rows[:4096])
    _, singular_values, axes = torch.linalg.svd(directions, full_matrices=False)
    variances = singular_values.square()
    # The second term stands in where the rows are too few to show any minor axis.
    minor = (variances[_N_AXES:].sum() + variances.sum() / 100) / (rows.shape[1] - _N_AXES)
    lengths = (variances[:_N_AXES] / (minor + 1e-30) - 1).clamp_min(0).sqrt()
    return nn.functional.pad(axes[:_N_AXES].T * lengths, (0, _N_AXES - len(lengths)))


class ScaledColumns(nn.Module):
    """A table's standardised columns, with large values softened."""

    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        self.standardize = Standardize(n_inputs)

    def calibrate(self, rows: Tensor, same_classes: bool) -> None:
        """Fit the scaling to sample rows."""
        self.standardize.calibrate(rows.flatten(1))

    def forward(self, rows: Tensor) -> Tensor:
        rows = self.standardize(rows.flatten(1))
        return rows / (1 + (rows / 5).square()).sqrt()


class UnitRows(nn.Module):
    """Wide, sparse rows scaled to length 1. Zeros stay zeros, and very many columns are folded."""

    scale: Tensor

    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(n_inputs))

    def calibrate(self, rows: Tensor, same_classes: bool) -> None:
        """Shrink the columns whose nonzero values are large, so that none drowns the others."""
        self.scale.copy_((rows.abs().sum(0) / rows.count_nonzero(0).clamp_min(1)).clamp_min(1))

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.normalize(folded(rows / self.scale, _MOST_UNIT_COLUMNS))


def are_sets(rows: Tensor) -> bool:
    """Return whether rows are wide and mostly zero, as fingerprints and counts of words are."""
    if rows.ndim != 2 or rows.shape[1] < WIDE:
        return False
    # Centred numbers beside a few indicators are a table, however many zeros those have.
    most_nonzero = 0.25 if rows.min() >= 0 else 0.02
    return bool(rows.count_nonzero() < most_nonzero * rows.numel())


def _are_embeddings(rows: Tensor) -> bool:
    """Return whether the rows are dense, and nearly all of length 1."""
    is_unit = (rows.norm(dim=1) - 1).abs() < 0.01
    return bool(is_unit.float().mean() > 0.9 and rows.count_nonzero() > rows.numel() / 2)


def smooth_mlp(n_inputs: int, hidden: Sequence[int] = (16,)) -> nn.Sequential:
    """Build a plain perceptron whose slope is Lipschitz, as the stability bound needs."""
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
        """Fit the scaling of each channel to sample images."""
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
    """Reorder (rows, height, width, channels) as images whose channels stay last in memory.

    That halves the time on a CPU. Unlike `memory_format`, this way of asking works under vmap.
    """
    return pixels.flatten(1).view(pixels.shape).permute(0, 3, 1, 2)


# A feature's bulk, its ordinary values, is judged on a sample of about this size.
_ROWS_FOR_BULK = 2048
_PIXELS_FOR_BULK = 2**16
_FEWEST_VALUES = 20  # Fewer values off the median cannot show that a feature has tails.
_MOST_CODES = 5  # Far values that take so few distinct values are codes, like 9999.
# In typical deviations from the median, of which a Gaussian's standard deviation is 1.5:
_FAR = 20
_FAR_IF_WIDE = 256  # Flattened images and embeddings have long tails of their own.
_END_OF_BULK = 8
_LINEAR_UNIT = 1e6  # So wide a unit that asinh is a straight line over the bulk.


class Standardize(nn.Module):
    """Centres and scales each feature or channel. It is the identity until calibrated.

    Features with outliers or heavy tails are first tamed: cut off at the edge of their bulk if the
    outliers stand apart, as codes like 9999 do, and else put on a logarithmic scale. The buffer
    ``tails`` holds each one's centre, the unit past which its scale is logarithmic, and the reach
    at which it is cut off. It exists only if a feature needs it.
    """

    mean: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("limit", torch.tensor(math.inf))

    def calibrate(self, rows: Tensor) -> None:
        """Learn each feature's tails, mean and scale, so that no outlier flattens its column."""
        values = rows.transpose(0, 1).flatten(1).double()
        tails = _find_tails(values, are_pixels=rows.ndim > 2)
        self._buffers.pop("tails", None)
        if tails is not None:
            self.register_buffer("tails", tails.view(3, *self.mean.shape).to(self.mean))
            values = _tamed(values, tails.unsqueeze(2))
        # The range keeps a rare feature, whose deviation is tiny, from drowning the others.
        spread = torch.maximum(values.std(1, correction=0), (values.amax(1) - values.amin(1)) / 6)
        typical = spread[spread > 0].median().nan_to_num(1.0)
        self.mean.copy_(values.mean(1).view_as(self.mean))
        self.scale.copy_(torch.where(spread > 0, spread, typical).view_as(self.scale))
        self.limit.fill_(8.0)

    def forward(self, rows: Tensor) -> Tensor:
        tails = self._buffers.get("tails")
        if tails is not None:
            rows = _tamed(rows, tails)
        return ((rows - self.mean) / self.scale).clamp(-self.limit, self.limit)

    def of_cells(self, values: Tensor, columns: Tensor) -> Tensor:
        """Standardise single cells of a table, given the column of each."""
        tails = self._buffers.get("tails")
        if tails is not None:
            values = _tamed(values, tails[:, columns])
        return ((values - self.mean[columns]) / self.scale[columns]).clamp(-self.limit, self.limit)

    def _load_from_state_dict(self, state_dict: Any, prefix: Any, *args: Any, **more: Any) -> None:
        """Give the module a buffer of tails only if the state has one, and then load it."""
        self._buffers.pop("tails", None)
        if f"{prefix}tails" in state_dict:
            self.register_buffer("tails", self.mean.new_zeros(3, *self.mean.shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **more)


def _tamed(values: Tensor, tails: Tensor) -> Tensor:
    """Cut off and compress each feature's tails. A reach of zero leaves it exactly as it is."""
    centre, unit, reach = tails
    tamed = unit * torch.asinh((values - centre).clamp(-reach, reach) / unit)
    return torch.where(reach > 0, tamed, values)


def _find_tails(values: Tensor, are_pixels: bool) -> Tensor | None:
    """Return each feature's centre, unit and reach, or None if no feature has tails.

    The values have shape (features, count), and the result has shape (3, features).
    """
    sample_size = _PIXELS_FOR_BULK if are_pixels else _ROWS_FOR_BULK
    step = math.ceil(values.shape[1] / sample_size)
    if step % 2 == 0:  # An even step could fall in with a pattern, such as an image's columns.
        step += 1
    sample = values[:, ::step]
    centre = sample.median(1).values
    # A rare or binary feature mostly equals its median, so only the other values tell its scale.
    deviations = (sample - centre[:, None]).abs()
    counts = (deviations > 0).sum(1)
    deviations[deviations == 0] = math.nan
    if are_pixels:  # Faint noise may be most of an image.
        typical = deviations.nanquantile(0.95, dim=1) / 3
    else:
        typical = deviations.nanmedian(1).values
    furthest = torch.maximum(values.amax(1) - centre, centre - values.amin(1))
    far = _FAR_IF_WIDE if len(values) >= WIDE else _FAR
    has_tails = (furthest > far * typical) & (counts >= _FEWEST_VALUES)
    if not has_tails.any():
        return None
    tails = torch.stack([centre, torch.ones_like(centre), torch.zeros_like(centre)])
    for feature in has_tails.nonzero().flatten().tolist():
        distances = (values[feature] - centre[feature]).abs() / typical[feature]
        unit, reach = _unit_and_reach(distances[distances > 0])
        tails[1, feature] = unit * typical[feature]
        tails[2, feature] = reach * typical[feature]
    return tails


def _unit_and_reach(distances: Tensor) -> tuple[float, float]:
    """Choose how to tame one feature. All distances are in typical deviations from its median."""
    bulk = distances[distances <= _END_OF_BULK]
    far = distances[distances > _FAR]
    stand_apart = len(distances) - len(bulk) - len(far) < 0.002 * len(distances)
    # Many far values that differ among themselves are data, and must keep their order.
    are_strays = len(far) < 0.05 * len(distances) or len(far.unique()) <= _MOST_CODES
    if stand_apart and are_strays:
        return _LINEAR_UNIT, 1.25 * float(bulk.max())
    # The logarithm sets in past the tenth of the values that are nearest to the median.
    return float(distances.kthvalue(1 + len(distances) // 10).values), math.inf
