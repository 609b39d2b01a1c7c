"""The inner loops of integer dot products, on vectors of bytes: x86's, with AVX2 or AVX-512.

The calibrated code's levels are whole numbers that fit a byte. What multiplies them, a query or a softmax's weights, is
rounded to a whole number of three digits, with a byte for each. That keeps about the precision of float32. One
instruction multiplies four neighbouring bytes and adds them to a lane, so rows are first laid out in such quartets.
"""

from itertools import product
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from strata.kernels.dequantize import SCALE_BYTES, interleave, row_bytes
from strata.kernels.intrinsics import (
    FLOATS,
    I8,
    I16,
    I32,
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
)
from strata.kernels.machine import FEATURES, LANES
from strata.kernels.tiles import rolled

_IS_512 = LANES == 16
HAS_BYTES = ("avx512bw" if _IS_512 else "avx2") in FEATURES
_HAS_VNNI, _HAS_VBMI, _HAS_GFNI = (_IS_512 and name in FEATURES for name in ("avx512vnni", "avx512vbmi", "gfni"))
_INSTRUCTIONS = {
    "look up": ("avx2.pshuf.b", "avx512.pshuf.b.512"),
    "pairs of bytes": ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "pairs of halves": ("avx2.pmadd.wd", "avx512.pmaddw.d.512"),
}

