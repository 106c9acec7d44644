"""What every plot returns."""

from dataclasses import dataclass
from typing import Any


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
