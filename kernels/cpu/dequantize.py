"""Reading quantized rows: from codes to their levels, in registers.

A row has its codes, lowest bits first, and then a bfloat16 scale. A code's top bit is its sign.
A table holds the level of each code, repeated until it fills a vector.
That of 8 bits goes on with four planes: the first byte of each positive level, the second byte of each, and so on.
"""

from dataclasses import dataclass, replace

import torch
from llvmlite import ir

from strata.kernels.cpu.compiling import helper
from strata.kernels.cpu.intrinsics import (
    F32,
    FLOAT,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INT,
    VECTOR,
    WIDE,
    WORDS,
    Memory,
    Pointer,
    PointerType,
    Value,
    address_in,
    bits_of,
    call,
    primitive,
    shuffle,
)
from strata.kernels.cpu.machine import FEATURES, IS_AMD, LANES

SCALE_BYTES = 2
_HAS_512 = LANES == 16 and "avx512f" in FEATURES
# The largest table that is quicker to search in registers than in memory.
_IN_REGISTERS = 128 if _HAS_512 else 32 if LANES == 8 and "avx2" in FEATURES else 0
_WITH_SIGNS = 32 if _HAS_512 else 16  # of a larger table only the positive half is searched
HAS_BYTE_LOOKUP = _HAS_512 and "avx512vbmi" in FEATURES
_BYTES, _PAIRS = ir.VectorType(I8, 64), ir.VectorType(I16, 32)


