"""Attention over global and local heads, with no mask or scores larger than one block of queries.

Queries are `[batch, heads, tokens, head_dim]`, keys and values `[batch, kv_heads, keys, head_dim]`.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import nn
from torch.nn import functional as F

from .cache_strata import StrataCacheLayer
from .codec_strata import find_coder
from .flex_strata import flex_prefill, suits_flex
from .layout_strata import is_visible
from .lossy_strata import add_states, lossy_attention
from .step_strata import FixedStep, Step
from .storage_strata import States


def _query_block(query: torch.Tensor) -> int:
    # A small block wastes less of the band; an accelerator needs a large one to be kept busy.
    return 128 if query.is_cpu else 512


def fused_attention(
    query: torch.Tensor, states: States, dropout: float, mask: torch.Tensor | None = None, causal: bool = False
) -> torch.Tensor:
    """One fused attention call. `mask` is `[batch or 1, tokens, keys]`.

    Grouped queries share their keys through views: `enable_gqa` copies them on backends that lack it.
    """
    batch, heads, tokens, head_dim = query.shape
    kv_heads = states[0].shape[1]
    group = heads // kv_heads
    mask = None if mask is None else mask[:, None]
    if tokens == 1:
        # A group's heads pose as the queries of one head, so that its keys are read once.
        query, causal = query.reshape(batch, kv_heads, group, head_dim), False
    elif group > 1:
        query = query.reshape(batch * kv_heads, group, tokens, head_dim)
        states = [state.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for state in states]
        if mask is not None and len(mask) > 1:
            mask = mask.repeat_interleave(kv_heads, dim=0)
    keys, values = states
    output = F.scaled_dot_product_attention(query, keys, values, attn_mask=mask, dropout_p=dropout, is_causal=causal)
    return output.reshape(batch, heads, tokens, head_dim)


def _prefix_attention(query: torch.Tensor, states: States, step: Step, dropout: float) -> torch.Tensor:
    """Attention over cached slots, of which a query sees those up to its own index."""
    slots, block = states[0].shape[2], _query_block(query)
    if step.width == 1 and min(step.starts) + 1 >= slots:
        return fused_attention(query, states, dropout)
    query_index = step.index.to(query.device)[:, :, None]
    outputs = []
    for first in range(0, step.width, block):
        last = min(first + block, step.width)
        end = min(max(step.starts) + last, slots)
        mask = is_visible(query_index[:, first:last], torch.arange(end, device=query.device))
        outputs.append(fused_attention(query[:, :, first:last], [state[:, :, :end] for state in states], dropout, mask))
    return torch.cat(outputs, dim=2)


def _banded_attention(
    query: torch.Tensor, states: States, key_index: torch.Tensor, step: Step, dropout: float
) -> torch.Tensor:
    """Local attention at a cost linear in the tokens. The keys begin with the sinks and end with the step's own."""
    window, sinks = step.layout.window, step.layout.sinks
    offset, block = states[0].shape[2] - step.width, _query_block(query)
    query_index = step.index.to(query.device)[:, :, None]

    def band(tensor: torch.Tensor, start: int, end: int) -> torch.Tensor:
        if start <= sinks:
            return tensor[:, :, :end]
        return torch.cat([tensor[:, :, :sinks], tensor[:, :, start:end]], dim=2) if sinks else tensor[:, :, start:end]

    # Until the first token leaves the window, the rule is plain causality.
    causal = min(step.width, step.layout.local_slots) if step.is_first else 0
    outputs = []
    if causal:
        outputs.append(
            fused_attention(query[:, :, :causal], [state[:, :, :causal] for state in states], dropout, causal=True)
        )
    for first in range(causal, step.width, block):
        last = min(first + block, step.width)
        start, end = offset + first - window + 1, offset + last
        mask = is_visible(query_index[:, first:last], band(key_index[:, None], start, end), window, sinks)
        outputs.append(
            fused_attention(query[:, :, first:last], [band(state, start, end) for state in states], dropout, mask)
        )
    return torch.cat(outputs, dim=2)


def global_attention(
    query: torch.Tensor, states: States, step: Step, cache: StrataCacheLayer | None = None, dropout: float = 0.0
) -> torch.Tensor:
    """Attend as GLOBAL heads, and add the step's `states` to the cache."""
    stored = states if cache is None else cache.global_store.write(step, states)
    if step.is_first:
        return fused_attention(query, states, dropout, causal=True)
    return _prefix_attention(query, stored, step, dropout)


def local_attention(
    query: torch.Tensor, states: States, step: Step, cache: StrataCacheLayer | None = None, dropout: float = 0.0
) -> torch.Tensor:
    """Attend as LOCAL heads, and add the step's `states` to the cache."""
    if cache is None:
        return _banded_attention(query, states, step.index.to(query.device), step, dropout)
    if step.width == 1 and not step.is_first and not cache.record_past:
        # After the write, the ring's filled slots are exactly the visible tokens, and their order does not matter.
        return _prefix_attention(query, cache.local_store.write(step, states), step, dropout)
    visible, key_index = cache.local_store.advance(step, states, cache.history.rollback)
    return _banded_attention(query, visible, key_index, step, dropout)


