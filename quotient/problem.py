"""The selection problem, as arrays: mark `count` heads `x` so that `½ xᵀ F x` is least.

Head `h` of layer `l` has the number `l * kv_heads + h`, and a set of heads is a row of booleans.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from strata.configuration_strata import GLOBAL, LOCAL, HeadModes

ROUNDING = 1e-9  # of recall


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
