"""A good plan in milliseconds: add the cheapest heads, then exchange them."""

import math
from dataclasses import replace

import numpy as np

from strata.quotient.problem import ROUNDING, Problem

_PRICES = (1e-9, 1e4)  # of recall, as multiples of the cost of the plan that keeps most of it
_HALVINGS = 12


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
