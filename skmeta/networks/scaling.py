"""Scaling the inputs of the built-in networks, so that no outlier flattens its column."""

import math
from typing import Any

import torch
from torch import Tensor, nn

WIDE = 128
_ROWS_FOR_BULK = 2048
_PIXELS_FOR_BULK = 2**16
_FEWEST_VALUES = 20
_MOST_CODES = 5
# In typical deviations from the median, of which a Gaussian's standard deviation is 1.5:
_FAR = 20
_FAR_IF_WIDE = 256  # Flattened images and embeddings have long tails of their own.
_END_OF_BULK = 8
_LINEAR = 1e6  # So wide a unit that asinh is a straight line over the bulk.


class Standardize(nn.Module):
    """Centres and scales each feature or channel. It is the identity until calibrated.

    Features with outliers or heavy tails are first tamed: cut off at the edge of their bulk if the
    outliers stand apart, as codes like 9999 do, and else put on a logarithmic scale. The buffer
    ``tails`` holds each one's centre, unit and reach, and exists only if a feature needs it.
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
        if (tails := self._buffers.get("tails")) is not None:
            rows = _tamed(rows, tails)
        return ((rows - self.mean) / self.scale).clamp(-self.limit, self.limit)

    def of_cells(self, values: Tensor, columns: Tensor) -> Tensor:
        """As `forward`, for some cells of a table."""
        if (tails := self._buffers.get("tails")) is not None:
            values = _tamed(values, tails[:, columns])
        return ((values - self.mean[columns]) / self.scale[columns]).clamp(-self.limit, self.limit)

    def _load_from_state_dict(self, state_dict: Any, prefix: Any, *args: Any, **more: Any) -> None:
        self._buffers.pop("tails", None)
        if f"{prefix}tails" in state_dict:
            self.register_buffer("tails", self.mean.new_zeros(3, *self.mean.shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **more)


def _tamed(values: Tensor, tails: Tensor) -> Tensor:
    """A reach of zero leaves a feature exactly as it is."""
    centre, unit, reach = tails
    tamed = unit * torch.asinh((values - centre).clamp(-reach, reach) / unit)
    return torch.where(reach > 0, tamed, values)


def _find_tails(values: Tensor, are_pixels: bool) -> Tensor | None:
    """Shape (3, features), from values of shape (features, count). None if all are well behaved."""
    step = -(-values.shape[1] // (_PIXELS_FOR_BULK if are_pixels else _ROWS_FOR_BULK)) | 1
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
    """All are in typical deviations from the median."""
    bulk = distances[distances <= _END_OF_BULK]
    far = distances[distances > _FAR]
    stand_apart = len(distances) - len(bulk) - len(far) < 0.002 * len(distances)
    # Many far values that differ among themselves are data, and must keep their order.
    are_strays = len(far) < 0.05 * len(distances) or len(far.unique()) <= _MOST_CODES
    if stand_apart and are_strays:
        return _LINEAR, 1.25 * float(bulk.max())
    # The logarithm sets in past the tenth of the values that are nearest to the median.
    return float(distances.kthvalue(1 + len(distances) // 10).values), math.inf
