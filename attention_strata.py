"""Attention over global and local heads, with no mask or scores larger than one block of queries.

In order: attention over a quantized cache or with sparse V, FlexAttention, fused global and banded attention, and
`HeadRouter`, which chooses among them. Queries are `[batch, heads, tokens, head_dim]`, keys and values
`[batch, kv_heads, keys, head_dim]`. Below the router, all columns are compact.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .cache_strata import RingStore, States, Store, StrataCacheLayer, forms_of
from .configuration_strata import is_visible
from .quantization_strata import Codec, Coder, find_coder
from .step_strata import StaticStep, Step, making_constants

PIECE = 1024  # quantized tokens that are expanded at once


class Part(NamedTuple):
    """Some keys and values, and what the visibility rule needs to know of them.

    A step's queries from `first` up to `last` see only the sinks and the columns from `first + low` up to
    `last + high`. None is no bound.
    """

    states: States
    query_index: torch.Tensor  # [batch or 1, width]
    key_index: torch.Tensor  # [batch or 1, keys]
    high: int | None = None
    low: int | None = None
    window: int | None = None
    sinks: int = 0
    codecs: Sequence[Codec] = ()  # none for exact states

    def pieces(self, first: int, last: int) -> Iterator[slice]:
        keys = self.key_index.shape[1]
        start = 0 if self.low is None else max(first + self.low, 0)
        end = keys if self.high is None else min(last + self.high, keys)
        for low, high in ((0, min(self.sinks, start)), (start, end)):
            for column in range(low, high, PIECE):
                yield slice(column, min(column + PIECE, high))

    def read(self, which: int, piece: slice, dtype: torch.dtype) -> torch.Tensor:
        """Keys for 0, and values for 1."""
        rows = self.states[which][:, :, piece]
        return self.codecs[which].decode(rows) if self.codecs else rows.to(dtype)


def _slots(states: States) -> torch.Tensor:
    return torch.arange(states[0].shape[2], device=states[0].device)[None]


def _add(store: Store, step: Step, new: States, cache: StrataCacheLayer) -> tuple[States, torch.Tensor | None]:
    """Write `new`, and return what its queries can see. The indices are None where the slots will do."""
    if isinstance(store, RingStore) and (step.width > 1 or cache.record_past or step.is_first):
        return store.advance(step, new, cache.history.rollback)
    return store.write(step, new), None


def _exact_part(states: States, step: Step, cache: StrataCacheLayer | None, is_local: bool) -> Part:
    window, index = step.layout.exact_window(is_local), step.index.to(states[0].device)
    visible, key_index = (states, index) if cache is None else _add(cache.stores(is_local)[0], step, states, cache)
    if step.is_first:
        visible, key_index = states, index
    if key_index is None:
        return Part(visible, index, _slots(visible), high=max(step.starts))
    offset = key_index.shape[1] - step.width
    return Part(visible, index, key_index, offset, window and offset - window + 1, window, step.layout.sinks)


def _quantized_part(states: States, step: Step, cache: StrataCacheLayer | None, is_local: bool, coder: Coder) -> Part:
    """The tokens that leave the exact window in this step are encoded. They form a step of their own, which lags."""
    layout, device = step.layout, states[0].device
    late, window = step.delayed, layout.quantized_window(is_local)
    query_index = step.index.to(device) - layout.lag
    if cache is None or step.is_first:
        leaving = [state[:, :, layout.sinks : layout.sinks + late.width] for state in states]
    else:
        ring = cache.stores(is_local)[0]
        assert isinstance(ring, RingStore)
        leaving = ring.read(step.starts, states, late.index.to(device) + layout.sinks)
    rows, key_index = coder.encode(leaving), late.index.to(device)
    if cache is not None and late.width:
        rows, listed = _add(cache.stores(is_local)[1], late, rows, cache)
        if listed is None:
            return Part(rows, query_index, _slots(rows), max(step.starts) - layout.lag, codecs=coder.codecs)
        key_index = listed
    elif cache is not None:
        cache.stores(is_local)[1].reserve(max(late.ends), forms_of(rows))  # a prompt allocates a static cache
    # A row that has not yet quantized a token reaches its first one only some way into the step.
    offset, waits = key_index.shape[1] - late.width, [max(layout.lag - start, 0) for start in step.starts]
    low = window and offset - max(waits) - window + 1
    return Part(rows, query_index, key_index, offset - min(waits), low, window, codecs=coder.codecs)


def _static_parts(
    states: States, step: StaticStep, cache: StrataCacheLayer, is_local: bool, coder: Coder | None
) -> list[Part]:
    (exact, *quantized), index, parts = cache.stores(is_local), step.index.to(states[0].device), []
    if quantized and coder is not None:
        rows = quantized[0].write_static(step.delayed, coder.encode(exact.read_static(step)))
        parts.append(Part(rows, index - step.layout.lag, _slots(rows), codecs=coder.codecs))
    stored = exact.write_static(step, states)
    return [*parts, Part(stored, index, _slots(stored))]


def add_states(
    states: States, step: Step | StaticStep, cache: StrataCacheLayer | None, is_local: bool, coder: Coder | None
) -> list[Part]:
    """Add the step's `states` of one kind of head to the cache. Returns all that their queries can see."""
    if isinstance(step, StaticStep):
        assert cache is not None
        return _static_parts(states, step, cache, is_local, coder)
    # First, since the step's tokens overwrite those that are leaving.
    parts = [_quantized_part(states, step, cache, is_local, coder)] if coder and step.layout.quantizes(is_local) else []
    return [*parts, _exact_part(states, step, cache, is_local)]


