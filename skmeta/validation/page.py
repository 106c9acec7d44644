"""The report's page. Each piece of it is made here, and here all text is escaped."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

from .._files import write_whole
from .._version import __version__
from ..plot.canvas import import_matplotlib

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1b1b; background: #fff; max-width: 52rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc; break-after: avoid }
h3 { margin: 1.8rem 0 .4rem; break-after: avoid }
table { border-collapse: collapse; margin: .8rem 0; font-size: .92rem }
th, td { text-align: left; vertical-align: top; padding: .25rem 1.2rem .25rem 0;
  border-bottom: 1px solid #e6e6e6; white-space: pre-line }
th { overflow-wrap: normal }
img { max-width: 100%; height: auto; display: block; margin: .8rem 0 }
.claim, .warning { padding: .5rem .9rem; border-left: 4px solid #0072b2; background: #eef6fb }
.warning { border-color: #d55e00; background: #fdf1e8 }
footer { margin-top: 3rem; color: #666; font-size: .85rem }
"""
_DOTS_PER_INCH = 150
_SHOWN_PER_INCH = 90


@dataclass(frozen=True)
class Html:
    """Markup that is safe to put on the page."""

    markup: str


def paragraph(text: str, style: str = "") -> Html:
    """Return a paragraph: plain, or in the style of a "claim" or a "warning"."""
    return Html(f'<p class="{style}">{escape(text)}</p>')


def heading(text: str) -> Html:
    """Return a heading within a section."""
    return Html(f"<h3>{escape(text)}</h3>")


def bullets(texts: Iterable[str]) -> Html:
    """Return a list in which each text comes once."""
    items = "".join(f"<li>{escape(text)}</li>" for text in dict.fromkeys(texts))
    return Html(f"<ul>{items}</ul>")


def facts(values: dict[str, str]) -> Html:
    """Return a table with a line for each named value."""
    lines = (f"<tr><th>{escape(k)}</th><td>{escape(text)}</td></tr>" for k, text in values.items())
    return Html(f"<table>{''.join(lines)}</table>")


def grid(names: Sequence[str], lines: Iterable[Sequence[Any]]) -> Html:
    """Return a table with a heading for each column."""
    rows = ["".join(f"<th>{escape(name)}</th>" for name in names)]
    rows += ["".join(f"<td>{escape(str(cell))}</td>" for cell in line) for line in lines]
    return Html("<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>")


def picture(
    draw: Callable[[Any], Any], description: str, size: tuple[float, float], n_panels: int = 1
) -> Html:
    """Return what ``draw`` puts on new axes. No window opens, and pyplot keeps no figure."""
    figure = import_matplotlib("figure").Figure(size, layout="constrained")
    axes = figure.subplots(1, n_panels)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    draw(axes)
    content = BytesIO()
    figure.savefig(content, format="png", dpi=_DOTS_PER_INCH, metadata={"Software": None})
    source = "data:image/png;base64," + b64encode(content.getvalue()).decode()
    width = round(size[0] * _SHOWN_PER_INCH)
    return Html(f'<img width="{width}" alt="{escape(description)}" src="{source}">')


@dataclass(frozen=True, repr=False)
class ValidationReport:
    """A page about a model. It loads nothing from elsewhere, and a notebook shows it.

    Attributes
    ----------
    html : str
        The whole page.
    """

    html: str

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page to a file, which appears whole or not at all."""
        write_whole(Path(path), self.html.encode(errors="replace"))

    def __repr__(self) -> str:
        return "<ValidationReport: save it as an .html file, and open that in a browser>"

    def _repr_html_(self) -> str:
        # A frame keeps the page's style out of the notebook.
        size = "width:100%;height:40rem;border:0"
        return f'<iframe sandbox style="{size}" srcdoc="{escape(self.html)}"></iframe>'


def page(title: str, sections: dict[str, list[Html]]) -> ValidationReport:
    """Return the report that has these sections."""
    body = [
        f"<h2>{escape(name)}</h2>\n" + "\n".join(part.markup for part in parts)
        for name, parts in sections.items()
        if parts
    ]
    head = [
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style>",
    ]
    lines = [
        '<!DOCTYPE html><html lang="en"><head>',
        *head,
        f"</head><body><h1>{escape(title)}</h1>",
    ]
    footer = f"<footer>Made with skmeta {__version__}.</footer></body></html>\n"
    return ValidationReport("\n".join([*lines, *body, footer]))
