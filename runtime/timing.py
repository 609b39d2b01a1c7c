"""Timing on a machine whose speed drifts: contenders take turns, and a ratio is taken within a round."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


def seconds(work: Callable[[], object]) -> float:
    """The wall time of `work`, which must itself wait for its device."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def turn_order(contenders: Sequence[T], turn: int, rng: random.Random | None = None) -> list[T]:
    """The contenders in the order of round `turn`. Each round begins with the next of them.

    With `rng` they are shuffled, for steps so short that one finds what the last left in the processor's caches.
    """
    if rng is not None:
        return rng.sample(contenders, len(contenders))
    first = turn % len(contenders)
    return [*contenders[first:], *contenders[:first]]


def take_turns(measures: Mapping[str, Callable[[], T]], rounds: int, warm_up: int = 0) -> dict[str, list[T]]:
    """Each measure's result in each round. The `warm_up` rounds come before these, and are thrown away."""
    results: dict[str, list[T]] = {name: [] for name in measures}
    for turn in range(-warm_up, rounds):
        for name in turn_order(list(measures), turn):
            results[name].append(measures[name]())
    return {name: values[warm_up:] for name, values in results.items()}


@dataclass(frozen=True)
class Spread:
    """The median of the rounds, and their range or their quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float], quartiles: bool = False) -> "Spread":
        ends = statistics.quantiles(values) if quartiles else sorted(values)
        return cls(statistics.median(values), ends[0], ends[-1])

    @classmethod
    def of_ratios(cls, values: Sequence[float], baseline: Sequence[float], quartiles: bool = False) -> "Spread":
        """Of each value over the baseline's in the same round."""
        return cls.of([value / base for value, base in zip(values, baseline, strict=True)], quartiles)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"
