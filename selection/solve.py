"""The selection problem, as arrays: mark `count` heads `x` so that `½ xᵀ F x` is least.

Head `h` of layer `l` has the number `l * kv_heads + h`, and a set of heads is a row of booleans. A greedy plan adds the
cheapest heads and then exchanges them. A mixed-integer program then solves for the heads that it leaves undecided.
"""

import ctypes
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, sparse

from strata.configuration_strata import GLOBAL, LOCAL, HeadModes
from strata.defaults import DEFAULT_POOL, DEFAULT_TIME_LIMIT

ROUNDING = 1e-9  # of recall

_PRICES = (1e-9, 1e4)  # of recall, as multiples of the cost of the plan that keeps most of it
_HALVINGS = 12


def to_head_modes(local: np.ndarray, layers: int) -> HeadModes:
    return [[LOCAL if is_local else GLOBAL for is_local in row] for row in local.reshape(layers, -1)]


def joint_cost(costs: np.ndarray, local: np.ndarray) -> float:
    """The KL per token beyond the window that `costs` predicts for the heads `local`."""
    return float(costs[np.ix_(local, local)].sum() / 2)


def final_layer(heads: int, layers: int) -> np.ndarray:
    """The heads that can read a graph."""
    return np.arange(heads) >= heads - heads // layers


@dataclass(frozen=True, eq=False)
class Problem:
    costs: np.ndarray  # F
    count: int
    forced: np.ndarray  # heads that must be local
    free: np.ndarray  # heads that may be either
    reserved: np.ndarray  # `at_least` of these must be local
    at_least: int
    parts: np.ndarray  # each head's part in recall
    allowance: float = math.inf  # the most that the local heads' parts may sum to

    def cost(self, local: np.ndarray) -> float:
        return joint_cost(self.costs, local)

    def plus(self, linear: np.ndarray) -> "Problem":
        """With `linear[h]` added to the cost of every plan that makes head `h` local."""
        return replace(self, costs=self.costs + np.diag(2 * linear))

    def allows(self, local: np.ndarray) -> bool:
        return bool(
            local.sum() == self.count
            and np.array_equal(local & ~self.free, self.forced)
            and (local & self.reserved).sum() >= self.at_least
            and self.parts @ local <= self.allowance + ROUNDING
        )


