"""As `readers`, by integer dot products: for integer levels, and a head size that is a multiple of `SPAN`.

A query, or a block of its weights, is rounded to a line of 16-bit integers. That is mostly finer than bfloat16. For
float32, and where outliers make it coarser, what the rounding left becomes a second line: the second of two `digits`.

Arithmetic and memory take about equally long here, and overlap only if rows are asked for at an even pace, a few lines
at a time. The caller has asked for the first part of them, during work of its own.
"""

import math

import numpy as np

from strata.kernels.cpu.code_tiles import (
    BLOCK,
    OFFSET,
    PAIR,
    SPAN,
    UNIT,
    add_channels,
    codes_per_word,
    copy_scales,
    key_tile,
    repeat_pair,
    scales_at,
    tile_lines,
    value_tile,
)
from strata.kernels.cpu.compiling import helper
from strata.kernels.cpu.decode_softmax import STRIDE, scratch_size
from strata.kernels.cpu.dequantize import row_bytes
from strata.kernels.cpu.intrinsics import (
    Pointer,
    address_in,
    bits_of,
    channels_of,
    copy_bytes,
    fetch,
    integers_in,
    largest,
    load,
    magnitude,
    maximum,
    nearest,
    pointer_like,
    splat,
    store,
    total,
)
from strata.kernels.cpu.linear import clear
from strata.kernels.cpu.machine import LANES, LINE
from strata.kernels.cpu.pairwise import BFLOAT16_NOISE, store_whole

_TINY = 1e-30  # the least peak whose inverse, scaled up, is finite
_SPREAD = 64  # of a block's largest value over its smallest, up to which one digit serves the weights of both


