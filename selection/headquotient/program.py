"""The mixed-integer program as a solver of the search: KL by an audit, and recall and answers as one limit."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from strata.plan_strata import Plan
from strata.selection.headquotient.audit import Audit
from strata.selection.headquotient.select import Budget
from strata.selection.headquotient.solve import greedy_plan
from strata.selection.sensitivities import PROSE, RECALL, REPLIES, TASKS, Sensitivities


def with_parts(audit: Audit, sensitivities: Sensitivities, as_shares: bool) -> Audit:
    """With each head's part in all checks but KL together. `as_shares`, each of them counts as much."""
    lost = sensitivities.dropped[[RECALL, TASKS, PROSE, REPLIES]][:, sensitivities.space.can_be_local, 0]
    lost = lost[lost.sum(1) > 0]
    if not len(lost):
        return audit
    parts = (lost / lost.sum(1, keepdims=True)).mean(0) if as_shares else lost.sum(0)
    return replace(audit, recall=replace(audit.recall, parts=parts.tolist()))


@dataclass(eq=False)
class Program:
    """A plan is greedy until `finish` has `solve_exactly` take its size. That keeps the result in `plans`."""

    sensitivities: Sensitivities
    audit: Audit
    asked: Budget
    searches: bool  # for a size, which `asked` otherwise gives
    solve_exactly: Callable[[Audit, Budget, int], Plan]
    plans: dict[bytes, Plan]

    def __post_init__(self) -> None:
        self._space, self._counts = self.sensitivities.space, self.asked.counts(self.audit.shape)
        self.audit = with_parts(self.audit, self.sensitivities, as_shares=not self.searches)

    def _budget(self, count: int) -> Budget:
        """A search holds the loss to its aim, or as near to that as this size allows."""
        if not self.searches or (best := self.asked.best_recall(self.audit, count)) is None:
            return self.asked
        aim = max(1 - self.sensitivities.allowed[RECALL], self.asked.min_recall or 0)
        return replace(self.asked, min_recall=min(aim, best) if best > 0 else None)

    def _greedy(self, count: int) -> np.ndarray:
        return self._space.localizing(greedy_plan(self._budget(count).problem(self.audit, count))[0])

    @cached_property
    def least_bytes(self) -> int:
        return self._space.size(self._greedy(self._counts[-1]))

    @cached_property
    def most_bytes(self) -> int:
        return self._space.size(self._greedy(self._counts[0]))

    def solve(self, budget: int) -> np.ndarray:
        if not self.searches:
            return self._greedy(self.asked.count(self.audit.shape))
        place = bisect_left(self._counts, True, key=lambda count: self._space.size(self._greedy(count)) <= budget)
        return self._greedy(self._counts[min(place, len(self._counts) - 1)])

    def smallest(self) -> np.ndarray:
        def loses_too_much(count: int) -> bool:
            losses = self.sensitivities.losses(self._greedy(count))
            is_below = 1 - losses[RECALL] < (self.asked.min_recall or 0)
            return bool((losses > self.sensitivities.allowed).any() or is_below)

        return self._greedy(self._counts[max(bisect_left(self._counts, True, key=loses_too_much) - 1, 0)])

    def finish(self, chosen: np.ndarray) -> np.ndarray:
        count = int(self._space.is_local(chosen).sum()) if self.searches else self.asked.count(self.audit.shape)
        plan = self.solve_exactly(self.audit, self._budget(count), count)
        chosen = self._space.localizing(self.audit.shape.local(plan.head_modes))
        self.plans[chosen.tobytes()] = plan
        return chosen
