"""From rounds of sensitivities to a plan: one of a given size, or the smallest that is measured to pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from strata.eval.frontier import SizePoint
from strata.eval.retention import MIN_RETAINED
from strata.plan_strata import Selection
from strata.selection.estimator import Estimator
from strata.selection.sensitivities import CHECKS, KL, PROSE, RECALL, REPLIES, TASKS, Sensitivities

ROUNDS = 3  # of estimates: at the source, and twice around the plan
TRIALS = 2  # after the last round. There are more only while none has passed.
_SETTLED = 0.05  # of a plan's bytes. If fewer move to another window, a further round would find the same.
_CLOSE = 1.04  # sizes within this ratio are not worth another trial
_STEP_ON = 1.2  # in size, after a trial with much slack
_GROWTH = 1.4  # from a first confirmation to the second, which is the last
# These are in what each check allows.
TOLERANCE = np.where(np.array(CHECKS) == TASKS, 0.5, 0)  # a trial has so few answers that their noise exceeds their aim
_NOISE = np.array([0.02, 0.3, 0.5, 0.3, 0.4])  # a loss below that corrects little
_TRUST = 2.0  # the estimates count as trials that found so much, and agreed with them
_FRONTIER = 2 ** np.linspace(-1, 1, 7)

Measure = Callable[[np.ndarray], np.ndarray]  # from a plan to its true loss in each check


def allowed_losses(margin: float) -> np.ndarray:
    """Part of what a verdict allows. The rest is for the intervals, and for the chance in other text."""
    allowed = np.full(len(CHECKS), 0.4 * (1 - MIN_RETAINED))
    allowed[KL] = 0.7 * max(math.log(margin), 1e-6)
    return allowed


def estimated(record: Selection, sensitivities: Sensitivities, chosen: np.ndarray) -> Selection:
    """`record`, with what it says of one plan."""
    losses, windows = sensitivities.losses(chosen), sensitivities.space.window_of(chosen)
    return replace(
        record,
        fraction=float(np.mean(windows < len(sensitivities.space.windows))),
        estimated_kl=float(losses[KL]),
        estimated_recall=float(1 - losses[RECALL]) if sensitivities.has_check[RECALL] else None,
    )


class Solver(Protocol):
    """It chooses by one set of sensitivities. A plan is the number of each head's choice in the search space."""

    @property
    def least_bytes(self) -> int: ...

    @property
    def most_bytes(self) -> int: ...

    def solve(self, budget: int) -> np.ndarray: ...

    def smallest(self) -> np.ndarray:
        """The smallest plan whose estimates are all allowed, or else the largest."""

    def finish(self, chosen: np.ndarray) -> np.ndarray:
        """With any slow last step, which only a plan that may be written is worth."""


