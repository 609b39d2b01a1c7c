"""The recall confirmation: runs of random tokens, planted twice in real text.

Perplexity hardly moves when a model can no longer copy from far back. Reports hold this section under `retrieval`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from strata.corpus import Window, tokens_sha256
from strata.defaults import MIN_DOCUMENTS
from strata.display.parts import Metric, Plot, Rows, Table, retained_text, sides_text
from strata.errors_strata import StrataError
from strata.eval.checks.base import FAILED, PASSED, SKIPPED, Comparison, Findings
from strata.eval.pair import Pair
from strata.eval.statistics import ratio_of_sums
from strata.plan_strata import Plan
from strata.runtime.forecast import Cost
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import Scorer
from strata.runtime.store import ResultCache

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DISTANCES = 5
_SHORTEST_RUN, _LONGEST_RUN = 4, 32
# Joined with the seed, so that a confirmation never plants the runs that chose its plan.
CONFIRMING, AUDITING, SEARCHING = 1, 2, 3

MIN_RETAINED = 0.95
MIN_REFERENCE = 0.5
MIN_TOKENS = 1000


@dataclass(frozen=True, eq=False)
class Probe:
    tokens: torch.Tensor  # [context]
    scored: torch.Tensor  # positions of the repeats' tokens that can be recalled
    distances: torch.Tensor  # for each of those, how far back its first copy stands
    repeats: torch.Tensor  # [runs, run] the positions of each repeat, its cue included, in rising order


class ProbeGrid:
    """Where runs can stand. The context is cut into cells of one run each, and distances are whole cells."""

    def __init__(self, context: int, window: int, sinks: int) -> None:
        self.context = context
        self.run = min(max(context // 32, _SHORTEST_RUN), _LONGEST_RUN)
        self.cue = max(self.run // 8, 2)  # unscored: only these first tokens tell the model that a repeat has begun
        self._first = max(sinks, 1) // self.run + 1  # a run among the sinks would stay visible
        self._cells = context // self.run
        # The whole first copy has left the window when the repeat begins.
        nearest, furthest = -(-window // self.run) + 1, self._cells - 1 - self._first
        if furthest < nearest:
            raise StrataError(
                f"A context of {context} leaves no room to test recall beyond a window of {window} and {sinks} "
                "sinks. Raise --context, or use a shorter window."
            )
        self._gaps = sorted({round(gap) for gap in np.linspace(nearest, furthest, DISTANCES)}, reverse=True)

    @classmethod
    def has_room(cls, context: int, window: int, sinks: int) -> bool:
        try:
            cls(context, window, sinks)
        except StrataError:
            return False
        return True

    @classmethod
    def over(cls, windows: Sequence[Window], window: int, sinks: int) -> "ProbeGrid":
        """As long as the longest of `windows`. Where they end before the context, at least twice what a head keeps."""
        longest, context = np.max([(len(own.tokens), own.context or len(own.tokens)) for own in windows], 0).tolist()
        return cls(min(max(longest, 2 * (window + sinks), window + sinks + 8 * _SHORTEST_RUN), context), window, sinks)

    @classmethod
    def of(cls, plan: Plan, context: int) -> "ProbeGrid":
        """Distances begin where the first of the plan's heads stops seeing."""
        return cls(context, plan.local_windows[0], plan.sinks)

    def plant(self, tokens: torch.Tensor, vocabulary: np.ndarray, rng: np.random.Generator) -> Probe:
        """A copy of `tokens` with one repeated run at each distance, as far as they fit."""
        tokens, free = tokens.clone(), set(range(self._first, self._cells))
        repeats: list[range] = []
        distances: list[int] = []
        for gap in self._gaps:
            if not (places := sorted(cell for cell in free if cell + gap in free)):
                continue
            cell = int(rng.choice(places))
            free -= {cell, cell + gap}
            first, second = cell * self.run, (cell + gap) * self.run
            run = torch.from_numpy(rng.choice(vocabulary, self.run, replace=len(vocabulary) < self.run))
            tokens[first : first + self.run] = tokens[second : second + self.run] = run
            repeats.append(range(second, second + self.run))
            distances += [second - first] * (self.run - self.cue)
        positions = torch.tensor(repeats)
        return Probe(tokens, positions[:, self.cue :].flatten(), torch.tensor(distances), positions.sort(0).values)

    def probe(self, windows: Sequence[Window], index: int, vocabulary: np.ndarray, seed: int, purpose: int) -> Probe:
        """Probes go through the windows, and start over at their end. A short one is continued by those after it.

        None depends on another, so any process can make one, and a longer run extends a shorter one.
        """
        rng, parts = np.random.default_rng([seed, purpose, index]), list[torch.Tensor]()
        while sum(map(len, parts)) < self.context:
            parts.append(windows[(index + len(parts)) % len(windows)].tokens)
        return self.plant(torch.cat(parts)[: self.context], vocabulary, rng)


