"""The parts that a result describes itself with. All text is plain, and whoever shows it escapes it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = list[tuple[str, str]]  # labels and their text


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]  # a table with none is not shown


class Plot(NamedTuple):
    file: str
    title: str
    draw: Callable[["Axes"], None]  # what it labels enters the legend
    marks_window: bool = False  # its x axis counts tokens, and gets a line at the plan's shortest window


class Metric(NamedTuple):
    """A figure for the metadata of a model's card."""

    kind: str
    name: str
    value: float


def interval_text(interval: tuple[float, float], form: str) -> str:
    low, high = interval
    return f"{low:{form}} to {high:{form}}"


def ratio_text(ratio: float, interval: tuple[float, float] | None) -> str:
    if interval is None:
        return f"ratio {ratio:.5f}"
    return f"ratio {ratio:.5f}, 95% interval {interval_text(interval, '.5f')}"


def retained_text(retained: float, interval: tuple[float, float], threshold: float) -> str:
    return f"{retained:.3f} retained ({interval_text(interval, '.3f')}; needs {threshold})"


def sides_text(reference: float, candidate: float) -> str:
    return f"{reference:.3f} reference, {candidate:.3f} candidate"


def first_few(items: Sequence[object], most: int) -> str:
    """The first `most` of them, and a count of the rest."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def aligned(table: Table, left: Sequence[str] = ()) -> list[str]:
    """A table as lines of text, without the columns that are empty. Those named in `left` are aligned there."""
    columns = []
    for name, *cells in zip(table.header, *table.rows, strict=True):
        if any(cells):
            width, pad = max(map(len, [name, *cells])), str.ljust if name in left else str.rjust
            columns.append([pad(text, width) for text in [name, *cells]])
    return [table.title, *("  ".join(line).rstrip() for line in zip(*columns, strict=True)), ""] if table.rows else []