def table(levels: torch.Tensor) -> torch.Tensor:
    if len(levels) < 256:
        return levels.repeat(max(LANES // len(levels), 1))
    planes = levels[:128].view(torch.uint8).view(128, 4).T.flatten()
    return torch.cat([levels, planes.view(torch.float32)])


def _read(builder: ir.IRBuilder, address: Value, kind: ir.Type) -> Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _has_bit(builder: ir.IRBuilder, codes: Value, bit: int) -> Value:
    return builder.icmp_unsigned("!=", builder.and_(codes, WORDS(bit)), WORDS(0))


def _permute(builder: ir.IRBuilder, levels: Memory, size: int, codes: Value) -> Value:
    """Each lane's entry among the first `size`, by the low bits of its code."""
    if size <= LANES:
        name = "llvm.x86.avx512.permvar.sf.512" if _HAS_512 else "llvm.x86.avx2.permps"
        return call(builder, name, WIDE, levels.load(LANES), codes)
    if size == 2 * LANES and _HAS_512:
        name = "llvm.x86.avx512.vpermi2var.ps.512"
        return call(builder, name, WIDE, levels.load(LANES), codes, (levels + LANES).load(LANES))
    low, high = (_permute(builder, levels + first, size // 2, codes) for first in (0, size // 2))
    return builder.select(_has_bit(builder, codes, size // 2), high, low)


def interleave(builder: ir.IRBuilder, low: Value, high: Value, kind: ir.Type) -> list[Value]:
    """Join two vectors' lanes to wider ones: from the first half of every 128 bits, and from the second."""
    lanes = low.type.count
    size = 4 * lanes // LANES  # lanes in 128 bits
    halves = (
        [block + lane for block in range(first, lanes, size) for lane in range(size // 2)] for first in (0, size // 2)
    )
    picks = ([lane + other for lane in half for other in (0, lanes)] for half in halves)
    return [builder.bitcast(shuffle(builder, low, high, pick), kind) for pick in picks]


def _look_up_bytes(builder: ir.IRBuilder, levels: Memory, address: Value) -> list[Value]:
    """The levels of 64 codes of 8 bits, a plane at a time. That takes half the instructions of `_permute`."""
    words = _read(builder, address, WORDS)
    undone = [4 * (word % 4) + word // 4 for word in range(16)]  # the order that interleaving twice takes back
    codes, planes = builder.bitcast(shuffle(builder, words, words, undone), _BYTES), []
    is_high = builder.icmp_unsigned("!=", builder.and_(codes, _BYTES(64)), _BYTES(0))
    for first in range(256, 384, 32):
        high, low = (builder.bitcast((levels + (first + half)).load(LANES), _BYTES) for half in (LANES, 0))
        if IS_AMD:  # there, a search of two registers is quicker than two searches
            planes.append(call(builder, "llvm.x86.avx512.vpermi2var.qi.512", _BYTES, low, codes, high))
        else:
            found = (call(builder, "llvm.x86.avx512.permvar.qi.512", _BYTES, half, codes) for half in (high, low))
            planes.append(builder.select(is_high, *found))
    planes[3] = builder.or_(planes[3], builder.and_(codes, _BYTES(-128)))
    lows, highs = (interleave(builder, planes[first], planes[first + 1], _PAIRS) for first in (0, 2))
    return [vector for pair in zip(lows, highs, strict=True) for vector in interleave(builder, *pair, WIDE)]


@dataclass(frozen=True)
class Codes:
    """A quantized row, which the code that emits instructions reads as it would a `Memory`. It leaves out the scale."""

    builder: ir.IRBuilder
    row: Value
    levels: Memory
    bits: int
    channel: Value = I64(0)

    def __add__(self, offset: Value) -> "Codes":
        offset = I64(offset) if isinstance(offset, int) else offset
        return replace(self, channel=self.builder.add(self.channel, offset))

    @property
    def _per_word(self) -> int:
        """Codes that are read at once."""
        return min(LANES, 16 if self.bits == 2 else 8 if self.bits <= 4 else 4)

    def _word(self, first: int) -> tuple[Value, list[int]]:
        """32 bits with the codes from a lane on, and where each begins. They never reach past the row's scale."""
        builder, count = self.builder, self._per_word
        bit = builder.mul(builder.add(self.channel, I64(first)), I64(self.bits))
        address = builder.add(self.row, builder.lshr(bit, I64(3)))
        word = _read(builder, address, I32) if count * self.bits > 8 else builder.zext(_read(builder, address, I8), I32)
        if LANES < 8:  # a vector may then begin within a byte
            word = builder.lshr(word, builder.trunc(builder.and_(bit, I64(7)), I32))
        return word, [first * self.bits % 8 + place * self.bits for place in range(count)]

    def _spread(self) -> Value:
        """A code in the low bits of each lane. A byte's sign fills the bits above it, and otherwise they are junk."""
        builder, joined = self.builder, None
        shifts: list[int] = []
        if self.bits == 8:
            return builder.sext(_read(builder, builder.add(self.row, self.channel), ir.VectorType(I8, LANES)), WORDS)
        for first in range(0, LANES, self._per_word):
            word, places = self._word(first)
            single = builder.insert_element(WORDS(None), word, I32(0))
            words = shuffle(builder, single, single, [0] * LANES)
            picks = [lane + LANES * (lane >= first) for lane in range(LANES)]
            joined, shifts = words if joined is None else shuffle(builder, joined, words, picks), shifts + places
        return builder.lshr(joined, WORDS(shifts))

    def _from_memory(self) -> Value:
        builder, levels = self.builder, WIDE(None)
        for lane in range(LANES):
            if self.bits == 8:
                code = _read(builder, builder.add(self.row, builder.add(self.channel, I64(lane))), I8)
            else:
                word, places = self._word(lane - lane % self._per_word)
                code = builder.and_(builder.lshr(word, I32(places[lane % self._per_word])), I32(2**self.bits - 1))
            levels = builder.insert_element(levels, (self.levels + builder.zext(code, I64)).load(), I32(lane))
        return levels

    def load(self, lanes: int) -> Value:
        """The levels of `LANES` codes, from a channel that is a multiple of that."""
        assert lanes == LANES
        builder, has_signs = self.builder, 2**self.bits <= _WITH_SIGNS
        size = 2 ** (self.bits if has_signs else self.bits - 1)
        if size > _IN_REGISTERS:
            return self._from_memory()
        codes = self._spread()
        levels = _permute(builder, self.levels, size, codes)
        if has_signs:
            return levels
        signs = builder.and_(codes if self.bits == 8 else builder.shl(codes, WORDS(32 - self.bits)), WORDS(-(2**31)))
        return builder.bitcast(builder.or_(builder.bitcast(levels, WORDS), signs), WIDE)

    def prefetch(self, distance: Value) -> None:
        Memory(self.builder, self.builder.inttoptr(self.row, I8.as_pointer()), 8).prefetch(distance)

    def load_run(self, lanes: int, vectors: int) -> list[Value]:
        if HAS_BYTE_LOOKUP and (self.bits, vectors) == (8, 4):
            return _look_up_bytes(self.builder, self.levels, self.builder.add(self.row, self.channel))
        return [(self + vector * lanes).load(lanes) for vector in range(vectors)]


@primitive(FLOAT, INT)
def scale_at(builder: ir.IRBuilder, address: Value) -> Value:
    return builder.bitcast(builder.shl(builder.zext(_read(builder, address, I16), I32), I32(16)), F32)


@primitive(INT, INT)
def byte_at(builder: ir.IRBuilder, address: Value) -> Value:
    return builder.zext(_read(builder, address, I8), I64)


@primitive(VECTOR, PointerType, FLOATS, INT)
def levels_at(builder: ir.IRBuilder, row: Memory, levels: Memory, channel: Value) -> Value:
    return Codes(builder, address_in(builder, row), levels, row.bits, channel).load(LANES)


@helper
def row_bytes(head_dim: int, bits: int) -> int:
    return -(-head_dim * bits // 8) + SCALE_BYTES


@helper
def scale_of(row: Pointer, head_dim: int) -> float:
    return scale_at(address_in(row) + row_bytes(head_dim, bits_of(row)) - SCALE_BYTES)


@helper
def value_at(row: Pointer, levels: Pointer, head_dim: int, channel: int) -> float:
    """One channel of a row, with its scale."""
    bits = bits_of(row)
    byte, shift = address_in(row) + channel * bits // 8, channel * bits % 8
    return levels[(byte_at(byte) | byte_at(byte + 1) << 8) >> shift & (1 << bits) - 1] * scale_of(row, head_dim)