def _thin(weights: torch.Tensor, visible: torch.Tensor, step: Step | StaticStep, tokens: slice) -> torch.Tensor:
    """Sparse V. `weights` is `[batch, kv_heads, group, tokens, keys]`, relative to each query's largest."""
    skipped = weights < step.threshold
    if isinstance(step, Step) and step.tally is not None:
        real = step.is_real[:, None, None, tokens].to(weights.device)
        rows = (visible & real[..., None])[:, :, 0].expand_as(skipped[:, :, 0])
        dropped = (weights.detach() * skipped).sum(-1) / weights.detach().sum(-1) * real
        step.tally.add(int(rows.sum()), int((rows & skipped.all(2)).sum()), float(dropped.sum()))
    return weights.masked_fill(skipped, 0)


def _attend_to_parts(
    query: torch.Tensor, parts: Sequence[Part], step: Step | StaticStep, block: int, dropout: float
) -> torch.Tensor:
    """One softmax over all parts, in the precision of `query`, which is at least float32.

    Scores are formed for a block of queries at a time, and quantized rows are expanded a piece at a time.
    """
    groups = query.unflatten(1, (parts[0].states[0].shape[1], -1)) * query.shape[-1] ** -0.5
    outputs = []
    for first in range(0, query.shape[2], block):
        tokens = slice(first, min(first + block, query.shape[2]))
        pieces = [(part, piece) for part in parts for piece in part.pieces(tokens.start, tokens.stop)]
        queries = groups[:, :, :, tokens].flatten(2, 3)
        scores = torch.cat([queries @ part.read(0, piece, query.dtype).mT for part, piece in pieces], dim=-1)
        masks = [
            is_visible(part.query_index[:, tokens, None], part.key_index[:, None, piece], part.window, part.sinks)
            for part, piece in pieces
        ]
        visible = torch.cat([mask.expand(max(map(len, masks)), -1, -1) for mask in masks], dim=-1)[:, None, None]
        scores = scores.to(query.dtype).unflatten(2, (groups.shape[2], -1)).masked_fill(~visible, -torch.inf)
        weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
        total = weights.sum(-1, keepdim=True)  # with the skipped rows
        if step.threshold:
            weights = _thin(weights, visible, step, tokens)
        shares = F.dropout(weights, dropout).flatten(2, 3).split([mask.shape[-1] for mask in masks], dim=-1)
        sums = [share @ part.read(1, piece, query.dtype) for share, (part, piece) in zip(shares, pieces, strict=True)]
        outputs.append(sum(sums[1:], sums[0]).unflatten(2, total.shape[2:4]) / total)
    return torch.cat(outputs, dim=3).flatten(1, 2)


BLOCK = 128
_LEAST_HEAD_DIM = 16  # of the GPU kernel


@cache
def _compiled() -> Callable[..., torch.Tensor]:
    """Uncompiled, FlexAttention forms all the scores."""
    return torch.compile(flex_attention)


def suits_flex(query: torch.Tensor, step: Step, dropout: float) -> bool:
    """Whether it is asked for, can run, and has something to skip."""
    can_run = query.dtype != torch.float64 and query.shape[-1] >= _LEAST_HEAD_DIM
    is_inference = not (dropout or torch.is_grad_enabled())
    return step.flex and step.is_first and step.width > step.layout.local_slots and can_run and is_inference