@dataclass(frozen=True)
class DistanceResult:
    distance: int
    tokens: int
    reference: float
    candidate: float
    retained: float | None


@dataclass(frozen=True)
class RecallResult:
    """Top-1 accuracies on the repeats. With a reference below MIN_REFERENCE there is no verdict: `passed` is None."""

    documents: int
    tokens: int
    reference: float
    candidate: float
    retained: float | None
    interval: tuple[float, float] | None
    threshold: float
    passed: bool | None
    worst_distance: int | None
    by_distance: list[DistanceResult]
    reach: int | None = None  # the length of a probe

    @property
    def outcome(self) -> str:
        return {True: PASSED, False: FAILED, None: SKIPPED}[self.passed]

    @property
    def reasons(self) -> list[str]:
        if self.retained is None:
            return [
                f"The reference itself recalls less than {MIN_REFERENCE} of the repeated tokens, so recall gets no "
                "verdict."
            ]
        return [f"Only {self.retained:.3f} of recall is retained, below {self.threshold}."]

    @property
    def advice(self) -> list[str]:
        return []

    @property
    def brief(self) -> str:
        if self.retained is None or self.interval is None:
            return "no verdict, since the reference itself recalls too little"
        return retained_text(self.retained, self.interval, self.threshold)

    def rows(self) -> Rows:
        parts = [self.brief, f"accuracy {sides_text(self.reference, self.candidate)}, on {self.tokens:,} tokens"]
        parts += [
            f"worst {row.retained:.3f} at distance {row.distance}"
            for row in self.by_distance
            if row.distance == self.worst_distance
        ]
        return [("Recall", "; ".join(parts))]

    def tables(self) -> list[Table]:
        rows = [
            [str(row.distance), f"{row.tokens:,}"]
            + ["none" if value is None else f"{value:.3f}" for value in (row.reference, row.candidate, row.retained)]
            for row in self.by_distance
        ]
        return [Table("Recall by distance", ["Distance", "Tokens", "Reference", "Candidate", "Retained"], rows)]

    def plots(self) -> list[Plot]:
        return [Plot("recall_by_distance.png", "Recall by distance", self._draw_by_distance)]

    def metrics(self) -> list[Metric]:
        if self.retained is None:
            return []
        return [Metric("recall_retained", "Recall beyond the window, over the reference's", self.retained)]

    def _draw_by_distance(self, axes: "Axes") -> None:
        distances = [row.distance for row in self.by_distance]
        reference = np.array([row.reference for row in self.by_distance])
        axes.plot(distances, reference, "o-", color="black", fillstyle="none", markersize=9, label="Reference")
        axes.plot(distances, [row.candidate for row in self.by_distance], ".-", label="Candidate")
        axes.plot(distances, self.threshold * reference, ":", color="grey", label=f"{self.threshold} of the reference")
        axes.set(
            xlabel="Distance to the first copy (tokens)", ylabel="Top-1 accuracy", xticks=distances, ylim=(-0.04, 1.04)
        )


