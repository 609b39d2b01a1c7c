"""The inner loops of products in 16-bit integers: x86's, which multiply two neighbouring pairs and add them to a lane.

That is twice the work of a float32 instruction. Each vector is scaled to a length that fits 16 bits, so by the
Cauchy-Schwarz inequality no sum of products can overflow, however its values are spread. The error of a product is then
a fixed share of the two lengths: for 1024 values of one size, about a quarter of what rounding it to bfloat16 costs.
But an outlier can make a vector long and add nothing to the product. So every user of these loops must find out where
that error matters, and multiply floats there.
"""

from functools import reduce
from itertools import chain, product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from strata.kernels.cpu.intrinsics import (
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
    magnitude,
    multiply_add,
    primitive,
    shuffle,
    splat,
)
from strata.kernels.cpu.machine import FEATURES, LANES
from strata.kernels.cpu.tiles import add_outer, begin_sums, rolled, spaced, store_sums

_IS_512 = LANES == 16
CAN_PAIR = ("avx512bw" if _IS_512 else "avx2") in FEATURES
_HAS_VNNI = _IS_512 and "avx512vnni" in FEATURES
# Whether that beats floats. Without VNNI the sum takes a second instruction, and only for the narrower vectors is a
# unit to spare for it.
HAS_PAIRS = _HAS_VNNI if _IS_512 else CAN_PAIR

LENGTH = 32700.0  # a little below the largest integer, since the length itself is rounded
NOISE = LENGTH / 6**0.5  # the standard error of a product of two such vectors, in the product of their units
BFLOAT16_NOISE = 1.66e-3  # the standard error of rounding to bfloat16, relative to the number
_LEAST_SUM = NOISE / (2 * BFLOAT16_NOISE)  # a smaller one is off by twice that. By chance, one in ten is smaller.
_TURN = 2  # pairs in one turn of a loop, which share its bookkeeping. With more, LLVM would spill the sums of AVX2.
_RUN = 16  # neighbouring results of a line, which are judged together
HALVES = ir.VectorType(I16, 2 * LANES)


def add_pairs(builder: ir.IRBuilder, total: Value, first: Value, second: Value) -> Value:
    if not CAN_PAIR:  # it never runs then, but must still compile
        return total
    if _HAS_VNNI:  # the form that saturates, though nothing overflows: for Intel, LLVM splits the other in two
        return call(builder, "llvm.x86.avx512.vpdpwssds.512", WORDS, total, first, second)
    name = "llvm.x86.avx512.pmaddw.d.512" if _IS_512 else "llvm.x86.avx2.pmadd.wd"
    return builder.add(
        total, call(builder, name, WORDS, *(builder.bitcast(operand, HALVES) for operand in (first, second)))
    )


def _whole(builder: ir.IRBuilder, vector: Value) -> Value:
    """Rounded to the nearest, in the low 16 bits of each lane."""
    return builder.bitcast(builder.fadd(vector, WIDE(ROUNDER), flags=["contract"]), WORDS)


@primitive(VECTOR, VECTOR)
def unit_for(builder: ir.IRBuilder, squares: Value) -> Value:
    """What an integer 1 stands for in a vector with this sum of squares. NaN stays, and so reaches every product."""
    return builder.fmul(call(builder, f"llvm.sqrt.v{LANES}f32", WIDE, squares), WIDE(1 / LENGTH))


@primitive(VOID, FLOATS, VECTOR)
def store_whole(builder: ir.IRBuilder, target: Memory, vector: Value) -> None:
    """As neighbouring integers, in the place of half as many floats."""
    target.store(builder.trunc(_whole(builder, vector), ir.VectorType(I16, LANES)))


@primitive(VOID, FLOATS, VECTOR, VECTOR)
def store_pairs(builder: ir.IRBuilder, target: Memory, even: Value, odd: Value) -> None:
    """As a pair of integers in each lane."""
    first, second = (builder.bitcast(_whole(builder, operand), HALVES) for operand in (even, odd))
    target.store(shuffle(builder, first, second, [2 * lane + side for lane in range(LANES) for side in (0, 2 * LANES)]))


@primitive(VECTOR, FLOATS)
def load_even(builder: ir.IRBuilder, pairs: Memory) -> Value:
    """The first of each pair of bfloat16 values."""
    return builder.bitcast(builder.shl(pairs.read(WORDS), WORDS(16)), WIDE)


@primitive(VECTOR, FLOATS)
def load_odd(builder: ir.IRBuilder, pairs: Memory) -> Value:
    return builder.bitcast(builder.and_(pairs.read(WORDS), WORDS(-(2**16))), WIDE)


