"""Filling a quantized cache: the codes of the tokens that leave the exact window."""

import math
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils

from strata.kernels.cpu.codec import Code, find_code, find_matrices
from strata.kernels.cpu.compiling import helper, kernel
from strata.kernels.cpu.dequantize import SCALE_BYTES, row_bytes
from strata.kernels.cpu.intrinsics import (
    FLOAT,
    FLOATS,
    I8,
    I16,
    INT,
    VECTOR,
    VOID,
    WIDE,
    WORDS,
    Memory,
    Pointer,
    Value,
    bfloat16_bits,
    copy_bytes,
    load,
    primitive,
    splat,
    store,
)
from strata.kernels.cpu.kv_cache import (
    Attention,
    Head,
    find_head,
    find_quantized,
    gather,
    quantized_count,
    read_attention,
)
from strata.kernels.cpu.linear import add_weighted, clear
from strata.kernels.cpu.machine import LANES
from strata.kernels.cpu.schedule import Stage
from strata.kernels.cpu.turning import write_phases

VECTORS = 48  # of a task
_LARGEST_SCALE = torch.finfo(torch.bfloat16).max


@primitive(VOID, INT, FLOAT)
def _set_scale(builder: ir.IRBuilder, address: Value, scale: Value) -> None:
    word = builder.trunc(bfloat16_bits(builder, scale), I16)
    builder.store(word, builder.inttoptr(address, I16.as_pointer()), align=1)


@primitive(VOID, INT, INT)
def _set_byte(builder: ir.IRBuilder, address: Value, value: Value) -> None:
    builder.store(builder.trunc(value, I8), builder.inttoptr(address, I8.as_pointer()))


@primitive(VECTOR, VECTOR, FLOATS, INT)
def _count_below(builder: ir.IRBuilder, vector: Value, edges: Memory, count: Value) -> Value:
    """For each lane, how many of the `edges` are smaller."""
    counts = cgutils.alloca_once_value(builder, WORDS(0))
    with cgutils.for_range(builder, count) as loop:
        is_above = builder.fcmp_ordered(">", vector, splat(builder, (edges + loop.index).load()))
        builder.store(builder.add(builder.load(counts), builder.zext(is_above, WORDS)), counts)
    return builder.sitofp(builder.load(counts), WIDE)


@helper
def quantize_row(row: int, vector: Pointer, code: Code, head_dim: int, sizes: Pointer) -> None:
    """The lengths are taken in float64, where no square overflows. `sizes` is working memory."""
    squares = chosen = 0.0
    for channel in range(head_dim):
        squares += np.float64(vector[channel]) ** 2
    factor, word, filled, byte = 1 / math.sqrt(squares) if squares > 0 else 0.0, 0, 0, row
    for channel in range(head_dim):
        sizes[channel] = np.float32(abs(vector[channel]) * factor)
    for channel in range(0, head_dim, LANES):
        store(sizes + channel, _count_below(load(sizes + channel), code.edges, (1 << code.bits - 1) - 1))
    for channel in range(head_dim):
        size = int(sizes[channel])
        chosen += code.levels[size] ** 2
        word |= (size + ((vector[channel] < 0) << code.bits - 1)) << filled
        filled += code.bits
        _set_byte(byte, word)
        if filled >= 8:
            word, filled, byte = word >> 8, filled - 8, byte + 1
    _set_byte(byte, word)  # what is left. If nothing is, the scale overwrites it.
    scale = math.sqrt(squares / chosen)
    _set_scale(row + row_bytes(head_dim, code.bits) - SCALE_BYTES, _LARGEST_SCALE if scale > _LARGEST_SCALE else scale)


@helper
def leaving_size(head_dim: int) -> int:
    """The bytes that `leaving` has for a row of any width."""
    return row_bytes(head_dim, 8)


@helper
def find_leaving(job: Attention, head: Head, number: int, which: int) -> int:
    """Of a token that this step quantizes: its key for 0, and its value for 1."""
    pair, token = head.row * job.kv_heads + head.number, number - quantized_count(job, head, job.starts[head.row])
    return job.leaving + ((pair * job.width + token) * 2 + which) * leaving_size(job.head_dim)


@helper
def phases_size(tokens: int, head_dim: int) -> int:
    return tokens * (head_dim + 2) + LANES


@helper
def add_means(
    job: Attention, code: Code, head: Head, rows: Pointer, first: int, count: int, sign: float, phases: Pointer
) -> None:
    """To the `rows` of so many quantized tokens, from the number `first` on. `phases` is working memory."""
    size = 2 * code.frequencies
    for token in range(count):
        write_phases(phases + token * size, code.turns, code.frequencies, 2 * (job.sinks + first + token))
    for place in range(count * size):
        phases[place] *= np.float32(sign)
    add_weighted(rows, phases, size, count, find_matrices(job, code, head)[2], job.head_dim, size, 1)


@helper
def change_basis(
    job: Attention, code: Code, head: Head, changed: Pointer, vectors: Pointer, first: int, count: int, spare: Pointer
) -> None:
    """Leaves in `changed` what is rounded of so many `vectors`, from the number `first` on."""
    clear(changed, count * job.head_dim)
    basis = find_matrices(job, code, head)[0]
    add_weighted(changed, vectors, job.head_dim, count, basis, job.head_dim, job.head_dim, 1)
    add_means(job, code, head, changed, first, count, -1.0, spare)


def quantize_scratch(head_dim: int) -> int:
    return 3 * VECTORS * head_dim + phases_size(VECTORS, head_dim)


@kernel("low-bit")
def _quantize(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, block = divmod(task, -(-job.width // VECTORS))
    head, depth = find_head(job, layer, pair), job.head_dim
    first = quantized_count(job, head, job.starts[head.row]) + block * VECTORS
    count = min(VECTORS, quantized_count(job, head, job.ends[head.row]) - first)
    if count <= 0:
        return
    changed, spare = scratch + 2 * count * depth, scratch + 3 * count * depth
    gather(job, layer, head, job.sinks + first, job.sinks + first + count, scratch, scratch + count * depth, stored)
    for which in range(2):
        code, vectors = find_code(job, layer, head, which)[0], scratch + which * count * depth
        change_basis(job, code, head, changed, vectors, first, count, spare)
        for token in range(count):
            quantize_row(find_leaving(job, head, first + token, which), changed + token * depth, code, depth, spare)


def quantize_stage(job: Attention) -> Stage:
    """Encode the tokens that leave the exact window into `leaving`. It must come before the cache is written."""
    return Stage(_quantize, job, job.batch * job.kv_heads * -(-job.width // VECTORS), quantize_scratch(job.head_dim))


@kernel("low-bit", reads_stored=False)
def _write_quantized(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    head = find_head(job, layer, task)
    end = quantized_count(job, head, job.ends[head.row])
    for which in range(2 if end else 0):
        size = find_code(job, layer, head, which)[1]
        rows = find_quantized(layer, head, which, size)
        for number in range(max(quantized_count(job, head, job.starts[head.row]), end - head.quantized), end):
            source, target = find_leaving(job, head, number, which), rows + number % head.quantized * size
            copy_bytes(target, source, size)


def write_quantized_stage(job: Attention) -> Stage:
    """Move `leaving` to the quantized stores."""
    return Stage(_write_quantized, job, job.batch * job.kv_heads)
