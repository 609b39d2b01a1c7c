"""The inner loops of products in 16-bit integers: x86's, which multiply two neighbouring pairs and add them to a lane.

That is twice the work of a float32 instruction. Each vector is scaled to a length that fits 16 bits, so by the
Cauchy-Schwarz inequality no sum of products can overflow, however its values are spread. The error of a product is then
a fixed share of the two lengths: for 1024 values about a quarter of what rounding one side to bfloat16 costs.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from strata.kernels.intrinsics import (
    FLOATS,
    I16,
    I64,
    INT,
    ROUNDER,
    VECTOR,
    VOID,
    WIDE,
    WORDS,
    Memory,
    PointerType,
    Value,
    call,
    multiply_add,
    primitive,
    shuffle,
    splat,
)
from strata.kernels.machine import FEATURES, LANES
from strata.kernels.tiles import rolled, spaced

_IS_512 = LANES == 16
CAN_PAIR = ("avx512bw" if _IS_512 else "avx2") in FEATURES
_HAS_VNNI = _IS_512 and "avx512vnni" in FEATURES
# Whether that beats floats. Without VNNI the sum takes a second instruction, and only for the narrower vectors is a
# unit to spare for it.
HAS_PAIRS = _HAS_VNNI if _IS_512 else CAN_PAIR

_LENGTH = 32700.0  # a little below the largest integer, since the length itself is rounded
HALVES = ir.VectorType(I16, 2 * LANES)


def add_pairs(builder: ir.IRBuilder, total: Value, first: Value, second: Value) -> Value:
    if not CAN_PAIR:  # it never runs then, but must still compile
        return total
    if _HAS_VNNI:  # the form that saturates, though nothing overflows: for Intel, LLVM splits the other in two
        return call(builder, "llvm.x86.avx512.vpdpwssds.512", WORDS, total, first, second)
    name = "llvm.x86.avx512.pmaddw.d.512" if _IS_512 else "llvm.x86.avx2.pmadd.wd"
    return builder.add(total, call(builder, name, WORDS, *(builder.bitcast(own, HALVES) for own in (first, second))))


def _whole(builder: ir.IRBuilder, vector: Value) -> Value:
    """Rounded to the nearest, in the low 16 bits of each lane."""
    return builder.bitcast(builder.fadd(vector, WIDE(ROUNDER), flags=["contract"]), WORDS)


@primitive(VECTOR, VECTOR)
def unit_for(builder: ir.IRBuilder, squares: Value) -> Value:
    """What an integer 1 stands for in a vector with this sum of squares. NaN stays, and so reaches every product."""
    return builder.fmul(call(builder, f"llvm.sqrt.v{LANES}f32", WIDE, squares), WIDE(1 / _LENGTH))


@primitive(VOID, FLOATS, VECTOR)
def store_whole(builder: ir.IRBuilder, target: Memory, vector: Value) -> None:
    """As neighbouring integers, in the place of half as many floats."""
    target.store(builder.trunc(_whole(builder, vector), ir.VectorType(I16, LANES)))


@primitive(VOID, FLOATS, VECTOR, VECTOR)
def store_pairs(builder: ir.IRBuilder, target: Memory, even: Value, odd: Value) -> None:
    """As a pair of integers in each lane."""
    first, second = (builder.bitcast(_whole(builder, own), HALVES) for own in (even, odd))
    target.store(shuffle(builder, first, second, [2 * lane + side for lane in range(LANES) for side in (0, 2 * LANES)]))


@primitive(VECTOR, FLOATS)
def load_even(builder: ir.IRBuilder, pairs: Memory) -> Value:
    """The first of each pair of bfloat16 values."""
    return builder.bitcast(builder.shl(pairs.read(WORDS), WORDS(16)), WIDE)


@primitive(VECTOR, FLOATS)
def load_odd(builder: ir.IRBuilder, pairs: Memory) -> Value:
    return builder.bitcast(builder.and_(pairs.read(WORDS), WORDS(-(2**16))), WIDE)


@primitive(VOID, FLOATS, INT, PointerType, INT)
def transpose_pairs(builder: ir.IRBuilder, target: Memory, step: Value, rows: Memory, stride: Value) -> None:
    """`LANES` pairs from each of `LANES` rows of bfloat16. Each row gets a lane, and each pair a line of `target`."""
    lines, half = [row.read(WORDS) for row in spaced(rows, stride, LANES)], LANES // 2
    zips = [[first + lane + side for lane in range(half) for side in (0, LANES)] for first in (0, half)]
    for _ in range(half.bit_length()):
        lines = [
            shuffle(builder, *two, picks) for two in zip(lines[:half], lines[half:], strict=True) for picks in zips
        ]
    for place, line in zip(spaced(target, step, LANES), lines, strict=True):
        place.store(line)


@primitive(VOID, FLOATS, PointerType, PointerType)
def pair_up(builder: ir.IRBuilder, target: Memory, even: Memory, odd: Memory) -> None:
    """`LANES` values from each of two rows of bfloat16."""
    first, second = (own.read(ir.VectorType(I16, LANES)) for own in (even, odd))
    target.store(shuffle(builder, first, second, [lane + side for lane in range(LANES) for side in (0, LANES)]))


def integer_tile(lines: int, vectors: int, adds: bool, pace: int = 0) -> Any:
    """`out[t, r] = inputs[t] . panel[:, r]`, in their units. With `adds`, that is added to what `out` holds.

    A line of `inputs` begins at each `stride`, and has a pair at each `step`. It reads all `lines`, and writes `count`.
    With a `pace`, it fetches `out`, and so many bytes for each pair from `ahead` bytes past the inputs onward.
    """
    places = range(0, vectors * LANES, LANES)

    @primitive(VOID, FLOATS, INT, INT, FLOATS, INT, INT, FLOATS, FLOATS, FLOATS, INT, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        out_stride: Value,
        count: Value,
        inputs: Memory,
        stride: Value,
        step: Value,
        units: Memory,
        panel: Memory,
        panel_units: Memory,
        pairs: Value,
        ahead: Value,
    ) -> None:
        for line in spaced(out, out_stride, lines) if pace else ():
            for place in places:
                (line + place).prefetch(I64(0), is_early=True)
        sums = [[cgutils.alloca_once_value(builder, WORDS(0)) for _ in places] for _ in range(lines)]
        with rolled(builder, pairs) as index:
            if pace:
                inputs.prefetch(builder.add(ahead, builder.mul(index, I64(pace))), is_early=True)
            given = [(panel + builder.mul(index, I64(vectors * LANES)) + place).read(WORDS) for place in places]
            for variables, line in zip(sums, spaced(inputs + builder.mul(index, step), stride, lines), strict=True):
                pair = builder.bitcast(splat(builder, line.load()), WORDS)
                for variable, vector in zip(variables, given, strict=True):
                    builder.store(add_pairs(builder, builder.load(variable), vector, pair), variable)
        for number, (line, variables) in enumerate(zip(spaced(out, out_stride, lines), sums, strict=True)):
            with builder.if_then(builder.icmp_signed("<", I64(number), count), likely=True):
                unit = splat(builder, (units + number).load())
                for place, variable in zip(places, variables, strict=True):
                    total = builder.fmul(builder.sitofp(builder.load(variable), WIDE), unit)
                    before = (line + place).load(LANES) if adds else WIDE(0.0)
                    (line + place).store(multiply_add(builder, total, (panel_units + place).load(LANES), before))

    return tile
