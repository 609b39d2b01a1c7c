"""The plans that a search tried: as `localize` and `shrink` store them, and in one text and one plot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from strata.display.parts import Rows
from strata.eval.kv_size import KVResult
from strata.terminal import size

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class FrontierPoint:
    """One plan that the search measured, on calibration text."""

    local_heads: int
    kv_saved: float
    estimated_kl: float
    estimated_recall: float | None
    ratio: float
    interval: tuple[float, float]
    forecast: float  # the confirmation's interval should end below this, nine times in ten
    retained: float | None  # None if the ratio already rules the plan out, or the model cannot recall
    retained_interval: tuple[float, float] | None
    passed: bool
    answers: float | None = None  # retained, by a smoothed count. None likewise, or with no questions.


@dataclass(frozen=True)
class FrontierResult:
    max_ratio: float
    documents: int
    points: list[FrontierPoint]  # in the order in which they were measured

    def by_size(self, kv: KVResult) -> "Frontier":
        """`kv` is of the chosen plan."""
        points = [
            SizePoint(
                bytes=round(kv.dense_bytes * (1 - point.kv_saved)),
                times=1 / (1 - point.kv_saved),
                measured=True,
                chosen=point.local_heads == kv.plan.local_heads,
                ratio=point.ratio,
                recall=point.retained,
                tasks=point.answers,
                passed=point.passed,
            )
            for point in sorted(self.points, key=lambda point: -point.kv_saved)
        ]
        return Frontier(points, "times smaller by the local heads alone")


@dataclass(frozen=True)
class SizePoint:
    """One plan of a search, on calibration text. A check that it has no figure for is None."""

    bytes: int  # of one sequence's cache, at the context
    times: float  # smaller. As `shrink` stores it, than the source's cache in 16 bits
    measured: bool  # or else estimated from the audit
    chosen: bool
    ratio: float | None
    recall: float | None
    tasks: float | None
    passed: bool | None


@dataclass(frozen=True)
class EngineSize:
    """What an engine reserves for one request of the context, with its blocks and the tokens in flight."""

    cpu_bytes: int
    gpu_bytes: int  # where two steps are in flight


@dataclass(frozen=True)
class ShrinkResult:
    goal: float | None  # the times smaller that were asked for. None asks for the smallest cache that passes.
    times: float
    bytes: int
    source_bytes: int  # in 16 bits
    weight_bytes: int
    memory: int
    sequences: int  # of the context, that fit beside the weights in `memory` bytes
    source_sequences: int
    frontier: list[SizePoint]
    tries: int = 1  # plans that were confirmed, each on other text. This is the last.
    vllm: EngineSize | None = None  # None if its plugin refuses the plan

    def rows(self) -> Rows:
        goal = "the smallest cache that passes" if self.goal is None else f"{self.goal:g} times smaller"
        room = f"in {self.memory / 1e9:g} GB, beside {size(self.weight_bytes)} of weights"
        sequences = f"{self.sequences:,} fit {room}; of the source's, {self.source_sequences:,}"
        goal += f", at try {self.tries}" if self.tries > 1 else ""
        rows = [("Goal", goal), ("Sequences", sequences)]
        if self.vllm:
            on_cpu, on_gpu = self.source_bytes / self.vllm.cpu_bytes, self.source_bytes / self.vllm.gpu_bytes
            rows.append(("In vLLM", f"{on_cpu:.2f} times the requests on a CPU, and {on_gpu:.2f} on a GPU"))
        return rows


# By the field of a point: its name in a sentence, its format, and the label of its axis.
_FIGURES = {
    "ratio": ("ratio", ".4f", "Perplexity ratio"),
    "recall": ("recall", ".3f", "Recall retained"),
    "tasks": ("answers", ".3f", "Answers retained"),
}
_SERIES: dict[str, tuple[Callable[[SizePoint], bool], dict[str, Any]]] = {
    "Estimated": (lambda p: not p.measured, {"marker": ".", "color": "grey", "linestyle": "--", "linewidth": 0.8}),
    "Measured": (lambda p: p.measured and p.passed is not False, {"marker": "o", "color": "#0072b2"}),
    "Measured, and ruled out": (lambda p: p.measured and p.passed is False, {"marker": "x", "color": "#d55e00"}),
    "Chosen": (lambda p: p.chosen, {"marker": "o", "color": "black", "fillstyle": "none", "markersize": 13}),
}


def _point_text(point: SizePoint) -> str:
    parts = [
        f"{words} {getattr(point, name):{form}}"
        for name, (words, form, _) in _FIGURES.items()
        if getattr(point, name) is not None
    ]
    if point.chosen or point.passed is False:
        parts.append("chosen" if point.chosen else "ruled out")
    return f"{point.times:.2f} ({', '.join(parts)})"


@dataclass(frozen=True)
class Frontier:
    points: Sequence[SizePoint]  # from the smallest cache up
    measure: str  # what their `times` are

    def rows(self) -> Rows:
        measured = ", ".join(_point_text(point) for point in self.points if point.measured)
        return [("Search", f"{self.measure}, measured on calibration text: {measured}")] if measured else []

    def figure(self, limits: Mapping[str, float], confirmed: Mapping[str, float | None]) -> "Figure":
        """A panel for each check that has any figure. `limits` and `confirmed` go by the fields of a point."""
        from matplotlib.figure import Figure

        known = {name: [point for point in self.points if getattr(point, name) is not None] for name in _FIGURES}
        names = [name for name in known if known[name]] or ["ratio"]
        figure = Figure(figsize=(7, 1.8 + 2 * len(names)), layout="constrained")
        panels, legend = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0], dict[str, Any]()
        chosen = next((point for point in self.points if point.chosen), None)
        for name, axes in zip(names, panels, strict=True):
            for series, (holds, style) in _SERIES.items():
                if rows := [(point.times, getattr(point, name)) for point in known[name] if holds(point)]:
                    axes.plot(*np.array(rows).T, **{"linestyle": ""} | style, label=series)
            if chosen and confirmed[name] is not None:
                axes.plot(chosen.times, confirmed[name], "D", color="#e69f00", label="Confirmed on other text")
            axes.axhline(limits[name], color="black", linestyle=":", label="Limit")
            axes.set_ylabel(_FIGURES[name][2])
            axes.ticklabel_format(axis="y", useOffset=False)
            legend |= {text: handle for handle, text in zip(*axes.get_legend_handles_labels(), strict=True)}
        panels[-1].set_xlabel(self.measure.capitalize())
        figure.suptitle("Quality against size, on calibration text")
        figure.legend(handles=legend.values(), loc="outside lower center", ncols=3, frameon=False)
        return figure
