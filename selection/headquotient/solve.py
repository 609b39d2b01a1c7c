"""The selection problem, as arrays: mark `count` heads `x` so that `½ xᵀ F x + cᵀ x` is least.

A set of heads is a row of booleans. A greedy plan adds the cheapest heads and then exchanges them. A mixed-integer
program then solves for the heads that it leaves undecided.

`F` has 200 MB at 5,120 heads, so nothing here copies it.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from strata.defaults import DEFAULT_POOL, DEFAULT_TIME_LIMIT

ROUNDING = 1e-9  # of recall

_PRICES = (1e-9, 1e4)  # of recall, as multiples of the cost of the plan that keeps most of it
_HALVINGS = 12
# Up to so many free heads, each exchange is the best of all. Beyond that it is the best within a shortlist.
_SHORTLIST_ABOVE, _SHORTLIST = 1024, 256
_NEWTON_STEPS = 200
_HIGH_PRICE, _PRECISION = 100, 1e-11  # in a pool whose largest cost is 1
_PARTIAL_PLANS = 2**17  # that are tried under one bound, before a branch gets a tighter one
_BLOCK = 2**16  # entries of a matrix that are worked on at once


def _blocks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    step = max(_BLOCK // max(width, 1), 1)
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def joint_cost(costs: np.ndarray, local: np.ndarray) -> float:
    """The KL per token beyond the window that `costs` predicts for the heads `local`."""
    heads = np.flatnonzero(local)
    return float(sum(costs[rows].take(heads, axis=1).sum() for rows in _blocks(heads, len(heads))) / 2)


class Quotas(NamedTuple):
    """Each head is on one rank, and each rank must have exactly its number of local heads."""

    ranks: np.ndarray  # of each head
    counts: np.ndarray  # for each rank. They sum to the problem's count

    def missing(self, local: np.ndarray) -> np.ndarray:
        return self.counts - np.bincount(self.ranks[local], minlength=len(self.counts))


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
    linear: np.ndarray | float = 0.0  # c
    widths: np.ndarray | None = None  # whole numbers, where heads differ in size and the budget is in bytes
    least_width: int = 0  # what the local heads' widths must sum to
    balance: Quotas | None = None  # not beside `widths`

    @property
    def alone(self) -> np.ndarray:
        """What each head costs if it is the only local one."""
        return self.costs.diagonal() / 2 + self.linear

    @property
    def pairs(self) -> np.ndarray:
        """What two heads add beyond that: `F` without its diagonal. For a pool, since it is a copy."""
        return self.costs - np.diag(self.costs.diagonal())

    def cost(self, local: np.ndarray) -> float:
        return joint_cost(self.costs, local) + float((self.linear * local).sum())

    def flips(self, local: np.ndarray) -> np.ndarray:
        """What changing each head alone adds to the cost of the plan `local`."""
        return self.costs.diagonal() / 2 + np.where(local, -1, 1) * (self.costs @ local + self.linear)

    def plus(self, linear: np.ndarray) -> "Problem":
        """With `linear[h]` added to the cost of every plan that makes head `h` local."""
        return replace(self, linear=self.linear + linear)

    def priced(self, price: float) -> "Problem":
        """With no limit on recall. Instead, each part of it adds `price` times as much to the cost."""
        return replace(self.plus(price * self.parts), allowance=math.inf)

    def within(self, heads: np.ndarray, local: np.ndarray) -> "Problem":
        """The problem of these free heads alone, while all others stay as they are in `local`."""
        settled, rows, none = local.copy(), self.costs[heads], np.zeros(len(heads), dtype=bool)
        settled[heads] = False
        return Problem(
            costs=rows.take(heads, axis=1),
            count=self.count - int(settled.sum()),
            forced=none,
            free=~none,
            reserved=self.reserved[heads],
            at_least=self.at_least - int((settled & self.reserved).sum()),
            parts=self.parts[heads],
            allowance=self.allowance - self.parts @ settled,
            linear=rows @ settled + np.broadcast_to(self.linear, len(local))[heads],
            widths=None if self.widths is None else self.widths[heads],
            least_width=0 if self.widths is None else self.least_width - int(self.widths @ settled),
            balance=self.balance and Quotas(self.balance.ranks[heads], self.balance.missing(settled)),
        )

    def allows(self, local: np.ndarray) -> bool:
        return bool(
            local.sum() == self.count
            and np.array_equal(local & ~self.free, self.forced)
            and (local & self.reserved).sum() >= self.at_least
            and self.parts @ local <= self.allowance + ROUNDING
            and (self.widths is None or self.widths @ local >= self.least_width)
            and (self.balance is None or not self.balance.missing(local).any())
        )

    def may_allow(self) -> bool:
        """False if it allows no plan. With `widths`, it may be True all the same."""
        if not 0 <= self.count <= len(self.parts):
            return False
        if self.widths is not None and np.sort(self.widths)[::-1][: self.count].sum() < self.least_width:
            return False
        any_width = replace(self, widths=None)
        return any_width.allows(safest(any_width))


# The greedy plan


def add_heads(
    costs: np.ndarray, local: np.ndarray, candidates: np.ndarray, count: int, linear: np.ndarray | float = 0.0
) -> np.ndarray:
    """`local` with `count` more of `candidates`, each the cheapest beside those before it."""
    local, added = local.copy(), costs.diagonal() / 2 + linear + costs[local].sum(0)
    added[local | ~candidates] = np.inf
    for _ in range(count):
        head = added.argmin()
        added += costs[head]
        local[head], added[head] = True, np.inf
    return local


def _fill_required(problem: Problem) -> np.ndarray:
    missing = max(problem.at_least - int((problem.forced & problem.reserved).sum()), 0)
    return add_heads(problem.costs, problem.forced, problem.free & problem.reserved, missing, problem.linear)


def _fill_quotas(problem: Problem, quotas: Quotas) -> np.ndarray:
    """The cheapest heads of ranks with room, then the cheapest exchanges within a rank that gain a reserved head.

    Taking the reserved heads first could fill the wrong rank. Quotas that cannot be met are left unmet.
    """
    local, missing = problem.forced.copy(), quotas.missing(problem.forced)
    added = problem.alone + problem.costs[local].sum(0)
    while (is_open := problem.free & ~local & (missing[quotas.ranks] > 0)).any():
        head = np.where(is_open, added, np.inf).argmin()
        local[head], added = True, added + problem.costs[head]
        missing[quotas.ranks[head]] -= 1
    for _ in range(problem.at_least - int((local & problem.reserved).sum())):
        inside = np.flatnonzero(problem.free & local & ~problem.reserved)
        outside = np.flatnonzero(problem.free & ~local & problem.reserved)
        if not (is_allowed := quotas.ranks[inside, None] == quotas.ranks[outside]).any():
            break
        flips = problem.flips(local)
        change = flips[inside, None] + flips[outside] - problem.costs[np.ix_(inside, outside)]
        row, column = np.unravel_index(np.where(is_allowed, change, np.inf).argmin(), change.shape)
        local[[inside[row], outside[column]]] = False, True
    return local


def _fill(problem: Problem) -> np.ndarray:
    if problem.balance is not None:
        return _fill_quotas(problem, problem.balance)
    local, widths = _fill_required(problem), problem.widths
    if widths is None:
        return add_heads(problem.costs, local, problem.free, problem.count - int(local.sum()), problem.linear)
    added = problem.alone + problem.costs[local].sum(0)
    for later in reversed(range(problem.count - int(local.sum()))):
        # A head must be so wide that the widest others can still make up the rest.
        is_open = problem.free & ~local
        widest = np.sort(widths[is_open])[::-1]
        narrowest = min(problem.least_width - widths @ local - widest[:later].sum(), widest[later])
        head = np.where(is_open & (widths >= narrowest), added, np.inf).argmin()
        local[head], added = True, added + problem.costs[head]
    return local


def count_for_width(problem: Problem) -> int:
    """How many heads reach `least_width`, if each in turn is the cheapest for its width."""
    local, widths = _fill_required(problem), problem.widths
    assert widths is not None
    added = problem.alone + problem.costs[local].sum(0)
    while (missing := problem.least_width - widths @ local) > 0:
        head = np.where(problem.free & ~local, added / np.minimum(widths, missing), np.inf).argmin()
        local[head], added = True, added + problem.costs[head]
    return int(local.sum())


def no_costs(heads: int) -> np.ndarray:
    """An `F` of zeros that takes no memory."""
    return np.broadcast_to(0.0, (heads, heads))


def safest(problem: Problem) -> np.ndarray:
    """The plan that keeps the most recall. Parts add up, so without `widths` the greedy choice is the best."""
    return _fill(replace(problem, costs=no_costs(len(problem.parts)), linear=problem.parts))


def _exchanges(problem: Problem, local: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """In blocks: free local heads, the free global ones, and what each exchange adds: infinity if it is barred."""
    inside, outside = np.flatnonzero(local & problem.free), np.flatnonzero(~local & problem.free)
    flips, parts, reserved = problem.flips(local), problem.parts, problem.reserved
    for rows in _blocks(inside, len(outside)) if len(outside) else ():
        change = flips[rows, None] + flips[outside]
        change -= problem.costs[rows].take(outside, axis=1)
        if math.isfinite(problem.allowance):
            change[parts @ local - parts[rows, None] + parts[outside] > problem.allowance + ROUNDING] = np.inf
        if problem.at_least > 0 and (local & reserved).sum() == problem.at_least:
            change[np.outer(reserved[rows], ~reserved[outside])] = np.inf
        if (widths := problem.widths) is not None:
            change[widths @ local - widths[rows, None] + widths[outside] < problem.least_width] = np.inf
        if problem.balance is not None:
            change[problem.balance.ranks[rows, None] != problem.balance.ranks[outside]] = np.inf
        yield rows, outside, change


def _best_exchanges(problem: Problem, local: np.ndarray) -> np.ndarray:
    """For each head, the least that an exchange of it adds to the cost."""
    best = np.full(len(local), np.inf)
    for rows, outside, change in _exchanges(problem, local):
        best[rows], best[outside] = change.min(1), np.minimum(best[outside], change.min(0))
    return best


def _undecided(problem: Problem, local: np.ndarray, scores: np.ndarray, size: int, ties: np.ndarray) -> np.ndarray:
    """The free heads with the lowest scores, local and global ones in turn."""
    turn = np.full(len(local), np.inf)
    for heads in (np.flatnonzero(local & problem.free), np.flatnonzero(~local & problem.free)):
        turn[heads[np.lexsort((ties[heads], scores[heads]))]] = np.arange(len(heads))
    return np.sort(np.lexsort((ties, turn))[: min(size, int(problem.free.sum()))])


def _exchange(problem: Problem, local: np.ndarray) -> np.ndarray:
    """Make the best exchange until none gains. It has few heads: all of a small model's, or a shortlist."""
    local = local.copy()
    # A smaller gain could go round in circles.
    rounding = 1e-12 * max(np.abs(problem.costs).max(initial=0), np.abs(problem.alone).max(initial=0))
    while True:
        least, pair = -rounding, None
        for rows, outside, change in _exchanges(problem, local):
            row, column = np.unravel_index(change.argmin(), change.shape)
            if change[row, column] < least:
                least, pair = change[row, column], [rows[row], outside[column]]
        if pair is None:
            return local
        local[pair] = False, True


