"""The inner loops of every matrix product, unrolled so that all their sums stay in registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, product
from operator import itemgetter
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from strata.kernels.cpu.intrinsics import (
    FLOATS,
    I32,
    I64,
    INT,
    INTEGERS,
    VOID,
    WIDE,
    Memory,
    PointerType,
    Value,
    call,
    multiply_add,
    primitive,
    shuffle,
    splat,
)
from strata.kernels.cpu.machine import LANES, LINE, READS_IN_ORDER, ROWS

AHEAD = 32  # rows; so many more must be listed past the last


class _BFloat16(ir.Type):
    """LLVM has it, and llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16S = ir.VectorType(_BFloat16(), 2 * LANES)


@contextmanager
def rolled(builder: ir.IRBuilder, count: Value) -> Iterator[Value]:
    """A loop that LLVM leaves rolled. Unrolled, a tile's loads are gathered and push its sums out of the registers."""
    module = builder.module
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last = builder.block
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))  # LLVM wants it to name itself first
    last.terminator.set_metadata("llvm.loop", hints)


def add_to(builder: ir.IRBuilder, variable: Value, first: Value, second: Value) -> None:
    builder.store(multiply_add(builder, first, second, builder.load(variable)), variable)


def _add_pairs_to(builder: ir.IRBuilder, variable: Value, first: Value, second: Value) -> None:
    builder.store(
        call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", WIDE, builder.load(variable), first, second), variable
    )


