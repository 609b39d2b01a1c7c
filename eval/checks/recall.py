"""Recall: copying runs of random tokens, and passages of the document itself, from far back.

Perplexity hardly moves when a model can no longer copy. Random tokens stand out and are the easiest to keep, so prose
must pass too. Reports hold this section under `retrieval`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from strata.display.parts import Metric, Plot, Rows, Table, retained_text, sides_text
from strata.eval.checks.base import Findings
from strata.eval.checks.by_task import MIN_ITEMS, described, retention_of
from strata.eval.checks.sequential import Item, Look
from strata.eval.reading import Reading
from strata.eval.retention import FAILED, MIN_RETAINED, PASSED, SKIPPED, UNDECIDED, more_needed, worst
from strata.eval.tasks.prompts import COPIES, PROSE, RANDOM_TOKENS, Context
from strata.eval.tasks.supply import LOOKS, Supply

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DISTANCES = 5
MIN_REFERENCE = 0.5


class Copy(NamedTuple):
    """One run or passage. Its item's scores are top-1 accuracies."""

    item: Item
    tokens: int
    distance: int
    context: str
    length: int


@dataclass(frozen=True)
class DistanceResult:
    distance: int  # the mean of a band
    tokens: int
    reference: float
    candidate: float
    retained: float | None


@dataclass(frozen=True)
class CopyResult:
    """Top-1 accuracies on one kind of copy. With a reference below MIN_REFERENCE, nothing is `retained`."""

    documents: int
    tokens: int
    reference: float
    candidate: float
    retained: float | None
    interval: tuple[float, float] | None
    worst_distance: int | None
    by_distance: list[DistanceResult]
    outcome: str

    def _text(self, threshold: float) -> str:
        if self.retained is None or self.interval is None:
            return "the reference itself recalls too little"
        return retained_text(self.retained, self.interval, threshold)

    def _row(self, threshold: float) -> str:
        accuracy = f"accuracy {sides_text(self.reference, self.candidate)}, on {self.tokens:,} tokens"
        parts = [f"worst {row.retained:.3f} near distance {row.distance}" for row in self._worst]
        return "; ".join([self._text(threshold), accuracy, *parts])

    @property
    def _worst(self) -> list[DistanceResult]:
        return [row for row in self.by_distance if row.distance == self.worst_distance]


@dataclass(frozen=True)
class RecallResult(CopyResult):
    """The figures of random tokens. `outcome` is that of both kinds, and `passed` None unless it is decided."""

    threshold: float = MIN_RETAINED
    passed: bool | None = None
    reach: int | None = None  # the length of a context
    prose: CopyResult | None = None
    reasons: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    @property
    def _kinds(self) -> dict[str, CopyResult]:
        return {RANDOM_TOKENS: self, PROSE: self.prose} if self.prose else {RANDOM_TOKENS: self}

    @property
    def brief(self) -> str:
        if self.prose is None or self.prose.interval is None:
            return self._text(self.threshold)
        figures = [
            f"{name} {kind.retained:.3f} ({kind.interval[0]:.3f} to {kind.interval[1]:.3f})"
            for name, kind in self._kinds.items()
            if kind.interval
        ]
        return ", ".join(figures)

    def rows(self) -> Rows:
        labels = {RANDOM_TOKENS: "Recall", PROSE: "Prose"}
        return [(labels[name], kind._row(self.threshold)) for name, kind in self._kinds.items()]

    def tables(self) -> list[Table]:
        rows = [
            [name, str(row.distance), f"{row.tokens:,}"]
            + ["none" if value is None else f"{value:.3f}" for value in (row.reference, row.candidate, row.retained)]
            for name, kind in self._kinds.items()
            for row in kind.by_distance
        ]
        return [Table("Recall by distance", ["Of", "Distance", "Tokens", "Reference", "Candidate", "Retained"], rows)]

    def plots(self) -> list[Plot]:
        return [Plot("recall_by_distance.png", "Recall by distance", self._draw_by_distance)]

    def metrics(self) -> list[Metric]:
        names = {RANDOM_TOKENS: "recall_retained", PROSE: "prose_recall_retained"}
        return [
            Metric(names[name], f"Recall of {name} beyond the window, over the reference's", kind.retained)
            for name, kind in self._kinds.items()
            if kind.retained is not None
        ]

    def _draw_by_distance(self, axes: "Axes") -> None:
        for number, (name, kind) in enumerate(self._kinds.items()):
            distances, reference, candidate = np.array(
                [(r.distance, r.reference, r.candidate) for r in kind.by_distance]
            ).T
            axes.plot(distances, reference, "o:", color=f"C{number}", fillstyle="none", label=f"Reference, {name}")
            axes.plot(distances, candidate, ".-", color=f"C{number}", label=f"Candidate, {name}")
        axes.set(xlabel="Distance to the first copy (tokens)", ylabel="Top-1 accuracy", ylim=(-0.04, 1.04))


