"""The sweep of sparse V's threshold: what each loses, skips and gains in speed.

The passes that give the scores also count the skips. Timing needs real text, since what is skipped depends on that.
"""

import copy
import random
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import PreTrainedModel

from strata.corpus import Window, tokens_sha256
from strata.display.parts import Plot, Table, interval_text
from strata.eval.checks.base import Check, Comparison, run_checks
from strata.eval.retention import PASSED, SKIPPED
from strata.plan_strata import Plan
from strata.runtime.progress import track
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.runtime.timing import Spread, seconds, turn_order
from strata.step_strata import Tally

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROUNDS = 31

TAUS = (0.0, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


@dataclass(frozen=True)
class DecodeSpeed:
    """Medians over the rounds. `gain` is over a threshold of 0 in the same round."""

    prefix: int
    batch: int
    tokens_per_second: float
    gain: float
    gain_quartiles: tuple[float, float]


def prefixes(context: int, thresholds: int) -> list[int]:
    """A short and a long one. A round's steps must fit after them."""
    longest = context - thresholds - 1
    return sorted({min(max(context // 8, 1), longest), longest})


@torch.no_grad()
def time_thresholds(
    scorer: StrataScorer,
    tokens: torch.Tensor,
    taus: Sequence[float],
    prefix: int,
    batch: int,
    seed: int,
    progress: bool,
) -> list[DecodeSpeed]:
    """For each of `taus`, of which the first is 0. Each round starts from the prefix, and gives each one step."""
    ids, rng = tokens.to(scorer.model.device)[None], random.Random(seed)
    scorers = {tau: scorer.under(scorer.plan.with_fields(sparse_v_threshold=tau)) for tau in taus}
    times: dict[float, list[float]] = {tau: [] for tau in taus}

    def step(cache: Any, tau: float) -> float:
        token = ids[:, cache.get_seq_length(), None].expand(batch, 1)
        return seconds(lambda: float(scorers[tau].forward(token, cache=cache).logits[0, 0, 0]))  # waits for the device

    prompted = scorer.model.new_cache(len(tokens), plan=scorer.plan)
    scorer.forward(ids[:, :prefix], cache=prompted, logits_to_keep=1)
    prompted.batch_repeat_interleave(batch)
    for turn in track(range(ROUNDS), f"Decoding after {prefix} tokens", progress):
        cache = copy.deepcopy(prompted)
        step(cache, taus[-1])  # the copy has pushed the weights out of the processor
        for tau in turn_order(taus, turn, rng):
            times[tau].append(step(cache, tau))
    speeds = []
    for tau in taus:
        gain = Spread.of_ratios(times[0], times[tau], quartiles=True)
        speed = batch / Spread.of(times[tau]).median
        speeds.append(DecodeSpeed(prefix, batch, speed, gain.median, (gain.low, gain.high)))
    return speeds


@dataclass(frozen=True)
class SparseVResult:
    """The model at one threshold, against its reference. So the row of 0 shows what the plan alone loses."""

    tau: float
    ratio: float
    interval: tuple[float, float]
    kl: float | None
    skipped: float  # the share of the visible rows of values that no query of their group needed
    dropped_mass: float  # of the mean query's attention
    recall: float | None  # retained. None if the reference itself cannot recall.
    recall_interval: tuple[float, float] | None
    passed: bool
    decode: list[DecodeSpeed]

    def cells(self) -> dict[str, str]:
        cells = {
            "Threshold": f"{self.tau:g}",
            "Rows skipped": f"{self.skipped:.2%}",
            "Mass dropped": f"{self.dropped_mass:.1e}",
            "Ratio": f"{self.ratio:.5f}",
            "95% interval": interval_text(self.interval, ".5f"),
            "KL": "none" if self.kl is None else f"{self.kl:.1e}",
            "Recall": "none" if self.recall is None else f"{self.recall:.3f}",
        }
        for speed in self.decode:
            cells[f"Gain after {speed.prefix}"] = "{:.2f} ({:.2f}-{:.2f})".format(speed.gain, *speed.gain_quartiles)
        return cells | {"Checks": "pass" if self.passed else "FAIL"}


def sweep_table(sweep: Sequence[SparseVResult]) -> Table:
    title = "Sparse V"
    if speeds := sweep[0].decode:
        title += f", with the gain in decoding (and its quartiles) at batch {speeds[0].batch}"
    return Table(title, list(sweep[0].cells()), [list(row.cells().values()) for row in sweep])


def _draw_sweep(sweep: Sequence[SparseVResult], axes: "Axes") -> None:
    places, names = np.arange(len(sweep)), [f"{row.tau:g}" for row in sweep]
    axes.plot(places, [row.skipped for row in sweep], "o-", label="Share of rows skipped")
    axes.plot(places, [row.ratio - 1 for row in sweep], "s-", label="Rise in perplexity")
    axes.fill_between(places, *(np.array([row.interval for row in sweep]).T - 1), color="C1", alpha=0.25, linewidth=0)
    axes.plot(places, [np.nan if row.recall is None else 1 - row.recall for row in sweep], "^-", label="Recall lost")
    axes.set(xticks=places, xticklabels=names, xlabel="Threshold")


def sweep_plot(sweep: Sequence[SparseVResult]) -> Plot:
    return Plot("sparse_v_by_threshold.png", "Sparse V at each threshold", partial(_draw_sweep, sweep))


class _CountingScorer(StrataScorer):
    def __init__(self, model: PreTrainedModel, plan: Plan, weights: str) -> None:
        super().__init__(model, plan, weights)
        self._tallies: dict[str, Tally] = {}

    def states(self, tokens: torch.Tensor) -> torch.Tensor:
        with self.model.counting_sparse_v() as self._tallies[tokens_sha256(tokens)]:
            return super().states(tokens)

    def counts(self, window: Window) -> np.ndarray:
        """Of the pass that scored `window`. If its scores came from the store, it runs again."""
        if window.tokens_sha256 not in self._tallies:
            self.states(window.tokens)
        return np.array(astuple(self._tallies[window.tokens_sha256]))


def _total(scorer: _CountingScorer, windows: Sequence[Window], runner: Runner) -> Tally:
    def job(index: int) -> np.ndarray:
        window = windows[index]
        return runner.store.remember(["tally", window.tokens_sha256, scorer.key], lambda: scorer.counts(window))

    return Tally(*np.sum(replace(runner, progress=False).map(job, len(windows), ""), axis=0).tolist())


def measure_threshold(tau: float, checks: Sequence[Check], comparison: Comparison) -> SparseVResult:
    """All but the speed."""
    candidate = comparison.pair.candidate
    scorer = _CountingScorer(candidate.model, candidate.plan.with_fields(sparse_v_threshold=tau), candidate.weights)
    pair = replace(comparison.pair, candidate=scorer, is_control=tau == 0)
    results = run_checks(checks, replace(comparison, pair=pair)).sections
    ppl, recall = results["perplexity"], results["retrieval"]
    tally = _total(scorer, comparison.windows, comparison.runner)
    return SparseVResult(
        tau=tau,
        ratio=ppl.ratio,
        interval=ppl.interval,
        kl=ppl.kl,
        skipped=tally.skipped,
        dropped_mass=tally.dropped_mass,
        recall=recall.retained,
        recall_interval=recall.interval,
        passed=ppl.passed and recall.outcome in (PASSED, SKIPPED),
        decode=[],
    )
