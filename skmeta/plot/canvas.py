"""What every plot uses: axes, text, and the `Display`. matplotlib is imported only to draw."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Display:
    """A drawn plot, and the numbers in it.

    Attributes
    ----------
    ax_ : matplotlib Axes, or an array of them for a plot with several panels
    data_ : dict
        The numbers drawn. Each function lists its keys.
    figure_ : matplotlib Figure
    """

    ax_: Any
    data_: dict[str, Any]

    @property
    def figure_(self) -> Any:
        return (self.ax_ if hasattr(self.ax_, "figure") else self.ax_[0]).figure

    def __repr__(self) -> str:
        return f"<Display of {', '.join(self.data_)}>"


# From the palette of Okabe and Ito, whose colours stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, PINK, RED, SKY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#D55E00",
    "#56B4E9",
)
GREY = "0.4"
MARKERS = "os^DvPX"


def require(part: str) -> ModuleType:
    """A submodule of matplotlib."""
    try:
        return import_module(f"matplotlib.{part}")
    except ImportError as error:
        raise ImportError(
            'skmeta.plot needs matplotlib. In the skmeta folder, run: pip install ".[plot]"'
        ) from error


def panels(ax: Any, count: int, size: tuple[float, float]) -> np.ndarray:
    """The caller's axes, or those of a new figure of ``size`` inches."""
    if ax is None:
        _, ax = require("pyplot").subplots(1, count, figsize=size, layout="constrained")
        for one in np.ravel(ax):
            one.spines[["top", "right"]].set_visible(False)
    axes = np.ravel(ax)
    if len(axes) != count:
        raise ValueError(f"This plot needs {count} axes in ax; got {len(axes)}.")
    return axes


def panel(ax: Any, size: tuple[float, float] = (6.4, 3.8)) -> Any:
    return panels(ax, 1, size)[0]


def literal(value: Any) -> str:
    """Text that matplotlib shows as it is, also if the caller draws the legend again."""
    text = str(value)
    if require("pyplot").rcParams["text.parse_math"]:
        text = text.replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text  # Legends skip a leading underscore.


def as_percent(axis: Any) -> None:
    axis.set_major_formatter(require("ticker").FuncFormatter(lambda v, _: f"{100 * v:.4g}%"))


def from_zero(ax: Any) -> None:
    """Start the y axis at zero, with room for all that is on it, from earlier calls too."""
    ax.set_ylim(min(0, 1.1 * ax.dataLim.y0), max(0, 1.1 * ax.dataLim.y1) or 1)


def whole_ticks(axis: Any) -> None:
    axis.set_major_locator(require("ticker").MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
