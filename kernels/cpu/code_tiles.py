"""The inner loops of integer dot products on codes with integer levels: x86's, with AVX2 or AVX-512.

Its levels are whole numbers that fit a byte. Rows are first arranged while they are still packed, in 16-bit words of a
few codes each, so that a lane has two channels of a key, or one channel of two values. Each code of a word then gives
a vector of levels, which serves several lines at once. A line is a query, or its weights, in 16-bit integers.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product

import torch
from llvmlite import ir
from numba.core import cgutils

from strata.kernels.cpu.compiling import helper
from strata.kernels.cpu.decode_softmax import STRIDE
from strata.kernels.cpu.dequantize import HAS_BYTE_LOOKUP, SCALE_BYTES, interleave, row_bytes
from strata.kernels.cpu.intrinsics import (
    FLOATS,
    I8,
    I16,
    I64,
    INT,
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
from strata.kernels.cpu.machine import LANES, LINE
from strata.kernels.cpu.pairwise import HALVES, add_pairs
from strata.kernels.cpu.tiles import rolled

SPAN = 4 * LANES  # channels of a tile of values
BLOCK = 128  # rows that a tile takes at most
PAIR = 1 if LANES == 16 else LANES  # copies of each pair of a query. Only AVX-512 repeats an operand as it reads it.
UNIT, OFFSET, _LEVELS = 0, 1, 16  # places in a table: a level is (its byte + the offset) * the unit
_BYTES, _DOUBLES = ir.VectorType(I8, 4 * LANES), ir.VectorType(I64, LANES // 2)
_LINES = (1, 2, 3, 4, 6)
_CHAINS = LANES // 8 or 1  # sums for a line of scores. With VNNI, each must wait for its last product.


def byte_table(levels: torch.Tensor) -> torch.Tensor:
    """For integer `levels`. At 8 bits they are evenly spaced, and follow from a code without a search.

    The others are listed by the complement of their codes, which puts the lowest level, and so a zero byte, first.
    """
    offset, sign = (-127.5, -1) if len(levels) == 256 else (-127, 1)
    unit = sign * float(levels.max()) / -offset
    numbers = (levels / unit - offset).round().flip(0).repeat(16)[:64].to(torch.uint8)
    return torch.cat([levels.new_tensor([unit, offset] + [0] * 14), numbers.view(torch.float32)])


@helper
def codes_per_word(bits: int, channels: int) -> int:
    """For keys of so many `channels`, which are read eight words at a time, or with 32 for values."""
    return 2 if bits > 4 else 8 if bits == 2 and channels % 64 == 0 else 4


@helper
def tile_lines(left: int) -> int:
    """Of so many lines, those that the next tile takes."""
    return 6 if left % 6 == 0 else min(left, 4)


def _for_lines(builder: ir.IRBuilder, lines: Value) -> Iterator[int]:
    """The code that is emitted for each count runs if `lines` is that."""
    for count in _LINES:
        with builder.if_then(builder.icmp_signed("==", lines, I64(count))):
            yield count


def _look_up(builder: ir.IRBuilder, table: Memory, size: int, codes: Value) -> Value:
    if size <= 16:
        entries = table.read(ir.VectorType(I8, 16))
        name = "llvm.x86.avx512.pshuf.b.512" if LANES == 16 else "llvm.x86.avx2.pshuf.b"
        return call(builder, name, _BYTES, shuffle(builder, entries, entries, [*range(16)] * (LANES // 4)), codes)
    if HAS_BYTE_LOOKUP:
        return call(builder, "llvm.x86.avx512.permvar.qi.512", _BYTES, table.read(_BYTES), codes)
    low, high = (_look_up(builder, table + first // 4, size // 2, codes) for first in (0, size // 2))
    moved = builder.shl(builder.bitcast(codes, HALVES), HALVES(9 - size.bit_length()))  # its top bit, to the sign
    return builder.select(builder.icmp_signed("<", builder.bitcast(moved, _BYTES), _BYTES(0)), high, low)


def _permutes(bits: int) -> bool:
    """Whether AVX-512's permutation of words finds the levels. It reads a word's lowest five bits, with no mask."""
    return LANES == 16 and bits <= 5


def _words(builder: ir.IRBuilder, first: Value, second: Value, starts: list[int], count: int, bits: int) -> Value:
    """From two vectors of bytes, `count` codes from each of the `starts` on, at the top of a word.

    For a permutation they are at its bottom.
    """
    picks = [min(start // 8 + byte, 2 * first.type.count - 1) for start in starts for byte in (0, 1)]
    words = builder.bitcast(shuffle(builder, first, second, picks), HALVES)
    if _permutes(bits):
        return builder.lshr(words, HALVES([start % 8 for start in starts]))
    return builder.shl(words, HALVES([16 - count * bits - start % 8 for start in starts]))


def _permuted(builder: ir.IRBuilder, words: Value, bits: int, place: int, table: Memory) -> Value:
    """The levels of the code at this `place` of each word. Two codes of two bits share a shift."""
    moved, within = divmod(place, 5 // bits)
    entries, picks = table.read(ir.VectorType(I8, 32)), [~index >> within * bits & 2**bits - 1 for index in range(32)]
    levels = builder.zext(shuffle(builder, entries, entries, picks), HALVES)
    indices = builder.lshr(words, HALVES(moved * (5 // bits) * bits))
    return call(builder, "llvm.x86.avx512.permvar.hi.512", HALVES, levels, indices)


def _levels(builder: ir.IRBuilder, words: Value, count: int, bits: int, table: Memory) -> Iterator[Value]:
    """For each of the words' `count` codes in turn, its levels' bytes in 16 bits."""

    def code(place: int, shift: int = 0) -> Value:
        moved = builder.lshr(builder.not_(words), HALVES(16 - (count - place) * bits - shift))
        return builder.and_(moved, HALVES(2**bits - 1 << shift))

    def found(codes: Value) -> Value:
        return builder.bitcast(_look_up(builder, table + _LEVELS, 2**bits, builder.bitcast(codes, _BYTES)), HALVES)

    if _permutes(bits):
        yield from (_permuted(builder, words, bits, place, table + _LEVELS) for place in range(count))
        return
    if bits <= 4:  # a word's upper byte finds the table's zero
        yield from (found(code(place)) for place in range(count))
        return
    if bits < 8:
        both = found(builder.or_(code(0), code(1, 8)))
    else:
        codes = builder.bitcast(words, _BYTES)
        both = builder.select(builder.icmp_signed("<", codes, _BYTES(0)), codes, builder.sub(_BYTES(127), codes))
    yield builder.and_(builder.bitcast(both, HALVES), HALVES(255))
    yield builder.lshr(builder.bitcast(both, HALVES), HALVES(8))


def _key_words(builder: ir.IRBuilder, rows: Memory, count: int) -> list[Value]:
    """Eight words of each of `LANES` keys: the first two in the key's lane of the first vector, and so on."""
    size, fours = count * rows.bits, []
    starts = [word // 8 * 128 + word % 8 * size for word in range(2 * LANES)]
    for first in range(4):
        parts = [(rows + key * _row_bytes(rows)).read(ir.VectorType(I8, 16)) for key in range(first, LANES, 4)]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffle(builder, *pair, [*range(2 * pair[0].type.count)]) for pair in pairs]
        fours.append(builder.bitcast(_words(builder, parts[0], parts[0], starts, count, rows.bits), WORDS))
    firsts, seconds = (interleave(builder, fours[first], fours[first + 1], _DOUBLES) for first in (0, 2))
    return [half for pair in zip(firsts, seconds, strict=True) for half in interleave(builder, *pair, HALVES)]


