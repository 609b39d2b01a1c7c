"""The two inner loops of every matrix product, unrolled so that all their sums stay in registers."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from strata.kernels.machine import LANES, LINE, ROWS
from strata.kernels.primitives import FLOATS, I64, INT, VOID, Memory, PointerType, Value, primitive, shuffle
from strata.kernels.vectors import WIDE, multiply_add, splat


def _add_to(builder: ir.IRBuilder, variable: Value, first: Value, second: Value) -> None:
    builder.store(multiply_add(builder, first, second, builder.load(variable)), variable)


def _four_totals(builder: ir.IRBuilder, vectors: list[Value]) -> Value:
    """The totals of four vectors, as one of four lanes. Most shuffles stay within 128 bits, where they are cheap."""

    def add_neighbours(first: Value, second: Value) -> Value:
        evens = [block + lane for block in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
        return builder.fadd(*(shuffle(builder, first, second, [lane + odd for lane in evens]) for odd in (0, 1)))

    totals = add_neighbours(add_neighbours(*vectors[:2]), add_neighbours(*vectors[2:]))
    while (half := totals.type.count // 2) >= 4:
        totals = builder.fadd(*(shuffle(builder, totals, totals, list(range(at, at + half))) for at in (0, half)))
    return totals


def dot_tile(tokens: int) -> Any:
    """`out[t, r] += inputs[t, :depth] . matrix[r, :depth]` for `ROWS` rows. `depth` is a multiple of `LANES`.

    Both operands are read as torch stores them, `stride` values to a row, so no weights are repacked. Meanwhile it
    prefetches from `ahead` bytes past the matrix onward, `pace` bytes for each vector of the depth.
    """

    @primitive(VOID, FLOATS, INT, FLOATS, PointerType, INT, INT, INT, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        out_stride: Value,
        inputs: Memory,
        matrix: Memory,
        stride: Value,
        depth: Value,
        ahead: Value,
        pace: Value,
    ) -> None:
        sums = [[cgutils.alloca_once_value(builder, WIDE(0.0)) for _ in range(ROWS)] for _ in range(tokens)]
        with cgutils.for_range(builder, builder.udiv(depth, I64(LANES))) as loop:
            column = builder.mul(loop.index, I64(LANES))
            distance = builder.add(ahead, builder.mul(loop.index, pace))
            for line in range(0, ROWS * LANES * matrix.itemsize, LINE):
                matrix.prefetch(builder.add(distance, I64(line)))
            given = [(inputs + builder.mul(stride, I64(token)) + column).load(LANES) for token in range(tokens)]
            for row in range(ROWS):
                weights = (matrix + builder.mul(stride, I64(row)) + column).load(LANES)
                for token in range(tokens):
                    _add_to(builder, sums[token][row], weights, given[token])
        for token in range(tokens):
            for row in range(0, ROWS, 4):
                target = out + builder.mul(out_stride, I64(token)) + row
                totals = _four_totals(builder, [builder.load(variable) for variable in sums[token][row : row + 4]])
                target.store(builder.fadd(target.load(4), totals))

    return tile


def outer_tile(rows: int, vectors: int, adds: bool) -> Any:
    """`out[r, :] = sum(factors[r * row_step + k * depth_step] * matrix[k, :] for k in range(depth))`.

    A row of `out` is `vectors` wide, and both it and the matrix have `stride` values to a row. With `adds`, the
    sum is added to what `out` holds.
    """

    @primitive(VOID, FLOATS, FLOATS, INT, INT, PointerType, INT, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        factors: Memory,
        row_step: Value,
        depth_step: Value,
        matrix: Memory,
        stride: Value,
        depth: Value,
    ) -> None:
        places = [(row, vector) for row in range(rows) for vector in range(vectors)]
        targets = {(row, vector): out + builder.mul(stride, I64(row)) + vector * LANES for row, vector in places}
        sums = {
            place: cgutils.alloca_once_value(builder, target.load(LANES) if adds else WIDE(0.0))
            for place, target in targets.items()
        }
        with cgutils.for_range(builder, depth) as loop:
            line, column = matrix + builder.mul(loop.index, stride), factors + builder.mul(loop.index, depth_step)
            given = [(line + vector * LANES).load(LANES) for vector in range(vectors)]
            for row in range(rows):
                factor = splat(builder, (column + builder.mul(row_step, I64(row))).load())
                for vector in range(vectors):
                    _add_to(builder, sums[row, vector], factor, given[vector])
        for place, target in targets.items():
            target.store(builder.load(sums[place]))

    return tile
