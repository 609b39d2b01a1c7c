"""Linear layers, for any number of tokens, on the weights as torch stores them."""

from typing import Any, NamedTuple

import numpy as np
import torch

from strata.kernels.cpu.compiling import helper, kernel, kernel_address
from strata.kernels.cpu.intrinsics import (
    Floats,
    Pointer,
    address_in,
    call_kernel,
    int8_at,
    itemsize,
    load,
    pointer_like,
    reader,
    store,
)
from strata.kernels.cpu.machine import COLUMNS, FEW_TOKENS, LANES, PAIRS_BFLOAT16, READS_IN_ORDER, ROWS
from strata.kernels.cpu.schedule import Stage
from strata.kernels.cpu.tiles import dot_tile, outer_tile, stream_tile

_DEPTH = 1024  # columns of a tile of weights that stay in the first-level cache while the tokens pass
_TOKEN_BYTES = 256 * 1024  # of inputs, which stay in the second-level cache while the weights pass
_LEAST_TOKENS = 16 * COLUMNS  # fewer would wait for the weights to arrive
_STREAMED = 2 * COLUMNS  # tokens
_SCALED = 1024  # rows of int8 weights whose sums wait for their scales
_AHEAD = 4096  # bytes; the least distance at which a prefetch arrives in time
_ORDERED = 8  # tokens, in place of `_STREAMED` with READS_IN_ORDER
_UNROUNDED = 4  # tokens whose products in float32 keep up with memory

_one, _two, _three = (dot_tile(tokens, ROWS) for tokens in range(1, COLUMNS + 1))
_stream_one, _stream_two, _stream_three = (stream_tile(tokens) for tokens in range(1, COLUMNS + 1))
_ordered_one, _ordered_two, _ordered_three, _ordered_four = (
    dot_tile(tokens, 4, is_read_once=True) for tokens in range(1, 5)
)
_outer_three, _outer_two, _outer_one = (outer_tile(rows, 4, adds=True) for rows in (3, 2, 1))
_outer_narrow = outer_tile(1, 1, adds=True)