def _accuracies(copies: Sequence[Copy]) -> list[float]:
    return np.mean([(copy.item.reference, copy.item.candidate) for copy in copies], axis=0).tolist()


def _by_distance(copies: Sequence[Copy]) -> list[DistanceResult]:
    ordered, rows = sorted(copies, key=lambda copy: copy.distance), []
    for band in np.array_split(np.arange(len(ordered)), min(DISTANCES, len(ordered))):
        members = ordered[band[0] : band[-1] + 1]
        reference, candidate = _accuracies(members)
        distance, tokens = round(np.mean([copy.distance for copy in members])), sum(copy.tokens for copy in members)
        rows.append(
            DistanceResult(distance, tokens, reference, candidate, candidate / reference if reference else None)
        )
    return rows


def _judge_kind(name: str, copies: Sequence[Copy], look: Look) -> tuple[CopyResult, list[str], list[str]]:
    """With its reasons and its advice."""
    (reference, candidate), bands = _accuracies(copies), _by_distance(copies)
    figure = retention_of([copy.item for copy in copies], look.tail) if reference >= MIN_REFERENCE else None
    counts = len({copy.item.unit for copy in copies}), sum(copy.tokens for copy in copies)
    if figure is None:
        reason = f"The reference itself recalls less than {MIN_REFERENCE} of {name}, so that gets no verdict."
        return CopyResult(*counts, reference, candidate, None, None, None, bands, SKIPPED), [reason], []
    least = min((band.retained, band.distance) for band in bands if band.retained is not None)[1]
    result = CopyResult(*counts, reference, candidate, figure.retained, figure.interval, least, bands, figure.outcome)
    if figure.outcome == FAILED:
        return result, [f"Only {described(figure)} of the recall of {name} is retained, below {MIN_RETAINED}."], []
    if figure.growth is None:
        return result, [], []
    reason = f"{described(figure)} of the recall of {name} is retained, which may be above or below {MIN_RETAINED}."
    return result, [reason], [more_needed(len({copy.context for copy in copies}), figure.growth, "--contexts")]


class RecallCheck:
    section = "retrieval"

    def looks(self, supply: Supply) -> int:
        return LOOKS

    def measure(self, reading: Reading, context: Context, earlier: Sequence[Copy]) -> list[Copy]:
        clozes = [cloze for cloze in context.clozes if cloze.task in COPIES]
        found = reading.compare(context.tokens, [cloze.continuation for cloze in clozes])
        return [
            Copy(
                Item(cloze.task, context.unit, *scores.hits.mean(1).tolist()),
                len(scores.labels),
                cloze.distance,
                context.origin,
                context.length,
            )
            for cloze, scores in zip(clozes, found, strict=True)
        ]

    def items(self, rows: Sequence[Copy]) -> dict[str, list[Item]]:
        kinds = {"recall": RANDOM_TOKENS, "prose": PROSE}
        return {name: [row.item for row in rows if row.item.task == kind] for name, kind in kinds.items()}

    def judge(self, rows: Sequence[Copy], look: Look) -> Findings:
        kinds = {name: [row for row in rows if row.item.task == name] for name in COPIES}
        judged = [_judge_kind(name, copies, look) for name, copies in kinds.items() if len(copies) >= MIN_ITEMS]
        outcome = worst(result.outcome for result, *_ in judged)
        deciding = [(reasons, advice) for result, reasons, advice in judged if result.outcome == outcome]
        result = RecallResult(
            **vars(replace(judged[0][0], outcome=outcome)),
            passed={PASSED: True, FAILED: False}.get(outcome),
            reach=rows[0].length,
            prose=judged[1][0] if judged[1:] else None,
            reasons=[reason for reasons, _ in deciding for reason in reasons],
            advice=deciding[0][1] if outcome == UNDECIDED else [],
        )
        notes = [reasons[0] for kind, reasons, _ in judged if kind.outcome == SKIPPED]
        return Findings({self.section: result}, notes=notes[:1])
