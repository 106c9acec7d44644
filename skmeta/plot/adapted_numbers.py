"""The regressor's half of `plot_adaptation`: a curve over one feature, or a map over two."""

from typing import Any

import numpy as np

from ..bounds.wording import as_measured
from .canvas import BLUE, GREY, ORANGE, literal, require
from .display import Display


def draw_numbers(
    axes: np.ndarray,
    grid: list[np.ndarray],
    predicted: dict[str, np.ndarray | None],
    points: dict[str, tuple[np.ndarray, np.ndarray]],
    names: list[Any],
) -> Display:
    """``predicted`` is for the grid and then the queries. ``points`` are by their role."""
    size = grid[0].size
    known = [values for values in predicted.values() if values is not None]
    everything = np.concatenate([*known, *(y for _, y in points.values())])
    scale = require("colors").Normalize(everything.min(), everything.max())
    data: dict[str, Any] = {"x0": grid[0], "x1": grid[1] if len(grid) == 2 else None}
    truth = points["query"][1]
    for ax, (when, values) in zip(axes, predicted.items(), strict=True):
        title = f"{when.capitalize()} adapting"
        data[when] = None if values is None else values[:size].reshape(grid[0].shape)
        data[f"error_{when}"] = None
        if values is None:
            title += ": no regressor yet"
        elif len(truth):
            data[f"error_{when}"] = error = float(np.abs(values[size:] - truth).mean())
            title += f": mean error {as_measured(error, 'number')}"
        if len(grid) == 1:
            _draw_curve(ax, grid[0], data[when], points, scale)
        else:
            _draw_map(ax, grid, data[when], points, scale)
        ax.set_title(title, fontsize="medium")
        ax.set(**dict(zip(("xlabel", "ylabel"), map(literal, names), strict=False)))
    if len(grid) == 1:
        axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    else:
        axes[1].figure.colorbar(require("cm").ScalarMappable(scale), ax=list(axes), label="Target")
    return Display(axes, data)


def _draw_curve(ax: Any, x: np.ndarray, values: Any, points: dict[str, Any], scale: Any) -> None:
    if values is not None:
        ax.plot(x, values, color=BLUE, label="Prediction")
    ax.scatter(*points["query"], s=9, color=GREY, linewidths=0, label="Queries")
    ax.scatter(*points["support"], s=70, color=ORANGE, edgecolors="black", label="Support")
    margin = 0.06 * (scale.vmax - scale.vmin) or 1
    ax.set(ylim=(scale.vmin - margin, scale.vmax + margin), ylabel="Target")


def _draw_map(ax: Any, grid: Any, values: Any, points: dict[str, Any], scale: Any) -> None:
    if values is not None:
        ax.pcolormesh(*grid, values, norm=scale)
    for role, size, edge in (("query", 14, "white"), ("support", 70, "black")):
        X, y = points[role]
        ax.scatter(*X.T, c=y, norm=scale, s=size, edgecolors=edge, linewidths=0.6)
    ax.set(xlim=(grid[0].min(), grid[0].max()), ylim=(grid[1].min(), grid[1].max()), box_aspect=1)
