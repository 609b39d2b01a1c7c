"""The pictures of functional modules: their couplings, and their places on the head map."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from strata.display.head_map import paint_modes
from strata.functional_modules.report import Modules, Name
from strata.functional_modules.words import describe_atoms

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

COUPLING_PLOT = "coupling.png"
MODULE_MAP = "module_map.png"
_NAMED = 48  # atoms that an axis has room to name
_NUMBERED = 40  # a module gets its number beside the matrix if it spans this fraction of it, or more


def _matrix(axes: "Axes", coupling: np.ndarray, order: np.ndarray, sizes: list[int]) -> "AxesImage":
    """Each panel has its own scale, and the few largest couplings do not set it."""
    from matplotlib.patches import Rectangle

    shown = coupling[np.ix_(order, order)]
    limit = float(np.quantile(np.abs(shown), 0.995)) or 1.0
    image = axes.imshow(shown, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ticks = {}
    for number, (start, size) in enumerate(zip(np.cumsum([0, *sizes]) - 0.5, sizes, strict=False)):
        axes.add_patch(Rectangle((start, start), size, size, fill=False, linewidth=0.8))
        if size * _NUMBERED >= len(order):
            ticks[start + size / 2] = str(number)
    if len(order) > sum(sizes):
        ticks[(len(order) + sum(sizes) - 1) / 2] = "rest"
    axes.set_xticks(list(ticks), list(ticks.values()), fontsize=8)
    axes.set(xlabel="Module", yticks=[])
    return image


def draw_couplings(result: Modules, coupling: np.ndarray, modules: list[np.ndarray], folder: Path) -> None:
    """The whole matrix in the modules' order, and beside it their members alone, who may be few among thousands."""
    from matplotlib.figure import Figure

    inside, sizes = np.concatenate([*modules, np.empty(0, int)]), [len(module) for module in modules]
    panels = {"All, ordered by module": np.concatenate([inside, np.setdiff1d(range(len(coupling)), inside)])}
    if 0 < len(inside) < len(coupling):
        panels[f"The {len(inside):,} in modules"] = inside
    figure = Figure(figsize=(5.5 * len(panels), 5), layout="constrained")
    figure.suptitle(describe_atoms(result), fontsize=11)
    for axes, (title, order) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        image = _matrix(axes, coupling, order, sizes)
        axes.set_title(title, fontsize=10)
        if len(order) == len(inside) <= _NAMED:
            axes.set_yticks(range(len(order)), [str(name) for module in result.modules for name in module], fontsize=6)
        figure.colorbar(image, label=f"Coupling ({result.settings.normalization})", shrink=0.8, extend="both")
    figure.savefig(folder / COUPLING_PLOT, dpi=90)


def _cell(name: Name) -> tuple[int, int]:
    layer, head = str(name).split(".")
    return int(layer), int(head)


def draw_module_map(result: Modules, folder: Path) -> None:
    """The modules on the head map, beside the plan's modes. Draws nothing for neurons."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Rectangle

    if result.head_modes is None:
        return
    layers, heads = len(result.head_modes), max(map(len, result.head_modes))
    figure = Figure(
        figsize=(max(11, 0.5 * layers), 1.6 + max(min(5 * heads / layers, 5), 0.22 * heads)), layout="constrained"
    )
    left, right = figure.subplots(1, 2, sharey=True)
    paint_modes(left, [["GLOBAL"] * len(row) for row in result.head_modes])  # the empty grid
    handles: list[object] = [*paint_modes(right, result.head_modes)]
    left.set_title("Modules by number; grey is the rest")
    right.set(title="The plan's modes", ylabel="")
    colours = [colour for index, colour in enumerate(colormaps["Set3"](range(12))) if index != 8]  # all but its grey
    for number, module in enumerate(result.modules):
        for layer, head in map(_cell, module):
            colour = colours[number % len(colours)]
            left.add_patch(Rectangle((layer - 0.5, head - 0.5), 1, 1, facecolor=colour, edgecolor="white"))
            left.text(layer, head, str(number), ha="center", va="center", fontsize=8)
    if result.recall:
        for axes in (left, right):
            for layer, head in map(_cell, result.recall.heads):
                axes.add_patch(Rectangle((layer - 0.44, head - 0.44), 0.88, 0.88, fill=False, linewidth=1.5))
        marker = Line2D([], [], color="black", marker="s", fillstyle="none", linestyle="", label="Recall depends on it")
        handles.append(marker)
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(folder / MODULE_MAP, dpi=90)
