"""What attention does with a run of quantized rows: score them, sum them, or expand them.

These are compiled for each width on its own, when a plan first needs it. Kernels call them through a `Code`, so all
take the same arguments. Only `integer_readers` use `digits`.
"""

from typing import Any

from llvmlite import ir

from strata.kernels.cpu.decode_softmax import ALL_ROWS, STRIDE
from strata.kernels.cpu.dequantize import (
    HAS_BYTE_LOOKUP,
    SCALE_BYTES,
    Codes,
    levels_at,
    row_bytes,
    scale_at,
    scale_of,
    value_at,
)
from strata.kernels.cpu.intrinsics import (
    F32,
    FLOATS,
    I32,
    I64,
    INT,
    INTEGERS,
    VOID,
    Memory,
    Pointer,
    PointerType,
    Value,
    address_in,
    bits_of,
    integers_in,
    primitive,
    splat,
    store,
)
from strata.kernels.cpu.machine import LANES
from strata.kernels.cpu.tiles import AHEAD, add_listed, dot_products, rolled, spaced

_KEYS = 4  # of a tile
_KEYS_AHEAD = 2048  # bytes


def _scale(builder: ir.IRBuilder, row: Value, size: Value) -> Value:
    return scale_at(builder, builder.add(row, builder.sub(size, I64(SCALE_BYTES))))


def _score_tile(queries: int, run: int) -> Any:
    """`out[q, k] += inputs[q, :depth] . key k` for `count` rows of `size` bytes. It writes whole tiles.

    `depth` is a multiple of `run` vectors.
    """

    @primitive(VOID, FLOATS, INT, FLOATS, INT, PointerType, INT, FLOATS, INT, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        out_stride: Value,
        inputs: Memory,
        stride: Value,
        codes: Memory,
        size: Value,
        levels: Memory,
        depth: Value,
        count: Value,
    ) -> None:
        first, bits = address_in(builder, codes), codes.bits

        def smaller(one: Value, other: Value) -> Value:
            return builder.select(builder.icmp_signed("<", one, other), one, other)

        last = builder.sub(count, I64(1))  # the last tile repeats that row, and reads none past it
        with rolled(builder, builder.udiv(builder.add(last, I64(_KEYS)), I64(_KEYS))) as index:
            start, rows, scales = builder.mul(index, I64(_KEYS)), [], ir.VectorType(F32, _KEYS)(None)
            for place in range(_KEYS):
                row = builder.add(first, builder.mul(smaller(builder.add(start, I64(place)), last), size))
                rows.append(Codes(builder, row, levels, bits))
                scales = builder.insert_element(scales, _scale(builder, row, size), I32(place))
                rows[-1].prefetch(I64(_KEYS_AHEAD))
            products = dot_products(builder, spaced(inputs, stride, queries), rows, depth, run=run)
            for line, (totals,) in zip(spaced(out, out_stride, queries), products, strict=True):
                (line + start).store(builder.fadd((line + start).load(_KEYS), builder.fmul(totals, scales)))

    return tile


def _value_tile(queries: int, vectors: int) -> Any:
    """As `listed_tile`, for rows of `size` bytes, from their `channel` on."""

    @primitive(VOID, FLOATS, INT, FLOATS, INT, INTEGERS, INT, PointerType, INT, FLOATS, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        stride: Value,
        weights: Memory,
        weight_stride: Value,
        listed: Value,
        count: Value,
        codes: Memory,
        size: Value,
        levels: Memory,
        channel: Value,
    ) -> None:
        first, bits = address_in(builder, codes), codes.bits

        def find(number: Value, later: Value) -> tuple[Codes, Value]:
            row = builder.add(first, builder.mul(number, size))
            Codes(builder, builder.add(first, builder.mul(later, size)), levels, bits).prefetch(I64(0))
            return Codes(builder, row, levels, bits, channel), _scale(builder, row, size)

        lines = spaced(weights, weight_stride, queries)
        add_listed(builder, spaced(out, stride, queries), lines, vectors, listed, count, find)

    return tile


