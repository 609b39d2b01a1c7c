"""Constraints on a search space of several windows and widths: forced heads, graph heads, and equal ranks."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from strata.errors_strata import StrataError
from strata.plan_strata import Plan
from strata.selection.constraints import Constraints, with_graph_heads
from strata.selection.ranks import head_ranks
from strata.selection.search_space import SearchSpace


def _evened(marked: np.ndarray, free: np.ndarray, ranks: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`marked`, with free heads in this `order` until every rank has as many as the one with the most."""
    marked, most = marked.copy(), int(np.bincount(ranks, marked).max())
    for rank in np.unique(ranks):
        missing, spare = most - int(marked[ranks == rank].sum()), order[(ranks == rank)[order] & free[order]]
        if missing > len(spare):
            raise StrataError("--ranks gives all ranks the same kinds of heads, and too many are forced for that.")
        marked[spare[:missing]] = True
    return marked


def allowed_sizes(space: SearchSpace, constraints: Constraints, needs: np.ndarray | None = None) -> np.ndarray:
    """The space's sizes, and infinite for a choice that the constraints rule out.

    Where they leave open which heads become local, those are the ones that have the least `needs` of the far context.
    """
    shape, sizes, heads = space.shape, space.sizes.copy(), np.flatnonzero(space.can_be_local)
    kept, local = constraints.forced(shape)
    order = np.argsort(np.zeros(len(heads)) if needs is None else needs[heads], kind="stable")
    missing = max(constraints.graph_heads - int((local & shape.final).sum()), 0)
    local[order[(shape.final & ~kept & ~local)[order]][:missing]] = True
    if constraints.ranks > 1 and len(heads):
        ranks = head_ranks(shape, constraints.ranks)
        local = _evened(local, ~kept & ~local, ranks, order)
        kept = _evened(kept, ~kept & ~local, ranks, order[::-1])
    has_window = space.window_of(np.arange(sizes.shape[1])) < len(space.windows)
    sizes[np.ix_(heads[kept], has_window)] = sizes[np.ix_(heads[local], ~has_window)] = np.inf
    return sizes


def balance_ranks(
    space: SearchSpace, sizes: np.ndarray, costs: np.ndarray, chosen: np.ndarray, ranks: int
) -> np.ndarray:
    """A plan near `chosen`, and no larger, in which every rank holds as many heads of each choice as the others.

    Among heads that have the same choices, every so many that are alike in size come to share their middle choice, or
    their smallest. Each rank then deals those out to its own heads at the least cost.
    """
    rank_of = np.array(
        [head * min(row.kv_heads, ranks) // row.kv_heads for row in space.rows for head in range(row.kv_heads)]
    )
    copies = [min(row.kv_heads, ranks) for row in space.rows for _ in range(row.kv_heads)]
    kind_of = np.unique(np.column_stack([sizes, copies]), axis=0, return_inverse=True)[1].ravel()
    balanced = chosen.copy()
    for heads in (np.flatnonzero(kind_of == kind) for kind in np.unique(kind_of)):
        size = sizes[heads[0]]
        groups = np.reshape(sorted(chosen[heads], key=lambda choice: (size[choice], choice)), (-1, copies[heads[0]]))
        shared, spare = groups[:, 0].copy(), size[groups].mean(1).sum() - size[groups[:, 0]].sum()
        for number, middle in enumerate(groups[:, groups.shape[1] // 2]):
            if (more := size[middle] - size[shared[number]]) <= spare:
                shared[number], spare = middle, spare - more
        for members in (heads[rank_of[heads] == rank] for rank in range(groups.shape[1])):
            balanced[members] = shared[linear_sum_assignment(costs[np.ix_(members, shared)])[1]]
    return balanced


def with_graph_marks(plan: Plan, space: SearchSpace, count: int) -> Plan:
    """With so many of the final layer's local heads as LOCAL_GRAPH."""
    if not count:
        return plan
    return plan.with_fields(head_modes=with_graph_heads(plan.head_modes, count, space.shape.places[-1].layer))