def _improve(problem: Problem, local: np.ndarray, thorough: bool) -> np.ndarray:
    """Exchange heads. If `thorough`, and always in a model of ordinary size, no exchange at all improves the result."""
    heads, is_large = np.flatnonzero(problem.free), problem.free.sum() > _SHORTLIST_ABOVE
    while True:
        if is_large:
            scores = _best_exchanges(problem, local) if thorough else problem.flips(local)
            heads = _undecided(problem, local, scores, _SHORTLIST, np.arange(len(local)))
        before, local = local, local.copy()
        local[heads] = _exchange(problem.within(heads, before), before[heads])
        if not (is_large and thorough) or np.array_equal(local, before):
            return local


def greedy_plan(problem: Problem) -> tuple[np.ndarray, float]:
    """A plan that no single exchange improves, and the price of recall at which it was found.

    The problem must allow its `safest` plan. If the cheapest heads lose too much recall, recall gets the lowest price
    that keeps enough of it.
    """

    def at(price: float) -> np.ndarray:
        relaxed = problem.priced(price)
        return _improve(relaxed, _fill(relaxed), thorough=False)

    local = at(0)
    if problem.allows(local):
        return _improve(problem, local, thorough=True), 0.0
    plans = [safest(problem)]
    low, high = np.multiply(abs(problem.cost(plans[0])), _PRICES).tolist()
    for _ in range(_HALVINGS):
        price = math.sqrt(low * high)
        local = at(price)
        if problem.allows(local):
            plans, high = [*plans, local], price
        else:
            low = price
    return _improve(problem, min(plans, key=problem.cost), thorough=True), high