def _value_words(builder: ir.IRBuilder, rows: Memory, count: int) -> Value:
    """`LANES` words of two values, with a lane for each."""
    first, second = ((rows + row * _row_bytes(rows)).read(ir.VectorType(I8, 2 * LANES)) for row in (0, 1))
    starts = [word * count * rows.bits + row * 16 * LANES for word in range(LANES) for row in (0, 1)]
    return _words(builder, first, second, starts, count, rows.bits)


def _row_bytes(rows: Memory) -> int:
    return row_bytes(rows.channels, rows.bits)


def _repeated(builder: ir.IRBuilder, pair: Memory) -> Value:
    return builder.bitcast(splat(builder, pair.load()), WORDS)


def _accumulate(builder: ir.IRBuilder, variable: Value, levels: Value, pairs: Value) -> None:
    builder.store(add_pairs(builder, builder.load(variable), builder.bitcast(levels, WORDS), pairs), variable)


def _scaled(builder: ir.IRBuilder, terms: Memory, line: int, sums: Value) -> Value:
    slope, base = (splat(builder, (terms + (2 * line + term)).load()) for term in (0, 1))
    return multiply_add(builder, builder.sitofp(sums, WIDE), slope, base)


def _owner(builder: ir.IRBuilder, out: Memory, stride: int, first: Value, digits: Value) -> Callable[[int], Memory]:
    """Finds the row of `out` that a tile's line adds to."""
    return lambda line: out + builder.mul(builder.udiv(builder.add(first, I64(line)), digits), I64(stride))