@lru_cache(maxsize=4096)
def _head_order(local: tuple[bool, ...], device: torch.device) -> tuple[torch.Tensor, ...]:
    """The global KV heads, the local ones, and the order that restores the source's from the two joined."""
    with torch.inference_mode(False):  # these outlive the call, and autograd may need them in a later one
        order = torch.tensor(sorted(range(len(local)), key=local.__getitem__), device=device)
        split = local.count(False)
        return order[:split], order[split:], order.argsort()


def _take_heads(states: torch.Tensor, heads: torch.Tensor, kv_heads: int) -> torch.Tensor:
    """The given KV heads of `states`, or their groups if it holds query heads."""
    return states.unflatten(1, (kv_heads, -1)).index_select(1, heads).flatten(1, 2)


def _by_kind(
    query: torch.Tensor, states: States, local: tuple[bool, ...], attend: Callable[..., torch.Tensor]
) -> torch.Tensor:
    """`attend(query, states, is_local)` for each kind of head. Slices pick them, which need no index from the host."""
    groups = query.chunk(len(local), dim=1)
    outputs: dict[int, torch.Tensor] = {}
    for is_local in (False, True):
        if not (heads := [head for head, own in enumerate(local) if own == is_local]):
            continue
        own_states = [torch.stack([state[:, head] for head in heads], dim=1) for state in states]
        output = attend(torch.cat([groups[head] for head in heads], dim=1), own_states, is_local)
        outputs.update(zip(heads, output.chunk(len(heads), dim=1), strict=True))
    return torch.cat([outputs[head] for head in range(len(local))], dim=1)


def _fixed_attention(
    query: torch.Tensor, states: States, step: FixedStep, cache: StrataCacheLayer, local: tuple[bool, ...]
) -> torch.Tensor:
    """Read all slots under a mask. In a ring too, the filled slots are the visible tokens."""

    def attend(query: torch.Tensor, states: States, is_local: bool) -> torch.Tensor:
        store = cache.stores(is_local)[0]
        mask = is_visible(step.index[:, :, None].to(query.device), torch.arange(store.slots, device=query.device))
        return fused_attention(query, store.write_fixed(step, states), 0.0, mask)

    return _by_kind(query, states, local, attend)


def _lossy_attention(
    query: torch.Tensor,
    states: States,
    step: Step | FixedStep,
    cache: StrataCacheLayer | None,
    layer_idx: int,
    dropout: float,
) -> torch.Tensor:
    dtype, coder = query.dtype, None
    if (packing := step.layout.packing) is not None:
        coder = cache.coder if cache and isinstance(step, FixedStep) else find_coder(packing, query.device, dtype)

    def attend(query: torch.Tensor, states: States, is_local: bool) -> torch.Tensor:
        parts = add_states(states, step, cache, is_local, coder)
        query = query.to(torch.promote_types(dtype, torch.float32))
        return lossy_attention(query, parts, step, _query_block(query), dropout)

    local = step.layout.local[layer_idx]
    if coder is None:
        return _by_kind(query, states, local, attend).to(dtype)
    output = _by_kind(coder.rotate(query), coder.rotate_states(layer_idx, states), local, attend)
    return (output @ coder.rotation.T).to(dtype)


def _store_prompt(states: States, step: Step, cache: StrataCacheLayer, local: tuple[bool, ...]) -> None:
    global_heads, local_heads, _ = _head_order(local, states[0].device)
    if len(global_heads):
        cache.global_store.write(step, [state.index_select(1, global_heads) for state in states])
    cache.local_store.advance(step, [state.index_select(1, local_heads) for state in states], cache.history.rollback)


class HeadRouter(nn.Module):
    """Sends each head of a layer to the attention of its mode. A module, so that an audit can hook it."""

    def __init__(self, layer_idx: int, dropout: float) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.dropout = dropout

    def forward(
        self, query: torch.Tensor, states: States, step: Step | FixedStep, cache: StrataCacheLayer | None
    ) -> torch.Tensor:
        local, dropout = step.layout.local[self.layer_idx], self.dropout if self.training else 0.0
        if step.layout.packing is not None or step.threshold:
            return _lossy_attention(query, states, step, cache, self.layer_idx, dropout)
        if isinstance(step, FixedStep):
            assert cache is not None
            return _fixed_attention(query, states, step, cache, local)
        if not any(local):
            return global_attention(query, states, step, cache, dropout)
        if suits_flex(query, step, dropout):
            if cache is not None:
                _store_prompt(states, step, cache, local)
            return flex_prefill(query, states, step, local)
        if all(local):
            return local_attention(query, states, step, cache, dropout)
        global_heads, local_heads, restore = _head_order(local, query.device)
        outputs = []
        for attend, heads in ((global_attention, global_heads), (local_attention, local_heads)):
            own_query, *own_states = (_take_heads(tensor, heads, len(local)) for tensor in (query, *states))
            outputs.append(attend(own_query, own_states, step, cache, dropout))
        return _take_heads(torch.cat(outputs, dim=1), restore, len(local))
