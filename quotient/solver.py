"""The mixed-integer program, over the heads that a greedy plan leaves undecided."""

import ctypes
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse

from strata.quotient.greedy import exchanges, greedy_plan, priced
from strata.quotient.problem import Problem

DEFAULT_POOL = 32
DEFAULT_TIME_LIMIT = 60.0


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
