"""Attention over a serving engine's pages, straight from the codes, for decoding and for chunks alike.

A program takes some queries of one request and KV head, those of a whole group side by side, and one part of the exact
or of the quantized tokens that they see. A second launch merges the parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional as F

from strata.kernels.gpu.decode import LEAST_PART, busy_programs
from strata.kernels.gpu.dequantize import MOST_LEVELS, row_bytes
from strata.kernels.gpu.pages import (
    BITS,
    EXACT_WINDOW,
    FIELDS,
    UNIT,
    WINDOW,
    find_rows,
    open_request,
    open_seat,
    write_pages_kernel,
)
from strata.kernels.gpu.prefill import MOST_TOKENS
from strata.kernels.gpu.quantized import absorb_codes, with_tables
from strata.kernels.gpu.softmax import LOG2_E, absorb, absorb_one, begin, merge_parts, product, to_scores
from strata.kernels.gpu.stores import opaque, padded
from strata.kernels.pages import PagedHead, PagedLayer, PagedStep, Seat, numbers_of

_MOST_SPLITS = 16  # of a head's exact tokens, and of its quantized ones
_WRITE_BLOCK = 16  # tokens
_TILE_BYTES = 16384  # of a program's queries
_BLOCK_BYTES = 8192  # of a block of keys


@triton.jit
def _part_of(
    first: tl.tensor, end: tl.tensor, part: tl.tensor, splits: tl.tensor, least: tl.tensor, block: tl.constexpr
) -> tl.tuple:
    size = tl.cdiv(tl.maximum(tl.cdiv(tl.maximum(end - first, 0), splits), least), block) * block
    return first + part * size, tl.minimum(first + (part + 1) * size, end)


@triton.jit
def _read_exact(
    new: tl.tensor,
    held: tl.tensor,
    is_new: tl.tensor,
    wanted: tl.tensor,
    numbers: tl.tensor,
    query: tl.tensor,
    head_dim: tl.constexpr,
) -> tl.tensor:
    """Rows from the step or from the pages, in the dtype of `query`. FP8 comes as bytes, to look up in `numbers`."""
    channel = tl.arange(0, query.shape[1])[None, :]
    rows = tl.load(tl.where(is_new, new, held)[:, None] + channel, wanted[:, None] & (channel < head_dim), 0)
    if numbers is not None:
        return tl.load(numbers + rows.to(tl.int32)).to(query.dtype)
    else:
        return rows


@triton.jit
def _exact_part(
    state: tl.tuple,
    query: tl.tensor,
    position: tl.tensor,
    span: tl.tuple,
    reach: tl.tensor,
    fresh: tl.tuple,
    held: tl.tuple,
    softcap: tl.tensor,
    head_dim: tl.constexpr,
    block: tl.constexpr,
) -> tl.tuple:
    """The tokens of `span`, which a query sees if they are less than `reach` back. `fresh` has the step's own."""
    new_keys, key_stride, new_values, value_stride, start = fresh
    pages, page_units, seat, numbers = held
    for first in range(span[0], span[1], block):
        token = first + tl.arange(0, block)
        wanted, is_new, column = token < span[1], token >= start, (token - start).to(tl.int64)
        keys, values, _ = find_rows(pages, page_units, seat, token, wanted & ~is_new, (head_dim, head_dim))
        key = _read_exact(new_keys + column * key_stride, keys, is_new, wanted, numbers, query, head_dim)
        value = _read_exact(new_values + column * value_stride, values, is_new, wanted, numbers, query, head_dim)
        back = position[:, None] - token[None, :]
        scores = to_scores(product(query, tl.trans(key)), softcap, head_dim)
        state = absorb(state, tl.where(wanted[None, :] & (back >= 0) & (back < reach), scores, -float("inf")), value)
    return state


