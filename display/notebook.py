"""A result as a notebook shows it."""

import base64
import html
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from strata.display.escaping import plain
from strata.display.parts import Rows
from strata.terminal import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELL = 'style="text-align: left; vertical-align: top"'


def _picture(figure: "Figure", title: str) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=90)
    return f'<img alt="{title}" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'


def _text(text: str) -> str:
    """A notebook typesets what stands between dollar signs, even escaped ones, unless it is code."""
    return f'<code style="font: inherit; background: none; white-space: normal">{plain(text)}</code>'


def as_html(rows: Rows, figures: Mapping[str, "Figure"] | None = None, lines: Sequence[str] = ()) -> str:
    """`figures` go by their titles, and `lines` keep their alignment."""
    cells = [f"<tr><th {_CELL}>{_text(label)}</th><td {_CELL}>{_text(text)}</td></tr>" for label, text in rows]
    parts = ["<table>", *cells, "</table>"]
    if lines:
        parts += ["<pre>", *(html.escape(printable(line)) for line in lines), "</pre>"]
    parts += [_picture(figure, title) for title, figure in (figures or {}).items()]
    return "\n".join(["<div>", *parts, "</div>"])
