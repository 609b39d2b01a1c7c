"""A step of many tokens: a single launch over all of a layer's heads, which visits only the blocks that they see.

A program takes one block of one head's queries, and reads that head's keys where they lie: the step's own, and those in
its group's store. Blocks that all its queries see whole get no mask.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata.kernels.gpu.softmax import LOG2_E, absorb, absorb_one, begin, product, to_scores
from strata.kernels.gpu.stores import (
    find_seat,
    head_of,
    opaque,
    open_store,
    padded,
    pick_number,
    row_stride,
    seats_of,
    slot_of,
    stores_of,
    with_strides,
)

MOST_TOKENS = 2**29  # of a row, so that indices fit 32 bits. A window of this size hides nothing.


@triton.jit
def _read(
    source: tl.tuple,
    token: tl.tensor,
    sinks: tl.tensor,
    wanted: tl.tensor,
    is_store: tl.constexpr,
    channels: tl.constexpr,
) -> tl.tuple:
    """The keys and values of some tokens. The last of `source` is a store's slots, or else the step's first token."""
    keys, values, key_stride, value_stride, extent = source
    place = (slot_of(token, extent, sinks) if is_store else token - extent).to(tl.int64)[:, None]
    channel = tl.arange(0, channels)[None, :]
    key = tl.load(keys + place * key_stride + channel, wanted, 0)
    return key, tl.load(values + place * value_stride + channel, wanted, 0)


@triton.jit
def _sweep(
    state: tl.tuple,
    query: tl.tensor,
    lead: tl.tensor,
    source: tl.tuple,
    span: tl.tuple,
    distances: tl.tuple,
    sinks: tl.tensor,
    softcap: tl.tensor,
    is_store: tl.constexpr,
    head_dim: tl.constexpr,
    block: tl.constexpr,
) -> tl.tuple:
    """Of the tokens in `span`, the sinks and those within `distances` of each query. The first query is `lead`."""
    near, far = distances
    queries: tl.constexpr = query.shape[0]
    channels: tl.constexpr = query.shape[1]
    is_channel = tl.arange(0, channels)[None, :] < head_dim
    band = tl.maximum(span[0], sinks)
    low, high = tl.maximum(band, lead - far + 1), tl.minimum(span[1], lead + queries - near)
    whole_high = tl.maximum(tl.minimum(lead - near, span[1]), low)
    whole_low = whole_high - tl.maximum(whole_high - tl.maximum(band, lead + queries - far), 0) // block * block

    for first in range(whole_low, whole_high, block):
        key, value = _read(source, first + tl.arange(0, block), sinks, is_channel, is_store, channels)
        state = absorb(state, to_scores(product(query, tl.trans(key)), softcap, head_dim), value)

    # The rest, as one loop: the sinks, the band's far edge, and its near edge.
    sinks_high = tl.minimum(sinks, high)
    to_far = tl.cdiv(tl.maximum(sinks_high - span[0], 0), block)
    to_near = to_far + tl.cdiv(whole_low - low, block)
    for number in range(to_near + tl.cdiv(tl.maximum(high - whole_high, 0), block)):
        origin = tl.where(number < to_near, low - to_far * block, whole_high - to_near * block)
        token = tl.where(number < to_far, span[0], origin) + number * block + tl.arange(0, block)
        is_token = token < tl.where(number < to_far, sinks_high, tl.where(number < to_near, whole_low, high))
        key, value = _read(source, token, sinks, is_token[:, None] & is_channel, is_store, channels)
        distance = (lead + tl.arange(0, queries))[:, None] - token[None, :]
        seen = is_token[None, :] & (distance >= near) & ((distance < far) | (number < to_far))
        scores = to_scores(product(query, tl.trans(key)), softcap, head_dim)
        state = absorb(state, tl.where(seen, scores, -float("inf")), value)
    return state


@triton.jit(do_not_specialize=["index_stride", "width", "sinks"])
def prefill_kernel(
    output: tl.tensor,
    query: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    index: tl.tensor,
    index_stride: tl.tensor,
    windows: tl.tuple,
    exact_windows: tl.tuple,
    seats: tl.tuple,
    stores: tl.tuple,
    rounded: tl.tuple,
    width: tl.tensor,
    sinks: tl.tensor,
    softcap: tl.tensor,
    sink_logits: tl.tensor,
    repeats: tl.constexpr,
    head_dim: tl.constexpr,
    channels: tl.constexpr,
    queries: tl.constexpr,
    block: tl.constexpr,
) -> None:
    head, row = tl.program_id(1), tl.program_id(2)
    kv_head, first = head // repeats, (tl.num_programs(0) - 1 - tl.program_id(0)) * queries  # the longest work first
    start = tl.load(index + row * index_stride).to(tl.int32)
    column, channel = (first + tl.arange(0, queries)).to(tl.int64)[:, None], tl.arange(0, channels)[None, :]
    wanted = (column < width) & (channel < head_dim)
    query_tile = tl.load(head_of(query, query_strides, row, head) + column * query_strides[2] + channel, wanted, 0)

    state, lead, exact = begin(queries, channels), start + first, (0, pick_number(exact_windows, kv_head))
    if stores is not None:
        group, before = find_seat(seats, row, kv_head)
        held_keys, held_values, slots = open_store(stores, group, before, head_dim)
        held = held_keys, held_values, head_dim, head_dim, slots
        state = _sweep(state, query_tile, lead, held, (0, start), exact, sinks, softcap, True, head_dim, block)
    if rounded is not None:
        base = (row.to(tl.int64) * (tl.num_programs(1) // repeats) + kv_head) * width * head_dim
        older = rounded[0] + base, rounded[1] + base, head_dim, head_dim, start
        beyond = exact[1], pick_number(windows, kv_head)
        coded = sinks, tl.where(beyond[0] < beyond[1], width, 0)
        state = _sweep(state, query_tile, lead, older, coded, beyond, sinks, softcap, False, head_dim, block)
    new_keys, new_values = head_of(keys, key_strides, row, kv_head), head_of(values, value_strides, row, kv_head)
    new, span = (new_keys, new_values, key_strides[2], value_strides[2], start), (start, start + width)
    state = _sweep(state, query_tile, lead, new, span, exact, sinks, softcap, False, head_dim, block)
    if sink_logits is not None:
        state = absorb_one(state, tl.load(sink_logits + head).to(tl.float32) * LOG2_E, 0.0)

    _, total, sums = state
    places = ((row.to(tl.int64) * width + column) * tl.num_programs(1) + head) * head_dim + channel
    tl.store(output + places, sums / tl.maximum(total, 0.5)[:, None], wanted)  # past the step, a total can be 0


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def choose_tiles(channels: int, dtype: torch.dtype) -> Tiles:
    """Sizes that fit the registers, and the 99 KiB of shared memory that the smallest GPUs give a program."""
    if dtype == torch.float32:
        return Tiles(64, 32, 4, 2) if channels <= 64 else Tiles(16, 16, 4, 1)
    if channels <= 64:
        return Tiles(128, 64, 4, 3)
    if channels == 128:
        return Tiles(128, 64, 8, 3)
    return Tiles(64, 32, 4, 2)


def prefill(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    index: torch.Tensor,
    owners: Sequence[int],
    stores: Sequence[torch.Tensor],
    sinks: int,
    softcap: float | None,
    sink_logits: torch.Tensor | None,
    windows: Sequence[tuple[int | None, int | None]],
    rounded: Sequence[torch.Tensor],
) -> torch.Tensor:
    """Attend over compact columns, and store nothing. The arguments are as in `decode`, but for these.

    Args:
        stores: As they were before this step. None are needed in a first step.
        windows: For each group, its window and the part of it that is exact. None is all the tokens.
        rounded: In the first step of a low-bit cache, contiguous keys and values as they read once quantized.
    """
    batch, heads, width, head_dim = query.shape
    output, channels = query.new_empty(batch, width, heads, head_dim), padded(head_dim)
    spans = [[opaque(min(window or MOST_TOKENS, MOST_TOKENS)) for window in pair] for pair in windows]
    tiles = choose_tiles(channels, query.dtype)
    with torch.cuda.device_of(query):
        prefill_kernel[triton.cdiv(width, tiles.queries), heads, batch](
            output,
            *with_strides(query, keys, values),
            *(index, row_stride(index), *zip(*(spans[owner] for owner in owners), strict=True)),
            *((seats_of(owners), stores_of(stores)) if stores else (None, None)),
            *(tuple(rounded) or None, width, sinks, softcap, sink_logits),
            *(heads // keys.shape[1], head_dim, channels, tiles.queries, tiles.keys),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
    return output.transpose(1, 2)
