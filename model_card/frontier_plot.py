"""A picture of a search: quality against KV saved."""

from pathlib import Path

import numpy as np

from strata.eval.recall import MIN_RETAINED
from strata.eval.report import Report

FRONTIER_PLOT = "frontier.png"


def draw_frontier(report: Report, folder: Path) -> None:
    """Draws nothing if the report has no search."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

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
