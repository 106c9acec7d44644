"""What every plot uses: axes, text, and the `Display`. matplotlib is imported only to draw."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

# From the palette of Okabe and Ito, whose colours stay apart for colour-blind readers.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
PINK = "#CC79A7"
RED = "#D55E00"
SKY = "#56B4E9"
GREY = "0.4"
MARKERS = "os^DvPX"
_LONGEST_TEXT = 30


@dataclass(frozen=True, eq=False, repr=False)
class Display:
    """A Display holds a drawn plot, and the numbers in it.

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
        """The figure that holds the axes."""
        return np.ravel(self.ax_)[0].figure

    def __repr__(self) -> str:
        return f"<Display of {', '.join(self.data_)}>"


def import_matplotlib(submodule: str) -> ModuleType:
    """Import a submodule of matplotlib, or say how to install it."""
    try:
        return import_module(f"matplotlib.{submodule}")
    except ImportError as error:
        raise ImportError(
            'skmeta.plot needs matplotlib. In the skmeta folder, run: pip install ".[plot]"'
        ) from error


def get_axes(ax: Any, count: int, size: tuple[float, float]) -> np.ndarray:
    """Return the caller's ``count`` axes, or those of a new figure of ``size`` inches."""
    if ax is None:
        _, ax = import_matplotlib("pyplot").subplots(1, count, figsize=size, layout="constrained")
        for new_ax in np.ravel(ax):
            new_ax.spines[["top", "right"]].set_visible(False)
    axes = np.ravel(ax)
    if len(axes) != count:
        raise ValueError(f"This plot needs {count} axes in ax; got {len(axes)}.")
    return axes


def get_ax(ax: Any, size: tuple[float, float] = (6.4, 3.8)) -> Any:
    """Return the caller's one Axes, or that of a new figure of ``size`` inches."""
    return get_axes(ax, 1, size)[0]


def escaped(value: Any) -> str:
    """Return text that matplotlib shows as it is, also if the caller draws the legend again."""
    text = str(value)
    if import_matplotlib("pyplot").rcParams["text.parse_math"]:
        text = text.replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text  # Legends skip a leading underscore.


def label_prefix(label: str | None) -> str:
    """Return what goes before a curve's entries in the legend, given the caller's ``label``."""
    return "" if label is None else f"{escaped(label)}: "


def capitalized(text: str) -> str:
    """Make the first letter a capital. Unlike `str.capitalize`, this keeps the "AUC" in a name."""
    return text[:1].upper() + text[1:]


def shortened(text: str) -> str:
    """Cut a text that is too long for a legend or a tick, and end it with an ellipsis."""
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"


def use_percent_ticks(axis: Any) -> None:
    """Label the ticks of an axis of shares as percentages."""
    ticker = import_matplotlib("ticker")
    axis.set_major_formatter(ticker.FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))


def use_integer_ticks(axis: Any) -> None:
    """Put the ticks of an axis of counts at round integers."""
    ticker = import_matplotlib("ticker")
    axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def start_y_at_zero(ax: Any) -> None:
    """Start the y axis at zero, with room for all that is on it, from earlier calls too."""
    ax.set_ylim(min(0, 1.1 * ax.dataLim.y0), max(0, 1.1 * ax.dataLim.y1) or 1)
