"""What each KV head can be given, and the bytes that it then takes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise, product

import numpy as np

from strata.errors_strata import StrataError
from strata.eval.tasks.planted import has_room
from strata.plan_strata import WIDTHS, Bits, HeadSpec, Plan, PlanFields, head_bytes
from strata.quantization_strata import Calibration
from strata.selection.shape import HeadIndex, LayerSpec

MOST = 0.95  # of the source's cache, so that there is always something to confirm
_SHORTEST = 32  # a head's exact tokens then take under 1% of a long context


def shortest_window(context: int) -> int:
    return min(_SHORTEST, max(context // 16, 1))


@dataclass(frozen=True)
class SearchSpace:
    """Heads are numbered layer by layer, those that slide in the source too. Choices are numbered window by window.

    The last window is the source's own. The first is also the exact window, so it needs no bits.
    """

    rows: tuple[LayerSpec, ...]
    windows: tuple[int, ...]  # rising, without the source's
    sinks: int
    context: int
    itemsize: int  # of an exact channel
    has_bits: bool

    @classmethod
    def of(cls, plan: Plan, context: int, itemsize: int) -> "SearchSpace":
        """Windows double from the plan's `local_window`, as far as a text of `context` tokens can test them."""
        rows = tuple(LayerSpec(layer.kv_heads, layer.head_dim, layer.window) for layer in plan.layers)
        windows = [plan.local_window]
        while 2 * windows[-1] <= context // 2 and has_room(context, 2 * windows[-1], plan.sinks):
            windows.append(2 * windows[-1])
        return cls(rows, tuple(windows), plan.sinks, context, itemsize, has_bits=True)

    @classmethod
    def of_one_window(cls, plan: Plan, context: int, itemsize: int = 2) -> "SearchSpace":
        """A head has the plan's `local_window`, or stays as it is."""
        return replace(cls.of(plan, context, itemsize), windows=(plan.local_window,), has_bits=False)

    @cached_property
    def can_be_local(self) -> np.ndarray:
        return np.array([row.window is None for row in self.rows for _ in range(row.kv_heads)])

    @property
    def shape(self) -> HeadIndex:
        """It numbers the heads that can be local."""
        kv_heads = max(row.kv_heads for row in self.rows)
        return HeadIndex(len(self.rows), kv_heads, self.windows[0], self.sinks, self.context, self.rows)

    def is_local(self, chosen: np.ndarray) -> np.ndarray:
        """For each head that can be."""
        return (self.window_of(chosen) < len(self.windows))[self.can_be_local]

    def localizing(self, local: np.ndarray) -> np.ndarray:
        """The choice that gives these heads the shortest window, and leaves the others as they are."""
        chosen = self.source
        chosen[np.flatnonzero(self.can_be_local)[local]] = 0
        return chosen

    @property
    def bits(self) -> list[Bits | None]:
        return [None, *product(WIDTHS, WIDTHS)] if self.has_bits else [None]

    @cached_property
    def layers(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(accumulate((row.kv_heads for row in self.rows), initial=0))]

    @property
    def heads(self) -> int:
        return self.layers[-1].stop

    def _bytes(self, row: LayerSpec, window: int | None, bits: Bits | None) -> float:
        size = partial(head_bytes, row.layer, tokens=self.context, itemsize=self.itemsize, sinks=self.sinks)
        needed = size(HeadSpec(window, bits), exact_window=self.windows[0])
        has_idle_bits = bits and needed == size(HeadSpec(window))
        return np.inf if has_idle_bits or (row.window and window) else needed

    @cached_property
    def sizes(self) -> np.ndarray:
        """`[heads, choices]`, at the context. Infinite for a choice that a head does not have."""
        choices = list(product([*self.windows, None], self.bits))
        by_row = {row: [self._bytes(row, *choice) for choice in choices] for row in set(self.rows)}
        return np.array([by_row[row] for row in self.rows for _ in range(row.kv_heads)], dtype=float)

    @property
    def source(self) -> np.ndarray:
        """The choice that leaves each head as it is."""
        return np.full(self.heads, len(self.windows) * len(self.bits))

    def size(self, chosen: np.ndarray) -> int:
        return int(self.sizes[np.arange(self.heads), chosen].sum())

    @property
    def source_bytes(self) -> int:
        """In 16 bits."""
        return 2 * self.size(self.source) // self.itemsize

    @property
    def most_bytes(self) -> int:
        return int(MOST * self.size(self.source))

    def budget(self, times: float | None, sizes: np.ndarray | None = None) -> int:
        """In bytes. `sizes` may rule out choices, by making them infinite."""
        least = int((self.sizes if sizes is None else sizes).min(1).sum())
        bounded = " under these constraints" if least > self.sizes.min(1).sum() else ""
        if least > self.most_bytes:
            kept = f"the last {self.windows[0]} tokens and {self.sinks} sinks"
            raise StrataError(
                f"This cache cannot be made smaller at a context of {self.context}{bounded}: every head keeps {kept} "
                "exact, and the source's own heads keep hardly more."
            )
        if times is not None and times < 1 and self.source_bytes >= times * self.size(self.source):
            raise StrataError(f"--times {times:g} would not make the cache smaller. A tenth of the size is --times 10.")
        budget = self.most_bytes if times is None else int(min(self.source_bytes / times, self.most_bytes))
        if budget < least:
            smallest = math.floor(100 * self.source_bytes / least) / 100
            raise StrataError(
                f"No plan is {times:g} times smaller at a context of {self.context}{bounded}: the very smallest is "
                f"{smallest:g} times. Lower --times, or raise --context and give longer text."
            )
        return budget

    def window_of(self, chosen: np.ndarray) -> np.ndarray:
        return chosen // len(self.bits)

    def plan(self, chosen: np.ndarray, calibration: Calibration | None = None) -> Plan:
        choices = [HeadSpec(*choice) for choice in product([*self.windows, None], self.bits)]
        heads = [choices[number] for number in chosen]
        shortest = min((head.window for head in heads if head.window), default=self.windows[0])
        fields = PlanFields(local_window=shortest, sink_tokens=self.sinks)
        if any(head.bits for head in heads):
            fields = fields._replace(exact_window=self.windows[0], calibration=calibration)
        return Plan(tuple(row.layer for row in self.rows), fields).with_heads([heads[layer] for layer in self.layers])
