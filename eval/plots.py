"""A confirmation's pictures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from strata.eval.perplexity import PerplexityResult
from strata.eval.recall import RetrievalResult
from strata.eval.report import Report
from strata.eval.semantic.confirmation import SemanticResult
from strata.eval.semantic.scoring import CONTROLS
from strata.eval.sparse_v import SparseVResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RATIO = "Perplexity, candidate over reference"


def _by_position(axes: "Axes", result: PerplexityResult, window: int | None) -> None:
    bands = result.by_position
    edges = [edge for band in bands for edge in (band.start, band.end)]
    rows = [(band.ratio, *(band.interval or (band.ratio, band.ratio))) for band in bands]
    ratio, low, high = np.repeat(rows, 2, axis=0).T
    axes.plot(edges, ratio, linewidth=2, label="Ratio")
    axes.fill_between(edges, low, high, alpha=0.25, linewidth=0, label="95% interval")
    axes.axhline(1, color="grey", linewidth=0.8)
    if window is not None:
        axes.axvline(window, color="grey", linestyle=":", label="Local window")
    axes.set(xlabel="Position in the document (tokens)", ylabel=_RATIO)


def _by_document(axes: "Axes", result: PerplexityResult) -> None:
    axes.plot(np.arange(1, result.documents + 1), sorted(result.by_document), ".", label="One document")
    axes.axhline(result.ratio, color="C1", label="All documents")
    axes.axhspan(*result.interval, color="C1", alpha=0.25, linewidth=0, label="Its 95% interval")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="Documents, sorted by their ratio", ylabel=_RATIO)


def _by_distance(axes: "Axes", result: RetrievalResult) -> None:
    distances = [row.distance for row in result.by_distance]
    reference = np.array([row.reference for row in result.by_distance])
    axes.plot(distances, reference, "o-", color="black", fillstyle="none", markersize=9, label="Reference")
    axes.plot(distances, [row.candidate for row in result.by_distance], ".-", label="Candidate")
    axes.plot(distances, result.threshold * reference, ":", color="grey", label=f"{result.threshold} of the reference")
    axes.set(
        xlabel="Distance to the first copy (tokens)", ylabel="Top-1 accuracy", xticks=distances, ylim=(-0.04, 1.04)
    )


def _by_control(axes: "Axes", result: SemanticResult) -> None:
    names, places = [name.replace("_", " ") for name in CONTROLS], np.arange(len(CONTROLS))
    kinds = {"Cases": result, "Two steps": result.two_step, "New wording": result.new_wording}
    for number, (label, counts) in enumerate(kinds.items()):
        if counts:
            shares = np.array([getattr(counts, name) / counts.cases for name in CONTROLS])
            errors = np.abs(np.array([counts.intervals[name] for name in CONTROLS]).T - shares)
            axes.errorbar(places + 0.15 * (number - 1), shares, errors, fmt="os^"[number], capsize=3, label=label)
    axes.set(xticks=places, xticklabels=names, ylabel="Share right, with its 95% interval", ylim=(-0.04, 1.04))


def _by_threshold(axes: "Axes", sweep: list[SparseVResult]) -> None:
    places, names = np.arange(len(sweep)), [f"{row.tau:g}" for row in sweep]
    axes.plot(places, [row.skipped for row in sweep], "o-", label="Share of rows skipped")
    axes.plot(places, [row.ratio - 1 for row in sweep], "s-", label="Rise in perplexity")
    axes.fill_between(places, *(np.array([row.interval for row in sweep]).T - 1), color="C1", alpha=0.25, linewidth=0)
    axes.plot(places, [np.nan if row.recall is None else 1 - row.recall for row in sweep], "^-", label="Recall lost")
    axes.set(xticks=places, xticklabels=names, xlabel="Threshold")


def draw_plots(report: Report, folder: Path) -> dict[str, str]:
    """Draw what the report has. Returns each file's name and title."""
    from matplotlib.figure import Figure  # not pyplot, which would choose a backend for the whole process

    drawn = {}

    @contextmanager
    def plot(name: str, title: str) -> Iterator["Axes"]:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        yield axes
        axes.set_title(title)
        axes.ticklabel_format(axis="y", useOffset=False)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(folder / name, dpi=110)
        drawn[name] = title

    if report.perplexity:
        has_window = report.kv.local_heads + report.kv.graph_heads > 0
        with plot("ratio_by_position.png", "Perplexity ratio by position") as axes:
            _by_position(axes, report.perplexity, report.kv.local_window if has_window else None)
        with plot("ratio_by_document.png", "Perplexity ratio of each document") as axes:
            _by_document(axes, report.perplexity)
    if report.retrieval:
        with plot("recall_by_distance.png", "Recall by distance") as axes:
            _by_distance(axes, report.retrieval)
    if report.semantic and report.semantic.cases:
        with plot("semantic_by_control.png", "Semantic cases under each control") as axes:
            _by_control(axes, report.semantic)
    if report.sparse_v:
        with plot("sparse_v_by_threshold.png", "Sparse V at each threshold") as axes:
            _by_threshold(axes, report.sparse_v)
    return drawn
