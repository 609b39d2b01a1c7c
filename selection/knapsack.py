"""One choice for each head under a byte budget: a multiple-choice knapsack, with pair terms and few groups a layer.

At a price for each byte, every layer takes its cheapest choices, given the other layers'. Bisection finds the price
that fits the budget, and single upgrades spend what is left. The checks are weighed so that the one nearest to its
limit is as far from it as can be.

Time counts too, a little. A token takes about as long to read in any bits, and each group of a layer has a fixed cost.
So both are charged in bytes, which decides only among plans of nearly the same size and loss.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from strata.selection.constraints import Constraints
from strata.selection.restrictions import allowed_sizes, balance_ranks
from strata.selection.sensitivities import CHECKS, KL, Sensitivities

MAX_GROUPS = 4  # of a layer, each of which has its own stores and its own call of attention

_TOKEN_CHARGE = 0.1  # of a token's bytes in 16 bits
_GROUP_CHARGE = 0.15  # of a mean head's bytes

_BISECTIONS = 14
_SWEEPS = 3
_WEIGHINGS = 4
_LEAST_WEIGHT = 0.1  # of the largest: a check with room to spare is still estimated with error
_CLOSE = 1.02  # budgets within this ratio are alike


def few_choices(costs: np.ndarray, most: int, charge: float = 0.0) -> np.ndarray:
    """A cheap column for each row, with at most `most` different ones, each of which costs `charge`."""
    chosen, rows = _fewest(costs, most), np.arange(len(costs))
    while charge and (count := len(set(chosen.tolist()))) > 1:
        fewer = _fewest(costs, count - 1)
        if not costs[rows, fewer].sum() < costs[rows, chosen].sum() + charge:
            break
        chosen = fewer
    return chosen


def _fewest(costs: np.ndarray, most: int) -> np.ndarray:
    """Columns are added greedily, and then each is exchanged once."""
    if len(set((best := costs.argmin(1)).tolist())) <= most:
        return best
    taken: list[int] = []
    for step in range(2 * most):
        taken = taken[1:] if step >= most else taken
        so_far = costs[:, taken].min(1, initial=np.inf, keepdims=True)
        taken.append(int(np.minimum(costs, so_far).sum(0).argmin()))
    return np.array(taken)[costs[:, taken].argmin(1)]


@dataclass(eq=False)
class Knapsack:
    """`sizes` may rule out more choices than the search space does, by making them infinite."""

    sensitivities: Sensitivities
    sizes: np.ndarray
    ranks: int = 1
    weights: np.ndarray = field(default_factory=lambda: np.ones(len(CHECKS)))  # kept from one budget for the next

    def __post_init__(self) -> None:
        self._heads, self._space = np.arange(len(self.sizes)), self.sensitivities.space
        self._layers = [layer for layer in self._space.layers if layer.stop > layer.start]
        exact = self._space.sizes[:, :: len(self._space.bits)].repeat(len(self._space.bits), axis=1)
        self._charged = self.sizes + _TOKEN_CHARGE * 2 / self._space.itemsize * exact

    @classmethod
    def of(cls, sensitivities: Sensitivities, constraints: Constraints | None = None) -> "Knapsack":
        constraints = constraints or Constraints()
        needs = (sensitivities.dropped[:, :, -2] / sensitivities.allowed[:, None]).sum(0)
        return cls(sensitivities, allowed_sizes(sensitivities.space, constraints, needs), constraints.ranks)

    @property
    def least_bytes(self) -> int:
        return int(self.sizes.min(1).sum())

    @property
    def most_bytes(self) -> int:
        return self._space.most_bytes

    def finish(self, chosen: np.ndarray) -> np.ndarray:
        return chosen

    def shares(self, chosen: np.ndarray) -> np.ndarray:
        """Of what each check allows."""
        return self.sensitivities.losses(chosen) / self.sensitivities.allowed

    def _factors(self, chosen: np.ndarray, heads: slice = slice(None)) -> np.ndarray:
        return self.sensitivities.factors[self._heads[heads], self._space.window_of(chosen[heads])]

    def _pair_terms(self, heads: slice, chosen: np.ndarray, total: np.ndarray) -> np.ndarray:
        """Of each choice of these `heads` with all other heads. `total` is the sum of the chosen factors."""
        by_window = np.einsum("hwr,hr->hw", self.sensitivities.factors[heads], total - self._factors(chosen, heads))
        return (2 * self.weights[KL] / self.sensitivities.allowed[KL] * by_window).repeat(len(self._space.bits), axis=1)

    def _at_price(self, costs: np.ndarray, price: float, group_bytes: float) -> np.ndarray:
        costs, chosen = costs + price * self._charged, self._space.source
        total, best = np.zeros(self.sensitivities.factors.shape[2]), (math.inf, chosen)
        for _ in range(_SWEEPS):
            before, chosen = chosen, chosen.copy()
            for layer in self._layers:
                with_pairs = costs[layer] + self._pair_terms(layer, chosen, total)
                picked = few_choices(with_pairs, MAX_GROUPS, charge=price * group_bytes)
                total -= self._factors(chosen, layer).sum(0)
                chosen[layer] = picked
                total += self._factors(chosen, layer).sum(0)
            # A layer's heads move at once, so a sweep can also make it worse.
            groups = sum(len(set(chosen[layer].tolist())) for layer in self._layers)
            charged = self._charged[self._heads, chosen].sum() + groups * group_bytes
            if (value := self.weights @ self.shares(chosen) + price * charged) < best[0]:
                best = value, chosen
            if (before == chosen).all():
                break
        return best[1]

    def _spend_rest(self, costs: np.ndarray, chosen: np.ndarray, budget: int) -> np.ndarray:
        for _ in self._heads:
            with_pairs = costs + self._pair_terms(slice(None), chosen, self._factors(chosen).sum(0))
            gain, more = (
                with_pairs[self._heads, chosen, None] - with_pairs,
                self.sizes - self.sizes[self._heads, chosen, None],
            )
            worth = np.where(more <= budget - self._space.size(chosen), gain / np.maximum(more, 1), 0)
            for layer in self._layers:
                counts = np.bincount(chosen[layer], minlength=with_pairs.shape[1])
                if np.count_nonzero(counts) == MAX_GROUPS:
                    worth[layer] *= (counts > 0) | (counts[chosen[layer], None] == 1)
            if worth.max() <= 0:
                break
            head, choice = divmod(int(worth.argmax()), with_pairs.shape[1])
            chosen[head] = choice
        return chosen

    def _weighed(self, budget: int) -> np.ndarray:
        costs = np.tensordot(self.weights / self.sensitivities.allowed, self.sensitivities.costs, 1)
        best, scale = self.sizes.argmin(1), math.log(max(costs.max(), 1e-12) / self.least_bytes)
        low, high = scale - 25, scale + 10
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            chosen = self._at_price(costs, math.exp(middle), _GROUP_CHARGE * budget / len(self._heads))
            if self._space.size(chosen) <= budget:
                best, high = chosen, middle
            else:
                low = middle
        chosen = self._spend_rest(costs, best, budget)
        return chosen if self.ranks == 1 else balance_ranks(self._space, self.sizes, costs, chosen, self.ranks)

    def solve(self, budget: int) -> np.ndarray:
        """A choice for each head."""
        tried, budget = [], min(budget, self._space.most_bytes)
        for _ in range(_WEIGHINGS if self.sensitivities.has_check.sum() > 1 else 1):
            chosen = self._weighed(budget)
            tried.append(chosen)
            weights = self.weights * (self.shares(chosen) + 1e-9) ** 0.5
            self.weights = np.maximum(weights / weights.max(), _LEAST_WEIGHT)
        return min(tried, key=lambda candidate: self.shares(candidate).max())

    def smallest(self) -> np.ndarray:
        """The smallest plan whose estimates are all allowed, or else the largest."""
        low, high = self.least_bytes, self._space.size(self._space.source)
        best = self.solve(high)
        while high > _CLOSE * low:
            middle = math.isqrt(low * high)
            chosen = self.solve(middle)
            if self.shares(chosen).max() <= 1:
                best, high = chosen, middle
            else:
                low = middle + 1
        return best
