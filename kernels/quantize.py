"""Filling a quantized cache: the change of basis, and the codes of the tokens that leave the exact window."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir

from strata.kernels.compiling import helper, kernel
from strata.kernels.dequantize import SCALE_BYTES, byte_at, row_bytes
from strata.kernels.intrinsics import (
    FLOAT,
    I8,
    I16,
    INT,
    VOID,
    Floats,
    Pointer,
    Value,
    bfloat16_bits,
    pointer_like,
    primitive,
    reader,
    rounded_like,
)
from strata.kernels.kv_cache import (
    Attention,
    find_head,
    find_quantized,
    place_of,
    quantized_count,
    quantized_window,
    read_attention,
    slot_of,
)
from strata.kernels.linear import add_products
from strata.kernels.schedule import Stage

_VECTORS = 48  # of a task
_LARGEST_SCALE = torch.finfo(torch.bfloat16).max


class _BasisChange(NamedTuple):
    states: Floats
    matrix: Floats
    vectors: int
    head_dim: int
    centered_heads: int  # 0 takes no centers
    part: int


_read_basis_change = reader(_BasisChange)


@kernel
def _change_basis(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_basis_change(arguments)
    count, states = min(_VECTORS, job.vectors - task * _VECTORS), job.states + task * _VECTORS * job.head_dim
    for place in range(count * job.head_dim):
        scratch[place], states[place] = states[place], 0.0
    for vector in range(count if job.centered_heads else 0):
        head, given = (task * _VECTORS + vector) % job.centered_heads, scratch + vector * job.head_dim
        center = pointer_like(scratch, layer[job.part]) + head * job.head_dim
        for channel in range(job.head_dim):
            given[channel] -= center[channel]
    add_products(states, job.head_dim, scratch, count, job.matrix, job.head_dim, job.head_dim)


def basis_stage(states: torch.Tensor, matrix: torch.Tensor, centers: int | None = None, waits: bool = True) -> Stage:
    """Multiply each head of `states` by the transpose of `matrix`, in place.

    `centers` is where a layer's row has the address of a vector for each head, which is taken from it first.
    """
    head_dim = len(matrix)
    heads, vectors = 0 if centers is None else states.shape[1] // head_dim, states.numel() // head_dim
    job = _BasisChange(states, matrix, vectors, head_dim, heads, centers or 0)
    return Stage(_change_basis, job, -(-vectors // _VECTORS), _VECTORS * head_dim, waits)


@primitive(VOID, INT, FLOAT)
def _set_scale(builder: ir.IRBuilder, address: Value, scale: Value) -> None:
    word = builder.trunc(bfloat16_bits(builder, scale), I16)
    builder.store(word, builder.inttoptr(address, I16.as_pointer()), align=1)


@primitive(VOID, INT, INT)
def _set_byte(builder: ir.IRBuilder, address: Value, value: Value) -> None:
    builder.store(builder.trunc(value, I8), builder.inttoptr(address, I8.as_pointer()))


@helper
def _quantize_row(row: int, vector: Pointer, levels: Pointer, bits: int, head_dim: int) -> None:
    """The lengths are taken in float64, where no square overflows."""
    squares = chosen = 0.0
    for channel in range(head_dim):
        squares += np.float64(vector[channel]) ** 2
    factor, word, filled, byte = 2 / math.sqrt(squares) if squares > 0 else 0.0, 0, 0, row
    for channel in range(head_dim):
        twice, size = np.float32(abs(vector[channel]) * factor), 0
        for bit in range(bits - 2, -1, -1):
            size += (twice > levels[size + (1 << bit) - 1] + levels[size + (1 << bit)]) << bit
        chosen += levels[size] ** 2
        word |= (size + ((vector[channel] < 0) << bits - 1)) << filled
        filled += bits
        _set_byte(byte, word)
        if filled >= 8:
            word, filled, byte = word >> 8, filled - 8, byte + 1
    _set_byte(byte, word)  # what is left. If nothing is, the scale overwrites it.
    scale = math.sqrt(squares / chosen)
    _set_scale(row + row_bytes(head_dim, bits) - SCALE_BYTES, _LARGEST_SCALE if scale > _LARGEST_SCALE else scale)


@helper
def find_leaving(job: Attention, row: int, head: int, number: int) -> tuple[int, int]:
    """The key and the value of a token that this step quantizes."""
    key_size, value_size = row_bytes(job.head_dim, job.key_bits), row_bytes(job.head_dim, job.value_bits)
    place = (row * job.kv_heads + head) * job.width + number - quantized_count(job, job.starts[row])
    return job.leaving + place * (key_size + value_size), job.leaving + place * (key_size + value_size) + key_size


@kernel
def _quantize(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, block = divmod(task, -(-job.width // _VECTORS))
    row, head = divmod(pair, job.kv_heads)
    window, keys, values = find_head(job, layer, row, head, stored)
    first = quantized_count(job, job.starts[row]) + block * _VECTORS
    end = min(first + _VECTORS, quantized_count(job, job.ends[row])) if quantized_window(job, window) else first
    for number in range(first, end):
        index, key, value = number + job.sinks, scratch, scratch + job.head_dim
        if index < job.starts[row]:
            slot = slot_of(job, window, index) * job.head_dim
            for channel in range(job.head_dim):
                key[channel], value[channel] = keys[slot + channel], values[slot + channel]
        else:  # it leaves in the step that brings it, and is rounded as if it had been stored
            slot = place_of(job, row, head, index)
            for channel in range(job.head_dim):
                key[channel] = rounded_like(stored, job.keys[slot + channel])
                value[channel] = rounded_like(stored, job.values[slot + channel])
        key_row, value_row = find_leaving(job, row, head, number)
        _quantize_row(key_row, key, job.key_levels, job.key_bits, job.head_dim)
        _quantize_row(value_row, value, job.value_levels, job.value_bits, job.head_dim)


def quantize_stage(job: Attention) -> Stage:
    """Encode the tokens that leave the exact window into `leaving`. It must come before the cache is written."""
    return Stage(_quantize, job, job.batch * job.kv_heads * -(-job.width // _VECTORS), 2 * job.head_dim)


@kernel
def _write_quantized(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    row, head = divmod(task, job.kv_heads)
    window, end = (
        quantized_window(job, find_head(job, layer, row, head, stored)[0]),
        quantized_count(job, job.ends[row]),
    )
    key_size, value_size = row_bytes(job.head_dim, job.key_bits), row_bytes(job.head_dim, job.value_bits)
    keys, values = find_quantized(job, layer, row, head, key_size, value_size)
    for number in range(max(quantized_count(job, job.starts[row]), end - window), end):
        key, value = find_leaving(job, row, head, number)
        for byte in range(key_size):
            _set_byte(keys + number % window * key_size + byte, byte_at(key + byte))
        for byte in range(value_size):
            _set_byte(values + number % window * value_size + byte, byte_at(value + byte))


def write_quantized_stage(job: Attention) -> Stage:
    """Move `leaving` to the quantized stores."""
    return Stage(_write_quantized, job, job.batch * job.kv_heads)