def _four_totals(builder: ir.IRBuilder, vectors: list[Value]) -> Value:
    """The totals of four vectors, as one of four lanes. Most shuffles stay within 128 bits, where they are cheap."""

    def add_neighbours(first: Value, second: Value) -> Value:
        evens = [block + lane for block in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
        return builder.fadd(*(shuffle(builder, first, second, [lane + odd for lane in evens]) for odd in (0, 1)))

    totals = add_neighbours(add_neighbours(*vectors[:2]), add_neighbours(*vectors[2:]))
    while (half := totals.type.count // 2) >= 4:
        totals = builder.fadd(*(shuffle(builder, totals, totals, list(range(at, at + half))) for at in (0, half)))
    return totals


def dot_products(
    builder: ir.IRBuilder,
    inputs: list[Memory],
    rows: Sequence[Any],
    depth: Value,
    on_vector: Callable[[Value], None] | None = None,
    run: int = 1,
) -> list[list[Value]]:
    """For each of `inputs`, its products with `rows`, four to a vector. `depth` is a multiple of `run` vectors.

    Inputs in bfloat16 need such rows, and a vector then holds twice as many values.
    """
    sums, in_pairs = (
        [[cgutils.alloca_once_value(builder, WIDE(0.0)) for _ in rows] for _ in inputs],
        inputs[0].bits == 16,
    )
    step, add = (2 * LANES, _add_pairs_to) if in_pairs else (run * LANES, add_to)

    def read(memory: Any) -> list[Value]:
        return [memory.read(_BFLOAT16S)] if in_pairs else memory.load_run(LANES, run)

    with rolled(builder, builder.udiv(depth, I64(step))) as index:
        if on_vector is not None:
            on_vector(index)
        column = builder.mul(index, I64(step))
        given = [read(memory + column) for memory in inputs]
        for row, memory in enumerate(rows):
            for place, weights in enumerate(read(memory + column)):
                for variables, vectors in zip(sums, given, strict=True):
                    add(builder, variables[row], weights, vectors[place])
    return [
        [
            _four_totals(builder, [builder.load(variable) for variable in variables[row : row + 4]])
            for row in range(0, len(rows), 4)
        ]
        for variables in sums
    ]


def spaced(first: Memory, step: Value, count: int) -> list[Memory]:
    return [first + first.builder.mul(step, I64(place)) for place in range(count)]


def dot_tile(tokens: int, rows: int, is_read_once: bool = False) -> Any:
    """`out[t, r] += inputs[t, :depth] . matrix[r, :depth]` for so many neighbouring `rows`, a multiple of four.

    Both operands are read as torch stores them, `stride` values to a row, so no weights are repacked. Meanwhile it
    prefetches from `ahead` bytes past the matrix onward, `pace` bytes for each vector of the depth.
    """

    @primitive(VOID, FLOATS, INT, PointerType, PointerType, INT, INT, INT, INT)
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
        size = rows * 4 * LANES // inputs.itemsize * matrix.itemsize

        def prefetch(vector: Value) -> None:
            for line in range(0, size if READS_IN_ORDER else 1, LINE):
                distance = builder.add(builder.add(ahead, builder.mul(vector, pace)), I64(line))
                matrix.prefetch(distance, is_read_once=is_read_once)

        products = dot_products(builder, spaced(inputs, stride, tokens), spaced(matrix, stride, rows), depth, prefetch)
        for line, quartets in zip(spaced(out, out_stride, tokens), products, strict=True):
            for target, totals in zip(spaced(line, I64(4), len(quartets)), quartets, strict=True):
                target.store(builder.fadd(target.load(4), totals))

    return tile


def stream_tile(tokens: int) -> Any:
    """The same for `ROWS` rows that lie `gap` rows apart, and without prefetching."""

    @primitive(VOID, FLOATS, INT, FLOATS, PointerType, INT, INT, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        out_stride: Value,
        inputs: Memory,
        matrix: Memory,
        stride: Value,
        depth: Value,
        gap: Value,
    ) -> None:
        rows = spaced(matrix, builder.mul(stride, gap), ROWS)
        products = dot_products(builder, spaced(inputs, stride, tokens), rows, depth)
        for line, quartets in zip(spaced(out, out_stride, tokens), products, strict=True):
            for row, target in enumerate(spaced(line, gap, ROWS)):
                target.store(builder.fadd(target.load(), builder.extract_element(quartets[row // 4], I32(row % 4))))

    return tile


def begin_sums(
    builder: ir.IRBuilder, outs: list[Memory], vectors: int, adds: bool
) -> tuple[list[list[Memory]], list[list[Value]]]:
    targets = [[out + vector * LANES for vector in range(vectors)] for out in outs]
    starts = [[target.load(LANES) if adds else WIDE(0.0) for target in line] for line in targets]
    return targets, [[cgutils.alloca_once_value(builder, start) for start in line] for line in starts]


def add_outer(builder: ir.IRBuilder, sums: list[list[Value]], factors: list[Value], given: list[Value]) -> None:
    """The fewer operands stay in registers while the others pass, or with AVX2 a sum would have to leave them."""
    places = list(product(range(len(factors)), range(len(given))))
    for row, vector in sorted(places, key=itemgetter(int(len(factors) < len(given)))):
        add_to(builder, sums[row][vector], factors[row], given[vector])


def store_sums(builder: ir.IRBuilder, targets: list[list[Memory]], sums: list[list[Value]]) -> None:
    for target, variable in zip(chain(*targets), chain(*sums), strict=True):
        target.store(builder.load(variable))


def outer_tile(rows: int, vectors: int, adds: bool) -> Any:
    """`out[r, :] = sum(factors[r * row_step + k * depth_step] * matrix[k, :] for k in range(depth))`.

    A row of `out` is `vectors` wide. With `adds`, the sum is added to what `out` holds.
    """

    @primitive(VOID, FLOATS, INT, FLOATS, INT, INT, PointerType, INT, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        out_stride: Value,
        factors: Memory,
        row_step: Value,
        depth_step: Value,
        matrix: Memory,
        stride: Value,
        depth: Value,
    ) -> None:
        targets, sums = begin_sums(builder, spaced(out, out_stride, rows), vectors, adds)
        with rolled(builder, depth) as index:
            line, column = matrix + builder.mul(index, stride), factors + builder.mul(index, depth_step)
            given = line.load_run(LANES, vectors)
            add_outer(builder, sums, [splat(builder, place.load()) for place in spaced(column, row_step, rows)], given)
        store_sums(builder, targets, sums)

    return tile


def add_listed(
    builder: ir.IRBuilder,
    outs: list[Memory],
    weights: list[Memory],
    vectors: int,
    listed: Value,
    count: Value,
    find: Callable[[Value, Value], tuple[Any, Value | None]],
) -> None:
    """`find` turns a row's number, and that of one further down the list, into the row and any scale.

    The row is a `Memory`, or reads like one.
    """
    targets, sums = begin_sums(builder, outs, vectors, adds=True)
    with rolled(builder, count) as index:
        number, later = (builder.load(builder.gep(listed, [builder.add(index, I64(gap))])) for gap in (0, AHEAD))
        row, scale = find(number, later)
        found = ((line + number).load() for line in weights)
        factors = [splat(builder, factor if scale is None else builder.fmul(factor, scale)) for factor in found]
        add_outer(builder, sums, factors, row.load_run(LANES, vectors))
    store_sums(builder, targets, sums)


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
        add_listed(builder, spaced(out, stride, queries), lines, vectors, listed, count, find)

    return tile