@dataclass(eq=False)
class Search:
    """Estimate, solve, measure, rescale. It begins after a round at the source, or from an audit."""

    estimator: Estimator
    solver_for: Callable[[Sensitivities], Solver]
    measure: Measure
    rounds: int = ROUNDS - 1  # around the plan
    tries_early: bool = True
    most_trials: int = TRIALS
    tolerance: np.ndarray | float = 0.0  # by which a trial may miss an aim that the estimates meet, as a share of that
    trials: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # plans, with their true losses
    _scales: np.ndarray = field(default_factory=lambda: np.ones(len(CHECKS)))
    _totals: np.ndarray = field(default_factory=lambda: np.zeros((2, len(CHECKS))))  # measured, and estimated

    def __post_init__(self) -> None:
        self._space, self._say = self.estimator.space, self.estimator.runner.say

    @property
    def sensitivities(self) -> Sensitivities:
        """Corrected by the trials."""
        return self.estimator.sensitivities.scaled(self._scales)

    @property
    def _solver(self) -> Solver:
        return self.solver_for(self.sensitivities)

    def _times(self, chosen: np.ndarray) -> float:
        return self._space.source_bytes / self._space.size(chosen)

    def _missed(self, losses: np.ndarray, allowed: np.ndarray, measured: bool = True) -> np.ndarray:
        return ~(losses <= allowed * (1 + measured * self.tolerance))

    def _rescale(self, measured: np.ndarray, estimated: np.ndarray, allowed: np.ndarray) -> None:
        """KL and a check that missed follow the latest trial. The others may be lucky, and follow all trials."""
        self._totals = self._totals + np.stack([measured, estimated])
        pooled, latest = self._totals + _TRUST * allowed, np.stack([measured, estimated]) + _NOISE * allowed
        follows = (np.array(CHECKS) == KL) | self._missed(measured, allowed)
        self._scales = np.divide(*np.where(follows, latest, pooled))

    def _passes(self, chosen: np.ndarray) -> bool:
        sensitivities = self.estimator.sensitivities
        losses = self.measure(chosen) * sensitivities.has_check
        self.trials.append((chosen, losses))
        self._rescale(np.maximum(losses, 0), sensitivities.losses(chosen), sensitivities.allowed)
        point = self._point(sensitivities, chosen, losses, measured=True)
        figures = {"ratio": point.ratio, "recall": point.recall, "answers": point.tasks}
        found = ", ".join(f"{name} {value:.3f}" for name, value in figures.items() if value is not None)
        self._say(f"{point.times:.1f} times smaller: {found}: {'within' if point.passed else 'beyond'} its aims.")
        return bool(point.passed)

    @property
    def _has_slack(self) -> bool:
        """Whether the latest trial lost so little that a smaller plan is worth one, whatever the estimates say."""
        return bool((self.trials[-1][1] < self.sensitivities.allowed / 2).all())

    def _moved(self, before: np.ndarray, after: np.ndarray) -> float:
        """The share of the bytes that changes of window take away or add."""
        space, heads = self._space, np.arange(len(after))
        change = np.abs(space.sizes[heads, after] - space.sizes[heads, before])
        return float(change[space.window_of(after) != space.window_of(before)].sum() / space.size(after))

    def _refine(self, choose: Callable[[Solver], np.ndarray]) -> None:
        """A trial before the last round shows which check is really nearest to its limit."""
        before = None
        for number in range(1, self.rounds + 1):
            if number == self.rounds > 1 and self.tries_early:
                self._passes(choose(self._solver))
            chosen = choose(self._solver)
            if before is not None and self._moved(before, chosen) < _SETTLED:
                return
            before = chosen
            self._say(
                f"Round {number} of {self.rounds}: estimating around a cache {self._times(chosen):.1f} times smaller."
            )
            self.estimator.estimate_around(chosen)

    def of_size(self, budget: int) -> np.ndarray:
        self._refine(lambda solver: solver.solve(budget))
        solver = self._solver
        return solver.finish(solver.solve(budget))

    def smallest(self) -> np.ndarray:
        """If no plan passes, the largest, and the confirmation will say what it is worth."""
        self._refine(lambda solver: solver.smallest())
        size, best, failed, trials = self._space.size, None, 0, 0
        while best is None or trials < self.most_trials:
            solver = self._solver
            chosen = solver.smallest()
            if best is not None and not failed and self._has_slack and size(best) < _CLOSE * size(chosen):
                chosen = solver.solve(max(int(size(best) / _STEP_ON), solver.least_bytes))
            if best is not None and (size(best) < _CLOSE * size(chosen) or size(best) < _CLOSE**2 * failed):
                break
            budget = size(chosen)
            if budget < (least := failed * _CLOSE ** (2 * trials if best is None else 1)):
                budget = int(least) if best is None else math.isqrt(failed * size(best))
                chosen = solver.solve(budget)
            chosen, trials = solver.finish(chosen), trials + 1
            if self._passes(chosen) or budget >= solver.most_bytes:
                best = chosen
            else:
                failed = budget
        return best

    def larger(self, chosen: np.ndarray) -> np.ndarray | None:
        """For a plan that its confirmation did not pass. None if there is no larger one."""
        solver, size = self._solver, self._space.size(chosen)
        budget = _GROWTH * max(size, self._space.size(solver.smallest()))
        found = solver.finish(solver.solve(min(int(budget), solver.most_bytes)))
        return found if self._space.size(found) > _CLOSE * size else None

    def _point(
        self,
        sensitivities: Sensitivities,
        plan: np.ndarray,
        losses: np.ndarray,
        measured: bool = False,
        chosen: bool = False,
    ) -> SizePoint:
        recall, tasks = (
            max(float(1 - losses[pair].max()), 0.0) if sensitivities.has_check[pair].any() else None
            for pair in ([RECALL, PROSE], [TASKS, REPLIES])
        )
        return SizePoint(
            bytes=self._space.size(plan),
            times=self._times(plan),
            measured=measured,
            chosen=chosen,
            ratio=math.exp(min(losses[KL], 20)),
            recall=recall,
            tasks=tasks,
            passed=not self._missed(losses, sensitivities.allowed, measured).any(),
        )

    def frontier(self, best: np.ndarray) -> list[SizePoint]:
        """The trials, and estimates from half to twice the size of `best`."""
        sensitivities, size = self.sensitivities, self._space.size
        points = [self._point(sensitivities, *trial, measured=True, chosen=trial[0] is best) for trial in self.trials]
        solver, budgets = self._solver, [int(size(best) * multiple) for multiple in _FRONTIER if multiple != 1]
        plans = [solver.solve(budget) for budget in budgets if budget >= solver.least_bytes]
        others = {size(other): other for other in [*plans, best]}.values()
        is_marked = any(point.chosen for point in points)
        points += [
            self._point(sensitivities, other, sensitivities.losses(other), chosen=other is best and not is_marked)
            for other in others
        ]
        return sorted(points, key=lambda point: point.bytes)
