"""As `readers`, by integer dot products: for integer levels, and a head size that is a multiple of `SPAN`.

A query, or a block of its weights, is rounded to 16-bit integers. It takes two `digits` for float32, and where outliers
would make one coarser than bfloat16.

Arithmetic and memory take about equally long here, and overlap only if rows are asked for at an even pace, a few lines
at a time. The caller has asked for the first part of them, during work of its own.
"""

import math
from typing import NamedTuple

import numpy as np

from strata.kernels.cpu.code_tiles import (
    BLOCK,
    PAIR,
    SPAN,
    UNIT,
    add_channels,
    copy_scales,
    key_tile,
    scales_at,
    tile_lines,
    value_tile,
)
from strata.kernels.cpu.compiling import helper
from strata.kernels.cpu.decode_softmax import ALL_ROWS, STRIDE, scratch_size
from strata.kernels.cpu.dequantize import row_bytes
from strata.kernels.cpu.digits import round_query, round_weights
from strata.kernels.cpu.intrinsics import (
    Pointer,
    address_in,
    bits_of,
    channels_of,
    copy_bytes,
    fetch,
    integers_in,
    largest,
    maximum,
    pointer_like,
    splat,
)
from strata.kernels.cpu.linear import clear
from strata.kernels.cpu.machine import LANES, LINE
from strata.kernels.cpu.pairwise import BFLOAT16_NOISE

_SPREAD = 64  # of a block's largest value over its smallest, up to which one digit serves the weights of both


@helper
def _block_size(head_dim: int) -> int:
    """Of two blocks' scales, and of a copy of one's rows with spare ones."""
    return BLOCK + (BLOCK + LANES) * (head_dim // 4 + 1)


def integer_scratch(group: int, head_dim: int) -> int:
    return LINE + _block_size(head_dim) + group * (head_dim * (PAIR + 1) + BLOCK + 4) + LANES


@helper
def fetched_early(size: int) -> int:
    """Of so many bytes of rows, those that the caller asks for. The readers do so for three quarters."""
    return size * 2 // 5


@helper
def _aligned(memory: Pointer) -> Pointer:
    return memory + -address_in(memory) % LINE // 4


class _Block(NamedTuple):
    rows: Pointer
    size: int  # their count, in whole vectors
    scales: Pointer
    next_rows: Pointer  # whose scales a tile copies,
    next_scales: Pointer  # and where to


@helper
def _find_block(rows: Pointer, first: int, count: int, listed: int, spare: Pointer) -> _Block:
    """The rows from the `first` on, after the tiles of those before them.

    `listed` is the address of the rows' numbers, or 0. Such rows are copied. So are the last, as a tile reads on.
    """
    size, keys = row_bytes(channels_of(rows), bits_of(rows)), min(BLOCK, count - first)
    block, copy, padded = rows + first * size, pointer_like(rows, address_in(spare + BLOCK)), -(-keys // LANES) * LANES
    if listed:
        numbers = integers_in(pointer_like(spare, listed))
        for place in range(keys):
            fetch(address_in(rows) + numbers[first + place + LANES] * size - LINE + 1, size + LINE - 1)
            copy_bytes(address_in(copy) + place * size, address_in(rows) + numbers[first + place] * size, size)
    elif first + keys == count:
        copy_bytes(address_in(copy), address_in(block), keys * size)
    if listed or first + keys == count:
        clear(pointer_like(spare, address_in(copy) + keys * size), (padded - keys) * (size + 3) // 4)
        block = copy
    scales, next_scales = spare + first % (2 * BLOCK) // 2, spare + (first + BLOCK) % (2 * BLOCK) // 2
    if listed or not first or keys < BLOCK:
        clear(scales + padded // 2, (BLOCK - padded) // 2)
        for row in range(0, padded, LANES):
            copy_scales(scales + row // 2, block + row * size)
    has_next = not listed and first + 2 * BLOCK <= count
    return _Block(block, padded, scales, block + BLOCK * size * has_next, next_scales)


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
    for query in range(group):
        line = query * digits
        round_query(pairs + line * depth // 2 * PAIR, terms + 2 * line, queries + query * depth, digits, table, rows)
        coarsest = max(coarsest, terms[2 * line] / table[UNIT])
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
    size, spare = row_bytes(depth, bits_of(rows)), pairs + group * depth * PAIR
    terms, wanted = spare + _block_size(depth), address_in(rows) + fetched_early(count * size)
    longest = _round_queries(pairs, terms, queries, group, digits, rows, table)
    for first in range(0, count, BLOCK):
        block, keys, scales, next_rows, next_scales = _find_block(rows, first, count, 0, spare)
        if digits == 1 and _scale_range(scales, keys)[1] > longest:
            digits = 2
            _round_queries(pairs, terms, queries, group, digits, rows, table)
        line, lines, pace = 0, group * digits, size * 3 // 4
        while line < lines:
            width, given, ahead = tile_lines(lines - line), pairs + line * depth // 2 * PAIR, wanted - address_in(block)
            key_tile(
                out + first,
                given,
                terms + 2 * line,
                line,
                width,
                digits,
                block,
                scales,
                table,
                keys,
                ahead,
                pace,
                next_rows,
                next_scales,
            )
            line, wanted, pace = line + width, wanted + pace * keys, 0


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
    is_dense = listed[0] == ALL_ROWS or (count > 0 and listed[count - 1] == count - 1)
    terms, numbers = spare + _block_size(depth), 0 if is_dense else address_in(scratch)
    for query in range(group):
        query_weights = weights + query * STRIDE
        for place in range(0 if is_dense else count):
            query_weights[place] = query_weights[listed[place]]
        clear(query_weights + count, -count % BLOCK)
    clear(totals, group * depth)
    wanted = address_in(rows) + fetched_early(count * size)
    for first in range(0, count, BLOCK):
        block, keys, scales, next_rows, next_scales = _find_block(rows, first, count, numbers, spare)
        shortest, longest = _scale_range(scales, min(BLOCK, count - first))
        taken = 2 if longest > _SPREAD * shortest else digits
        for query in range(group):
            line, given = query * taken, weights + (query * STRIDE + first)
            round_weights(whole + line * BLOCK // 2, terms + 2 * line, given, taken, table, scales)
        line, lines, pace = 0, group * taken, size * SPAN // depth * 3 // 4 * is_dense
        while line < lines:
            width, given = tile_lines(lines - line), whole + line * BLOCK // 2
            for channel in range(0, depth, SPAN):
                part = block + channel * bits_of(rows) // 8
                ahead = wanted - address_in(part)
                value_tile(
                    totals + channel,
                    given,
                    terms + 2 * line,
                    line,
                    width,
                    taken,
                    part,
                    table,
                    keys,
                    ahead,
                    pace,
                    next_rows,
                    next_scales,
                )
                wanted += pace * keys
            line, pace = line + width, 0
    for first in range(0, group * depth, SPAN):
        add_channels(out + first, totals + first, rows)