def _transposed(builder: ir.IRBuilder, lines: list[Value], size: int) -> list[Value]:
    """Each square of the `lines` by itself. An entry has `size` lanes."""
    half, side = len(lines) // 2, len(lines) * size
    entries = list(product(range(0, LANES, side), range(half), (0, LANES), range(size)))
    zips = [
        [square + (first + entry) * size + other + lane for square, entry, other, lane in entries]
        for first in (0, half)
    ]
    for _ in range(half.bit_length()):
        lines = [
            shuffle(builder, *two, picks) for two in zip(lines[:half], lines[half:], strict=True) for picks in zips
        ]
    return lines


@primitive(VOID, FLOATS, INT, PointerType, INT)
def transpose_pairs(builder: ir.IRBuilder, target: Memory, step: Value, rows: Memory, stride: Value) -> None:
    """`LANES` pairs from each of `LANES` rows of bfloat16. Each row gets a lane, and each pair a line of `target`.

    Meanwhile it fetches those of the next rows.
    """
    for row in spaced(rows + builder.mul(stride, I64(LANES)), stride, LANES):
        row.prefetch(I64(0), is_early=True)
    lines = [row.read(WORDS) for row in spaced(rows, stride, LANES)]
    # First within 128 bits, where shuffles are cheap, and then whole runs of 128 bits.
    fours = [_transposed(builder, lines[first : first + 4], 1) for first in range(0, LANES, 4)]
    columns = [_transposed(builder, list(same), 4) for same in zip(*fours, strict=True)]
    for number, place in enumerate(spaced(target, step, LANES)):
        place.store(columns[number % 4][number // 4])


@primitive(VOID, FLOATS, PointerType, PointerType)
def pair_up(builder: ir.IRBuilder, target: Memory, even: Memory, odd: Memory) -> None:
    """`LANES` values from each of two rows of bfloat16."""
    first, second = (operand.read(ir.VectorType(I16, LANES)) for operand in (even, odd))
    target.store(shuffle(builder, first, second, [lane + side for lane in range(LANES) for side in (0, LANES)]))


def _add_integers(builder: ir.IRBuilder, sums: list[list[Value]], lines: list[Memory], panel: Memory) -> None:
    """Adds the products of one pair of each of the `lines`, and one line of the `panel`."""
    given = [(panel + vector * LANES).read(WORDS) for vector in range(len(sums[0]))]
    for variables, line in zip(sums, lines, strict=True):
        pair = builder.bitcast(splat(builder, line.load()), WORDS)
        for variable, vector in zip(variables, given, strict=True):
            builder.store(add_pairs(builder, builder.load(variable), vector, pair), variable)


def _zero_sums(builder: ir.IRBuilder, lines: int, vectors: int) -> list[list[Value]]:
    return [[cgutils.alloca_once_value(builder, WORDS(0)) for _ in range(vectors)] for _ in range(lines)]


def _in_units(builder: ir.IRBuilder, variable: Value, unit: Value, panel_units: Value, before: Value) -> Value:
    """What was there `before`, plus the sum of integers that `variable` holds."""
    total = builder.fmul(builder.sitofp(builder.load(variable), WIDE), unit)
    return multiply_add(builder, total, panel_units, before)


def integer_tile(lines: int, vectors: int, adds: bool) -> Any:
    """`out[t, r] = inputs[t] . panel[:, r]`, in their units. With `adds`, that is added to what `out` holds.

    A line of `inputs` begins at each `stride`, and has a pair at each `step`. `out` is as wide as the panel.
    """
    width = vectors * LANES

    @primitive(VOID, FLOATS, FLOATS, INT, INT, FLOATS, FLOATS, FLOATS, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        inputs: Memory,
        stride: Value,
        step: Value,
        units: Memory,
        panel: Memory,
        panel_units: Memory,
        pairs: Value,
    ) -> None:
        sums = _zero_sums(builder, lines, vectors)
        with rolled(builder, pairs) as index:
            given = spaced(inputs + builder.mul(index, step), stride, lines)
            _add_integers(builder, sums, given, panel + builder.mul(index, I64(width)))
        for line, variables in enumerate(sums):
            unit = splat(builder, (units + line).load())
            for place, variable in zip(range(0, width, LANES), variables, strict=True):
                target = out + (line * width + place)
                before = target.load(LANES) if adds else WIDE(0.0)
                target.store(_in_units(builder, variable, unit, (panel_units + place).load(LANES), before))

    return tile


def _filled(first: Memory, stride: Value, count: Value, lines: int) -> list[Memory]:
    """So many `lines`, of which those past `count` are the last one again."""
    builder = first.builder
    numbers = (call(builder, "llvm.smin.i64", I64, I64(line), builder.sub(count, I64(1))) for line in range(lines))
    return [first + builder.mul(number, stride) for number in numbers]


def _is_swamped(builder: ir.IRBuilder, small: list[Value]) -> Value:
    """Whether more results are small than chance explains: a whole lane, or half of a run in a line.

    `small` has a word for each line, with a bit for each lane.
    """
    word, run = small[0].type, ir.IntType(_RUN)
    verdicts = [builder.icmp_unsigned("!=", reduce(builder.and_, small), word(0))]
    for line, first in product(small, range(0, word.width, _RUN)):
        count = builder.ctpop(builder.trunc(builder.lshr(line, word(first)), run))
        verdicts.append(builder.icmp_unsigned(">=", count, run(_RUN // 2)))
    return reduce(builder.or_, verdicts)


def _bits(builder: ir.IRBuilder, flags: list[Value]) -> Value:
    """Vectors of booleans as one word."""
    word = ir.IntType(max(len(flags) * LANES, _RUN))
    parts = [builder.zext(builder.bitcast(vector, ir.IntType(LANES)), word) for vector in flags]
    return reduce(builder.or_, [builder.shl(part, word(place * LANES)) for place, part in enumerate(parts)])


def checked_tile(lines: int, vectors: int, pace: int) -> Any:
    """Likewise `out[t, r] += inputs[t] . panel[:, r]`, if the results stand clear of the rounding. Returns whether so.

    Otherwise it writes nothing. `out` has `count` lines, and any further lines of `inputs` must repeat the last.
    Meanwhile it fetches `out`, and `pace` bytes for each pair from `ahead` bytes past the inputs onward.
    """
    width = vectors * LANES

    @primitive(INT, FLOATS, INT, INT, FLOATS, INT, FLOATS, FLOATS, FLOATS, INT, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        out_stride: Value,
        count: Value,
        inputs: Memory,
        stride: Value,
        units: Memory,
        panel: Memory,
        panel_units: Memory,
        pairs: Value,
        ahead: Value,
    ) -> Value:
        targets = [spaced(line, I64(LANES), vectors) for line in _filled(out, out_stride, count, lines)]
        for target in chain(*targets):
            target.prefetch(I64(0), is_early=True)
        sums = _zero_sums(builder, lines, vectors)
        with rolled(builder, builder.udiv(pairs, I64(_TURN))) as turn:
            first = builder.mul(turn, I64(_TURN))
            inputs.prefetch(builder.add(ahead, builder.mul(first, I64(pace))), is_early=True)
            rows, given = spaced(inputs + first, stride, lines), panel + builder.mul(first, I64(width))
            for pair in range(_TURN):
                _add_integers(builder, sums, [row + pair for row in rows], given + pair * width)
        lane_units, results, small = panel_units.load_run(LANES, vectors), [], []
        least = [builder.fmul(vector, WIDE(_LEAST_SUM)) for vector in lane_units]
        for line in range(lines):
            unit, flags = splat(builder, (units + line).load()), []
            for vector, target in enumerate(targets[line]):
                result = _in_units(builder, sums[line][vector], unit, lane_units[vector], target.load(LANES))
                limit = builder.fmul(unit, least[vector])
                flags.append(builder.fcmp_unordered("<", magnitude(builder, result), limit))
                results.append(result)
            small.append(_bits(builder, flags))
        is_clear = builder.not_(_is_swamped(builder, small))
        with builder.if_then(is_clear, likely=True):
            for target, result in zip(chain(*targets), results, strict=True):
                target.store(result)
        return builder.zext(is_clear, I64)

    return tile


def float_tile(lines: int, vectors: int) -> Any:
    """The same sums in float32, for `count` lines of floats and a panel that has pairs of bfloat16."""
    width = vectors * LANES

    @primitive(VOID, FLOATS, INT, INT, FLOATS, INT, FLOATS, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        out_stride: Value,
        count: Value,
        inputs: Memory,
        stride: Value,
        panel: Memory,
        pairs: Value,
    ) -> None:
        targets, sums = begin_sums(builder, _filled(out, out_stride, count, lines), vectors, adds=True)
        rows = _filled(inputs, stride, count, lines)
        with rolled(builder, pairs) as index:
            words = spaced(panel + builder.mul(index, I64(width)), I64(LANES), vectors)
            for side, widen in enumerate((load_even, load_odd)):
                factors = [splat(builder, (row + builder.shl(index, I64(1)) + side).load()) for row in rows]
                add_outer(builder, sums, factors, [widen(builder, word) for word in words])
        store_sums(builder, targets, sums)

    return tile