def _prefetch(builder: ir.IRBuilder, rows: Memory, ahead: Value, index: Value, pace: Value, most: int) -> None:
    for line in range(0, most, LINE):
        rows.prefetch(builder.add(builder.add(ahead, builder.mul(index, pace)), I64(line)), is_early=True)


def _copy_scales(builder: ir.IRBuilder, scales: Memory, rows: Memory, count: int) -> None:
    for row in range(count):
        scale = (rows + ((row + 1) * _row_bytes(rows) - SCALE_BYTES)).read(I16)
        builder.store(scale, builder.gep(builder.bitcast(scales.address, I16.as_pointer()), [I64(row)]), align=2)


@primitive(VOID, FLOATS, PointerType)
def copy_scales(builder: ir.IRBuilder, scales: Memory, rows: Memory) -> None:
    """Those of `LANES` rows, to working memory, where they stay bfloat16."""
    _copy_scales(builder, scales, rows, LANES)


@primitive(VECTOR, FLOATS, INT)
def scales_at(builder: ir.IRBuilder, scales: Memory, first: Value) -> Value:
    return (Memory(builder, scales.address, 16) + first).load(LANES)


@primitive(VOID, FLOATS, FLOATS, PointerType)
def add_channels(builder: ir.IRBuilder, out: Memory, sums: Memory, rows: Memory) -> None:
    """Adds what `value_tile` left for `SPAN` channels of such `rows`, in the channels' own order."""
    codes, found = codes_per_word(rows.bits, 32), sums.load(SPAN)
    whole = codes * LANES
    picks = [place - place % whole + place % codes * LANES + place % whole // codes for place in range(SPAN)]
    out.store(builder.fadd(out.load(SPAN), shuffle(builder, found, found, picks)))


# Both tiles take `lines` of them from the `first` on, with so many `digits` to a row of `out`. A line's sum counts as
# `sum * term + next term`. They read `count` rows, a multiple of `LANES`, and a few bytes more. Meanwhile they fetch
# from `ahead` bytes past the rows onward, at most three quarters as fast as they read: `pace` bytes for each row.
# And they copy the scales of as many `next_rows` to `next_scales`, which takes only units that would be idle.


@primitive(VOID, FLOATS, FLOATS, FLOATS, INT, INT, INT, PointerType, FLOATS, FLOATS, INT, INT, INT, PointerType, FLOATS)
def key_tile(
    builder: ir.IRBuilder,
    out: Memory,
    queries: Memory,
    terms: Memory,
    first: Value,
    lines: Value,
    digits: Value,
    rows: Memory,
    scales: Memory,
    table: Memory,
    count: Value,
    ahead: Value,
    pace: Value,
    next_rows: Memory,
    next_scales: Memory,
) -> None:
    """Adds to the scores."""
    codes, size, pairs = codes_per_word(rows.bits, rows.channels), _row_bytes(rows), rows.channels // 2
    for width in _for_lines(builder, lines):
        targets = list(map(_owner(builder, out, STRIDE, first, digits), range(width)))
        with rolled(builder, builder.udiv(count, I64(LANES))) as index:
            key = builder.mul(index, I64(LANES))
            _prefetch(builder, rows, ahead, key, pace, LANES * size * 3 // 4)
            _copy_scales(
                builder, next_scales + builder.lshr(key, I64(1)), next_rows + builder.mul(key, I64(size)), LANES
            )
            sums = [[cgutils.alloca_once_value(builder, WORDS(0)) for _ in range(_CHAINS)] for _ in targets]
            with rolled(builder, I64(rows.channels // (8 * codes))) as piece:
                source = rows + builder.mul(key, I64(size)) + builder.mul(piece, I64(codes * rows.bits))
                given = queries + builder.mul(piece, I64(4 * codes * PAIR))
                words = _key_words(builder, source, codes)
                found = (level for word in words for level in _levels(builder, word, codes, rows.bits, table))
                for place, levels in enumerate(found):
                    for line, variables in enumerate(sums):
                        pair = given + (line * pairs + place) * PAIR
                        numbers = _repeated(builder, pair) if PAIR == 1 else pair.read(WORDS)
                        _accumulate(builder, variables[place % _CHAINS], levels, numbers)
            scale = scales_at(builder, scales, key)
            for line, (target, variables) in enumerate(zip(targets, sums, strict=True)):
                total = reduce(builder.add, map(builder.load, variables))
                scores = target + key
                scores.store(multiply_add(builder, _scaled(builder, terms, line, total), scale, scores.load(LANES)))


@primitive(VOID, FLOATS, FLOATS, FLOATS, INT, INT, INT, PointerType, FLOATS, INT, INT, INT, PointerType, FLOATS)
def value_tile(
    builder: ir.IRBuilder,
    out: Memory,
    weights: Memory,
    terms: Memory,
    first: Value,
    lines: Value,
    digits: Value,
    rows: Memory,
    table: Memory,
    count: Value,
    ahead: Value,
    pace: Value,
    next_rows: Memory,
    next_scales: Memory,
) -> None:
    """Adds to `SPAN` channels, with a vector for each code of a word. The `weights` have taken in the rows' scales."""
    codes, size = codes_per_word(rows.bits, 32), _row_bytes(rows)
    for width in _for_lines(builder, lines):
        sums = [[cgutils.alloca_once_value(builder, WORDS(0)) for _ in range(4)] for _ in range(width)]
        with rolled(builder, builder.udiv(count, I64(2))) as index:
            row = builder.shl(index, I64(1))
            _prefetch(builder, rows, ahead, row, pace, 2 * size * SPAN // rows.channels * 3 // 4)
            _copy_scales(builder, next_scales + index, next_rows + builder.mul(row, I64(size)), 2)
            source = rows + builder.mul(row, I64(size))
            words = (
                _value_words(builder, source + quarter * LANES * rows.bits // 8, codes)
                for quarter in range(0, 4, codes)
            )
            pairs = [_repeated(builder, weights + index + line * BLOCK // 2) for line in range(width)]
            found = (level for word in words for level in _levels(builder, word, codes, rows.bits, table))
            for place, levels in enumerate(found):
                for variables, pair in zip(sums, pairs, strict=True):
                    _accumulate(builder, variables[place], levels, pair)
        owner = _owner(builder, out, rows.channels, first, digits)
        for line, place in product(range(width), range(4)):
            target, total = owner(line) + place * LANES, _scaled(builder, terms, line, builder.load(sums[line][place]))
            target.store(builder.fadd(target.load(LANES), total))
