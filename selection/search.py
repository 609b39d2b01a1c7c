"""From rounds of prices to a plan: one of a given size, or the smallest that is measured to lose little enough."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from strata.convert.plan import Selection
from strata.eval.checks.recall import MIN_RETAINED as MIN_RECALL
from strata.eval.report import SizePoint
from strata.eval.tasks.grading import MIN_RETAINED as MIN_ANSWERS
from strata.selection.estimator import Estimator
from strata.selection.knapsack import Knapsack
from strata.selection.sensitivities import CHECKS, KL, RECALL, TASKS, Sensitivities

ROUNDS = 3  # of prices: at the source, and twice around the plan
TRIALS = 4  # after the last round. There are more only while none has passed.
_CLOSE = 1.04  # sizes within this ratio are not worth another trial
_STEP_BACK = 1.2
_NOISE = np.array([0.02, 0.4, 0.8])  # of a trial, in what each check allows. A loss below that corrects little.
_FRONTIER = 2 ** np.linspace(-1, 1, 7)


def allowed_losses(margin: float) -> np.ndarray:
    """Part of what a verdict allows. The rest is for the intervals, and for the chance in other text."""
    return np.array([0.7 * max(math.log(margin), 1e-6), 0.5 * (1 - MIN_RECALL), 0.5 * (1 - MIN_ANSWERS)])


def estimated(record: Selection, prices: Sensitivities, chosen: np.ndarray) -> Selection:
    """`record`, with what it says of one plan."""
    losses, windows = prices.losses(chosen), prices.choices.window_of(chosen)
    return replace(
        record,
        fraction=float(np.mean(windows < len(prices.choices.windows))),
        estimated_kl=float(losses[KL]),
        estimated_recall=float(1 - losses[RECALL]) if prices.has_check[RECALL] else None,
    )


@dataclass(eq=False)
class Search:
    """It begins after the auditor's first round.

    `measure` gives a plan's true losses on calibration text, or if told to be brief on half of it.
    """

    auditor: Estimator
    measure: Callable[[np.ndarray, bool], np.ndarray]
    _scales: np.ndarray = field(default_factory=lambda: np.ones(len(CHECKS)))
    _tried: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._choices, self._say = self.auditor.choices, self.auditor.runner.say

    @property
    def prices(self) -> Sensitivities:
        """Corrected by the latest trial."""
        return self.auditor.prices.scaled(self._scales)

    def _times(self, chosen: np.ndarray) -> float:
        return self._choices.source_bytes / self._choices.size(chosen)

    def _price_around(self, chosen: np.ndarray) -> None:
        number, times = self.auditor.rounds + 1, self._times(chosen)
        self._say(f"Round {number} of {ROUNDS}: pricing around a cache {times:.1f} times smaller.")
        self.auditor.probe_around(chosen)
        self.auditor.ask_around(chosen)

    def _passes(self, chosen: np.ndarray, is_brief: bool = False) -> bool:
        prices = self.auditor.prices
        self._tried.append((chosen, losses := self.measure(chosen, is_brief) * prices.has_check))
        noise = _NOISE * prices.allowed
        self._scales = (np.maximum(losses, 0) + noise) / (prices.losses(chosen) + noise)
        point = self._point(prices, chosen, losses, measured=True)
        figures = {"ratio": point.ratio, "recall": point.recall, "answers": point.tasks}
        found = ", ".join(f"{name} {own:.3f}" for name, own in figures.items() if own is not None)
        self._say(f"{point.times:.1f} times smaller: {found}: {'within' if point.passed else 'beyond'} its aims.")
        return bool(point.passed)

    def _refine(self, choose: Callable[[Knapsack], np.ndarray]) -> None:
        """The trial between the two rounds shows which check is really nearest to its limit."""
        self._price_around(choose(Knapsack.of(self.prices)))
        self._passes(choose(Knapsack.of(self.prices)), is_brief=True)
        self._price_around(choose(Knapsack.of(self.prices)))

    def of_size(self, budget: int) -> np.ndarray:
        self._refine(lambda knapsack: knapsack.solve(budget))
        return Knapsack.of(self.prices).solve(budget)

    def smallest(self) -> np.ndarray:
        """If no plan passes, the largest, and the confirmation will say what it is worth."""
        self._refine(Knapsack.smallest)
        size, largest = self._choices.size, self._choices.most_bytes
        best, failed, trials = None, 0, 0
        while best is None or trials < TRIALS:
            chosen = (knapsack := Knapsack.of(self.prices)).smallest()
            if best is not None and (size(best) < _CLOSE * size(chosen) or size(best) < _CLOSE**2 * failed):
                break
            budget = size(chosen)
            if budget < (least := failed * (_STEP_BACK if best is None else _CLOSE)):
                budget = int(least) if best is None else math.isqrt(failed * size(best))
                chosen = knapsack.solve(budget)
            trials += 1
            if self._passes(chosen) or budget >= largest:
                best = chosen
            else:
                failed = budget
        return best

    def _point(
        self, prices: Sensitivities, plan: np.ndarray, losses: np.ndarray, measured: bool = False, chosen: bool = False
    ) -> SizePoint:
        recall, tasks = (max(float(1 - losses[own]), 0.0) if prices.has_check[own] else None for own in (RECALL, TASKS))
        return SizePoint(
            bytes=self._choices.size(plan),
            times=self._times(plan),
            measured=measured,
            chosen=chosen,
            ratio=math.exp(min(losses[KL], 20)),
            recall=recall,
            tasks=tasks,
            passed=bool((losses <= prices.allowed).all()),
        )

    def frontier(self, best: np.ndarray) -> list[SizePoint]:
        """The trials, and estimates from half to twice the size of `best`."""
        prices, size = self.prices, self._choices.size
        points = [self._point(prices, *own, measured=True, chosen=own[0] is best) for own in self._tried]
        knapsack, budgets = Knapsack.of(prices), [int(size(best) * own) for own in _FRONTIER if own != 1]
        plans = [knapsack.solve(budget) for budget in budgets if budget >= self._choices.least_bytes]
        others = {size(own): own for own in [*plans, best]}.values()
        is_marked = any(point.chosen for point in points)
        points += [self._point(prices, own, prices.losses(own), chosen=own is best and not is_marked) for own in others]
        return sorted(points, key=lambda point: point.bytes)