_score_three, _score_two, _score_one = (_score_tile(queries, 1) for queries in (3, 2, 1))
_bytes_three, _bytes_two, _bytes_one = (_score_tile(queries, 4) for queries in (3, 2, 1))
_add_three, _add_two, _add_one = (_value_tile(queries, 4) for queries in (3, 2, 1))
_add_narrow = _value_tile(1, 1)


def score(
    out: Pointer,
    queries: Pointer,
    group: int,
    rows: Pointer,
    levels: Pointer,
    depth: int,
    count: int,
    scratch: Pointer,
    digits: int,
) -> None:
    """`out[q, k] += queries[q] . row k`, for `count` rows. Junk may follow those in `out`."""
    size, whole = row_bytes(depth, bits_of(rows)), depth - depth % LANES
    for query in range(0, group, 3):
        target, given = out + query * STRIDE, queries + query * depth
        if HAS_BYTE_LOOKUP and bits_of(rows) == 8 and depth % (4 * LANES) == 0:
            if group - query >= 3:
                _bytes_three(target, STRIDE, given, depth, rows, size, levels, whole, count)
            elif group - query == 2:
                _bytes_two(target, STRIDE, given, depth, rows, size, levels, whole, count)
            else:
                _bytes_one(target, STRIDE, given, depth, rows, size, levels, whole, count)
        elif group - query >= 3:
            _score_three(target, STRIDE, given, depth, rows, size, levels, whole, count)
        elif group - query == 2:
            _score_two(target, STRIDE, given, depth, rows, size, levels, whole, count)
        else:
            _score_one(target, STRIDE, given, depth, rows, size, levels, whole, count)
    for channel in range(whole, depth):
        for key in range(count):
            value = value_at(rows + key * size, levels, depth, channel)
            for query in range(group):
                out[query * STRIDE + key] += queries[query * depth + channel] * value


def add(
    out: Pointer,
    weights: Pointer,
    group: int,
    rows: Pointer,
    levels: Pointer,
    depth: int,
    count: int,
    scratch: Pointer,
    digits: int,
) -> None:
    """`out[q] += weights[q, k] * row k`, for the first `count` rows that `scratch` lists. It reads no other."""
    size, listed = row_bytes(depth, bits_of(rows)), integers_in(scratch)
    for key in range(count + AHEAD if listed[0] == ALL_ROWS else 0):
        listed[key] = min(key, count - 1)
    wide, whole = depth - depth % (4 * LANES), depth - depth % LANES
    for query in range(0, group, 3):
        target, factors = out + query * depth, weights + query * STRIDE
        for channel in range(0, wide, 4 * LANES):
            if group - query >= 3:
                _add_three(target + channel, depth, factors, STRIDE, listed, count, rows, size, levels, channel)
            elif group - query == 2:
                _add_two(target + channel, depth, factors, STRIDE, listed, count, rows, size, levels, channel)
            else:
                _add_one(target + channel, depth, factors, STRIDE, listed, count, rows, size, levels, channel)
    for query in range(group if wide < depth else 0):
        target, factors = out + query * depth, weights + query * STRIDE
        for channel in range(wide, whole, LANES):
            _add_narrow(target + channel, depth, factors, STRIDE, listed, count, rows, size, levels, channel)
        for place in range(count):
            for channel in range(whole, depth):
                target[channel] += factors[listed[place]] * value_at(
                    rows + listed[place] * size, levels, depth, channel
                )


def expand(
    out: Pointer,
    _: Pointer,
    step: int,
    rows: Pointer,
    levels: Pointer,
    depth: int,
    count: int,
    scratch: Pointer,
    digits: int,
) -> None:
    """`out[k] = row k`, for `count` rows that lie `step` bytes apart."""
    whole = depth - depth % LANES
    for key in range(count):
        row, target = rows + key * step, out + key * depth
        scale = splat(scale_of(row, depth))
        for channel in range(0, whole, LANES):
            store(target + channel, levels_at(row, levels, channel) * scale)
        for channel in range(whole, depth):
            target[channel] = value_at(row, levels, depth, channel)
