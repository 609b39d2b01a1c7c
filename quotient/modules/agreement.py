"""How far two partitions of the same atoms agree."""

from dataclasses import dataclass

import numpy as np

from strata.quotient.modules.consensus import REST, members
from strata.quotient.modules.spectral import scikit_learn


@dataclass(frozen=True)
class Agreement:
    """Two partitions with no module would agree perfectly and show nothing, so they get no score."""

    adjusted_rand: float | None  # with the rest as one more label
    both_empty: bool
    exact_recovery: bool | None
    best_jaccard: list[float]  # for each module before, with any module after
    modules_before: int
    modules_after: int
    coverage_before: float  # the share of atoms in any module
    coverage: float


def jaccard(first: np.ndarray, second: np.ndarray) -> float:
    return len(np.intersect1d(first, second)) / len(np.union1d(first, second))


def compare_partitions(before: np.ndarray, after: np.ndarray) -> Agreement:
    """Each holds one label for each atom."""
    old, new = members(before), members(after)
    is_empty = not old and not new
    best = [max((jaccard(module, other) for other in new), default=0.0) for module in old]
    return Agreement(
        adjusted_rand=None if is_empty else float(scikit_learn().metrics.adjusted_rand_score(before, after)),
        both_empty=is_empty,
        exact_recovery=None if is_empty else len(old) == len(new) and min(best) == 1,
        best_jaccard=best,
        modules_before=len(old),
        modules_after=len(new),
        coverage_before=float((before != REST).mean()),
        coverage=float((after != REST).mean()),
    )
