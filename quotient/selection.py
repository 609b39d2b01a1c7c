"""Choosing the heads whose joint cost `½ xᵀ F x` is small."""

import math

import numpy as np

from strata.errors_strata import StrataError
from strata.layout_strata import GLOBAL, LOCAL, HeadModes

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


def select_heads(fisher: np.ndarray, count: int) -> np.ndarray:
    """Booleans that mark `count` heads, such that no exchange of one head lowers the cost."""
    local = np.zeros(len(fisher), dtype=bool)
    own = np.diag(fisher) / 2
    for _ in range(count):
        local[np.where(local, np.inf, own + fisher @ local).argmin()] = True
    while local.any() and not local.all():
        inside, outside, coupling = np.flatnonzero(local), np.flatnonzero(~local), fisher @ local
        change = (own - coupling)[inside, None] + (own + coupling)[outside] - fisher[np.ix_(inside, outside)]
        leaves, enters = np.unravel_index(change.argmin(), change.shape)
        if change[leaves, enters] >= -1e-12 * own.max():  # a gain within rounding could go round in circles
            break
        local[inside[leaves]], local[outside[enters]] = False, True
    return local


def to_head_modes(local: np.ndarray, layers: int) -> HeadModes:
    return [[LOCAL if is_local else GLOBAL for is_local in row] for row in local.reshape(layers, -1)]