@triton.jit
def _quantized_part(
    state: tl.tuple,
    query: tl.tensor,
    position: tl.tensor,
    span: tl.tuple,
    reach: tl.tuple,
    held: tl.tuple,
    code: tl.tuple,
    waves: tl.tuple,
    softcap: tl.tensor,
    head_dim: tl.constexpr,
    block: tl.constexpr,
) -> tl.tuple:
    """The tokens of `span`, which a query sees from the first of `reach` back, and up to the second."""
    pages, page_units, seat = held
    sizes = row_bytes(code[2], head_dim), row_bytes(code[3], head_dim)
    for first in tl.range(span[0], span[1], block, num_stages=1):  # or each level would pass through shared memory
        token = first + tl.arange(0, block)
        wanted, back = token < span[1], position[:, None] - token[None, :]
        keys, values, _ = find_rows(pages, page_units, seat, token, wanted, sizes)
        visible = wanted[None, :] & (back >= reach[0]) & (back < reach[1])
        state = absorb_codes(state, query, (keys, values, wanted), visible, code, waves, first, softcap, head_dim)
    return state


@triton.jit(do_not_specialize=["page_units", "sinks", "splits", "least_part"])
def attend_pages_kernel(
    all_sums: tl.tensor,
    all_stats: tl.tensor,
    query: tl.tensor,
    query_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    exact_pages: tl.tensor,
    pages: tl.tensor,
    page_units: tl.tensor,
    tables: tl.tuple,
    heads: tl.tensor,
    numbers: tl.tensor,
    codes: tl.tuple,
    sinks: tl.tensor,
    softcap: tl.tensor,
    sink_logits: tl.tensor,
    splits: tl.tensor,
    least_part: tl.tensor,
    repeats: tl.constexpr,
    queries: tl.constexpr,
    head_dim: tl.constexpr,
    channels: tl.constexpr,
    frequency_count: tl.constexpr,
    frequency_block: tl.constexpr,
    block: tl.constexpr,
    most_tokens: tl.constexpr,
) -> None:
    """The first `splits` parts are exact, and with `codes` as many more are quantized."""
    parts = splits
    if codes is not None:
        parts = 2 * splits
    tile, part, kv_head, request = (
        tl.program_id(0) // parts,
        tl.program_id(0) % parts,
        tl.program_id(1),
        tl.program_id(2),
    )
    first, count, start = open_request(query_starts, lengths, request)
    if tile * queries >= count * repeats:
        return
    number, channel = tile * queries + tl.arange(0, queries), tl.arange(0, channels)[None, :]
    column, head, is_query = number // repeats, kv_head * repeats + number % repeats, number < count * repeats
    row, position = (first + column).to(tl.int64), start + column
    line, wanted = row * tl.num_programs(1) * repeats + head, is_query[:, None] & (channel < head_dim)
    earliest = start + tile * queries // repeats
    end = start + tl.minimum(tl.cdiv((tile + 1) * queries, repeats), count)
    fields, state = heads + kv_head * FIELDS, begin(queries, channels)
    exact_window, window = tl.load(fields + EXACT_WINDOW), tl.load(fields + WINDOW)

    if part < splits:
        plain = tl.load(query + (row * query_stride + head * head_dim)[:, None] + channel, wanted, 0)
        new_keys = keys + first.to(tl.int64) * key_stride + kv_head * head_dim
        new_values = values + first.to(tl.int64) * value_stride + kv_head * head_dim
        fresh = new_keys, key_stride, new_values, value_stride, start
        seat = open_seat(tables, fields, kv_head, request, 0)
        if part == 0:
            if sink_logits is not None:
                state = absorb_one(state, tl.load(sink_logits + head).to(tl.float32) * LOG2_E, 0.0)
            state = _exact_part(
                state,
                plain,
                position,
                (0, tl.minimum(sinks, end)),
                most_tokens,
                fresh,
                (exact_pages, page_units, seat, numbers),
                softcap,
                head_dim,
                block,
            )
        state = _exact_part(
            state,
            plain,
            position,
            _part_of(tl.maximum(earliest - exact_window + 1, sinks), end, part, splits, least_part, block),
            exact_window,
            fresh,
            (exact_pages, page_units, seat, numbers),
            softcap,
            head_dim,
            block,
        )

    if codes is not None:  # noqa: SIM102 - decided when it compiles
        if (part >= splits) & (window > exact_window):
            levels, frequencies, turned, wave_weights, value_means = codes
            coded_query = tl.load(turned + line[:, None] * head_dim + channel, wanted, 0).to(query.dtype.element_ty)
            wave = tl.arange(0, frequency_block)
            is_wave = is_query[:, None] & (wave < frequency_count)[None, :]
            of_cos = wave_weights + line[:, None] * (2 * frequency_count) + wave[None, :]
            turns = tl.load(frequencies + wave, wave < frequency_count, 0)
            weights = tl.load(of_cos, is_wave, 0), tl.load(of_cos + frequency_count, is_wave, 0)
            key_levels, oldest = levels + 2 * kv_head * MOST_LEVELS, tl.maximum(earliest - window + 1, sinks)
            coded_top, coded_total, coded_sums = _quantized_part(
                state,
                coded_query,
                position,
                _part_of(oldest, end - exact_window, part - splits, splits, least_part, block),
                (exact_window, window),
                (pages, page_units, open_seat(tables, fields, kv_head, request, 1)),
                (key_levels, key_levels + MOST_LEVELS, tl.load(fields + BITS), tl.load(fields + BITS + 1)),
                with_tables(turns, weights[0], weights[1], coded_query, block),
                softcap,
                head_dim,
                block,
            )
            mean = tl.load(value_means + kv_head * head_dim + channel, channel < head_dim, 0)
            state = coded_top, coded_total, coded_sums + coded_total[:, None] * mean

    top, total, sums = state
    entry = line * parts + part
    tl.store(all_sums + entry[:, None] * channels + channel, sums, is_query[:, None])
    tl.store(all_stats + 2 * entry, top, is_query)
    tl.store(all_stats + 2 * entry + 1, total, is_query)