def _listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each head and block of queries, how many blocks of keys are marked, and those first."""
    order = blocks.to(torch.int8).argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32)[None], order.to(torch.int32)[None]


def block_mask(windows: torch.Tensor, sinks: int, tokens: int) -> BlockMask:
    """For query heads with these `windows`. It follows from the blocks' corners, so no token-sized mask is formed."""
    first = torch.arange(0, tokens, BLOCK, device=windows.device)
    last, window = first + BLOCK - 1, windows[:, None, None]
    some = (first <= last[:, None]) & ((last > first[:, None] - window) | (first < sinks))
    every = (last <= first[:, None]) & ((last < sinks) | (first.clamp(min=sinks) > last[:, None] - window))
    every &= (last < tokens)[:, None]
    held_sinks = torch.full_like(windows, sinks)  # a number would be compiled in, or become a symbol

    def rule(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return is_visible(query, key, windows[head], held_sinks[head])

    return BlockMask.from_kv_blocks(
        *_listed(some & ~every), *_listed(every), BLOCK_SIZE=BLOCK, mask_mod=rule, seq_lengths=(tokens, tokens)
    )


def flex_prefill(query: torch.Tensor, states: States, step: Step, local: tuple[bool, ...]) -> torch.Tensor:
    """All heads of a layer at once, so that layers with different modes share one compiled kernel."""
    group, windows = query.shape[1] // len(local), [step.layout.window if own else step.width for own in local]
    spans = torch.tensor([window for window in windows for _ in range(group)], device=query.device)
    mask = block_mask(spans, step.layout.sinks, step.width)
    return _compiled()(query, *states, block_mask=mask, enable_gqa=group > 1)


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
    with making_constants():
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


def _static_attention(
    query: torch.Tensor,
    states: States,
    step: StaticStep,
    cache: StrataCacheLayer,
    local: tuple[bool, ...],
    dropout: float,
) -> torch.Tensor:
    """Read all slots under a mask. In a ring too, the filled slots are the visible tokens."""

    def attend(query: torch.Tensor, states: States, is_local: bool) -> torch.Tensor:
        store = cache.stores(is_local)[0]
        mask = is_visible(step.index[:, :, None].to(query.device), torch.arange(store.slots, device=query.device))
        return fused_attention(query, store.write_static(step, states), dropout, mask)

    return _by_kind(query, states, local, attend)


def _compressed_attention(
    query: torch.Tensor,
    states: States,
    step: Step | StaticStep,
    cache: StrataCacheLayer | None,
    layer_idx: int,
    dropout: float,
) -> torch.Tensor:
    dtype, coder = query.dtype, None
    if (quantization := step.layout.quantization) is not None:
        coder = cache.coder if cache and isinstance(step, StaticStep) else find_coder(quantization, query.device, dtype)

    def attend(query: torch.Tensor, states: States, is_local: bool) -> torch.Tensor:
        parts = add_states(states, step, cache, is_local, coder)
        query = query.to(torch.promote_types(dtype, torch.float32))
        return _attend_to_parts(query, parts, step, _query_block(query), dropout)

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


def _attend(
    query: torch.Tensor,
    states: States,
    step: Step | StaticStep,
    cache: StrataCacheLayer | None,
    layer_idx: int,
    dropout: float,
) -> torch.Tensor:
    local = step.layout.local[layer_idx]
    if step.layout.quantization is not None or step.threshold:
        return _compressed_attention(query, states, step, cache, layer_idx, dropout)
    if isinstance(step, StaticStep):
        assert cache is not None
        return _static_attention(query, states, step, cache, local, dropout)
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


def _attend_by_sequence(tensors: States, step: Step, layer_idx: int, dropout: float) -> torch.Tensor:
    """For packed rows of queries, keys and values. Each sequence is read as if it stood alone, with its own sinks."""
    rows = []
    for sequences, *row in zip(step.sequences, *(tensor.split(1) for tensor in tensors), strict=True):
        pieces = zip(sequences, *(tensor.split([own.width for own in sequences], dim=2) for tensor in row), strict=True)
        outputs = [_attend(query, states, own, None, layer_idx, dropout) for own, query, *states in pieces]
        rows.append(torch.cat(outputs, dim=2))
    return torch.cat(rows)


class HeadRouter(nn.Module):
    """Sends each head of a layer to the attention of its mode. A module, so that an audit can hook it.

    It takes and returns the caller's columns.
    """

    def __init__(self, layer_idx: int, dropout: float) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.dropout = nn.Dropout(dropout)  # never called: it holds the rate where trainers look to switch it off

    def forward(
        self, query: torch.Tensor, states: States, step: Step | StaticStep, cache: StrataCacheLayer | None
    ) -> torch.Tensor:
        dropout = getattr(self.dropout, "p", 0.0) if self.dropout.training else 0.0
        if isinstance(step, StaticStep):
            return _attend(query, states, step, cache, self.layer_idx, dropout)
        query, *states = (step.compact(tensor, dim=2) for tensor in (query, *states))
        if step.breaks:
            return step.restore(_attend_by_sequence([query, *states], step, self.layer_idx, dropout), dim=2)
        return step.restore(_attend(query, states, step, cache, self.layer_idx, dropout), dim=2)
