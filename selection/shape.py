"""Which heads can be local, how they are numbered, and what each of them frees."""

from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from strata.errors_strata import StrataError
from strata.plan_strata import GLOBAL, LOCAL, AttentionLayer, HeadModes, HeadSpec, Plan, PlanFields, head_bytes

LITTLE = 0.5  # of the source's cache. Where every head together frees less, the user is told before the audit.


@dataclass(frozen=True)
class LayerSpec:
    """A layer's own KV heads. A recurrent layer has none, nor has one that reads another's keys."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # the source's own. Such heads cannot be local.

    @property
    def localizable(self) -> int:
        return self.kv_heads if self.window is None else 0

    @property
    def layer(self) -> AttentionLayer:
        return AttentionLayer(self.kv_heads, head_dim=self.head_dim, window=self.window)


class Place(NamedTuple):
    layer: int
    head: int


@dataclass(frozen=True)
class HeadIndex:
    """The heads, and what a local one keeps of a context.

    Only the heads that can be local have a number, layer by layer. A set of heads is a row of booleans over those.
    """

    layers: int
    kv_heads: int  # the most of any layer
    local_window: int
    sink_tokens: int
    context: int
    rows: tuple[LayerSpec, ...] | None = None  # None if all layers are alike, and none slides

    @classmethod
    def of(cls, plan: Plan, context: int) -> "HeadIndex":
        """For the plan's `local_window` and sinks, whichever of its heads are local."""
        rows = tuple(LayerSpec(layer.kv_heads, layer.head_dim, layer.window) for layer in plan.layers)
        is_regular = len(set(rows)) == 1 and rows[0].localizable > 0
        sizes = max(row.kv_heads for row in rows), plan.local_window, plan.sinks, context
        return cls(len(rows), *sizes, None if is_regular else rows)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def row(self, layer: int) -> LayerSpec:
        return LayerSpec(self.kv_heads, 1) if self.rows is None else self.rows[layer]

    @cached_property
    def places(self) -> list[Place]:
        return [Place(layer, head) for layer in range(self.layers) for head in range(self.row(layer).localizable)]

    @property
    def heads(self) -> int:
        return self.layers * self.kv_heads if self.rows is None else sum(row.localizable for row in self.rows)

    @property
    def final(self) -> np.ndarray:
        """The heads that can read a graph: those of the last layer that has any."""
        return np.array([place.layer == self.places[-1].layer for place in self.places], dtype=bool)

    @property
    def widths(self) -> np.ndarray:
        """In proportion to the bytes that each head frees."""
        return np.array([self.row(place.layer).head_dim for place in self.places], dtype=int)

    def name(self, head: int) -> str:
        return "{}.{}".format(*self.places[head])

    def head_modes(self, local: np.ndarray) -> HeadModes:
        modes = [[GLOBAL] * self.row(layer).kv_heads for layer in range(self.layers)]
        for number in np.flatnonzero(local):
            layer, head = self.places[number]
            modes[layer][head] = LOCAL
        return modes

    def plan(self, head_modes: HeadModes | None = None) -> Plan:
        """Without `rows` the heads' width is not known, so its bytes are right only in proportion."""
        layers = tuple(self.row(layer).layer for layer in range(self.layers))
        return Plan(layers, PlanFields(head_modes, self.local_window, self.sink_tokens))

    def local(self, head_modes: HeadModes) -> np.ndarray:
        return np.array([head_modes[layer][head] != GLOBAL for layer, head in self.places], dtype=bool)

    def freed_by(self, width: float) -> float:
        """The share of the source's own cache that local heads of this total width free, at the context."""
        size = partial(head_bytes, tokens=self.context, itemsize=1, sinks=self.sink_tokens)
        channel = AttentionLayer(head_dim=1)
        freed = size(channel, HeadSpec()) - size(channel, HeadSpec(self.local_window))
        whole = sum(row.kv_heads * size(row.layer, HeadSpec()) for row in map(self.row, range(self.layers)))
        return width * freed / whole

    def kv_saved(self, local: np.ndarray) -> float:
        return self.freed_by(int(self.widths @ local))

    def describe(self) -> str:
        if self.rows is None:
            return f"{self.layers} layers of {self.kv_heads} KV heads"
        return f"{self.layers} layers with {self.heads} KV heads that can be local"

    def _others(self) -> str:
        rows = self.rows or ()
        counts = {
            "already slide in the source": sum(row.kv_heads > row.localizable for row in rows),
            "keep no keys of their own": sum(not row.kv_heads for row in rows),
        }
        return " and ".join(f"{count} of {self.layers} layers {what}" for what, count in counts.items() if count)

    def check_any(self) -> None:
        if not self.heads:
            raise StrataError(
                f"No head of this model can be local: {self._others()}. `strata shrink` can still quantize its cache."
            )

    def savings_notes(self) -> list[str]:
        """What to say before an audit, if some layers have no head that can be local."""
        if not (others := self._others()) or not self.heads:
            return []
        most = self.freed_by(int(self.widths.sum()))
        note = (
            f"{others}. --fraction counts the other {self.heads} KV heads, and all of them together free {most:.1%} "
            f"of the source's KV cache at {self.context} tokens."
        )
        if most >= LITTLE:
            return [note]
        return [f"Little can be saved: {note} A low-bit cache (--key-bits) also shrinks the layers that slide."]
