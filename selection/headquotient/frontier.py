"""Measuring the plans of `localize --max-ratio` by the verdict's own checks, on calibration text."""

import math
from dataclasses import replace

import numpy as np
from scipy import stats

from strata.eval.checks.base import Comparison
from strata.eval.checks.perplexity import PerplexityResult, confirm_perplexity
from strata.eval.frontier import FrontierPoint
from strata.eval.statistics import CONFIDENCE
from strata.plan_strata import Plan
from strata.selection.search import allowed_losses
from strata.selection.sensitivities import KL, REPLIES, TASKS
from strata.selection.shape import HeadIndex
from strata.selection.validation import Trial

_CHANCE = 0.9  # that a plan at the edge of passing the search passes the confirmation


def forecast(result: PerplexityResult, documents: int) -> float:
    """What the interval on `documents` other documents of the same kind should end below.

    The search stops at the edge of what passes. Held to its own interval, its choice would often fail on new text.
    """
    error = (result.interval[1] - result.ratio) / stats.norm.ppf((1 + CONFIDENCE) / 2)
    other = error * math.sqrt(result.documents / documents)
    drift = stats.norm.ppf(_CHANCE) * math.hypot(error, other)
    return float(result.ratio + drift + stats.norm.ppf((1 + CONFIDENCE) / 2) * other)


def measure_point(
    plan: Plan, shape: HeadIndex, comparison: Comparison, trial: Trial, *, can_copy: bool, margin: float, documents: int
) -> tuple[FrontierPoint, np.ndarray]:
    """With its losses, which meet the search's aims just where the verdict on so many `documents` should pass."""
    pair, runner, allowed = comparison.pair, replace(comparison.runner, progress=False), allowed_losses(margin)
    ppl = confirm_perplexity(pair, comparison.windows, runner, kl_documents=0, seed=comparison.seed)
    losses, recall = trial.losses(pair.candidate, can_copy, with_kl=False)
    end, local = forecast(ppl, documents), shape.local(plan.head_modes)
    losses[KL] = allowed[KL] * math.log(end) / math.log(margin)
    lost = losses[[TASKS, REPLIES]]
    assert plan.selection is not None
    point = FrontierPoint(
        local_heads=int(local.sum()),
        kv_saved=shape.kv_saved(local),
        estimated_kl=plan.selection.estimated_kl or 0.0,
        estimated_recall=plan.selection.estimated_recall if can_copy else None,
        ratio=ppl.ratio,
        interval=ppl.interval,
        forecast=end,
        retained=recall.retained if recall else None,
        retained_interval=recall.interval if recall else None,
        passed=bool((losses <= allowed).all()),
        answers=float(1 - lost.max()) if lost.any() else None,
    )
    return point, losses
