"""Rows of low-bit codes as vectors, in registers. `quantization_strata.py` defines the row."""

import triton
import triton.language as tl

SCALE_BYTES = tl.constexpr(2)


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
        is_part = wanted[:, None] & (place < bits) & (first + place < size)
        word |= tl.load(rows[:, None] + first + place, is_part, 0).to(tl.uint64) << (8 * place)
    shifts = (tl.arange(0, 8) * bits).to(tl.uint64)
    codes = (word[:, :, None] >> shifts[None, None, :]).to(tl.int32) & ((1 << bits) - 1)
    vectors = tl.load(levels + tl.reshape(codes, [rows.shape[0], channels]))
    low, high = tl.load(rows + size, wanted, 0).to(tl.uint32), tl.load(rows + size + 1, wanted, 0).to(tl.uint32)
    vectors *= ((low << 16) | (high << 24)).to(tl.float32, bitcast=True)[:, None]
    if channels > head_dim:
        vectors = tl.where(tl.arange(0, channels)[None, :] < head_dim, vectors, 0)
    return vectors