# The mixed-integer program


@dataclass(frozen=True, eq=False)
class Solved:
    local: np.ndarray
    start: np.ndarray  # the greedy plan
    pool: np.ndarray  # the numbers of the heads that the last program was free to change
    gap: float | None  # how much cheaper, as a share, the best plan in that pool may be. None if no bound was found.
    timed_out: bool


@dataclass(frozen=True, eq=False)
class _Relaxation:
    """No allowed plan `x` costs less than `least + (x - center)ᵀ form (x - center)`, where `form` is convex."""

    form: np.ndarray
    center: np.ndarray
    least: float
    looseness: np.ndarray  # how cheaply each head can move away from the center


def _limits(pool: Problem) -> tuple[np.ndarray, np.ndarray]:
    """`A` and `b` of `A x <= b`: the limits that can rule out a plan. If no rank exceeds its quota, all meet it."""
    rows, most = np.array([pool.parts, -1.0 * pool.reserved]), np.array([pool.allowance + ROUNDING, -pool.at_least])
    if pool.widths is not None:
        rows, most = np.vstack([rows, -pool.widths]), np.append(most, -pool.least_width)
    if pool.balance is not None:
        ranks, counts = pool.balance
        rows, most = np.vstack([rows, ranks == np.arange(len(counts))[:, None]]), np.append(most, counts)
    binding = np.sort(rows)[:, -pool.count :].sum(1) > most
    return rows[binding], most[binding]


