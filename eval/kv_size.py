"""The bytes that a plan's cache takes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from strata.configuration_strata import StrataConfig
from strata.convert.plan import count_modes
from strata.plan_strata import AttentionLayer, Bits, Plan, PlanFields, row_bytes
from strata.runtime.device import dtype_name


@dataclass(frozen=True)
class LayerRecord:
    """One layer's KV heads, as a report spells them. A layer with no keys of its own has none."""

    modes: list[str]
    windows: list[int | None]  # None for a global head
    head_dim: int
    source_window: int | None = None  # of a layer that slides in the source
    shares: int | None = None  # the layer whose keys it reads
    bits: list[Bits | None] | None = None  # None, here or for a head, is not quantized


@dataclass(frozen=True, kw_only=True)
class KVResult:
    """For one row of `context` tokens. Needed bytes include a quantized cache's scales.

    A prompt of that length allocates just those, as does a `generate` that ends there. The allocated bytes of an older
    report also have spare slots.

    The dense cache is the source's own, in which a sliding layer keeps only its window. `ratio` is needed over dense
    bytes, both in `dtype`. `ratio_16bit` takes the dense cache in a 16-bit dtype, and `times_smaller` is its inverse.
    """

    ratio: float
    global_heads: int
    local_heads: int
    graph_heads: int
    context: int
    local_window: int
    sink_tokens: int
    dtype: str
    dense_bytes: int
    needed_bytes: int
    allocated_bytes: int
    graph_node_bytes: int = 0  # graph state grows by this with each node, apart from the figures above
    ratio_16bit: float | None = None
    key_bits: int | None = None
    value_bits: int | None = None
    exact_window: int | None = None
    packed_token_bytes: int = 0  # of the widest head's key and value
    keys_centered: bool = False
    sparse_v_threshold: float = 0.0
    layers: list[LayerRecord]
    cache_dtype: str | None = None
    code: str | None = None  # of a low-bit cache
    calibration_bytes: int = 0  # held once for all sequences, apart from the figures above
    gigabytes: float | None = None  # the needed bytes
    times_smaller: float | None = None

    @cached_property
    def plan(self) -> Plan:
        """As far as a report knows it: without the quantizer's tensors."""
        layers = tuple(
            AttentionLayer(len(layer.modes), head_dim=layer.head_dim, window=layer.source_window, shares=layer.shares)
            for layer in self.layers
        )
        fields = PlanFields(
            head_modes=[layer.modes for layer in self.layers],
            local_window=self.local_window,
            sink_tokens=self.sink_tokens,
            head_windows=[layer.windows for layer in self.layers],
            key_bits=self.key_bits,
            value_bits=self.value_bits,
            exact_window=self.exact_window,
            sparse_v_threshold=self.sparse_v_threshold,
            head_bits=[layer.bits or [None] * len(layer.modes) for layer in self.layers],
            cache_dtype=self.cache_dtype,
        )
        return Plan(layers, fields)

    @property
    def windows(self) -> list[int]:
        """Those of the local heads, each once and rising."""
        return list(self.plan.local_windows)

    @property
    def is_quantized(self) -> bool:
        return self.exact_window is not None

    @property
    def has_head_bits(self) -> bool:
        """Whether `key_bits` and `value_bits` do not say it all."""
        return any(head.bits != self.plan.default_bits for row in self.plan.heads for head in row)

    @property
    def kept_tokens(self) -> float:
        """The share of the context that the mean head keeps."""
        windows = [head.window or self.context for row in self.plan.heads for head in row]
        return sum(min(window / self.context, 1) for window in windows) / max(len(windows), 1)

    @property
    def sliding_heads(self) -> int:
        """The global heads that keep only the source's own window."""
        return sum(layer.kv_heads for layer in self.plan.layers if layer.window)

    def at(self, context: int) -> "KVResult":
        """For a row of another length."""
        return replace(self, **_sizes(self.plan, context, getattr(torch, self.dtype)))


def _sizes(plan: Plan, context: int, dtype: torch.dtype) -> dict[str, Any]:
    needed, dense = plan.nbytes(context, dtype), plan.dense().nbytes(context, dtype)
    dense_16bit = 2 * dense // dtype.itemsize
    return {
        "context": context,
        "dense_bytes": dense,
        "needed_bytes": needed,
        "allocated_bytes": needed,
        "ratio": needed / dense,
        "ratio_16bit": needed / dense_16bit,
        "gigabytes": needed / 1e9,
        "times_smaller": dense_16bit / needed,
    }


def _layer_records(plan: Plan) -> list[LayerRecord]:
    return [
        LayerRecord(
            modes=[head.mode for head in heads],
            windows=[head.window for head in heads],
            head_dim=layer.head_dim,
            source_window=layer.window,
            shares=layer.shares,
            bits=[head.bits for head in heads] if plan.quantizer else None,
        )
        for layer, heads in zip(plan.layers, plan.heads, strict=True)
    ]


def kv_size(config: StrataConfig, plan: Plan, context: int, dtype: torch.dtype) -> KVResult:
    """Of the model of `config` under `plan`."""
    layers = _layer_records(plan)
    pairs = [(layer.head_dim, bits) for layer in layers for bits in layer.bits or () if bits]
    packed = [row_bytes(head_dim, keys) + row_bytes(head_dim, values) for head_dim, (keys, values) in pairs]
    key_bits, value_bits = plan.default_bits or (None, None)
    calibration, centers, _ = plan.quantizer or (None, None, None)
    counts: dict[str, Any] = count_modes(plan.head_modes)
    return KVResult(
        **_sizes(plan, context, dtype),
        **counts,
        local_window=plan.local_window,
        sink_tokens=plan.sinks,
        dtype=dtype_name(dtype),
        graph_node_bytes=config.graph_state_size * dtype.itemsize if config.programs else 0,
        key_bits=key_bits,
        value_bits=value_bits,
        exact_window=plan.exact_window,
        sparse_v_threshold=plan.sparse_v,
        cache_dtype=plan.cache_dtype,
        packed_token_bytes=max(packed, default=0),
        keys_centered=bool(calibration or centers),
        layers=layers,
        code=plan.code,
        calibration_bytes=len(plan.calibration.data) if plan.calibration else 0,
    )
