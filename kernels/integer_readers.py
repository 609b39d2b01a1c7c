"""As `readers`, by integer dot products: for the calibrated code, and a head size that is a multiple of `SPAN`.

A block of rows is laid out once, in the first-level cache, and then serves each query of the group.

Arithmetic and memory take about equally long here, and overlap only if rows are asked for at an even pace, a few lines
at a time. The caller has asked for the first part of them, during work of its own.
"""

import numpy as np

from strata.kernels.bytewise import (
    BIAS,
    LARGEST_SIGNED,
    LARGEST_UNSIGNED,
    OFFSET,
    SPAN,
    UNIT,
    key_tile,
    lay_keys,
    lay_values,
    scales_at,
    value_tile,
    write_signed,
    write_unsigned,
)
from strata.kernels.compiling import helper
from strata.kernels.decode_softmax import STRIDE, scratch_size
from strata.kernels.dequantize import row_bytes
from strata.kernels.intrinsics import (
    Pointer,
    address_in,
    bits_of,
    channels_of,
    copy_bytes,
    fetch,
    integers_in,
    largest,
    load,
    maximum,
    pointer_like,
    splat,
    store,
    total,
)
from strata.kernels.machine import LANES, LINE

_VALUES = 128  # rows of a block, whose weights share one scale
_TINY = 1e-30  # the least peak whose inverse, scaled up, is finite


def integer_scratch(group: int, head_dim: int) -> int:
    return LINE + _VALUES * (head_dim // 4 + 3) + SPAN + group * (head_dim + 2) + LANES * (head_dim // 4 + 1)


@helper
def fetched_early(size: int) -> int:
    """Of so many bytes of rows, those that the caller asks for. The readers do so for two thirds."""
    return size * 2 // 5


@helper
def _aligned(memory: Pointer) -> Pointer:
    return memory + -address_in(memory) % LINE // 4


def score_integers(
    out: Pointer, queries: Pointer, group: int, rows: Pointer, table: Pointer, _: int, count: int, scratch: Pointer
) -> None:
    """It writes whole tiles, with junk past `count`."""
    depth, block = channels_of(rows), _aligned(scratch)
    size = row_bytes(depth, bits_of(rows))
    sums, scales = block + SPAN * depth // 4, block + SPAN * (depth // 4 + 1)
    digits, terms = scales + SPAN, scales + (SPAN + group * depth)  # a score is (sum * term + next term) * scale
    for query in range(group):
        own, peaks, whole = queries + query * depth, splat(_TINY), splat(0.0)
        for channel in range(0, depth, LANES):
            peaks = maximum(maximum(load(own + channel), splat(0.0) - load(own + channel)), peaks)
        factor = np.float32(LARGEST_SIGNED) / largest(peaks)
        for channel in range(0, depth, LANES):
            whole = whole + write_signed(digits + (query * depth + channel), load(own + channel) * splat(factor))
        terms[2 * query] = table[UNIT] / factor
        terms[2 * query + 1] = (table[OFFSET] - np.float32(BIAS)) * total(whole) * terms[2 * query]
    wanted, share = address_in(rows) + fetched_early(count * size), size * SPAN // 3
    each = share // group
    for first in range(0, count, SPAN):
        for key in range(first, min(first + SPAN, count), LANES):
            source, wanted = rows + key * size, fetch(wanted, share // 4)
            if key + LANES > count:  # nothing past the last row may be read
                spare = terms + 2 * group
                copy_bytes(address_in(spare), address_in(source), (count - key) * size)
                source = pointer_like(rows, address_in(spare))
            lay_keys(block + (key - first), scales + (key - first) // 2, source, table)
        for query in range(group):
            wanted = fetch(wanted, each)
            key_tile(sums, block, digits + query * depth, depth // 4)
            slope, base = splat(terms[2 * query]), splat(terms[2 * query + 1])
            for lane in range(0, SPAN, LANES):
                store(
                    out + (query * STRIDE + first + lane), (load(sums + lane) * slope + base) * scales_at(scales, lane)
                )


def add_integers(
    out: Pointer, weights: Pointer, group: int, rows: Pointer, table: Pointer, _: int, count: int, scratch: Pointer
) -> None:
    """It spoils the weights."""
    depth = channels_of(rows)
    size, listed, block = row_bytes(depth, bits_of(rows)), integers_in(scratch), _aligned(scratch + scratch_size(group))
    scales, stride = block + _VALUES * depth // 4, _VALUES * SPAN // 4
    digits, sums, totals = scales + _VALUES, scales + 2 * _VALUES, scales + (2 * _VALUES + SPAN)
    is_dense = count > 0 and listed[count - 1] == count - 1
    for query in range(group):
        own = weights + query * STRIDE
        for place in range(0 if is_dense else count):
            own[place] = own[listed[place]]
        store(own + count, splat(0.0))
    for place in range(0, group * depth, LANES):
        store(totals + place, splat(0.0))
    wanted, share = address_in(rows) + fetched_early(count * size), size * _VALUES // 3 * is_dense
    each = share // (2 * group)
    for first in range(0, count, _VALUES):
        keys = -(-min(_VALUES, count - first) // LANES) * LANES
        for key in range(first, first + keys, LANES):
            source, wanted = rows + key * size, fetch(wanted, share * LANES // _VALUES)
            if not is_dense or key + LANES > count:  # the list goes on with its last row
                source = pointer_like(rows, address_in(totals + group * depth))
                for place in range(LANES):
                    fetch(address_in(rows) + listed[key + place + LANES] * size - LINE + 1, size + LINE - 1)
                    copy_bytes(address_in(source) + place * size, address_in(rows) + listed[key + place] * size, size)
            lay_values(block + (key - first) * LANES, stride, scales + (key - first) // 2, source, table)
        for query in range(group):
            own, peaks, whole = weights + (query * STRIDE + first), splat(_TINY), splat(0.0)
            wanted = fetch(wanted, each)
            for key in range(0, keys, LANES):
                scaled = load(own + key) * scales_at(scales, key)
                store(own + key, scaled)
                peaks = maximum(scaled, peaks)
            factor = np.float32(LARGEST_UNSIGNED) / largest(peaks)
            for key in range(0, keys, LANES):
                whole = whole + write_unsigned(digits + key, load(own + key) * splat(factor))
            slope, base, wanted = splat(table[UNIT] / factor), splat(table[OFFSET] * total(whole)), fetch(wanted, each)
            for span in range(depth // SPAN):
                value_tile(sums, block + span * stride, digits, keys // 4)
                for lane in range(0, SPAN, LANES):
                    target = totals + (query * depth + span * SPAN + lane)
                    store(target, load(target) + (load(sums + lane) + base) * slope)
    for first in range(0, group * depth, SPAN):  # the lanes of a line have each fourth quartet of channels together
        for place in range(SPAN):
            out[first + place % LANES // 4 * 16 + place // LANES * 4 + place % 4] += totals[first + place]