def _on_plane(form: np.ndarray) -> np.ndarray:
    """The form in all heads but the last, which the count settles."""
    return form[:-1, :-1] - form[:-1, -1:] - form[-1:, :-1] + form[-1, -1]


def _relax(pool: Problem, target: float) -> _Relaxation:
    """Nearly the tightest convex lower bound, or one that reaches `target`.

    Adding `d[h] * (x[h]² - x[h])` changes no plan's cost, and adding `p (A x - b)` raises no allowed plan's. The least
    of that sum over real `x` with the right count is a bound. Newton's method raises it in `d` and `p`, behind a
    barrier that keeps the sum convex and `p` positive.
    """
    size, alone, pairs, (rows, most) = len(pool.costs), pool.alone, pool.pairs, _limits(pool)
    scale = np.abs(rows).max(1, initial=ROUNDING)
    rows, most = rows / scale[:, None], most / scale
    weight = 1 + np.abs(pairs).sum(1).max()  # of the barrier
    dual = np.full(size + len(rows), weight)
    system = np.pad(pairs / 2, (0, 1), constant_values=1)  # the last row and column hold the count
    system[-1, -1] = 0
    for _ in range(_NEWTON_STEPS):
        added, prices = dual[:size], dual[size:]
        np.fill_diagonal(system[:-1, :-1], added)
        inverse = np.linalg.inv(system)
        center, spread = inverse[:-1] @ np.r_[(added - alone - prices @ rows) / 2, pool.count], inverse[:-1, :-1]
        if not 0 < spread.diagonal().min() <= spread.diagonal().max() < 1 / _PRECISION:
            break  # the form is so flat that rounding would take over
        slopes = np.r_[center**2 - center, rows @ center - most]
        least = float(center @ (alone + pairs @ center / 2) + dual @ slopes)
        found = _Relaxation(system[:-1, :-1].copy(), center, least, spread.diagonal())
        if (enough := (target - least) / (5 * len(dual))) <= 0:
            break
        # Where a limit leaves no slack, its price would rise for ever, and rounding would then falsify the bound.
        slopes += weight * np.r_[spread.diagonal(), 1 / prices - 1 / _HIGH_PRICE]
        moves = np.vstack([np.diag(2 * center - 1), rows])
        curvature = moves @ spread @ moves.T / 2
        curvature[:size, :size] += weight * spread**2
        curvature[size:, size:] += weight * np.diag(prices**-2.0)
        step = np.linalg.solve(curvature + _PRECISION * np.diag(curvature.diagonal()), slopes)
        if (distance := math.sqrt(max(slopes @ step, 0) / weight)) < 1:
            if weight <= enough:  # the bound could still rise by about `weight` for each variable
                break
            weight /= 4
        dual = dual + step / (1 + distance)  # a step so damped never crosses the barrier
    return found