def ordinary_tokens(tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig) -> np.ndarray:
    """The ids that a run may hold: all but special and added tokens, which text seldom or never contains."""
    if tokenizer is None:
        special = [getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad")]
        return np.setdiff1d(np.arange(config.vocab_size), np.hstack([-1, *(ids for ids in special if ids is not None)]))
    reserved = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    ids = np.array(sorted(set(tokenizer.get_vocab().values()) - reserved), dtype=np.int64)
    if ids[-1] >= config.vocab_size:
        raise StrataError(
            f"The tokenizer gives ids up to {ids[-1]}, but the model has only {config.vocab_size} embeddings. "
            "Is it another model's tokenizer?"
        )
    return ids


def probe_hits(scorer: Scorer, probe: Probe, store: ResultCache) -> np.ndarray:
    key = ["predictions", tokens_sha256(probe.tokens), tokens_sha256(probe.scored), scorer.key]
    predictions = store.remember(key, lambda: scorer.predictions(probe.tokens, probe.scored))
    return predictions == probe.tokens[probe.scored].numpy()


def _probing(
    pair: Pair, windows: Sequence[Window], documents: int | None, context: int | None, seed: int, purpose: int
) -> tuple[ProbeGrid, int, int]:
    """The grid, how many probes it takes, and about how many tokens each scores."""
    plan = pair.candidate.plan
    grid = ProbeGrid.over(windows, plan.local_windows[0], plan.sinks)
    if context is not None and context < grid.context:
        grid = ProbeGrid.of(plan, context)
    probes = tokens = 0
    while tokens < MIN_TOKENS:
        tokens += len(grid.probe(windows, probes, np.arange(1), seed, purpose).scored)
        probes += 1
    return grid, max(probes, MIN_DOCUMENTS, min(documents or len(windows), len(windows))), tokens // probes


def confirm_recall(
    pair: Pair,
    windows: Sequence[Window],
    vocabulary: np.ndarray,
    runner: Runner | None = None,
    *,
    documents: int | None = None,
    seed: int = 0,
    purpose: int = CONFIRMING,
    context: int | None = None,
) -> RecallResult:
    """Compare the pair on runs of `vocabulary`, repeated beyond the window.

    Each of the first `documents` windows (all, by default) gets one probe. While that gives fewer than MIN_TOKENS,
    probing goes on through the windows, and starts over at their end. No probe is longer than `context`.
    """
    pair.check_can_fail(windows)
    runner = runner or Runner()
    grid, probes, _ = _probing(pair, windows, documents, context, seed, purpose)

    def score(index: int) -> np.ndarray:
        probe, document = grid.probe(windows, index, vocabulary, seed, purpose), index % len(windows)
        with naming(windows[document].origin):
            hits = [probe_hits(scorer, probe, runner.store) for scorer in (pair.reference, pair.candidate)]
        return np.array([*hits, np.full(len(probe.scored), document), probe.distances.numpy()], dtype=np.int32)

    reference, candidate, numbers, distances = np.concatenate(runner.map(score, probes, "Confirming recall"), axis=1)
    return replace(summarize_hits(reference, candidate, numbers, distances, seed), reach=grid.context)


def summarize_hits(
    reference: np.ndarray, candidate: np.ndarray, documents: np.ndarray, distances: np.ndarray, seed: int = 0
) -> RecallResult:
    """The verdict from each scored token's two hits, its document's number and its distance."""
    by_distance = []
    for distance in np.unique(distances):
        chosen = distances == distance
        dense, planned = float(reference[chosen].mean()), float(candidate[chosen].mean())
        by_distance.append(
            DistanceResult(int(distance), int(chosen.sum()), dense, planned, planned / dense if dense else None)
        )
    retained, interval, passed, worst = None, None, None, None
    if reference.mean() >= MIN_REFERENCE:
        retained, interval = ratio_of_sums(np.bincount(documents, candidate), np.bincount(documents, reference), seed)
        passed = retained >= MIN_RETAINED
        worst = min((row.retained, row.distance) for row in by_distance if row.retained is not None)[1]
    return RecallResult(
        documents=len(np.unique(documents)),
        tokens=len(reference),
        reference=float(reference.mean()),
        candidate=float(candidate.mean()),
        retained=retained,
        interval=interval,
        threshold=MIN_RETAINED,
        passed=passed,
        worst_distance=worst,
        by_distance=by_distance,
    )


@dataclass(frozen=True)
class RecallCheck:
    documents: int | None = None  # None is all

    def run(self, comparison: Comparison, earlier: Mapping[str, Any]) -> Findings:
        inputs = comparison.pair, comparison.windows, comparison.vocabulary, comparison.runner
        result = confirm_recall(*inputs, documents=self.documents, seed=comparison.seed, context=comparison.context)
        return Findings({"retrieval": result}, notes=result.reasons if result.passed is None else [])

    def cost(self, comparison: Comparison) -> Cost:
        grid, probes, scored = _probing(
            comparison.pair, comparison.windows, self.documents, comparison.context, comparison.seed, CONFIRMING
        )
        lengths, words = [grid.context] * probes, f"confirm recall on {probes} probes of {grid.context:,} tokens"
        return Cost(words=words, dense=lengths, planned=lengths, logits=2 * probes * scored)
