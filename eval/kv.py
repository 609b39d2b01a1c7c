"""The bytes that a plan's cache takes."""

from dataclasses import dataclass

import torch

from strata.cache_strata import StrataCache
from strata.configuration_strata import StrataConfig
from strata.convert.findings import count_modes
from strata.eval.placement import dtype_name
from strata.step_strata import Step


@dataclass(frozen=True)
class KVResult:
    """For one row of `context` tokens. `ratio` is needed over dense bytes; allocated bytes include spare slots."""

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

    def bytes_at(self, tokens: int) -> tuple[int, int]:
        """The dense and the needed bytes for a row of another length."""
        local = self.local_heads + self.graph_heads
        slot = self.dense_bytes // ((self.global_heads + local) * self.context)
        dense, needed = _slots(self.global_heads, local, self.local_window + self.sink_tokens, tokens)
        return dense * slot, needed * slot


def _slots(global_heads: int, local_heads: int, local_slots: int, tokens: int) -> tuple[int, int]:
    return (global_heads + local_heads) * tokens, global_heads * tokens + local_heads * min(local_slots, tokens)


def _allocated_bytes(config: StrataConfig, context: int, dtype: torch.dtype) -> int:
    """Fill a real cache on the meta device, where tensors have sizes and take no memory."""
    cache, device = StrataCache(config), torch.device("meta")
    step = Step(cache.layout, (0,), context, None, device)

    def states(heads: int) -> list[torch.Tensor]:
        return [torch.empty(1, heads, context, config.head_size, dtype=dtype, device=device)] * 2

    for layer, local in zip(cache.layers, cache.layout.local, strict=True):
        layer.global_store.write(step, states(local.count(False)))
        layer.local_store.advance(step, states(local.count(True)), rollback=0)
    return cache.nbytes


def kv_size(config: StrataConfig, context: int, dtype: torch.dtype) -> KVResult:
    heads, slot_bytes = count_modes(config.resolve_modes(config.head_modes)), 2 * config.head_size * dtype.itemsize
    local_heads = heads["local_heads"] + heads["graph_heads"]
    dense, needed = _slots(heads["global_heads"], local_heads, config.layout.local_slots, context)
    return KVResult(
        ratio=needed / dense,
        **heads,
        context=context,
        local_window=config.local_window,
        sink_tokens=config.sink_tokens,
        dtype=dtype_name(dtype),
        dense_bytes=dense * slot_bytes,
        needed_bytes=needed * slot_bytes,
        allocated_bytes=_allocated_bytes(config, context, dtype),
        graph_node_bytes=config.graph_state_size * dtype.itemsize if config.programs else 0,
    )
