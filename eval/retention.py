"""The share of the reference's ability that a plan retains, with an interval, and the one rule that judges it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from strata.defaults import MIN_DOCUMENTS

PASSED, FAILED, UNDECIDED = "passed", "failed", "undecided"
SKIPPED = "skipped"  # of a check that the reference itself cannot do, so that there is nothing to lose

MIN_RETAINED = 0.95
ERROR = 0.05  # the chance that a plan at its margin passes, over all looks
USUAL_TAIL = 0.025  # of a 95% interval. No interval is narrower.
_SPARE, _HOPELESS = 1.2, 30  # times the text that should decide


def tail_of(looks: int, error: float = ERROR) -> float:
    """The probability beyond each end of an interval that is looked at so many times."""
    return min(error / looks, USUAL_TAIL)


def outcome_of(interval: tuple[float, float], least: float) -> str:
    """The rule, for a figure that must be at least `least`."""
    if interval[0] >= least:
        return PASSED
    return FAILED if interval[1] < least else UNDECIDED


def worst(outcomes: Iterable[str]) -> str:
    """Of parts that must all pass."""
    return min(outcomes, key=(FAILED, UNDECIDED, PASSED, SKIPPED).index, default=SKIPPED)


def fewest_items(tail: float) -> int:
    """With which a plan that loses nothing passes."""
    return math.ceil(stats.norm.isf(tail) ** 2 * MIN_RETAINED / (1 - MIN_RETAINED))


@dataclass(frozen=True)
class Retained:
    retained: float
    interval: tuple[float, float]
    items: int
    growth: float | None  # times as many items would decide, if the estimate holds. None where it is decided.

    @property
    def outcome(self) -> str:
        return outcome_of(self.interval, MIN_RETAINED)


def _reach(spread: float, unseen: float) -> float:
    """The distance d at which d² = spread² + unseen · d."""
    return unseen / 2 + math.hypot(unseen / 2, spread)


def retention(
    candidate: ArrayLike,
    reference: ArrayLike,
    contexts: ArrayLike,
    tasks: ArrayLike | None = None,
    tail: float = USUAL_TAIL,
) -> Retained:
    """From each item's score under both models, from 0 to 1, and labels of its context and its task.

    The interval is a score interval for a ratio of sums. Its variance has two parts. One is measured between contexts,
    since their items are not independent. The other allows for rare items that are lost whole, of which the sample may
    have none: a lower true value would have more of them. For independent items that are right or wrong, this is close
    to Wilson's interval. Too few contexts leave only the items to measure by.

    No task counts for more than the reference's score in it, so that one's gain pays for no other's loss.
    """
    after, before = np.asarray(candidate, dtype=float), np.asarray(reference, dtype=float)
    ratio = estimate = after.sum() / before.sum()
    task_names, task_of = np.unique(np.asarray([] if tasks is None else tasks), return_inverse=True)
    if len(task_names) > 1:
        estimate = np.minimum(np.bincount(task_of, after), np.bincount(task_of, before)).sum() / before.sum()

    labels, unit_of = np.unique(np.asarray(contexts), return_inverse=True)
    residuals = (after - ratio * before) / before.sum()
    if len(labels) >= MIN_DOCUMENTS:
        residuals = np.bincount(unit_of, residuals)
    degrees = max(len(residuals) - 1, 1)
    spread = stats.t.isf(tail, degrees) * math.sqrt(np.square(residuals).sum() * len(residuals) / degrees)
    squared, items = stats.norm.isf(tail) ** 2, before.sum() ** 2 / np.square(before).sum()
    unseen = squared / (items + squared)
    below, above = unseen * min(estimate, 1), unseen * max(1 - ratio, 0)
    interval = float(max(estimate - _reach(spread, below), 0)), float(ratio + _reach(spread, above))

    growth = None
    if outcome_of(interval, MIN_RETAINED) == UNDECIDED:
        gap, rare = (estimate - MIN_RETAINED, below) if estimate >= MIN_RETAINED else (MIN_RETAINED - ratio, above)
        gap = max(gap, 1e-3)
        growth = float((spread**2 + rare / (1 - unseen) * gap) / gap**2)
    return Retained(float(estimate), interval, int(np.count_nonzero(before)), growth)


def more_needed(count: int, growth: float, noun: str) -> str:
    """What would decide a check that had `count` of these."""
    if growth > _HOPELESS:
        return (
            f"It lies so near its margin that over {_HOPELESS * count:,} {noun} may not decide it: take a larger cache."
        )
    needed = max(round(float(f"{_SPARE * growth * count:.2g}")), count + 1)
    return f"About {needed:,} {noun} would decide it, in place of {count:,}."
