"""Finding rows in a serving engine's pages, and the kernel that writes a step there, exact and as codes.

`kernels/pages.py` says how pages are laid out. Block tables and lengths are read on the device, so a CUDA graph can
replay a launch for any batch in which no request has more queries.
"""

import triton
import triton.language as tl

from strata.kernels.gpu.dequantize import MOST_LEVELS, row_bytes, write_rows
from strata.kernels.gpu.quantized import phases
from strata.kernels.gpu.softmax import product
from strata.kernels.gpu.stores import pick, pick_number

# A head's row of fields: its two windows, its keys' and its values' bits, or 0, and then two seats, the exact one
# first. A seat is a block size, and the offsets of the keys and of the values.
EXACT_WINDOW, WINDOW, BITS, SEATS, FIELDS = (tl.constexpr(place) for place in (0, 1, 2, 4, 10))
UNIT = tl.constexpr(16)  # offsets and pages count so many bytes, which tells the compiler that rows are aligned
_SLICE = tl.constexpr(16)  # rows of a matrix at a time


@triton.jit
def open_seat(
    tables: tl.tuple, fields: tl.tensor, kv_head: tl.tensor, request: tl.tensor, tier: tl.constexpr
) -> tl.tuple:
    """A head's exact tokens for tier 0, and its quantized ones for 1: the request's blocks, and the seat's fields.

    `tables` has for each tier every head's block table, and the entries of a request there.
    """
    blocks = pick(tables[tier][0], kv_head) + request.to(tl.int64) * pick_number(tables[tier][1], kv_head)
    seat = fields + SEATS + 3 * tier
    return blocks, tl.load(seat), tl.load(seat + 1), tl.load(seat + 2)


@triton.jit
def find_rows(
    pages: tl.tensor, page_units: tl.tensor, seat: tl.tuple, token: tl.tensor, wanted: tl.tensor, sizes: tl.tuple
) -> tl.tuple:
    """The addresses of some tokens' keys and values, whose `sizes` count as `pages` does, and which have a block."""
    blocks, block_size, keys, values = seat
    unit: tl.constexpr = UNIT * 8 // pages.dtype.element_ty.primitive_bitwidth
    block = tl.load(blocks + token // block_size, wanted, 0)
    page, slot = block.to(tl.int64) * page_units, token % block_size
    return pages + (page + keys) * unit + slot * sizes[0], pages + (page + values) * unit + slot * sizes[1], block > 0


@triton.jit
def open_request(query_starts: tl.tensor, lengths: tl.tensor, request: tl.tensor) -> tl.tuple:
    """Its first token among the step's, how many it has there, and the position of that first one."""
    first = tl.load(query_starts + request)
    count = tl.load(query_starts + request + 1) - first
    start = tl.load(lengths + request) - count
    return first, tl.where(start < 0, 0, count), start


@triton.jit
def _in_basis(
    rows: tl.tensor, wanted: tl.tensor, basis: tl.tensor, head_dim: tl.constexpr, channels: tl.constexpr
) -> tl.tensor:
    """`[rows, channels]` in float32: the vectors at these addresses, times `basis`."""
    channel, changed = tl.arange(0, channels)[None, :], tl.zeros([rows.shape[0], channels], tl.float32)
    for first in tl.range(0, head_dim, _SLICE, num_stages=1):
        inner = first + tl.arange(0, _SLICE)
        vectors = tl.load(rows[:, None] + inner[None, :], wanted[:, None] & (inner[None, :] < head_dim), 0)
        is_entry = (inner[:, None] < head_dim) & (channel < head_dim)
        changed = product(
            vectors.to(tl.float32), tl.load(basis + inner[:, None] * head_dim + channel, is_entry, 0), changed
        )
    return changed


@triton.jit
def _turning_mean(
    token: tl.tensor,
    frequencies: tl.tensor,
    means: tl.tensor,
    frequency_count: tl.constexpr,
    head_dim: tl.constexpr,
    channels: tl.constexpr,
) -> tl.tensor:
    channel, mean = tl.arange(0, channels)[None, :], tl.zeros([token.shape[0], channels], tl.float32)
    for first in tl.range(0, frequency_count, _SLICE, num_stages=1):
        number = first + tl.arange(0, _SLICE)
        cos, sin = phases(tl.load(frequencies + number, number < frequency_count, 0)[None, :], token[:, None])
        of_cos = means + number[:, None] * head_dim + channel
        is_entry = (number[:, None] < frequency_count) & (channel < head_dim)
        mean = product(cos, tl.load(of_cos, is_entry, 0), mean)
        mean = product(sin, tl.load(of_cos + frequency_count * head_dim, is_entry, 0), mean)
    return mean


@triton.jit(do_not_specialize=["page_units"])
def write_pages_kernel(
    keys: tl.tensor,
    key_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    exact_pages: tl.tensor,
    pages: tl.tensor,
    page_units: tl.tensor,
    tables: tl.tuple,
    heads: tl.tensor,
    codes: tl.tuple,
    head_dim: tl.constexpr,
    channels: tl.constexpr,
    frequency_count: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A program takes a `block` of one request's new tokens, for one head."""
    kv_head, request = tl.program_id(1), tl.program_id(2)
    first, count, start = open_request(query_starts, lengths, request)
    if tl.program_id(0) * block >= count:
        return
    column, channel = tl.program_id(0) * block + tl.arange(0, block), tl.arange(0, channels)[None, :]
    fields, token, is_new = heads + kv_head * FIELDS, start + column, column < count
    new_keys = keys + (first + column).to(tl.int64) * key_stride + kv_head * head_dim
    new_values = values + (first + column).to(tl.int64) * value_stride + kv_head * head_dim

    seat = open_seat(tables, fields, kv_head, request, 0)
    key_rows, value_rows, has_block = find_rows(exact_pages, page_units, seat, token, is_new, (head_dim, head_dim))
    kept = has_block[:, None] & (channel < head_dim)
    tl.store(key_rows[:, None] + channel, tl.load(new_keys[:, None] + channel, kept), kept)
    tl.store(value_rows[:, None] + channel, tl.load(new_values[:, None] + channel, kept), kept)

    if codes is not None:
        key_bits, value_bits = tl.load(fields + BITS), tl.load(fields + BITS + 1)
        if key_bits > 0:
            levels, frequencies, key_means, value_means, bases = codes
            levels += 2 * kv_head * MOST_LEVELS
            bases += 2 * kv_head * head_dim * head_dim
            sizes = row_bytes(key_bits, head_dim), row_bytes(value_bits, head_dim)
            coded_seat = open_seat(tables, fields, kv_head, request, 1)
            key_codes, value_codes, is_coded = find_rows(pages, page_units, coded_seat, token, is_new, sizes)
            means = key_means + 2 * kv_head * frequency_count * head_dim
            key = _in_basis(new_keys, is_new, bases, head_dim, channels)
            key -= _turning_mean(token, frequencies, means, frequency_count, head_dim, channels)
            write_rows(key_codes, is_coded, key, levels, key_bits, head_dim)
            value = _in_basis(new_values, is_new, bases + head_dim * head_dim, head_dim, channels)
            value -= tl.load(value_means + kv_head * head_dim + channel, channel < head_dim, 0)
            write_rows(value_codes, is_coded, value, levels + MOST_LEVELS, value_bits, head_dim)
