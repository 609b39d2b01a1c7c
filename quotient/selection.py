"""Choosing the heads whose joint cost `½ xᵀ F x` is small."""

import math

import numpy as np

from strata.errors_strata import StrataError
from strata.layout_strata import GLOBAL, LOCAL, LOCAL_GRAPH, HeadModes

METHOD = "gradient audit, greedy with pair terms, then swaps"


def local_head_count(fraction: float, heads: int) -> int:
    """The nearest whole number of heads, with halves rounded up."""
    if not 0 <= fraction <= 1:
        raise StrataError(f"--fraction must lie between 0 and 1, as in 0.25 for a quarter; got {fraction}.")
    count = math.floor(fraction * heads + 0.5)
    if not count:
        raise StrataError(
            f"--fraction {fraction} makes none of the {heads} KV heads local. Raise it, or use `strata convert`."
        )
    return count


def final_layer(heads: int, layers: int) -> np.ndarray:
    """Booleans that mark the heads that can read a graph."""
    return np.arange(heads) >= heads - heads // layers


def add_heads(fisher: np.ndarray, local: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """`local` with `count` more of `candidates`, each the cheapest beside those before it."""
    local, own = local.copy(), np.diag(fisher) / 2
    for _ in range(count):
        local[np.where(local | ~candidates, np.inf, own + fisher @ local).argmin()] = True
    return local


def select_heads(fisher: np.ndarray, count: int, reserved: np.ndarray | None = None, at_least: int = 0) -> np.ndarray:
    """Booleans that mark `count` heads, `at_least` of them `reserved`, such that no exchange lowers the cost."""
    none, own = np.zeros(len(fisher), dtype=bool), np.diag(fisher) / 2
    reserved = none if reserved is None else reserved
    local = add_heads(fisher, add_heads(fisher, none, reserved, at_least), ~none, count - at_least)
    while local.any() and not local.all():
        inside, outside, coupling = np.flatnonzero(local), np.flatnonzero(~local), fisher @ local
        change = (own - coupling)[inside, None] + (own + coupling)[outside] - fisher[np.ix_(inside, outside)]
        if (local & reserved).sum() == at_least:
            change[np.outer(reserved[inside], ~reserved[outside])] = np.inf
        leaves, enters = np.unravel_index(change.argmin(), change.shape)
        if change[leaves, enters] >= -1e-12 * own.max():  # a gain within rounding could go round in circles
            break
        local[inside[leaves]], local[outside[enters]] = False, True
    return local


def to_head_modes(local: np.ndarray, layers: int) -> HeadModes:
    return [[LOCAL if is_local else GLOBAL for is_local in row] for row in local.reshape(layers, -1)]


def with_graph_heads(head_modes: HeadModes, count: int) -> HeadModes:
    """Exactly `count` of the final layer's local heads as LOCAL_GRAPH. Those that are so already come first."""
    *lower, final = head_modes
    chosen = [head for wanted in (LOCAL_GRAPH, LOCAL) for head, mode in enumerate(final) if mode == wanted][:count]
    return [*lower, [LOCAL_GRAPH if i in chosen else mode.replace(LOCAL_GRAPH, LOCAL) for i, mode in enumerate(final)]]
