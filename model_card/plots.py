"""Every picture: of a plan, a search, a confirmation, a profile and functional modules.

matplotlib is imported on first use, and never pyplot, which would choose a backend for the whole process.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from strata.convert.plan import count_bits
from strata.defaults import DEFAULT_MARGIN
from strata.display.parts import Plot
from strata.eval.checks.recall import MIN_RETAINED
from strata.eval.report import Report, ShrinkResult, SizePoint
from strata.eval.sparse_v import SparseVResult
from strata.eval.speed.report import Cell, Profile
from strata.functional_modules.report import Modules, Name
from strata.model_card.summary import describe_atoms
from strata.plan_strata import LOCAL, MODES, AttentionLayer, HeadModes, Plan, PlanFields
from strata.runtime.timing import Spread
from strata.selection.headquotient.audit import Audit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import QuadMesh
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage
    from matplotlib.patches import Patch

# A plan

HEAD_MAP = "head_map.png"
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
    layers, heads, widths = plan.layers, max(map(len, plan.heads)), count_bits(plan)
    figure = _map_figure(len(layers), heads)
    axes = figure.subplots()
    handles = paint_plan(axes, plan)
    if list(widths.values()) == [sum(map(len, plan.heads))]:
        axes.set_title("{}-bit keys and {}-bit values in every head".format(*min(widths)), fontsize=9)
    elif widths:
        _write_bits(axes, plan)
        figure.set_size_inches(np.maximum(figure.get_size_inches(), (0.8 + 0.25 * len(layers), 1.5 + 0.16 * heads)))
    columns = 2 if max(len(str(handle.get_label())) for handle in handles) > 20 else 3
    figure.set_figheight(figure.get_figheight() + 0.22 * ((len(handles) - 1) // columns))
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def draw_head_map(plan: Plan, folder: Path) -> None:
    head_map(plan).savefig(folder / HEAD_MAP, dpi=110)


def cost_map(audit: Audit) -> "Figure":
    """The head map of an audit: what each head alone would cost if local. Heads that cannot be are left blank."""
    from matplotlib.colors import LogNorm

    costs = np.diag(audit.costs()) / 2
    layers, heads = np.array([_cell(audit.shape.name(head)) for head in range(len(costs))]).T
    cells = np.full((heads.max() + 1, audit.shape.layers), np.nan)
    highest = float(costs.max()) or 1.0
    cells[heads, layers] = np.maximum(costs, highest * 1e-4)
    figure = _map_figure(*cells.shape[::-1])
    mesh = _grid(figure.subplots(), cells, cmap="Oranges", norm=LogNorm(highest * 1e-4, highest))
    figure.colorbar(mesh, label="KL if local (nats)", extend="min")
    return figure


# A search: quality against KV saved

FRONTIER_PLOT = "frontier.png"


_SIZE_SERIES: dict[str, tuple[Callable[[SizePoint], bool], dict[str, Any]]] = {
    "Estimated": (lambda p: not p.measured, {"marker": ".", "color": "grey", "linestyle": "--", "linewidth": 0.8}),
    "Measured": (lambda p: p.measured and p.passed is not False, {"marker": "o", "color": "#0072b2"}),
    "Measured, and ruled out": (lambda p: p.measured and p.passed is False, {"marker": "x", "color": "#d55e00"}),
    "Chosen": (lambda p: p.chosen, {"marker": "o", "color": "black", "fillstyle": "none", "markersize": 13}),
}


def size_frontier(report: Report, shrink: ShrinkResult) -> "Figure":
    """A panel for each check that has any figure, with the bytes of a sequence's cache along it."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    ppl, recall, tasks = report.perplexity, report.retrieval, report.tasks
    points = sorted(shrink.frontier, key=lambda point: point.bytes)
    checks = {  # by the points' field: the label, the limit, and what the confirmation found
        "ratio": ("Perplexity ratio", ppl.margin if ppl else DEFAULT_MARGIN, ppl and ppl.ratio),
        "recall": ("Recall retained", recall.threshold if recall else MIN_RETAINED, recall and recall.retained),
        "tasks": ("Answers retained", tasks.threshold if tasks else MIN_RETAINED, tasks and tasks.retained),
    }
    names = [name for name in checks if any(getattr(point, name) is not None for point in points)] or ["ratio"]
    figure = Figure(figsize=(7, 1.8 + 2 * len(names)), layout="constrained")
    panels, legend = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0], dict[str, Any]()
    for name, axes in zip(names, panels, strict=True):
        label, limit, confirmed = checks[name]
        for series, (holds, style) in _SIZE_SERIES.items():
            if rows := [(p.bytes, getattr(p, name)) for p in points if holds(p) and getattr(p, name) is not None]:
                axes.plot(*np.array(rows).T, **{"linestyle": ""} | style, label=series)
        if confirmed is not None:
            axes.plot(shrink.bytes, confirmed, "D", color="#e69f00", label="Confirmed on other text")
        axes.axhline(limit, color="black", linestyle=":", label="Limit")
        axes.set(xscale="log", ylabel=label)
        axes.ticklabel_format(axis="y", useOffset=False)
        legend |= {text: handle for handle, text in zip(*axes.get_legend_handles_labels(), strict=True)}

    def times(size: Any) -> Any:  # which is its own inverse
        return shrink.source_bytes / np.maximum(size, 1e-9)

    top = panels[0].secondary_xaxis("top", functions=(times, times))
    top.set_xlabel("Times smaller than the source's cache in 16 bits")
    panels[-1].set_xlabel(f"One sequence's cache at {report.kv.context} tokens")
    for axis, formatter in ((top.xaxis, "{x:g}"), (panels[-1].xaxis, EngFormatter(unit="B"))):
        axis.set(major_locator=LogLocator(subs=(1, 1.5, 2, 3, 5, 7)), minor_formatter=NullFormatter())
        axis.set_major_formatter(formatter)
    figure.suptitle("Quality against size, on calibration text")
    figure.legend(handles=legend.values(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def draw_frontier(report: Report, folder: Path) -> None:
    """Draws nothing if the report has no search."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    if report.shrink and report.shrink.frontier:
        size_frontier(report, report.shrink).savefig(folder / FRONTIER_PLOT, dpi=110)
        return
    if not (frontier := report.frontier) or not (ppl := report.perplexity):
        return
    figure = Figure(figsize=(7, 6), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    recall = (report.retrieval.retained, report.retrieval.interval) if report.retrieval else (None, None)
    points = [
        (p.passed, (p.kv_saved, (p.ratio, p.interval), (p.retained, p.retained_interval))) for p in frontier.points
    ]
    series = {
        ("Kept by the search", "o", "#0072b2"): [point for passed, point in points if passed],
        ("Ruled out", "x", "grey"): [point for passed, point in points if not passed],
        ("Confirmed on other text", "D", "#e69f00"): [(1 - report.kv.ratio, (ppl.ratio, ppl.interval), recall)],
    }
    for panel, (axes, limit) in enumerate(((upper, frontier.max_ratio), (lower, MIN_RETAINED))):
        axes.axhline(limit, color="black", linestyle=":", label="Limit")
        axes.ticklabel_format(axis="y", useOffset=False)
        for (label, marker, colour), members in series.items():
            sides = [(saved, *figures[panel]) for saved, *figures in members]
            if rows := [(saved, value, *interval) for saved, value, interval in sides if interval]:
                saved, values, *ends = np.array(rows).T
                axes.errorbar(saved, values, np.abs(ends - values), fmt=marker, color=colour, capsize=3, label=label)
    upper.set(title="Quality against KV saved, with 95% intervals", ylabel="Perplexity ratio")
    lower.set(xlabel=f"KV saved at {report.kv.context} tokens", ylabel="Recall retained")
    lower.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*upper.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(folder / FRONTIER_PLOT, dpi=110)


# A confirmation


def _by_threshold(axes: "Axes", sweep: list[SparseVResult]) -> None:
    places, names = np.arange(len(sweep)), [f"{row.tau:g}" for row in sweep]
    axes.plot(places, [row.skipped for row in sweep], "o-", label="Share of rows skipped")
    axes.plot(places, [row.ratio - 1 for row in sweep], "s-", label="Rise in perplexity")
    axes.fill_between(places, *(np.array([row.interval for row in sweep]).T - 1), color="C1", alpha=0.25, linewidth=0)
    axes.plot(places, [np.nan if row.recall is None else 1 - row.recall for row in sweep], "^-", label="Recall lost")
    axes.set(xticks=places, xticklabels=names, xlabel="Threshold")


def draw_plots(report: Report, folder: Path) -> dict[str, str]:
    """Draw what the report has. Returns each file's name and title."""
    from matplotlib.figure import Figure

    plots = [plot for result in report.results.values() for plot in result.plots()]
    if report.sparse_v:
        draw = partial(_by_threshold, sweep=report.sparse_v)
        plots.append(Plot("sparse_v_by_threshold.png", "Sparse V at each threshold", draw))
    for plot in plots:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        plot.draw(axes)
        if plot.marks_window and report.kv.local_heads + report.kv.graph_heads:
            shortest, *longer = report.kv.plan.local_windows
            axes.axvline(shortest, color="grey", linestyle=":", label="Shortest window" if longer else "Local window")
        axes.set_title(plot.title)
        axes.ticklabel_format(axis="y", useOffset=False)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(folder / plot.file, dpi=110)
    return {plot.file: plot.title for plot in plots}


# A profile


def _mebibytes(size: int) -> Spread:
    return Spread.of([size / 2**20])


# For each file: the axis's label, and what a cell shows.
_PICTURES: dict[str, tuple[str, Callable[[Cell], Spread | None]]] = {
    "decode.png": ("Decode (tokens/s)", lambda cell: cell.decode.tokens_per_second),
    "prefill.png": ("Prefill (tokens/s)", lambda cell: cell.prefill.tokens_per_second if cell.prefill else None),
    "bandwidth.png": ("Share of the bandwidth limit", lambda cell: cell.bandwidth_share),
    "kv.png": ("KV cache (MiB)", lambda cell: _mebibytes(cell.kv_bytes)),
    "peak_memory.png": ("Peak memory while decoding (MiB)", lambda cell: _mebibytes(cell.decode.peak_bytes)),
}


def draw_profile(profile: Profile, folder: Path) -> None:
    """A panel for each batch, with a bar for each prefix and variant. Whiskers span the rounds."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    prefixes, names = profile.grid.prefixes, list(profile.variants)
    width = 0.8 / len(names)
    for file, (label, read) in _PICTURES.items():
        shown = [(cell, spread) for cell in profile.cells if (spread := read(cell))]
        if not (batches := sorted({cell.batch for cell, _ in shown})):
            continue
        figure = Figure(figsize=(max(3 * len(batches), 7), 4), layout="constrained")
        panels = dict(zip(batches, figure.subplots(1, len(batches), sharey=True, squeeze=False)[0], strict=True))
        for cell, spread in shown:
            number = names.index(cell.variant)
            place = prefixes.index(cell.prefix) + (number - (len(names) - 1) / 2) * width
            errors = [[spread.median - spread.low], [spread.high - spread.median]]
            panels[cell.batch].bar(place, spread.median, width, yerr=errors, color=f"C{number}")
        for batch, axes in panels.items():
            axes.set(
                title=f"Batch {batch}", xlabel="Prefix (tokens)", xticks=range(len(prefixes)), xticklabels=prefixes
            )
        panels[batches[0]].set_ylabel(label)
        patches = [Patch(color=f"C{number}") for number in range(len(names))]
        legend = figure.legend(patches, names, loc="outside lower center", ncols=min(len(names), 5), frameon=False)
        for text in legend.get_texts():  # plans are named after the user's files
            text.set_parse_math(False)
        figure.savefig(folder / file, dpi=110)


# Functional modules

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
