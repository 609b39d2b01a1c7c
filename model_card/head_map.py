"""A picture of a plan."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from strata.configuration_strata import MODES, HeadModes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.patches import Patch

HEAD_MAP = "head_map.png"
_COLOURS = ("#d9d9d9", "#0072b2", "#e69f00")  # apart also in grey, and for colour-blind readers


def paint_modes(axes: "Axes", modes: HeadModes) -> list["Patch"]:
    """One cell for each head, at (layer, head). Returns the legend's entries."""
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    codes = np.array([[MODES.index(mode) for mode in row] for row in modes]).T  # [heads, layers]
    heads, layers = codes.shape
    edges = np.arange(layers + 1) - 0.5, np.arange(heads + 1) - 0.5
    axes.pcolormesh(*edges, codes, cmap=ListedColormap(_COLOURS), vmin=0, vmax=len(MODES) - 1, edgecolors="white")
    axes.set(xlabel="Layer", ylabel="KV head", frame_on=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    counts = np.bincount(codes.ravel(), minlength=len(MODES))
    shown = zip(MODES, _COLOURS, counts, strict=True)
    return [Patch(color=colour, label=f"{mode}: {count}") for mode, colour, count in shown if count]


def draw_head_map(modes: HeadModes, folder: Path) -> None:
    from matplotlib.figure import Figure

    layers, heads = np.shape(modes)
    figure = Figure(figsize=(7, 1.3 + min(max(6 * heads / layers, 0.8), 4)), layout="constrained")
    handles = paint_modes(figure.subplots(), modes)
    figure.legend(handles=handles, loc="outside lower center", ncols=len(MODES), frameon=False)
    figure.savefig(folder / HEAD_MAP, dpi=110)
