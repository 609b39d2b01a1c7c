"""Inner loops that read packed rows straight into registers, and that read only the listed rows of values."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from strata.kernels.codes import SCALE_BYTES, Codes, scale_at
from strata.kernels.machine import LANES, LINE
from strata.kernels.primitives import F32, FLOATS, I32, I64, INT, INTEGERS, VOID, Memory, PointerType, Value, primitive
from strata.kernels.tiles import add_to, dot_products, rolled, spaced
from strata.kernels.vectors import splat

KEYS = 4  # of a tile
AHEAD = 32  # rows; so many more must be listed past the last
_KEYS_AHEAD = 2048  # bytes


def _scale(builder: ir.IRBuilder, row: Value, size: Value) -> Value:
    return scale_at(builder, builder.add(row, builder.sub(size, I64(SCALE_BYTES))))


def packed_score_tile(queries: int, bits: int, run: int) -> Any:
    """`out[q, k] = inputs[q, :depth] . key k` for `count` rows of `size` bytes. It writes at least one whole tile.

    `depth` is a multiple of `run` vectors.
    """

    @primitive(VOID, FLOATS, INT, FLOATS, INT, INT, INT, FLOATS, INT, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        out_stride: Value,
        inputs: Memory,
        stride: Value,
        first: Value,
        size: Value,
        levels: Memory,
        depth: Value,
        count: Value,
    ) -> None:
        def smaller(one: Value, other: Value) -> Value:
            return builder.select(builder.icmp_signed("<", one, other), one, other)

        # No tile reads past the last row: the last one overlaps the one before, or repeats a row if it is the only one.
        last, final = builder.sub(count, I64(1)), builder.sub(count, smaller(count, I64(KEYS)))
        offsets = [builder.mul(smaller(I64(place), last), size) for place in range(KEYS)]
        with rolled(builder, builder.udiv(builder.add(last, I64(KEYS)), I64(KEYS))) as index:
            start, rows, scales = smaller(builder.mul(index, I64(KEYS)), final), [], ir.VectorType(F32, KEYS)(None)
            base = builder.add(first, builder.mul(start, size))
            for place, offset in enumerate(offsets):
                rows.append(Codes(builder, row := builder.add(base, offset), levels, bits))
                scales = builder.insert_element(scales, _scale(builder, row, size), I32(place))
                rows[-1].prefetch(I64(_KEYS_AHEAD))
            products = dot_products(builder, spaced(inputs, stride, queries), rows, depth, run=run)
            for line, (totals,) in zip(spaced(out, out_stride, queries), products, strict=True):
                (line + start).store(builder.fmul(totals, scales))

    return tile


def _add_listed(
    builder: ir.IRBuilder,
    outs: list[Memory],
    weights: list[Memory],
    vectors: int,
    listed: Value,
    count: Value,
    find: Callable[[Value, Value], tuple[Memory | Codes, Value | None]],
) -> None:
    """`find` turns a row's number, and that of one further down the list, into the row and any scale."""
    targets = [[out + vector * LANES for vector in range(vectors)] for out in outs]
    sums = [[cgutils.alloca_once_value(builder, target.load(LANES)) for target in line] for line in targets]
    with rolled(builder, count) as index:
        number, later = (builder.load(builder.gep(listed, [builder.add(index, I64(gap))])) for gap in (0, AHEAD))
        row, scale = find(number, later)
        given = row.load_run(LANES, vectors)
        for variables, line in zip(sums, weights, strict=True):
            weight = (line + number).load()
            factor = splat(builder, weight if scale is None else builder.fmul(weight, scale))
            for variable, vector in zip(variables, given, strict=True):
                add_to(builder, variable, factor, vector)
    for places, variables in zip(targets, sums, strict=True):
        for target, variable in zip(places, variables, strict=True):
            target.store(builder.load(variable))


def listed_tile(queries: int, vectors: int) -> Any:
    """`out[q, :] += sum(weights[q, k] * values[k, :] for k in listed[:count])`. A row of either has `stride` values."""

    @primitive(VOID, FLOATS, INT, FLOATS, INT, INTEGERS, INT, PointerType)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        stride: Value,
        weights: Memory,
        weight_stride: Value,
        listed: Value,
        count: Value,
        values: Memory,
    ) -> None:
        def find(number: Value, later: Value) -> tuple[Memory, None]:
            for line in range(0, vectors * LANES * values.itemsize, LINE):  # the processor cannot guess the gaps
                (values + builder.mul(later, stride)).prefetch(I64(line))
            return values + builder.mul(number, stride), None

        lines = spaced(weights, weight_stride, queries)
        _add_listed(builder, spaced(out, stride, queries), lines, vectors, listed, count, find)

    return tile


def packed_listed_tile(queries: int, vectors: int, bits: int) -> Any:
    """The same for rows of `size` bytes, from their `channel` on."""

    @primitive(VOID, FLOATS, INT, FLOATS, INT, INTEGERS, INT, INT, INT, FLOATS, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        stride: Value,
        weights: Memory,
        weight_stride: Value,
        listed: Value,
        count: Value,
        first: Value,
        size: Value,
        levels: Memory,
        channel: Value,
    ) -> None:
        def find(number: Value, later: Value) -> tuple[Codes, Value]:
            row = builder.add(first, builder.mul(number, size))
            Codes(builder, builder.add(first, builder.mul(later, size)), levels, bits).prefetch(I64(0))
            return Codes(builder, row, levels, bits, channel), _scale(builder, row, size)

        lines = spaced(weights, weight_stride, queries)
        _add_listed(builder, spaced(out, stride, queries), lines, vectors, listed, count, find)

    return tile
