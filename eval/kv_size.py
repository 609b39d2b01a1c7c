"""The bytes that a plan's cache takes."""

import copy
from dataclasses import dataclass

import torch

from strata.cache_strata import planned_bytes
from strata.configuration_strata import GLOBAL, LOCAL, StrataConfig
from strata.convert.plan import LayerHeads, Plan, count_modes, count_windows
from strata.eval.device import dtype_name
from strata.quantization_strata import row_bytes


@dataclass(frozen=True)
class KVResult:
    """For one row of `context` tokens. Needed bytes include a quantized cache's scales, and allocated ones spare slots.

    The dense cache is the source's own, in which a sliding layer keeps only its window. `ratio` is needed over dense
    bytes, both in `dtype`. `ratio_16bit` takes the dense cache in a 16-bit dtype.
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
    layers: list[LayerHeads] | None = None  # None in an older report, all of whose layers are alike

    @property
    def windows(self) -> list[int]:
        """Those of the local heads, from the shortest up. With no such head, `local_window`."""
        return list(count_windows(self.layers or [])) or [self.local_window]

    @property
    def sliding_heads(self) -> int:
        """The global heads that keep only the source's own window."""
        return sum(len(layer.modes) for layer in self.layers or [] if layer.source_window)

    @property
    def _itemsize(self) -> int:
        return getattr(torch, self.dtype).itemsize

    def _layers(self) -> list[LayerHeads]:
        if self.layers is not None:
            return self.layers
        windows = [None] * self.global_heads + [self.local_window] * (self.local_heads + self.graph_heads)
        values = self.dense_bytes // (len(windows) * self.context * self._itemsize)
        return [LayerHeads([LOCAL if window else GLOBAL for window in windows], windows, values // 2)]

    def bytes_at(self, tokens: int) -> tuple[int, int]:
        """The dense and the needed bytes for a row of another length."""
        dense = needed = 0
        for layer in self._layers():
            width, in_source = layer.head_dim or 0, min(layer.source_window or tokens, tokens)
            slot, sinks = 2 * width * self._itemsize, 0 if layer.source_window else self.sink_tokens
            packed = sum(row_bytes(width, bits) for bits in (self.key_bits, self.value_bits) if bits)
            for window in layer.windows:
                held = min(window + sinks, tokens) if window else in_source
                exact = held if self.exact_window is None else min(self.exact_window + sinks, held)
                dense, needed = dense + in_source * slot, needed + exact * slot + (held - exact) * packed
        return dense, needed


def kv_size(config: StrataConfig, context: int, dtype: torch.dtype) -> KVResult:
    plan, source = Plan.of(config), copy.copy(config)
    Plan(config.resolve_modes(None), config.local_window, config.sink_tokens).apply(source)
    compression = config.compression.resolved(config.local_window)
    (needed, allocated), (dense, _) = planned_bytes(config, context, dtype), planned_bytes(source, context, dtype)
    return KVResult(
        ratio=needed / dense,
        **count_modes(plan.head_modes),
        context=context,
        local_window=config.local_window,
        sink_tokens=config.sink_tokens,
        dtype=dtype_name(dtype),
        dense_bytes=dense,
        needed_bytes=needed,
        allocated_bytes=allocated,
        graph_node_bytes=config.graph_state_size * dtype.itemsize if config.programs else 0,
        ratio_16bit=needed / (2 * dense // dtype.itemsize),
        **dict(zip(compression._fields[:4], compression, strict=False)),
        packed_token_bytes=sum(row_bytes(config.head_size, bits) for bits in compression[:2] if bits),
        keys_centered=compression.is_quantized and config.key_centers is not None,
        layers=plan.layers(config),
    )
