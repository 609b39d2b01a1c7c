"""Pictures with a cell for each KV head.

Here and in every other picture, matplotlib is imported on first use. pyplot never is: it would choose a backend for the
whole process.
"""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from strata.plan_strata import LOCAL, MODES, AttentionLayer, HeadModes, Plan, PlanFields

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import QuadMesh
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

MODE_COLOURS = ("#d9d9d9", "#0072b2", "#e69f00")  # apart also in grey, and for colour-blind readers
_SLIDING_COLOUR, _KEYLESS_HATCH = "#009e73", "////"
_LISTED_WINDOWS = 6  # in a legend, which spreads them over the range if there are more


def _grid(axes: "Axes", cells: np.ndarray, **options: Any) -> "QuadMesh":
    """`cells` is `[heads, layers]`, of values or of colours."""
    from matplotlib.ticker import MaxNLocator

    edges = (np.arange(size + 1) - 0.5 for size in cells.shape[1::-1])
    mesh = axes.pcolormesh(*edges, cells, edgecolors="white", **options)
    axes.set(xlabel="Layer", ylabel="KV head", frame_on=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return mesh


def _window_colours(windows: list[int]) -> dict[int, Any]:
    """From light to dark as the window grows."""
    from matplotlib import colormaps

    if len(windows) < 2:
        return dict.fromkeys(windows, MODE_COLOURS[1])
    return dict(zip(windows, colormaps["Blues"](np.linspace(0.35, 1, len(windows))), strict=True))


def paint_plan(axes: "Axes", plan: Plan) -> list["Patch"]:
    """One cell for each head, at (layer, head). Returns the legend's entries."""
    from matplotlib.colors import to_rgb
    from matplotlib.patches import Patch, Rectangle

    layers, heads, windows = plan.layers, max(map(len, plan.heads)), plan.local_windows
    shades, cells = _window_colours(windows), np.ones((heads, len(layers), 3))
    listed = {windows[round(place)] for place in np.linspace(0, len(windows) - 1, _LISTED_WINDOWS) if windows}
    entries: Counter[tuple[int, int, str, Any]] = Counter()  # by their place in the legend
    for index, layer in enumerate(layers):
        for head, spec in enumerate(plan.heads[index]):
            mode, window = spec.mode, spec.window
            label, colour, size = mode, MODE_COLOURS[MODES.index(mode)], 0
            if layer.window:
                label, colour, size = f"Slides in the source, {layer.window}", _SLIDING_COLOUR, layer.window
            elif window and len(windows) > 1:
                label, colour, size = f"{mode}, window {window}", shades[window] if mode == LOCAL else colour, window
            cells[head, index] = to_rgb(colour)
            if mode != LOCAL or window is None or window in listed:
                entries[MODES.index(mode), size, label, to_rgb(colour)] += 1
    _grid(axes, cells)
    handles = [Patch(color=colour, label=f"{label}: {count}") for (*_, label, colour), count in sorted(entries.items())]
    if between := len(windows) - len(listed):
        handles.append(Patch(color="none", label=f"and {between} windows between these"))
    keyless: dict[str, Any] = {"fill": False, "hatch": _KEYLESS_HATCH, "edgecolor": MODE_COLOURS[0], "linewidth": 0}
    if empty := [index for index, layer in enumerate(layers) if not layer.kv_heads]:
        for index in empty:
            axes.add_patch(Rectangle((index - 0.5, -0.5), 1, heads, **keyless))
        handles.append(Patch(label=f"Layers with no keys of their own: {len(empty)}", **keyless))
    return handles


def paint_modes(axes: "Axes", modes: HeadModes) -> list["Patch"]:
    """As `paint_plan`, without the windows."""
    return paint_plan(axes, Plan(tuple(AttentionLayer(len(row)) for row in modes), PlanFields(modes)))


def _map_figure(layers: int, heads: int) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(7, 1.3 + min(max(6 * heads / layers, 0.8), 4)), layout="constrained")


def _write_bits(axes: "Axes", plan: Plan) -> None:
    """In each quantized head's cell, in a colour that stands out from it."""
    cells = np.asarray(axes.collections[0].get_array())
    for index, row in enumerate(plan.heads):
        for head, (_, bits, _) in enumerate(row):
            if bits:
                colour = "black" if cells[head, index] @ (0.3, 0.59, 0.11) > 0.55 else "white"
                axes.text(index, head, "{}/{}".format(*bits), ha="center", va="center", fontsize=7, color=colour)
    axes.set_title("Key bits / value bits. A head without them is not quantized", fontsize=9)


def head_map(plan: Plan) -> "Figure":
    layers, heads = plan.layers, max(map(len, plan.heads))
    bits, *other_bits = {head.bits for row in plan.heads for head in row}
    figure = _map_figure(len(layers), heads)
    axes = figure.subplots()
    handles = paint_plan(axes, plan)
    if bits and not other_bits:
        axes.set_title("{}-bit keys and {}-bit values in every head".format(*bits), fontsize=9)
    elif other_bits:
        _write_bits(axes, plan)
        figure.set_size_inches(np.maximum(figure.get_size_inches(), (0.8 + 0.25 * len(layers), 1.5 + 0.16 * heads)))
    columns = 2 if max(len(str(handle.get_label())) for handle in handles) > 20 else 3
    figure.set_figheight(figure.get_figheight() + 0.22 * ((len(handles) - 1) // columns))
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def cost_map(costs: np.ndarray) -> "Figure":
    """`costs` is `[heads, layers]`: what each head alone would cost if local, or NaN if it cannot be."""
    from matplotlib.colors import LogNorm

    highest, figure = float(np.nanmax(costs)) or 1.0, _map_figure(*costs.shape[::-1])
    lowest = highest * 1e-4
    mesh = _grid(figure.subplots(), np.maximum(costs, lowest), cmap="Oranges", norm=LogNorm(lowest, highest))
    figure.colorbar(mesh, label="KL if local (nats)", extend="min")
    return figure