@triton.jit(do_not_specialize=["splits", "parts"])
def merge_pages_kernel(
    output: tl.tensor,
    coded_output: tl.tensor,
    all_sums: tl.tensor,
    all_stats: tl.tensor,
    splits: tl.tensor,
    parts: tl.tensor,
    head_dim: tl.constexpr,
    channels: tl.constexpr,
    most_parts: tl.constexpr,
) -> None:
    """A program takes one query. That of a padded token has no weight, and is left alone."""
    line, part = tl.program_id(0).to(tl.int64), tl.arange(0, most_parts)
    sums, stats = all_sums + line * parts * channels, all_stats + line * parts * 2
    if tl.sum(tl.load(stats + 2 * part + 1, part < parts, 0), 0) != 0:
        coded = None
        if coded_output is not None:
            coded = coded_output + line * head_dim
        merge_parts(output + line * head_dim, coded, sums, stats, splits, parts, head_dim, channels, most_parts)


def _fields(head: PagedHead) -> list[int]:
    def of_seat(seat: Seat) -> list[int]:
        return [seat.block_size, seat.keys // UNIT.value, seat.values // UNIT.value]

    windows = [min(window or MOST_TOKENS, MOST_TOKENS) for window in (head.group.exact_window, head.group.window)]
    bits = [codec.codec.bits for codec in head.codecs] or [0, 0]
    return [*windows, *bits, *of_seat(head.exact), *of_seat(head.quantized or head.exact)]


def _with_stride(states: torch.Tensor) -> tuple[torch.Tensor, int]:
    """`[tokens, heads, head_dim]` with a token's heads side by side, and FP8 as bytes. Then the step between tokens."""
    dense = states if states[0].is_contiguous() else states.contiguous()
    return dense.view(torch.uint8) if dense.itemsize == 1 else dense, dense.stride(0)


class _Codes:
    """The codecs of a layer's KV heads, stacked. A head without any has another's, which are never used for it."""

    def __init__(self, layer: PagedLayer) -> None:
        spare = next(head.codecs for head in layer.heads if head.codecs)
        pairs = [head.codecs or spare for head in layer.heads]
        tables = [codec.codec.levels for pair in pairs for codec in pair]
        self.levels = torch.stack([F.pad(levels, (0, MOST_LEVELS.value - len(levels))) for levels in tables])
        self.frequencies = spare[0].turns
        self.bases = torch.cat([codec.basis for pair in pairs for codec in pair])
        self.key_means, self.key_inverse = (
            torch.cat([getattr(keys, name) for keys, _ in pairs]) for name in ("means", "inverse")
        )
        self.value_means = torch.cat([values.means[:, 0] for _, values in pairs])
        self.value_inverse = torch.cat([values.inverse for _, values in pairs])

    def for_writing(self) -> tuple[torch.Tensor, ...]:
        return self.levels, self.frequencies, self.key_means, self.value_means, self.bases

    def for_attending(self, query: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """With the queries in the keys' basis, and their weights for the waves of the keys' mean."""
        grouped = query.float().unflatten(1, (len(self.key_inverse), -1))
        turned = torch.einsum("thrd,hcd->thrc", grouped, self.key_inverse).contiguous()
        waves = torch.einsum("thrc,hwc->thrw", turned, self.key_means).contiguous()
        return self.levels, self.frequencies, turned, waves, self.value_means

    def restored(self, sums: torch.Tensor) -> torch.Tensor:
        """Sums of quantized values, in the basis of the exact ones."""
        grouped = sums.unflatten(1, (len(self.value_inverse), -1))
        return torch.einsum("thrc,hcd->thrd", grouped, self.value_inverse).flatten(1, 2)


class PagedAttention:
    """One layer's launches. All that a step needs is on the device beforehand, and nothing is checked."""

    def __init__(self, layer: PagedLayer, device: torch.device) -> None:
        self._layer, self._codes = layer, _Codes(layer) if layer.is_quantized else None
        self._heads = torch.tensor([_fields(head) for head in layer.heads], dtype=torch.int32, device=device)
        self._numbers = numbers_of(layer.dtype, device) if layer.dtype.itemsize == 1 else None
        self._slabs = [
            [head.exact.slab for head in layer.heads],
            [(head.quantized or head.exact).slab for head in layer.heads],
        ]

    def _places(self, step: PagedStep, like: torch.Tensor) -> tuple:
        """The arguments by which both kernels find a token's rows."""
        tiers = [tuple(step.tables[slab] for slab in slabs) for slabs in self._slabs]
        tables = tuple((tier, tuple(opaque(table.stride(0)) for table in tier)) for tier in tiers)
        pages = step.pages.view(like.dtype), step.pages, step.pages.stride(0) // UNIT.value
        return step.query_starts, step.lengths, *pages, tables, self._heads

    def __call__(
        self, step: PagedStep, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor
    ) -> None:
        layer, codes, requests = self._layer, self._codes, len(step.lengths)
        (tokens, heads, head_dim), kv_heads, channels = query.shape, len(layer.heads), padded(layer.head_dim)
        if not math.isclose(factor := layer.scale * head_dim**0.5, 1):
            query = query * factor
        states = *_with_stride(layer.as_stored(keys)), *_with_stride(layer.as_stored(values))
        places, waves = self._places(step, states[0]), len(codes.frequencies) if codes else 0
        row, rows = channels * query.itemsize, step.most_queries * layer.repeats
        queries = min(padded(rows), max(_TILE_BYTES // row, 16), 32 if codes else 64)
        tiles, splits = triton.cdiv(rows, queries), 1
        if tiles == 1:
            splits = min(triton.cdiv(busy_programs(query.device), requests * kv_heads), _MOST_SPLITS)
        parts = 2 * splits if codes else splits
        sums = query.new_empty(tokens, heads, parts, channels, dtype=torch.float32)
        stats, outputs = sums.new_zeros(tokens, heads, parts, 2), sums.new_zeros(2 if codes else 1, *query.shape)
        with torch.cuda.device_of(query):
            write_pages_kernel[triton.cdiv(step.most_queries, _WRITE_BLOCK), kv_heads, requests](
                *states, *places, codes and codes.for_writing(), head_dim, channels, waves, _WRITE_BLOCK
            )
            attend_pages_kernel[tiles * parts, kv_heads, requests](
                *(sums, stats, *_with_stride(query), *states, *places, self._numbers),
                *(
                    codes and codes.for_attending(query),
                    min(layer.sinks, MOST_TOKENS),
                    layer.softcap,
                    layer.sink_logits,
                ),
                *(splits, LEAST_PART, layer.repeats, queries, head_dim, channels, waves, padded(waves)),
                *(min(max(_BLOCK_BYTES // row, 16), 32 if codes else 64), MOST_TOKENS),
                num_warps=4,
                num_stages=2,
            )
            merge_pages_kernel[(tokens * heads,)](
                outputs[0], codes and outputs[1], sums, stats, splits, parts, head_dim, channels, 2 * _MOST_SPLITS
            )
        out.copy_(outputs[0] + codes.restored(outputs[1]) if codes else outputs[0])