def add_heads(costs: np.ndarray, local: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """`local` with `count` more of `candidates`, each the cheapest beside those before it."""
    local, added = local.copy(), np.diag(costs) / 2 + costs @ local
    for _ in range(count):
        head = np.where(local | ~candidates, np.inf, added).argmin()
        local[head], added = True, added + costs[head]
    return local


def _fill(problem: Problem) -> np.ndarray:
    missing = max(problem.at_least - int((problem.forced & problem.reserved).sum()), 0)
    local = add_heads(problem.costs, problem.forced, problem.free & problem.reserved, missing)
    return add_heads(problem.costs, local, problem.free, problem.count - int(local.sum()))


def safest(problem: Problem) -> np.ndarray:
    """The plan that keeps the most recall. Parts simply add up, so here the greedy choice is the best."""
    return _fill(replace(problem, costs=np.diag(problem.parts)))


def priced(problem: Problem, price: float) -> Problem:
    """The problem in which recall has no limit, and each part of it adds `price` times as much to the cost."""
    return replace(problem.plus(price * problem.parts), allowance=math.inf)


def exchanges(problem: Problem, local: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The free local heads, the free global ones, and what each exchange adds to the cost: infinity if it is barred."""
    costs, parts, reserved = problem.costs, problem.parts, problem.reserved
    inside, outside = np.flatnonzero(local & problem.free), np.flatnonzero(~local & problem.free)
    own, coupling = np.diag(costs) / 2, costs @ local
    change = (own - coupling)[inside, None] + (own + coupling)[outside] - costs[np.ix_(inside, outside)]
    change[parts @ local - parts[inside, None] + parts[outside] > problem.allowance + ROUNDING] = np.inf
    if (local & reserved).sum() == problem.at_least:
        change[np.outer(reserved[inside], ~reserved[outside])] = np.inf
    return inside, outside, change


def _exchange(problem: Problem, local: np.ndarray) -> np.ndarray:
    local, rounding = local.copy(), 1e-12 * np.abs(problem.costs).max()  # a smaller gain could go round in circles
    while True:
        inside, outside, change = exchanges(problem, local)
        if change.min(initial=0) >= -rounding:
            return local
        leaves, enters = np.unravel_index(change.argmin(), change.shape)
        local[inside[leaves]], local[outside[enters]] = False, True


def greedy_plan(problem: Problem) -> tuple[np.ndarray, float]:
    """A plan that no single exchange improves, and the price of recall at which it was found.

    The problem must allow its `safest` plan. If the cheapest heads lose too much recall, recall gets the lowest price
    that keeps enough of it.
    """

    def at(price: float) -> np.ndarray:
        relaxed = priced(problem, price)
        return _exchange(relaxed, _fill(relaxed))

    if problem.allows(local := at(0)):
        return local, 0.0
    plans = [safest(problem)]
    low, high = (abs(problem.cost(plans[0])) * price for price in _PRICES)
    for _ in range(_HALVINGS):
        price = math.sqrt(low * high)
        if problem.allows(local := at(price)):
            plans, high = [*plans, local], price
        else:
            low = price
    return _exchange(problem, min(plans, key=problem.cost)), high


@dataclass(frozen=True, eq=False)
class Solved:
    local: np.ndarray
    start: np.ndarray  # the greedy plan
    pool: np.ndarray  # the numbers of the heads that the last program was free to change
    gap: float | None  # how much cheaper, as a share, the best plan in that pool may be. None if no bound was found.
    timed_out: bool


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Some builds of HiGHS print a line of their own whatever the options say, and it would spoil `--json`."""
    if os.name != "posix":
        yield
        return
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def _undecided(problem: Problem, local: np.ndarray, size: int, ties: np.ndarray) -> np.ndarray:
    """The heads whose best exchange costs least, from both sides in turn."""
    inside, outside, change = exchanges(problem, local)
    turn = np.full(len(local), np.inf)
    for heads, best in ((inside, change.min(1, initial=np.inf)), (outside, change.min(0, initial=np.inf))):
        turn[heads[np.lexsort((ties[heads], best))]] = np.arange(len(heads))
    return np.sort(np.lexsort((ties, turn))[: min(size, len(inside) + len(outside))])


def _constraints(problem: Problem, fixed: np.ndarray, pool: np.ndarray) -> list[optimize.LinearConstraint]:
    """Over one variable for each head of the pool, then one for each pair, which stands for their product."""
    size, wanted = len(pool), problem.count - int(fixed.sum())
    first, second = (sparse.eye_array(size, format="csr")[heads] for heads in np.triu_indices(size, 1))
    pairs = sparse.eye_array(first.shape[0])
    limits = [
        (np.ones(size), wanted, wanted),
        (problem.reserved[pool], problem.at_least - (fixed & problem.reserved).sum(), math.inf),
        (problem.parts[pool], -math.inf, problem.allowance - problem.parts @ fixed),
    ]
    return [
        *(optimize.LinearConstraint(np.r_[row, np.zeros(first.shape[0])], low, high) for row, low, high in limits),
        *(optimize.LinearConstraint(sparse.hstack([-head, pairs]), ub=0) for head in (first, second)),
        optimize.LinearConstraint(sparse.hstack([first + second, -pairs]), ub=1),
        # A local head is in a pair with each of the others. The rows above imply that only for whole numbers, so
        # these tighten the relaxation a great deal.
        optimize.LinearConstraint(sparse.hstack([(1 - wanted) * sparse.eye_array(size), (first + second).T]), 0, 0),
    ]


def _solve_pool(
    problem: Problem, local: np.ndarray, pool: np.ndarray, seconds: float
) -> tuple[np.ndarray, float, bool]:
    """The better of `local` and the program's plan, a lower bound on the cost, and whether time ran out."""
    fixed, size = local.copy(), len(pool)
    fixed[pool] = False
    inner = problem.costs[np.ix_(pool, pool)]
    objective = np.r_[np.diag(inner) / 2 + problem.costs[pool] @ fixed, inner[np.triu_indices(size, 1)]]
    # HiGHS has absolute tolerances, and a plan can cost a millionth of a nat.
    scale = max(abs(problem.cost(local)), 1e-9 * np.abs(objective).max()) or 1.0
    with _printing_to_stderr():
        result = optimize.milp(
            objective / scale,
            constraints=_constraints(problem, fixed, pool),
            integrality=np.arange(len(objective)) < size,
            bounds=optimize.Bounds(0, 1),
            options={"time_limit": seconds, "mip_rel_gap": 0},
        )
    if result.x is None:
        return local, -math.inf, result.status == 1
    bound, found = problem.cost(fixed) + scale * result.mip_dual_bound, fixed.copy()
    found[pool] = result.x[:size] > 0.5
    is_better = problem.allows(found) and problem.cost(found) < problem.cost(local) - 1e-9 * scale
    return found if is_better else local, bound, result.status == 1


def solve(
    problem: Problem, pool_size: int = DEFAULT_POOL, time_limit: float = DEFAULT_TIME_LIMIT, seed: int = 0
) -> Solved:
    """Solve around the greedy plan, then around each better one. The result is never worse than the greedy plan.

    `seed` orders heads that tie. Unless time runs out, the same seed gives the same plan.
    """
    start, price = greedy_plan(problem)
    local, deadline = start, time.monotonic() + time_limit
    relaxed, ties = priced(problem, price), np.random.default_rng(seed).permutation(len(start))
    pool = _undecided(relaxed, local, pool_size, ties)
    if local[pool].all() or not local[pool].any():  # the constraints leave one plan
        return Solved(local, start, pool[:0], 0.0, False)
    while True:
        local, bound, timed_out = _solve_pool(problem, local, pool, max(deadline - time.monotonic(), 0))
        if timed_out or np.array_equal(following := _undecided(relaxed, local, pool_size, ties), pool):
            break
        pool = following
    cost = problem.cost(local)
    gap = round(max(cost - bound, 0) / (abs(cost) or 1), 6) if math.isfinite(bound) else None
    return Solved(local, start, pool, gap, timed_out)