def _enumerate(pool: Problem, relaxed: _Relaxation, target: float, tolerance: float) -> tuple[np.ndarray | None, bool]:
    """The cheapest plan found below `target`, if any, and whether the search was complete.

    As a sum of squares, the relaxation gains one term with each head that is settled, so a whole block of partial
    plans takes a few array operations.
    """
    size, order, (rows, most) = len(pool.costs), np.argsort(relaxed.looseness, kind="stable"), _limits(pool)
    # Row `k` holds the heads up to `k` alone.
    squares = np.pad(
        np.linalg.cholesky(_on_plane(relaxed.form[np.ix_(order, order)])[::-1, ::-1]).T[::-1, ::-1], (0, 1)
    )
    offsets, width, choices = squares @ relaxed.center[order], max(_BLOCK // size, 1), np.array([[0], [1]])
    waiting, found, visited = [(np.zeros((1, 0)), np.array([relaxed.least]))], None, 0
    while waiting and visited < _PARTIAL_PLANS:
        plans, bounds = waiting.pop()
        head, visited = plans.shape[1], visited + len(plans)
        if head == size:
            plans = plans[:, np.argsort(order)]
            if (costs := np.einsum("ph,ph->p", plans, pool.alone + plans @ pool.pairs / 2)).min() < target:
                found, target = plans[costs.argmin()] > 0, costs.min() - tolerance
            continue
        # Row 0 leaves the head global, and row 1 makes it local.
        bounds = bounds + (plans @ squares[head, :head] - offsets[head] + choices * squares[head, head]) ** 2
        missing = pool.count - plans.sum(1).astype(int) - choices
        is_open = (bounds < target) & (missing >= 0) & (missing < size - head)
        for row, limit in zip(rows[:, order], most, strict=True):
            rest = np.r_[0, np.sort(row[head + 1 :]).cumsum()]  # the least that so many more heads add
            is_open &= plans @ row[:head] + choices * row[head] + rest.take(missing, mode="clip") <= limit
        choice, parent = np.nonzero(is_open)
        if len(parent) > width:  # the most hopeful go first, since a better plan rules out more of the others
            ranks = bounds[choice, parent].argsort(kind="stable")
            choice, parent = choice[ranks], parent[ranks]
        plans, bounds = np.column_stack([plans[parent], choice]), bounds[choice, parent]
        waiting += [(plans[at : at + width], bounds[at : at + width]) for at in range(0, len(plans), width)][::-1]
    return found, not waiting


def _solve_pool(pool: Problem, local: np.ndarray, whole: float, deadline: float) -> tuple[np.ndarray, float]:
    """By branch and bound: the best plan found, and how much cheaper another may be, which is 0 unless time ran out.

    A gain counts if it shows in `whole`, the cost of the plan with all other heads.
    """
    unit = max(np.abs(pool.pairs).max(), np.abs(pool.alone).max()) or 1.0  # a plan can cost a millionth of a nat
    pool = replace(pool, costs=pool.costs / unit, linear=pool.linear / unit)
    tolerance = max(1e-9 * abs(whole) / unit, _PRECISION)
    # Each branch has its open heads, the local ones among the others, and a bound on its cost.
    branches = [(np.arange(len(local)), np.zeros_like(local), -math.inf)]
    while branches:
        if time.monotonic() >= deadline:
            return local, unit * max(tolerance, *(pool.cost(local) - bound for *_, bound in branches))
        heads, settled, _ = branches.pop()
        part, base = pool.within(heads, settled), pool.cost(settled)
        target = pool.cost(local) - tolerance - base
        if not part.may_allow():
            continue
        if part.count in (0, len(heads)):
            only = np.full(len(heads), part.count > 0)
            found, is_complete = only if part.cost(only) < target else None, True
        elif (relaxed := _relax(part, target)).least < target:
            found, is_complete = _enumerate(part, relaxed, target, tolerance)
        else:
            continue
        if found is not None:
            local = settled.copy()
            local[heads] = found
        if not is_complete:  # the bound gains most where a costly head is half local
            doubt = relaxed.center * (1 - relaxed.center) * (np.abs(part.alone) + np.abs(relaxed.form.diagonal()))
            head, rest = heads[doubt.argmax()], np.delete(heads, doubt.argmax())
            both = [
                (rest, fixed, base + relaxed.least) for fixed in (settled, settled | (np.arange(len(local)) == head))
            ]
            branches += both if relaxed.center[doubt.argmax()] > 0.5 else both[::-1]
    return local, 0.0


def solve(
    problem: Problem, pool_size: int = DEFAULT_POOL, time_limit: float = DEFAULT_TIME_LIMIT, seed: int = 0
) -> Solved:
    """Solve around the greedy plan, then around each better one. The result is never worse than the greedy plan.

    `seed` orders heads that tie. Unless time runs out, the same seed gives the same plan.
    """
    start, price = greedy_plan(problem)
    local, cost, deadline = start.copy(), problem.cost(start), time.monotonic() + time_limit
    relaxed, ties = problem.priced(price), np.random.default_rng(seed).permutation(len(start))

    def undecided() -> np.ndarray:
        return _undecided(relaxed, local, _best_exchanges(relaxed, local), pool_size, ties)

    heads = undecided()
    if local[heads].all() or not local[heads].any():  # the constraints leave one plan
        return Solved(local, start, heads[:0], 0.0, False)
    while True:
        pool, before = problem.within(heads, local), local[heads]
        local[heads], doubt = _solve_pool(pool, before, cost, deadline)
        cost += pool.cost(local[heads]) - pool.cost(before)
        if doubt or np.array_equal(local[heads], before):
            break
        following = undecided()
        if np.array_equal(following, heads):
            break
        heads = following
    return Solved(local, start, heads, round(doubt / (abs(cost) or 1), 6) if math.isfinite(doubt) else None, doubt > 0)