@helper
def _block_size(head_dim: int) -> int:
    """Of a block's scales, and of a copy of its rows with spare ones."""
    return BLOCK + (BLOCK + LANES) * (head_dim // 4 + 1)


def integer_scratch(group: int, head_dim: int) -> int:
    return LINE + _block_size(head_dim) + group * (head_dim * (PAIR + 1) + BLOCK + 4) + 2 * head_dim + LANES


@helper
def fetched_early(size: int) -> int:
    """Of so many bytes of rows, those that the caller asks for. The readers do so for three quarters."""
    return size * 2 // 5


@helper
def _aligned(memory: Pointer) -> Pointer:
    return memory + -address_in(memory) % LINE // 4


@helper
def _round(line: Pointer, terms: Pointer, numbers: Pointer, count: int, table: Pointer) -> None:
    """Leaves in `numbers` what the `line` lacks of them. NaN reaches the `terms`."""
    even = odd = splat(_TINY)
    for place in range(0, count, LANES):
        even, odd = odd, maximum(magnitude(load(numbers + place)), even)
    # No sum of products with bytes may overflow.
    unit, sums = largest(maximum(even, odd)) / np.float32(min(2**15 - 1, 2**23 // count)), splat(0.0)
    factor = splat(np.float32(1) / unit)
    for place in range(0, count, LANES):
        whole = nearest(load(numbers + place) * factor)
        store_whole(line + place // 2, whole)
        store(numbers + place, load(numbers + place) - whole * splat(unit))
        sums = sums + whole
    terms[0] = table[UNIT] * unit
    terms[1] = table[OFFSET] * total(sums) * terms[0]


@helper
def _find_block(rows: Pointer, first: int, count: int, listed: int, spare: Pointer) -> tuple[Pointer, int]:
    """The rows from the `first` on, and their count in whole vectors. `spare` gets their scales.

    `listed` is the address of the rows' numbers, or 0. Such rows are copied. So are the last, as a tile reads on.
    """
    size, block_keys = row_bytes(channels_of(rows), bits_of(rows)), min(BLOCK, count - first)
    block, copy, padded = (
        rows + first * size,
        pointer_like(rows, address_in(spare + BLOCK)),
        -(-block_keys // LANES) * LANES,
    )
    if listed:
        numbers = integers_in(pointer_like(spare, listed))
        for place in range(block_keys):
            fetch(address_in(rows) + numbers[first + place + LANES] * size - LINE + 1, size + LINE - 1)
            copy_bytes(address_in(copy) + place * size, address_in(rows) + numbers[first + place] * size, size)
    elif first + block_keys == count:
        copy_bytes(address_in(copy), address_in(block), block_keys * size)
    if listed or first + block_keys == count:
        clear(pointer_like(spare, address_in(copy) + block_keys * size), (padded - block_keys) * (size + 3) // 4)
        block = copy
    for row in range(0, padded, LANES):
        copy_scales(spare + row // 2, block + row * size)
    return block, padded


@helper
def _scale_range(scales: Pointer, count: int) -> tuple[float, float]:
    """The smallest and the largest of so many. With less than a vector of them, the smallest is 0."""
    lowered, peaks = splat(-np.inf), splat(0.0)
    for row in range(0, count, LANES):
        found = scales_at(scales, max(min(row, count - LANES), 0))
        lowered, peaks = maximum(splat(0.0) - found, lowered), maximum(found, peaks)
    return -largest(lowered), largest(peaks)


@helper
def _round_queries(
    pairs: Pointer, terms: Pointer, queries: Pointer, group: int, digits: int, rows: Pointer, table: Pointer
) -> float:
    """Returns the largest scale of a key whose weight they move by less than rounding it to bfloat16 would."""
    depth, coarsest = channels_of(rows), np.float32(0)
    codes, rest = codes_per_word(bits_of(rows), depth), pairs + group * depth * PAIR
    whole = rest + (depth + LANES)
    for query in range(group):
        copy_bytes(address_in(rest + LANES), address_in(queries + query * depth), 4 * depth)
        for line in range(query * digits, (query + 1) * digits):
            _round(whole, terms + 2 * line, rest + LANES, depth, table)
            coarsest = max(coarsest, terms[2 * line] / table[UNIT])
            for pair in range(depth // 2):
                channel = pair + (pair & -codes)
                repeat_pair(pairs + (line * depth // 2 + pair) * PAIR, whole, channel, channel + codes)
    # A rounding's standard error is its unit over the root of 12, and a score is divided by the root of the depth.
    return float(BFLOAT16_NOISE * math.sqrt(12 * depth) / coarsest)


def score_integers(
    out: Pointer,
    queries: Pointer,
    group: int,
    rows: Pointer,
    table: Pointer,
    _: int,
    count: int,
    scratch: Pointer,
    digits: int,
) -> None:
    """It writes whole vectors, with junk past `count`."""
    depth, pairs = channels_of(rows), _aligned(scratch)
    size, spare = row_bytes(depth, bits_of(rows)), pairs + (group * depth * PAIR + 2 * depth + LANES)
    terms, wanted = spare + _block_size(depth), address_in(rows) + fetched_early(count * size)
    for query in range(group):
        clear(out + query * STRIDE, count + LANES)
    longest = _round_queries(pairs, terms, queries, group, digits, rows, table)
    for first in range(0, count, BLOCK):
        block, block_keys = _find_block(rows, first, count, 0, spare)
        if digits == 1 and _scale_range(spare, block_keys)[1] > longest:
            digits = 2
            _round_queries(pairs, terms, queries, group, digits, rows, table)
        line, lines, pace = 0, group * digits, size * 3 // 4
        while line < lines:
            width, given, ahead = tile_lines(lines - line), pairs + line * depth // 2 * PAIR, wanted - address_in(block)
            key_tile(
                out + first, given, terms + 2 * line, line, width, digits, block, spare, table, block_keys, ahead, pace
            )
            line, wanted, pace = line + width, wanted + pace * block_keys, 0


def add_integers(
    out: Pointer,
    weights: Pointer,
    group: int,
    rows: Pointer,
    table: Pointer,
    _: int,
    count: int,
    scratch: Pointer,
    digits: int,
) -> None:
    """It spoils the weights."""
    depth, totals = channels_of(rows), _aligned(scratch + scratch_size(group))
    size, listed, whole = row_bytes(depth, bits_of(rows)), integers_in(scratch), totals + group * depth
    spare = whole + group * BLOCK
    terms, is_dense = spare + _block_size(depth), count > 0 and listed[count - 1] == count - 1
    for query in range(group):
        query_weights = weights + query * STRIDE
        for place in range(0 if is_dense else count):
            query_weights[place] = query_weights[listed[place]]
        store(query_weights + count, splat(0.0))
    clear(totals, group * depth)
    wanted = address_in(rows) + fetched_early(count * size)
    for first in range(0, count, BLOCK):
        block, keys = _find_block(rows, first, count, 0 if is_dense else address_in(scratch), spare)
        shortest, longest = _scale_range(spare, min(BLOCK, count - first))
        taken = 2 if longest > _SPREAD * shortest else digits
        for query in range(group):
            query_weights = weights + (query * STRIDE + first)
            for key in range(0, keys, LANES):
                store(query_weights + key, load(query_weights + key) * scales_at(spare, key))
            for line in range(query * taken, (query + 1) * taken):
                _round(whole + line * BLOCK // 2, terms + 2 * line, query_weights, keys, table)
        line, lines, pace = 0, group * taken, size * SPAN // depth * 3 // 4 * is_dense
        while line < lines:
            width, given = tile_lines(lines - line), whole + line * BLOCK // 2
            for channel in range(0, depth, SPAN):
                part = block + channel * bits_of(rows) // 8
                ahead = wanted - address_in(part)
                value_tile(
                    totals + channel, given, terms + 2 * line, line, width, taken, part, table, keys, ahead, pace
                )
                wanted += pace * keys
            line, pace = line + width, 0
    for first in range(0, group * depth, SPAN):
        add_channels(out + first, totals + first, rows)
