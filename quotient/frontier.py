"""The search for the largest plan that keeps a perplexity ratio and recall. It sees calibration text alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import stats

from strata.convert.plan import Plan
from strata.corpus import Window
from strata.eval.campaigns import FrontierPoint, FrontierResult
from strata.eval.pair import Pair
from strata.eval.perplexity import PerplexityResult, confirm_perplexity
from strata.eval.planting import SEARCHING
from strata.eval.retrieval import MIN_RETAINED, confirm_retrieval
from strata.eval.runner import Runner
from strata.eval.statistics import CONFIDENCE, MIN_DOCUMENTS
from strata.quotient.audit import Audit
from strata.quotient.constraints import Constraints
from strata.quotient.problem import ROUNDING
from strata.quotient.selection import also_chosen_on, select_plan

_CHANCE = 0.9  # that a plan at the edge of passing the search passes the confirmation


def forecast(result: PerplexityResult, documents: int) -> float:
    """What the interval on `documents` other documents of the same kind should end below.

    The search stops at the edge of what passes. Held to its own interval, its choice would often fail on new text.
    """
    error = (result.interval[1] - result.ratio) / stats.norm.ppf((1 + CONFIDENCE) / 2)
    other = error * math.sqrt(result.documents / documents)
    drift = stats.norm.ppf(_CHANCE) * math.hypot(error, other)
    return float(result.ratio + drift + stats.norm.ppf((1 + CONFIDENCE) / 2) * other)


def largest_passing(counts: range, attempt: Callable[[int], Plan | None]) -> Plan | None:
    """By bisection, which takes it that fewer local heads never do worse."""
    best = None
    while counts:
        middle = len(counts) // 2
        if plan := attempt(counts[middle]):
            best, counts = plan, counts[middle + 1 :]
        else:
            counts = counts[:middle]
    return best


@dataclass(eq=False)
class Search:
    audit: Audit
    constraints: Constraints
    pair_under: Callable[[Plan], Pair]
    windows: Sequence[Window]  # calibration documents that the audit did not read
    vocabulary: np.ndarray
    runner: Runner
    seed: int
    max_ratio: float
    confirmation_documents: int
    points: list[FrontierPoint] = field(default_factory=list)

    def _measure(self, count: int, constraints: Constraints) -> tuple[Plan, FrontierPoint]:
        plan, quiet = select_plan(self.audit, constraints, count, self.seed), replace(self.runner, progress=False)
        assert plan.selection is not None
        assert plan.selection.estimated_kl is not None
        self.runner.say(f"Trying {count} local heads on {len(self.windows)} calibration documents.")
        pair, recall = self.pair_under(plan), None
        ppl = confirm_perplexity(pair, self.windows, quiet, kl_documents=0, seed=self.seed)
        end = forecast(ppl, self.confirmation_documents)
        if end < self.max_ratio and self.audit.recall.parts is not None:
            recall = confirm_retrieval(
                pair, self.windows, self.vocabulary, quiet, documents=MIN_DOCUMENTS, seed=self.seed, purpose=SEARCHING
            )
        retained, interval = (recall.retained, recall.interval) if recall else (None, None)
        point = FrontierPoint(
            local_heads=count,
            kv_saved=self.audit.shape.kv_saved(count),
            estimated_kl=plan.selection.estimated_kl,
            estimated_recall=plan.selection.estimated_recall,
            ratio=ppl.ratio,
            interval=ppl.interval,
            forecast=end,
            retained=retained,
            retained_interval=interval,
            passed=end < self.max_ratio and (interval is None or interval[0] >= MIN_RETAINED),
        )
        self.points.append(point)
        kept = "" if retained is None else f", recall {retained:.3f}"
        self.runner.say(f"  Ratio {ppl.ratio:.5f}{kept}: {'kept' if point.passed else 'ruled out'}.")
        return plan, point

    def _attempt(self, count: int) -> Plan | None:
        most = min(self.constraints.best_recall(self.audit, count) or 0, 1)
        if self.audit.recall.parts and (asked := self.constraints.min_recall) and most < asked - ROUNDING:
            return None
        plan, point = self._measure(count, self.constraints)
        # Where recall alone fails, the estimate was too kind. Another plan of this size may still keep it.
        has_room = most >= max(MIN_RETAINED, (point.estimated_recall or 0) + 1e-5)
        if not point.passed and point.retained is not None and has_room:
            plan, point = self._measure(count, replace(self.constraints, min_recall=most))
        return plan if point.passed else None

    def run(self) -> tuple[Plan, FrontierResult]:
        """If no plan passes, the smallest one is returned, and the confirmation will say what it is worth."""
        counts = self.constraints.counts(self.audit.shape)
        plan = largest_passing(counts, self._attempt) or select_plan(self.audit, self.constraints, counts[0], self.seed)
        return also_chosen_on(plan, self.windows), FrontierResult(self.max_ratio, len(self.windows), self.points)
