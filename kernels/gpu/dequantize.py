"""Rows of low-bit codes as vectors, in registers, and back. `quantization_strata.py` defines the row."""

import torch
import triton
import triton.language as tl

SCALE_BYTES = tl.constexpr(2)
MOST_LEVELS = tl.constexpr(256)
_LARGEST_SCALE = tl.constexpr(torch.finfo(torch.bfloat16).max)


@triton.jit
def row_bytes(bits: tl.tensor, head_dim: tl.constexpr) -> tl.tensor:
    return (head_dim * bits + 7) // 8 + SCALE_BYTES


@triton.jit
def read_rows(
    rows: tl.tensor,
    wanted: tl.tensor,
    levels: tl.tensor,
    bits: tl.tensor,
    head_dim: tl.constexpr,
    channels: tl.constexpr,
) -> tl.tensor:
    """`[keys, channels]` in float32, from the rows' addresses. Rows that are not `wanted` are not read, and give 0.

    `bits` is not compiled in, so that heads of all widths share one kernel: at any width, eight codes are a word of
    `bits` whole bytes.
    """
    size = row_bytes(bits, head_dim) - SCALE_BYTES
    first = tl.arange(0, channels // 8)[None, :] * bits
    word = tl.zeros([rows.shape[0], channels // 8], tl.uint64)
    for place in tl.static_range(8):
        is_part = wanted[:, None] & (first + place < tl.minimum(first + bits, size))
        word |= tl.load(rows[:, None] + first + place, is_part, 0).to(tl.uint64) << (8 * place)
    shifts = (tl.arange(0, 8) * bits).to(tl.uint64)
    codes = (word[:, :, None] >> shifts[None, None, :]).to(tl.int32) & ((1 << bits) - 1)
    vectors = tl.load(levels + tl.reshape(codes, [rows.shape[0], channels]))
    low, high = tl.load(rows + size, wanted, 0).to(tl.uint32), tl.load(rows + size + 1, wanted, 0).to(tl.uint32)
    vectors *= ((low << 16) | (high << 24)).to(tl.float32, bitcast=True)[:, None]
    if channels > head_dim:
        vectors = tl.where(tl.arange(0, channels)[None, :] < head_dim, vectors, 0)
    return vectors


@triton.jit
def write_rows(
    rows: tl.tensor,
    wanted: tl.tensor,
    vectors: tl.tensor,
    levels: tl.tensor,
    bits: tl.tensor,
    head_dim: tl.constexpr,
) -> None:
    """Encode `vectors`, `[keys, channels]` in float32 and 0 past `head_dim`, to the rows' addresses."""
    is_channel, half = tl.arange(0, vectors.shape[1])[None, :] < head_dim, 1 << (bits - 1)
    peak = tl.max(tl.abs(vectors), 1)  # divided out first, or the squares could overflow
    shrunk = tl.abs(vectors) / tl.where(peak == 0, 1, peak)[:, None]
    length = tl.sqrt(tl.sum(shrunk * shrunk, 1))
    shrunk /= tl.maximum(length, 1)[:, None]
    sizes = tl.zeros(vectors.shape, tl.int32)
    for power in tl.static_range(6, -1, -1):  # a binary search among the positive levels
        tried = sizes + (1 << power)
        edge = (tl.load(levels + tried - 1) + tl.load(levels + tried)) / 2
        sizes = tl.where((tried < half) & (edge < shrunk), tried, sizes)
    chosen = tl.where(is_channel, tl.load(levels + sizes), 0)
    scale = tl.minimum(peak * (length / tl.sqrt(tl.sum(chosen * chosen, 1))), _LARGEST_SCALE)
    codes = tl.reshape(sizes + tl.where(vectors < 0, half, 0), [vectors.shape[0], vectors.shape[1] // 8, 8])
    words = tl.sum(codes.to(tl.uint64) << (tl.arange(0, 8) * bits).to(tl.uint64)[None, None, :], 2)
    size, first = row_bytes(bits, head_dim) - SCALE_BYTES, tl.arange(0, vectors.shape[1] // 8)[None, :] * bits
    for place in tl.static_range(8):
        is_part = wanted[:, None] & (first + place < tl.minimum(first + bits, size))
        tl.store(rows[:, None] + first + place, (words >> (8 * place)).to(tl.uint8), is_part)
    word = scale.to(tl.uint32, bitcast=True)
    word += 0x7FFF + ((word >> 16) & 1)  # to the nearest bfloat16, and ties to even
    tl.store(rows + size, (word >> 16).to(tl.uint8), wanted)
    tl.store(rows + size + 1, (word >> 24).to(tl.uint8), wanted)