SPAN = 4 * LANES  # bytes in a vector, and sums of a tile
DIGIT = 8 if _HAS_VNNI else 7  # bits. Without VNNI, two products must fit 16 bits.
BIAS = 128  # on the levels of keys: one side of a product must be unsigned
UNIT, OFFSET, _SIGNED, _BIASED = 0, 1, 16, 32  # places in a table: a level is (its byte + the offset) * the unit
_BYTES, _HALVES, _DOUBLES = ir.VectorType(I8, SPAN), ir.VectorType(I16, 2 * LANES), ir.VectorType(I64, LANES // 2)


def byte_table(levels: torch.Tensor) -> torch.Tensor:
    """For a calibrated code's `levels`. At 8 bits they are evenly spaced, and follow from a code without a search."""
    offset = 0.5 * (len(levels) == 256)
    unit = float(levels.max()) / (127 + offset)
    numbers = (levels / unit).round().repeat(32)[:64]
    tables = [numbers.to(torch.int8), (numbers + BIAS).to(torch.uint8)]
    return torch.cat([levels.new_tensor([unit, offset] + [0] * 14), *(own.view(torch.float32) for own in tables)])


def _x86(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Value) -> Value:
    return call(builder, f"llvm.x86.{_INSTRUCTIONS[name][_IS_512]}", result, *args)


def _spread(builder: ir.IRBuilder, row: Memory) -> Value:
    """A code in the low bits of each byte. With VBMI there is junk above it."""
    bits, size = row.bits, SPAN * row.bits // 8
    if _HAS_VBMI:
        packed = row.read(ir.VectorType(I8, size))
        eights = shuffle(builder, packed, packed, [min(at // 8 * bits + at % 8, size - 1) for at in range(SPAN)])
        starts = _BYTES([at % 8 * bits for at in range(SPAN)])
        return call(builder, "llvm.x86.avx512.pmultishift.qb.512", _BYTES, starts, eights)
    # Every 128 bits get the bytes of their own 16 codes, from a read that never reaches past the row's scale.
    reach = 16 if bits > 4 else 8
    starts = [min(start, size + SCALE_BYTES - reach) for start in range(0, size, 2 * bits)]
    parts = [(row + start).read(ir.VectorType(I8, reach)) for start in starts]
    parts = [shuffle(builder, part, part, [at % reach for at in range(16)]) for part in parts]
    while len(parts) > 1:
        parts = [
            shuffle(builder, *pair, [*range(2 * pair[0].type.count)])
            for pair in zip(parts[::2], parts[1::2], strict=True)
        ]
    firsts, mask = range(0, SPAN * bits, 2 * bits), 2**bits - 1  # the first bit of each pair of codes
    picks = [min(first // 8 + at - starts[first // (16 * bits)], 15) for first in firsts for at in (0, 1)]
    pairs = _x86(builder, "look up", _BYTES, parts[0], _BYTES(picks))
    top = builder.mul(builder.bitcast(pairs, _HALVES), _HALVES([1 << 16 - 2 * bits - first % 8 for first in firsts]))
    even = builder.and_(builder.lshr(top, _HALVES(16 - 2 * bits)), _HALVES(mask))
    odd = builder.and_(builder.lshr(top, _HALVES(8 - bits)), _HALVES(mask << 8))
    return builder.bitcast(builder.or_(even, odd), _BYTES)


def _look_up(builder: ir.IRBuilder, table: Memory, size: int, codes: Value) -> Value:
    if _HAS_VBMI:
        return call(builder, "llvm.x86.avx512.permvar.qi.512", _BYTES, table.read(_BYTES), codes)
    if size <= 16:
        entries = table.read(ir.VectorType(I8, 16))
        return _x86(builder, "look up", _BYTES, shuffle(builder, entries, entries, [*range(16)] * (SPAN // 16)), codes)
    low, high = (_look_up(builder, table + first // 4, size // 2, codes) for first in (0, size // 2))
    moved = builder.shl(builder.bitcast(codes, _HALVES), _HALVES(9 - size.bit_length()))  # its top bit, to the sign
    return builder.select(builder.icmp_signed("<", builder.bitcast(moved, _BYTES), _BYTES(0)), high, low)


def _levels(builder: ir.IRBuilder, row: Memory, table: Memory, is_biased: bool) -> Value:
    """Of `SPAN` codes, a byte each."""
    if row.bits < 8:
        return _look_up(builder, table + (_BIASED if is_biased else _SIGNED), 2**row.bits, _spread(builder, row))
    codes = row.read(_BYTES)
    if _HAS_GFNI:  # flipping a negative code's lower bits is linear in its bits
        matrix = _BYTES([(1 << 7 - at % 8) % 128 - 128 for at in range(SPAN)])
        return call(builder, "llvm.x86.vgf2p8affineqb.512", _BYTES, codes, matrix, I8(-BIAS * is_biased))
    signed = builder.select(builder.icmp_signed("<", codes, _BYTES(0)), builder.sub(_BYTES(127), codes), codes)
    return builder.xor(signed, _BYTES(-BIAS)) if is_biased else signed


def _quartets(builder: ir.IRBuilder, rows: list[Value], wider: ir.Type) -> list[Value]:
    """Within every 128 bits, the first quarter of the four rows' lanes, side by side, then the second, and so on."""
    firsts, seconds = (interleave(builder, rows[first], rows[first + 1], wider) for first in (0, 2))
    return [own for pair in zip(firsts, seconds, strict=True) for own in interleave(builder, *pair, WORDS)]


def _exchange(builder: ir.IRBuilder, rows: list[Value]) -> list[Value]:
    """Transpose vectors as a square of 128-bit blocks."""
    rows = list(rows)
    for step in (1, 2)[: len(rows) // 2]:
        size = 4 * step
        for first in (first for first in range(len(rows)) if not first & step):
            low = [lane + (LANES - size) * bool(lane & size) for lane in range(LANES)]
            pair = rows[first], rows[first + step]
            rows[first], rows[first + step] = (shuffle(builder, *pair, [at + by for at in low]) for by in (0, size))
    return rows


def _row_bytes(rows: Memory) -> int:
    return row_bytes(rows.channels, rows.bits)


def _copy_scale(builder: ir.IRBuilder, row: Memory, scales: Memory, place: int) -> None:
    """To working memory, where it stays bfloat16."""
    scale = (row + (_row_bytes(row) - SCALE_BYTES)).read(I16)
    builder.store(scale, builder.gep(builder.bitcast(scales.address, I16.as_pointer()), [I64(place)]), align=2)


@primitive(VECTOR, FLOATS, INT)
def scales_at(builder: ir.IRBuilder, scales: Memory, first: Value) -> Value:
    return (Memory(builder, scales.address, 16) + first).load(LANES)


@primitive(VOID, FLOATS, FLOATS, PointerType, FLOATS)
def lay_keys(builder: ir.IRBuilder, block: Memory, scales: Memory, rows: Memory, table: Memory) -> None:
    """`LANES` rows, along the lanes: `block[quartet of channels, key]`, with `SPAN` keys in a line."""
    keys = [rows + lane * _row_bytes(rows) for lane in range(LANES)]
    for channel in range(0, rows.channels, SPAN):
        levels = [builder.bitcast(_levels(builder, key + channel * rows.bits // 8, table, True), WORDS) for key in keys]
        fours = [_quartets(builder, levels[lane : lane + 4], _DOUBLES) for lane in range(0, LANES, 4)]
        for place, parts in enumerate(zip(*fours, strict=True)):
            for quarter, line in enumerate(_exchange(builder, list(parts))):
                (block + (channel // 4 + 4 * quarter + place) * SPAN).store(line)
    for lane, key in enumerate(keys):
        _copy_scale(builder, key, scales, lane)


@primitive(VOID, FLOATS, INT, FLOATS, PointerType, FLOATS)
def lay_values(
    builder: ir.IRBuilder, block: Memory, stride: Value, scales: Memory, rows: Memory, table: Memory
) -> None:
    """`LANES` rows. Each four give a line for each `SPAN` channels, and the lines of those lie `stride` apart."""
    values = [rows + lane * _row_bytes(rows) for lane in range(LANES)]
    for first, span in product(range(0, LANES, 4), range(rows.channels // SPAN)):
        four = [_levels(builder, own + span * SPAN * rows.bits // 8, table, False) for own in values[first : first + 4]]
        for place, line in enumerate(_quartets(builder, four, _HALVES)):
            (block + builder.mul(I64(span), stride) + (first + place) * LANES).store(line)
    for lane, value in enumerate(values):
        _copy_scale(builder, value, scales, lane)


def _digit_writer(is_signed: bool) -> Any:
    half = 2 ** (DIGIT - 1) * is_signed
    bias = sum(half << DIGIT * digit for digit in range(3))

    @primitive(VECTOR, FLOATS, VECTOR)
    def write(builder: ir.IRBuilder, out: Memory, vector: Value) -> Value:
        """Round `vector`, and return that. Each four lanes leave a quartet for each digit, and a spare one."""
        rounded = call(builder, f"llvm.rint.v{LANES}f32", WIDE, vector)
        digits = numbers = builder.add(builder.fptosi(rounded, WORDS), WORDS(bias))
        if DIGIT < 8:
            parts = [builder.and_(builder.shl(numbers, WORDS(at)), WORDS(127 << 8 * at)) for at in range(3)]
            digits = builder.or_(builder.or_(*parts[:2]), parts[2])
        digits = builder.sub(builder.bitcast(digits, _BYTES), _BYTES(half - 256 * (half > 127)))
        out.store(shuffle(builder, digits, digits, [at // 16 * 16 + at % 4 * 4 + at % 16 // 4 for at in range(SPAN)]))
        return rounded

    return write


write_signed, write_unsigned = _digit_writer(True), _digit_writer(False)
LARGEST_SIGNED, LARGEST_UNSIGNED = ((2**bits - 1) * 4.0**DIGIT for bits in (DIGIT - 1, DIGIT))


def _add_quartets(builder: ir.IRBuilder, sums: Value, unsigned: Value, signed: Value) -> Value:
    if _HAS_VNNI:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, sums, unsigned, signed)
    pairs = _x86(builder, "pairs of bytes", _HALVES, *(builder.bitcast(own, _BYTES) for own in (unsigned, signed)))
    return builder.add(sums, _x86(builder, "pairs of halves", WORDS, pairs, _HALVES(1)))


def _tile(has_signed_digits: bool) -> Any:
    @primitive(VOID, FLOATS, FLOATS, FLOATS, INT)
    def tile(builder: ir.IRBuilder, out: Memory, block: Memory, digits: Memory, lines: Value) -> None:
        """`out[:SPAN]` is the sum over so many `lines` of the block, each times its four numbers."""
        sums = [[cgutils.alloca_once_value(builder, WORDS(0)) for _ in range(4)] for _ in range(3)]
        with rolled(builder, lines) as line:
            vectors = [(block + builder.mul(line, I64(SPAN)) + place * LANES).read(WORDS) for place in range(4)]
            for digit, variables in enumerate(sums):
                word = (digits + builder.shl(line, I64(2)) + digit).read(I32)
                single = builder.insert_element(WORDS(None), word, I32(0))
                factor = shuffle(builder, single, single, [0] * LANES)
                for variable, vector in zip(variables, vectors, strict=True):
                    operands = (vector, factor) if has_signed_digits else (factor, vector)
                    builder.store(_add_quartets(builder, builder.load(variable), *operands), variable)
        for place, by_digit in enumerate(zip(*sums, strict=True)):
            low, middle, high = (builder.sitofp(builder.load(own), WIDE) for own in by_digit)
            base = WIDE(2.0**DIGIT)
            (out + place * LANES).store(multiply_add(builder, multiply_add(builder, high, base, middle), base, low))

    return tile


key_tile, value_tile = _tile(True), _tile(False)
