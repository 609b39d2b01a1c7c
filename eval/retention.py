"""The share of the reference's ability that a plan retains, with an interval, and the one rule that judges it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from strata.defaults import MIN_DOCUMENTS

PASSED, FAILED, UNDECIDED = "passed", "failed", "undecided"
SKIPPED = "skipped"  # of a check that the reference itself cannot do, so that there is nothing to lose

MIN_RETAINED = 0.95
ERROR = 0.05  # the chance that a plan at its margin passes, over all looks
USUAL_TAIL = 0.025  # of a 95% interval. No interval is narrower.
_SPARE, _HOPELESS = 1.2, 30  # times the text that should decide
_MOST_GAINS = 8  # tasks whose gains are tried in every combination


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


def _counted_scores(after: np.ndarray, before: np.ndarray, task_of: np.ndarray) -> np.ndarray:
    """`[ways, items]`. A task that gains counts either by the candidate's scores or by the reference's.

    Beyond the `_MOST_GAINS` largest, a gain is scaled away, and its noise stays.
    """
    sums, limits = np.bincount(task_of, after), np.bincount(task_of, before)
    gaining = np.argsort(limits - sums)[: np.count_nonzero(sums > limits)] if len(sums) > 1 else np.zeros(0, int)
    tried, rest, scales = gaining[:_MOST_GAINS], gaining[_MOST_GAINS:], np.ones(len(sums))
    scales[rest] = limits[rest] / sums[rest]
    is_replaced = np.zeros((2 ** len(tried), len(sums)), dtype=bool)
    is_replaced[:, tried] = list(product((False, True), repeat=len(tried)))
    return np.where(is_replaced[:, task_of], before, after * scales[task_of])


def _spread(after: np.ndarray, before: np.ndarray, unit_of: np.ndarray, tail: float) -> float:
    """How far the ratio of sums may be off, by its variance between units."""
    residuals = np.bincount(unit_of, after - after.sum() / before.sum() * before) / before.sum()
    degrees = max(len(residuals) - 1, 1)
    return -special.stdtrit(degrees, tail) * math.sqrt(np.square(residuals).sum() * len(residuals) / degrees)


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

    No task counts for more than the reference's score in it, so that one's gain pays for no other's loss. The figure
    is then the least of several ratios, and the least of their lower ends bounds it with no further error (Berger's
    intersection-union test, 1982). So a task that clearly gains adds no noise.
    """
    after, before = np.asarray(candidate, dtype=float), np.asarray(reference, dtype=float)
    task_of = np.unique(np.zeros(len(after)) if tasks is None else np.asarray(tasks), return_inverse=True)[1]
    labels, unit_of = np.unique(np.asarray(contexts), return_inverse=True)
    unit_of = unit_of if len(labels) >= MIN_DOCUMENTS else np.arange(len(after))
    squared, items = stats.norm.isf(tail) ** 2, before.sum() ** 2 / np.square(before).sum()
    unseen = squared / (items + squared)

    def growth(gap: float, spread: float, rare: float) -> float:
        gap = max(gap, 1e-3)
        return float((spread**2 + rare / (1 - unseen) * gap) / gap**2)

    ways = _counted_scores(after, before, task_of)
    ratios, spreads = ways.sum(1) / before.sum(), [_spread(way, before, unit_of, tail) for way in ways]
    below = [(ratio, spread, unseen * min(ratio, 1)) for ratio, spread in zip(ratios, spreads, strict=True)]
    whole, spread = after.sum() / before.sum(), _spread(after, before, unit_of, tail)
    above = unseen * max(1 - whole, 0)
    low = min(ratio - _reach(*noise) for ratio, *noise in below)
    interval, needed = (float(max(low, 0)), float(whole + _reach(spread, above))), None
    if outcome_of(interval, MIN_RETAINED) == UNDECIDED and ratios.min() >= MIN_RETAINED:
        needed = max(growth(ratio - MIN_RETAINED, *noise) for ratio, *noise in below)
    elif outcome_of(interval, MIN_RETAINED) == UNDECIDED:
        needed = growth(MIN_RETAINED - whole, spread, above)
    return Retained(float(ratios.min()), interval, int(np.count_nonzero(before)), needed)


def more_needed(count: int, growth: float, noun: str) -> str:
    """What would decide a check that had `count` of these."""
    if growth > _HOPELESS:
        return (
            f"It lies so near its margin that over {_HOPELESS * count:,} {noun} may not decide it: take a larger cache."
        )
    needed = max(round(float(f"{_SPARE * growth * count:.2g}")), count + 1)
    return f"About {needed:,} {noun} would decide it, in place of {count:,}."
