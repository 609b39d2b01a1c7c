"""How one launch finds the store of every head, and the kernel that writes a step of many tokens there.

Addresses and sizes are arguments of the launch, as tuples with an entry for each group of heads, and a program picks
its own. So no table lives on the device, and a CUDA graph holds all that it needs.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import triton
import triton.language as tl

_WRITE_BLOCK = 32  # tokens


def opaque(number: int) -> int:
    """Triton compiles a tuple's integer in if it is 1, and notes if 16 divides it. This form is never either."""
    return 2 * number + 3


@triton.jit
def pick(entries: tl.tuple, number: tl.tensor) -> tl.tensor:
    chosen = entries[0]
    for other in tl.static_range(1, len(entries)):
        chosen = tl.where(number == other, entries[other], chosen)
    return chosen


@triton.jit
def pick_number(entries: tl.tuple, number: tl.tensor) -> tl.tensor:
    """Of `opaque` integers."""
    return (pick(entries, number) - 3) >> 1


@lru_cache(maxsize=4096)
def _seats(owners: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    places = [owners[:head].count(owner) for head, owner in enumerate(owners)]
    return tuple(tuple(map(opaque, numbers)) for numbers in (owners, places, map(owners.count, owners)))


def seats_of(owners: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """For each KV head: its group, which `owners` gives, its place there, and the group's size."""
    return _seats(tuple(owners))


@triton.jit
def find_seat(seats: tl.tuple, row: tl.tensor, kv_head: tl.tensor) -> tl.tuple:
    """A head's group, and how many heads of all rows lie before it in that group's stores."""
    before = row.to(tl.int64) * pick_number(seats[2], kv_head) + pick_number(seats[1], kv_head)
    return pick_number(seats[0], kv_head), before


def stores_of(states: Sequence[torch.Tensor]) -> tuple[tuple, ...]:
    """From each group's keys and values in turn: all the keys, all the values, and their slots."""
    keys = tuple(states[::2])
    return keys, tuple(states[1::2]), tuple([opaque(store.shape[2]) for store in keys])


@triton.jit
def open_store(stores: tl.tuple, group: tl.tensor, before: tl.tensor, head_dim: tl.constexpr) -> tl.tuple:
    """One head's keys, values and slots."""
    slots = pick_number(stores[2], group)
    first = before * slots * head_dim
    return pick(stores[0], group) + first, pick(stores[1], group) + first, slots


@triton.jit
def slot_of(token: tl.tensor, slots: tl.tensor, sinks: tl.tensor) -> tl.tensor:
    """A store that keeps everything is a ring that has not yet wrapped, so this serves both."""
    return tl.where(token < sinks, token, sinks + (token - sinks) % tl.maximum(slots - sinks, 1))


@triton.jit
def head_of(states: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where one head of `[batch, heads, ...]` begins."""
    return states + row.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


def row_stride(tensor: torch.Tensor) -> int:
    """Of `[batch or 1, ...]`."""
    return tensor.stride(0) if len(tensor) > 1 else 0


def padded(size: int) -> int:
    """A block's side is a power of two, and in a product at least 16."""
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit(do_not_specialize=["index_stride", "real_stride", "width", "sinks"])
def write_kernel(
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    index: tl.tensor,
    index_stride: tl.tensor,
    real: tl.tensor,
    real_stride: tl.tensor,
    seats: tl.tuple,
    stores: tl.tuple,
    width: tl.tensor,
    sinks: tl.tensor,
    head_dim: tl.constexpr,
    channels: tl.constexpr,
    block: tl.constexpr,
) -> None:
    kv_head, row = tl.program_id(1), tl.program_id(2)
    group, before = find_seat(seats, row, kv_head)
    held_keys, held_values, slots = open_store(stores, group, before, head_dim)
    column, channel = tl.program_id(0) * block + tl.arange(0, block), tl.arange(0, channels)[None, :]
    token = tl.load(index + row * index_stride).to(tl.int32) + column
    heir = column + tl.maximum(slots - sinks, 1)  # the next column with the same slot
    is_real = tl.load(real + row * real_stride + column, column < width, 0) != 0
    is_last = tl.load(real + row * real_stride + heir, heir < width, 0) == 0
    kept = (is_real & (is_last | (token < sinks)))[:, None] & (channel < head_dim)
    target, source = slot_of(token, slots, sinks).to(tl.int64)[:, None] * head_dim, column.to(tl.int64)[:, None]
    key = tl.load(head_of(keys, key_strides, row, kv_head) + source * key_strides[2] + channel, kept)
    value = tl.load(head_of(values, value_strides, row, kv_head) + source * value_strides[2] + channel, kept)
    tl.store(held_keys + target + channel, key, kept)
    tl.store(held_values + target + channel, value, kept)


def with_strides(*tensors: torch.Tensor) -> list:
    """Each `[batch, heads, tokens, head_dim]` tensor with its channels side by side, and then its other strides."""
    arguments: list = []
    for tensor in tensors:
        dense = tensor if tensor.stride(3) == 1 else tensor.contiguous()
        arguments += [dense, dense.stride()[:3]]
    return arguments


def write(
    keys: torch.Tensor,
    values: torch.Tensor,
    index: torch.Tensor,
    real: torch.Tensor,
    owners: Sequence[int],
    stores: Sequence[torch.Tensor],
    sinks: int,
) -> None:
    """Put the real tokens that each group keeps in its `stores`, which have room. The arguments are as in `decode`."""
    batch, kv_heads, width, head_dim = keys.shape
    with torch.cuda.device_of(keys):
        write_kernel[triton.cdiv(width, _WRITE_BLOCK), kv_heads, batch](
            *with_strides(keys, values),
            *(index, row_stride(index), real, row_stride(real)),
            *(seats_of(owners), stores_of(stores), width, sinks, head_dim, padded(head_dim), _WRITE_BLOCK),
        )
