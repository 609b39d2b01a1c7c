"""Going back to the model with a plan, on calibration text alone: to refine it, or to find the largest that passes.

`½ xᵀ F x` is the expansion at the dense model, and a large plan lies far from there. At a plan `p` it predicts the
slopes `F p`. Refinement measures the real slopes on the text's own next tokens. What they add to the prediction becomes
a linear term `c`, and `½ xᵀ F x + cᵀ x` is solved again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy import stats

from strata.convert.plan import Plan
from strata.corpus import Window
from strata.defaults import MIN_DOCUMENTS
from strata.eval.checks.perplexity import PerplexityResult, confirm_perplexity
from strata.eval.checks.recall import MIN_RETAINED, SEARCHING, confirm_recall
from strata.eval.pair import Pair
from strata.eval.report import FrontierPoint, FrontierResult
from strata.eval.statistics import CONFIDENCE
from strata.eval.tasks.grading import MIN_RETAINED as MIN_ANSWERS
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import Scorer, StrataScorer
from strata.selection.headquotient.audit import Audit
from strata.selection.headquotient.fisher import (
    audit_key,
    check_finite,
    first_gated,
    flip_gradients,
    scored_key,
    token_weights,
)
from strata.selection.headquotient.select import Constraints, also_chosen_on, select_plan, solved_plan
from strata.selection.headquotient.shape import Shape
from strata.selection.headquotient.solve import ROUNDING, greedy_plan

ROUND = 8  # documents measured around one plan

_ANSWERS_AIM = (1 + MIN_ANSWERS) / 2  # half of what a verdict lets go. The rest is for chance.
_CHANCE = 0.9  # that a plan at the edge of passing the search passes the confirmation


def loss_slopes(dense: StrataScorer, windows: Sequence[Window], local: np.ndarray, runner: Runner) -> np.ndarray:
    """The loss per token beyond the window, derived by each head's gate at the plan `local`: `[windows, heads]`."""
    model = dense.model
    head_modes = Shape.of(model.config, len(windows[0].tokens)).head_modes(local)

    def measure(tokens: torch.Tensor, counted: torch.Tensor) -> np.ndarray:
        def following(log_probs: torch.Tensor, start: int) -> torch.Tensor:
            return tokens[start + 1 : start + 1 + len(log_probs), None].to(log_probs.device)

        unaffected = first_gated(model.config)
        gates = flip_gradients(model, tokens[:-1], following, head_modes, counted)[:, unaffected:].double()
        return check_finite(np.where(local, 1, -1) * (gates.sum(1) / counted[unaffected:-1].sum()).numpy(), model)

    def job(index: int) -> np.ndarray:
        window = windows[index]
        key = audit_key("slopes", dense, window.tokens, local.tolist(), *scored_key(window))
        with naming(window.origin):
            return runner.store.remember(key, lambda: measure(window.tokens, window.predicting))

    return np.array(runner.map(job, len(windows), "Measuring slopes"))


def shrunk_mean(rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Each column's mean, less the share of it that its standard error explains. Selection would chase that noise."""
    shares = (np.full(len(rows), 1.0) if weights is None else weights / weights.mean())[:, None]
    mean = (shares * rows).mean(0)
    noise = (shares * (rows - mean)).var(0, ddof=1) / len(rows)
    return mean * np.divide(mean**2 - noise, mean**2, out=np.zeros(len(mean)), where=mean**2 > noise)


def refine_plan(
    audit: Audit, constraints: Constraints, dense: StrataScorer, windows: Sequence[Window], runner: Runner, seed: int
) -> Plan:
    """Each round measures new documents around the best plan so far, and `c` is the mean of all rounds."""
    problem = corrected = constraints.problem(audit, constraints.count(audit.shape))
    residuals: list[np.ndarray] = []
    weights = token_weights(windows, first_gated(dense.model.config))
    for start in range(0, len(windows), ROUND):
        runner.say(f"Refining the plan: {start} of {len(windows)} documents done.")
        local, _ = greedy_plan(corrected)
        residuals += list(loss_slopes(dense, windows[start : start + ROUND], local, runner) - problem.costs @ local)
        corrected = problem.plus(shrunk_mean(np.array(residuals), weights[: len(residuals)]))
    method = f"{audit.method()}, refined on {len(windows)} documents"
    return also_chosen_on(solved_plan(audit, constraints, corrected, seed, method), windows)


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
    answers_lost: Callable[[Scorer], float] | None = None  # on calibration questions that priced no head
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
            recall = confirm_recall(
                pair, self.windows, self.vocabulary, quiet, documents=MIN_DOCUMENTS, seed=self.seed, purpose=SEARCHING
            )
        retained, interval = (recall.retained, recall.interval) if recall else (None, None)
        passed, answers = end < self.max_ratio and (interval is None or interval[0] >= MIN_RETAINED), None
        if passed and self.answers_lost is not None:
            answers = 1 - self.answers_lost(pair.candidate)
        point = FrontierPoint(
            local_heads=count,
            kv_saved=self.audit.shape.kv_saved(self.audit.shape.local(plan.head_modes)),
            estimated_kl=plan.selection.estimated_kl,
            estimated_recall=plan.selection.estimated_recall,
            ratio=ppl.ratio,
            interval=ppl.interval,
            forecast=end,
            retained=retained,
            retained_interval=interval,
            passed=passed and (answers is None or answers >= _ANSWERS_AIM),
            answers=answers,
        )
        self.points.append(point)
        kept = "" if retained is None else f", recall {retained:.3f}"
        kept += "" if answers is None else f", answers {answers:.3f}"
        self.runner.say(f"  Ratio {ppl.ratio:.5f}{kept}: {'kept' if point.passed else 'ruled out'}.")
        return plan, point

    def _attempt(self, count: int) -> Plan | None:
        most = min(self.constraints.best_recall(self.audit, count) or 0, 1)
        if self.audit.recall.parts and (asked := self.constraints.min_recall) and most < asked - ROUNDING:
            return None
        plan, point = self._measure(count, self.constraints)
        # Where only recall or answers fail, the estimate was too kind. Another plan of this size may keep them.
        has_room = most >= max(MIN_RETAINED, (point.estimated_recall or 0) + 1e-5)
        if not point.passed and (point.retained, point.answers) != (None, None) and has_room:
            plan, point = self._measure(count, replace(self.constraints, min_recall=most))
        return plan if point.passed else None

    def run(self) -> tuple[Plan, FrontierResult]:
        """If no plan passes, the smallest one is returned, and the confirmation will say what it is worth."""
        counts = self.constraints.counts(self.audit.shape)
        plan = largest_passing(counts, self._attempt) or select_plan(self.audit, self.constraints, counts[0], self.seed)
        return also_chosen_on(plan, self.windows), FrontierResult(self.max_ratio, len(self.windows), self.points)
