"""The bytes that a plan's cache takes."""

from dataclasses import dataclass, replace

import torch

from strata.cache_strata import planned_bytes
from strata.configuration_strata import StrataConfig
from strata.convert.plan import count_modes
from strata.eval.device import dtype_name
from strata.quantization_strata import row_bytes


@dataclass(frozen=True)
class KVResult:
    """For one row of `context` tokens. Needed bytes include a quantized cache's scales, and allocated ones spare slots.

    `ratio` is needed over dense bytes, both in `dtype`. `ratio_16bit` takes the dense cache in a 16-bit dtype.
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
    packed_token_bytes: int = 0  # of one head's key and value
    keys_centered: bool = False
    sparse_v_threshold: float = 0.0

    def bytes_at(self, tokens: int) -> tuple[int, int]:
        """The dense and the needed bytes for a row of another length."""
        local = self.local_heads + self.graph_heads
        slot = self.dense_bytes // ((self.global_heads + local) * self.context)
        needed = 0
        for heads, held in ((self.global_heads, tokens), (local, min(self.local_window + self.sink_tokens, tokens))):
            exact = held if self.exact_window is None else min(self.exact_window + self.sink_tokens, held)
            needed += heads * (exact * slot + (held - exact) * self.packed_token_bytes)
        return (self.global_heads + local) * tokens * slot, needed


def kv_size(config: StrataConfig, context: int, dtype: torch.dtype) -> KVResult:
    heads = count_modes(config.resolve_modes(config.head_modes))
    compression = config.compression.resolved(config.local_window)
    values = sum(heads.values()) * context * 2 * config.head_size
    dense = KVResult(
        ratio=1.0,
        **heads,
        context=context,
        local_window=config.local_window,
        sink_tokens=config.sink_tokens,
        dtype=dtype_name(dtype),
        dense_bytes=values * dtype.itemsize,
        needed_bytes=values * dtype.itemsize,
        allocated_bytes=planned_bytes(config, context, dtype)[1],
        graph_node_bytes=config.graph_state_size * dtype.itemsize if config.programs else 0,
        **compression._asdict(),
        packed_token_bytes=sum(row_bytes(config.head_size, bits) for bits in compression[:2] if bits),
        keys_centered=compression.is_packed and config.key_centers is not None,
    )
    needed = dense.bytes_at(context)[1]
    return replace(dense, ratio=needed / dense.dense_bytes, ratio_16bit=needed / (2 * values), needed_bytes=needed)