@helper
def _add_ordered(
    out: Pointer, out_stride: int, inputs: Pointer, tokens: int, matrix: Pointer, rows: int, depth: int
) -> None:
    """For few tokens, on a processor that reads fastest in order. Only the prefetches keep that order.

    Four rows are read side by side, since one alone would wait for its own sum. The matrix bypasses the last cache,
    where the interpreter's code and objects then stay from one token to the next.
    """
    span, size, step = depth - depth % LANES, itemsize(matrix), 4 * LANES // itemsize(inputs)
    pace = -(-4 * step * size // max(-(-tokens // 4), 1))
    for row in range(0, rows - rows % ROWS, 4):
        tile, ahead = matrix + row * depth, 4 * depth * size + _AHEAD // 2
        for token in range(0, tokens, 4):
            target, given = out + (token * out_stride + row), inputs + token * depth
            if tokens - token >= 4:
                _ordered_four(target, out_stride, given, tile, depth, span, ahead, pace)
            elif tokens - token == 3:
                _ordered_three(target, out_stride, given, tile, depth, span, ahead, pace)
            elif tokens - token == 2:
                _ordered_two(target, out_stride, given, tile, depth, span, ahead, pace)
            else:
                _ordered_one(target, out_stride, given, tile, depth, span, ahead, pace)
            ahead += span // step * pace


@helper
def _add_streamed(
    out: Pointer, out_stride: int, inputs: Pointer, tokens: int, matrix: Pointer, rows: int, depth: int
) -> None:
    """For so few tokens that only the memory's speed counts.

    Most processors' own prefetchers do best on a few distant runs, each read in order. Hints only slow them down.
    """
    gap, span = rows // ROWS, depth - depth % LANES
    for row in range(gap):
        tile = matrix + row * depth
        for token in range(0, tokens, COLUMNS):
            target, given = out + (token * out_stride + row), inputs + token * depth
            if tokens - token >= 3:
                _stream_three(target, out_stride, given, tile, depth, span, gap)
            elif tokens - token == 2:
                _stream_two(target, out_stride, given, tile, depth, span, gap)
            else:
                _stream_one(target, out_stride, given, tile, depth, span, gap)


@helper
def _widen(target: Pointer, tile: Pointer, depth: int, span: int) -> None:
    for row in range(0, ROWS * depth, depth):
        for column in range(row, row + span, LANES):
            store(target + column, load(tile + column))


@helper
def _add_blocked(
    out: Pointer, out_stride: int, inputs: Pointer, tokens: int, matrix: Pointer, rows: int, depth: int, spare: Pointer
) -> None:
    """For more tokens. While they pass one tile of the matrix, the next is fetched at an even pace.

    A tile that is not float32 is widened once, into `spare`, and not for every few tokens.
    """
    tiled_depth, size = depth - depth % LANES, itemsize(matrix)
    blocks, passes = max(-(-tiled_depth // _DEPTH), 1), -(-tokens // COLUMNS)
    block, pace = -(-tiled_depth // (blocks * LANES)) * LANES, -(-ROWS * LANES * size // passes)
    for row in range(0, rows - rows % ROWS, ROWS):
        wanted, first = address_in(matrix + row * depth) + max(ROWS * depth * size, _AHEAD), 0
        while first < tiled_depth:
            span, source = min(block, tiled_depth - first), matrix + (row * depth + first)
            tile = pointer_like(spare, address_in(source)) if size == 4 else spare
            if size < 4:
                _widen(tile, source, depth, span)
            for token in range(0, tokens, COLUMNS):
                target, given = out + (token * out_stride + row), inputs + (token * depth + first)
                if tokens - token >= 3:
                    _three(target, out_stride, given, tile, depth, span, wanted - address_in(tile), pace)
                elif tokens - token == 2:
                    _two(target, out_stride, given, tile, depth, span, wanted - address_in(tile), pace)
                else:
                    _one(target, out_stride, given, tile, depth, span, wanted - address_in(tile), pace)
                wanted += span // LANES * pace
            first += block


@helper
def spare_size(depth: int) -> int:
    """The working memory of `add_products`, unless the matrix is float32."""
    return ROWS * depth


@helper
def add_products(
    out: Pointer, out_stride: int, inputs: Pointer, tokens: int, matrix: Pointer, rows: int, depth: int, spare: Pointer
) -> None:
    """`out[t, r] += inputs[t] . matrix[r]`. The matrix is read once."""
    if READS_IN_ORDER and tokens <= _ORDERED:
        _add_ordered(out, out_stride, inputs, tokens, matrix, rows, depth)
    elif tokens <= _STREAMED:
        _add_streamed(out, out_stride, inputs, tokens, matrix, rows, depth)
    else:
        _add_blocked(out, out_stride, inputs, tokens, matrix, rows, depth, spare)
    tiled_rows, tiled_depth = rows - rows % ROWS, depth - depth % LANES
    # What fills no tile: the last columns of every row, and the last rows.
    for row in range(tiled_rows if tiled_depth == depth else 0, rows):
        for token in range(tokens):
            rest = np.float32(0)
            for column in range(tiled_depth if row < tiled_rows else 0, depth):
                rest += inputs[token * depth + column] * matrix[row * depth + column]
            out[token * out_stride + row] += rest


@helper
def add_weighted(
    out: Pointer, weights: Pointer, weight_stride: int, lines: int, matrix: Pointer, size: int, count: int, gap: int
) -> None:
    """`out[t] += weights[t, k] * matrix[k]`, for `count` rows of `size` values that lie `gap` rows apart."""
    wide, whole, stride = size - size % (4 * LANES), size - size % LANES, gap * size
    for line in range(0, lines, 3):
        target, factors = out + line * size, weights + line * weight_stride
        for column in range(0, wide, 4 * LANES):
            if lines - line >= 3:
                _outer_three(target + column, size, factors, weight_stride, gap, matrix + column, stride, count)
            elif lines - line == 2:
                _outer_two(target + column, size, factors, weight_stride, gap, matrix + column, stride, count)
            else:
                _outer_one(target + column, size, factors, weight_stride, gap, matrix + column, stride, count)
    for line in range(lines if wide < size else 0):
        target, factors = out + line * size, weights + line * weight_stride
        for column in range(wide, whole, LANES):
            _outer_narrow(target + column, size, factors, weight_stride, gap, matrix + column, stride, count)
        for row in range(count):
            for column in range(whole, size):
                target[column] += factors[row * gap] * matrix[row * stride + column]


@helper
def clear(values: Pointer, count: int) -> None:
    for place in range(count):
        values[place] = 0.0


@helper
def is_zero(values: Pointer, count: int) -> bool:
    for place in range(count):  # noqa: SIM110
        if values[place] != np.float32(0):
            return False
    return True


@helper
def start_outputs(
    out: Pointer, stride: int, tokens: int, row: int, rows: int, adds: bool, bias: int, stored: Pointer
) -> None:
    """What a block of outputs holds before any product is added. `bias` is an address, or 0."""
    offsets = pointer_like(stored, bias) + row
    for line in range(tokens):
        target = out + line * stride
        if not adds:
            clear(target, rows)
        if bias:
            for column in range(rows):
                target[column] += offsets[column]


class _Linear(NamedTuple):
    inputs: Floats
    out: Floats
    tokens: int
    depth: int
    rows: int
    part: int
    adds: bool
    token_block: int
    row_block: int
    scales: int = 0  # where the layer's row has the address of int8 weights' scales, or 0 for other weights
    int8: int = 0  # the address of their kernel
    in_pairs: bool = False  # whether bfloat16 weights meet inputs that are rounded to that, as torch's always are


_read_linear = reader(_Linear)


@helper
def _find_block(job: _Linear, task: int) -> tuple[int, int, int, int]:
    """A task's first token and row, and how many it has of each."""
    token_task, row_task = divmod(task, -(-job.rows // job.row_block))
    token, row = token_task * job.token_block, row_task * job.row_block
    return token, row, min(job.token_block, job.tokens - token), min(job.row_block, job.rows - row)


@kernel("layers")
def _linear(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_linear(arguments)
    token, row, tokens, rows = _find_block(job, task)
    out = job.out + (token * job.rows + row)
    start_outputs(out, job.rows, tokens, row, rows, job.adds, layer[job.part + 1], stored)
    if job.int8 and layer[job.scales]:
        call_kernel(job.int8, arguments, layer, task, scratch)
        return
    inputs, matrix = job.inputs + token * job.depth, pointer_like(stored, layer[job.part]) + row * job.depth
    if PAIRS_BFLOAT16 and job.in_pairs and itemsize(stored) == 2:
        rounded = pointer_like(stored, address_in(scratch))
        for place in range(tokens * job.depth):
            rounded[place] = inputs[place]
        _add_ordered(out, job.rows, rounded, tokens, matrix, rows, job.depth)
    else:
        add_products(out, job.rows, inputs, tokens, matrix, rows, job.depth, scratch)


@kernel("int8", reads_stored=False)
def _add_int8(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    """The products of a task of `_linear`, for int8 weights with a float32 scale for each row."""
    job = _read_linear(arguments)
    token, row, tokens, rows = _find_block(job, task)
    inputs, sums = job.inputs + token * job.depth, scratch + spare_size(job.depth)
    for first in range(row, row + rows, _SCALED):
        count, scales = min(_SCALED, row + rows - first), pointer_like(scratch, layer[job.scales]) + first
        clear(sums, tokens * count)
        add_products(
            sums, count, inputs, tokens, int8_at(layer[job.part]) + first * job.depth, count, job.depth, scratch
        )
        for line in range(tokens):
            target, line_sums = job.out + ((token + line) * job.rows + first), sums + line * count
            for column in range(count):
                target[column] += line_sums[column] * scales[column]


def linear_stage(
    inputs: torch.Tensor, out: torch.Tensor, part: int, adds: bool = False, waits: bool = True, scales: int = 0
) -> Stage:
    """Put `inputs` through the linear layer whose weight and bias stand at `part` of the layer's row.

    If any weight may be int8, `scales` is where the row has theirs.
    """
    (tokens, depth), rows, threads = inputs.shape, out.shape[1], torch.get_num_threads()
    token_blocks = -(-tokens // max(_TOKEN_BYTES // (4 * depth), _LEAST_TOKENS))
    token_block = -(-tokens // (token_blocks * COLUMNS)) * COLUMNS
    # With few tokens, each thread streams one long run of the weights.
    row_block = rows if token_blocks >= 16 * threads else -(-rows // (threads * 16)) * 16
    job, scratch = _Linear(inputs, out, tokens, depth, rows, part, adds, token_block, row_block), spare_size(depth)
    if PAIRS_BFLOAT16 and _UNROUNDED < tokens <= FEW_TOKENS and depth % (2 * LANES) == rows % ROWS == 0:
        job, scratch = job._replace(in_pairs=True), max(scratch, tokens * depth // 2)
    if scales:
        job = job._replace(scales=scales, int8=kernel_address(_add_int8, torch.float32))
        scratch += token_block * _SCALED
    return Stage(_linear, job, -(-tokens // token_block) * -(-rows // row_block), scratch, waits)
