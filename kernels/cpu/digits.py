"""Rounds a query, or a block of its weights, to the lines of 16-bit integers that `code_tiles` multiply.

The first line is mostly finer than bfloat16. With two `digits`, what it left becomes a second line. Each line gets two
`terms`, which turn a sum of its products with a table's bytes into a sum of products with the levels. NaN reaches them.
"""

from collections.abc import Callable
from functools import partial, reduce

from llvmlite import ir

from strata.kernels.cpu.code_tiles import BLOCK, OFFSET, PAIR, UNIT, codes_per_word, scales_at
from strata.kernels.cpu.intrinsics import (
    F32,
    FLOATS,
    I32,
    I64,
    INT,
    ROUNDER,
    VOID,
    WIDE,
    WORDS,
    Memory,
    PointerType,
    Value,
    call,
    fold,
    magnitude,
    multiply_add,
    primitive,
    shuffle,
    splat,
)
from strata.kernels.cpu.machine import LANES
from strata.kernels.cpu.pairwise import HALVES

_TINY = 1e-30  # the least peak whose inverse, scaled up, is finite


def _larger_bits(builder: ir.IRBuilder, first: Value, second: Value) -> Value:
    """Magnitudes are ordered as their bits are, and NaN is the largest."""
    return call(builder, f"llvm.smax.v{first.type.count}i32", first.type, first, second)


def _digit(
    builder: ir.IRBuilder, numbers: list[Value], terms: Memory, table: Memory
) -> tuple[list[Value], Callable[[], list[Value]]]:
    """The integers, in the low bits of their lanes, and what gives the rest of the `numbers`."""
    most, larger = min(2**15 - 1, 2**23 // (len(numbers) * LANES)), partial(_larger_bits, builder)  # no sum overflows
    sizes = [builder.bitcast(vector, WORDS) for vector in (WIDE(_TINY), *(magnitude(builder, own) for own in numbers))]
    peak = builder.bitcast(fold(builder, reduce(larger, sizes), larger), F32)
    unit, factor = builder.fmul(peak, F32(1 / most)), splat(builder, builder.fdiv(F32(most), peak))
    moved = [multiply_add(builder, vector, factor, WIDE(ROUNDER)) for vector in numbers]
    words = [builder.bitcast(vector, WORDS) for vector in moved]
    excess = builder.mul(builder.bitcast(F32(ROUNDER), I32), I32(len(numbers) * LANES))
    total = builder.sitofp(builder.sub(fold(builder, reduce(builder.add, words), builder.add), excess), F32)
    slope = builder.fmul((table + UNIT).load(), unit)
    terms.store(slope)
    (terms + 1).store(builder.fmul(builder.fmul((table + OFFSET).load(), total), slope))

    def rest() -> list[Value]:
        wholes = (builder.fsub(WIDE(ROUNDER), vector) for vector in moved)
        return [
            multiply_add(builder, whole, splat(builder, unit), own) for whole, own in zip(wholes, numbers, strict=True)
        ]

    return words, rest


def _round(
    builder: ir.IRBuilder,
    numbers: list[Value],
    terms: Memory,
    table: Memory,
    digits: Value,
    order: list[int],
    write: Callable[[int, Value], None],
) -> None:
    """Each two vectors are packed in this `order`. `write` gets the place of their first pair, and them."""

    def write_line(line: int, words: list[Value]) -> None:
        for place in range(0, len(words), 2):
            first, second = (builder.bitcast(vector, HALVES) for vector in words[place : place + 2])
            packed = builder.bitcast(shuffle(builder, first, second, [2 * lane for lane in order]), WORDS)
            write((line * len(words) + place) * LANES // 2, packed)

    words, rest = _digit(builder, numbers, terms, table)
    write_line(0, words)
    with builder.if_then(builder.icmp_signed("==", digits, I64(2))):
        write_line(1, _digit(builder, rest(), terms + 2, table)[0])


@primitive(VOID, FLOATS, FLOATS, FLOATS, INT, FLOATS, PointerType)
def round_query(
    builder: ir.IRBuilder, lines: Memory, terms: Memory, query: Memory, digits: Value, table: Memory, rows: Memory
) -> None:
    """For keys like `rows`: each channel of a word is paired with the same one of the next word."""
    codes = codes_per_word(rows.bits, rows.channels)
    order = [pair + (pair & -codes) + word * codes for pair in range(LANES) for word in (0, 1)]

    def write(first: int, pairs: Value) -> None:
        for pair in range(0, LANES, LANES // PAIR):
            copies = [pair + lane // PAIR for lane in range(LANES)]
            (lines + (first + pair) * PAIR).store(shuffle(builder, pairs, pairs, copies))

    _round(builder, query.load_run(LANES, rows.channels // LANES), terms, table, digits, order, write)


@primitive(VOID, FLOATS, FLOATS, FLOATS, INT, FLOATS, FLOATS)
def round_weights(
    builder: ir.IRBuilder, lines: Memory, terms: Memory, weights: Memory, digits: Value, table: Memory, scales: Memory
) -> None:
    """A whole block of them, times their rows' `scales`."""
    places = range(0, BLOCK, LANES)
    numbers = [builder.fmul((weights + key).load(LANES), scales_at(builder, scales, I64(key))) for key in places]
    _round(
        builder, numbers, terms, table, digits, [*range(2 * LANES)], lambda first, pairs: (lines + first).store(pairs)
    )
