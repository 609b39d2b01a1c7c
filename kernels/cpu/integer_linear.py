"""Linear layers of many tokens on bfloat16 weights, in 16-bit integers.

The inputs are rounded once for all layers that read them. A task rounds its own weights, a block at a time, into panels
that stay in the second-level cache while its tokens pass. Nothing is kept of them, so a changed weight is seen at once.

Where outliers swamp the other channels, a tile is multiplied as floats instead. Two things tell: a row of weights that
is mostly lost in the rounding, and results that are not far enough above their error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from strata.kernels.cpu.compiling import helper, kernel
from strata.kernels.cpu.intrinsics import Floats, Pointer, pointer_like, reader
from strata.kernels.cpu.linear import is_zero, start_outputs
from strata.kernels.cpu.machine import FEW_TOKENS, LANES
from strata.kernels.cpu.pairwise import HAS_PAIRS, checked_tile, float_tile, pair_up, transpose_pairs
from strata.kernels.cpu.rounding import round_pairs, round_row
from strata.kernels.cpu.schedule import Stage, floats

_LINES, _VECTORS = 6, 4 if LANES == 16 else 2  # of a tile's sums
_PANEL = _VECTORS * LANES  # outputs
_DEPTH = 1024  # values that share a unit, at most
_PANELS = 256 // _PANEL  # of a task, at most
_TILES = 342  # likewise
_ROUNDED_AT_ONCE = 8 * _LINES
_PACE = 4 * _LINES // 4  # bytes for each pair: four panels fetch the next tile's inputs
_FREE_FAILURES, _TILES_PER_FAILURE = 2, 4  # a panel that fails more often goes straight to floats for a while

_try_integers, _add_floats = checked_tile(_LINES, _VECTORS, _PACE), float_tile(_LINES, _VECTORS)


class _Product(NamedTuple):
    inputs: Floats
    pairs: Floats  # the inputs as integers: [blocks, lines, block / 2]
    units: Floats  # [blocks, lines]
    tokens: int
    tiles: int  # of `_LINES` lines, for that many tokens or fewer
    depth: int
    block: int
    is_transposed: bool  # whether the weights are [depth, rows]
    adds: bool
    out: Floats = 0
    rows: int = 0
    part: int = 0
    tile_block: int = 0
    row_block: int = 0


class _Panels(NamedTuple):
    """A task's block of weights, in its scratch."""

    units: Pointer
    failures: Pointer  # at a panel's first row: how many tiles could not take integers
    rounded: Pointer
    unrounded: Pointer  # pairs of bfloat16, laid out when the panel first fails


_read_product = reader(_Product)


@helper
def _find_tokens(job: _Product, tile: int) -> tuple[int, int]:
    """A tile's first token, and how many it has. They are shared out evenly: one or two could not judge a panel."""
    first = tile * job.tokens // job.tiles
    return first, (tile + 1) * job.tokens // job.tiles - first


@kernel("pairs", reads_stored=False)
def _round_inputs(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_product(arguments)
    for line in range(task * _ROUNDED_AT_ONCE, min((task + 1) * _ROUNDED_AT_ONCE, job.tiles * _LINES)):
        token, tokens = _find_tokens(job, line // _LINES)
        inputs = job.inputs + (token + min(line % _LINES, tokens - 1)) * job.depth  # the last token fills its tile
        for first in range(0, job.depth, job.block):
            place, count = first // job.block * job.tiles * _LINES + line, min(job.block, job.depth - first)
            unit = round_row(job.pairs + place * job.block // 2, inputs + first, count)
            job.units[place] = 0.0 if is_zero(inputs + first, count) else unit  # zeros have no error


@helper
def _lay_panels(job: _Product, panels: Pointer, weights: Pointer, row: int, rows: int, first: int, span: int) -> None:
    """A panel has a line for each pair of the `span` inputs from `first` on, and a lane for each of its rows."""
    if job.is_transposed:
        for pair in range(span // 2):
            source = weights + ((first + 2 * pair) * job.rows + row)
            for offset in range(0, rows, LANES):
                target = panels + ((offset // _PANEL * (span // 2) + pair) * _PANEL + offset % _PANEL)
                pair_up(target, source + offset, source + (job.rows + offset))
        return
    for offset in range(0, rows, LANES):
        for pair in range(0, span // 2, LANES):
            target = panels + ((offset // _PANEL * (span // 2) + pair) * _PANEL + offset % _PANEL)
            transpose_pairs(target, _PANEL, weights + ((row + offset) * job.depth + first + 2 * pair), job.depth)


@helper
def _find_panels(job: _Product, scratch: Pointer) -> _Panels:
    rounded = scratch + 2 * job.row_block
    return _Panels(scratch, scratch + job.row_block, rounded, rounded + job.row_block * job.block // 2)


@helper
def _round_weights(
    job: _Product, panels: _Panels, weights: Pointer, row: int, rows: int, first: int, span: int
) -> None:
    """A panel that outliers swamp has failed for good. So have all for a single tile, which is as quick in floats."""
    pairs, is_brief = span // 2, job.tiles == 1
    _lay_panels(job, panels.unrounded if is_brief else panels.rounded, weights, row, rows, first, span)
    for column in range(0, rows, _PANEL):
        panels.failures[column] = np.inf
        if is_brief:
            continue
        if round_pairs(panels.rounded + column * pairs, panels.units + column, pairs, _PANEL):
            panels.failures[column] = 0.0
        else:
            _lay_panels(job, panels.unrounded + column * pairs, weights, row + column, _PANEL, first, span)


@kernel("pairs")
def _multiply(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_product(arguments)
    tile_task, row_task = divmod(task, -(-job.rows // job.row_block))
    begin, row = tile_task * job.tile_block, row_task * job.row_block
    end, rows = min(begin + job.tile_block, job.tiles), min(job.row_block, job.rows - row)
    weights, bias = pointer_like(stored, layer[job.part]), layer[job.part + 1]
    panels, stride = _find_panels(job, scratch), job.block // 2
    for first in range(0, job.depth, job.block):
        pairs = min(job.block, job.depth - first) // 2
        _round_weights(job, panels, weights, row, rows, first, 2 * pairs)
        for tile in range(begin, end):
            (token, count), line = _find_tokens(job, tile), (first // job.block * job.tiles + tile) * _LINES
            outputs, inputs = job.out + (token * job.rows + row), job.inputs + (token * job.depth + first)
            whole, units = job.pairs + line * stride, job.units + line
            if not first:
                start_outputs(outputs, job.rows, count, row, rows, job.adds, bias, stored)
            for column in range(0, rows, _PANEL):
                out, unrounded = outputs + column, panels.unrounded + column * pairs
                if panels.failures[column] < _FREE_FAILURES + (tile - begin) // _TILES_PER_FAILURE:
                    panel, panel_units = panels.rounded + column * pairs, panels.units + column
                    ahead = 4 * _LINES * stride + column // _PANEL % 4 * _PACE * pairs
                    if _try_integers(out, job.rows, count, whole, stride, units, panel, panel_units, pairs, ahead):
                        continue
                    if not panels.failures[column]:
                        _lay_panels(job, unrounded, weights, row + column, _PANEL, first, 2 * pairs)
                    panels.failures[column] += 1
                _add_floats(out, job.rows, count, inputs, job.depth, unrounded, pairs)


def takes_integers(dtype: torch.dtype, tokens: int) -> bool:
    """float32 weights keep their precision, and few tokens would not pay for rounding the weights."""
    return HAS_PAIRS and dtype == torch.bfloat16 and tokens > FEW_TOKENS


def suits_integers(dtype: torch.dtype, depth: int, rows: Sequence[int]) -> bool:
    """Whether `integer_stages` can take layers of these sizes, which must fill its tiles."""
    return (
        HAS_PAIRS and dtype == torch.bfloat16 and depth % (2 * LANES) == 0 and not any(count % _PANEL for count in rows)
    )


def integer_stages(
    inputs: torch.Tensor,
    *outs: torch.Tensor,
    parts: Sequence[int] = (0,),
    adds: bool = False,
    is_transposed: bool = False,
) -> list[Stage]:
    """As `linear_stage`, for each of `outs` and its part."""
    (tokens, depth), threads = inputs.shape, torch.get_num_threads()
    blocks, tiles = -(-depth // _DEPTH), -(-tokens // _LINES)
    block, lines = -(-depth // (blocks * 2 * LANES)) * 2 * LANES, tiles * _LINES
    pairs, units = floats(blocks, lines, block // 2), floats(blocks, lines)
    job = _Product(inputs, pairs, units, tokens, tiles, depth, block, is_transposed, adds)
    stages = [Stage(_round_inputs, job, -(-lines // _ROUNDED_AT_ONCE))]
    for number, (out, part) in enumerate(zip(outs, parts, strict=True)):
        rows, tile_blocks = out.shape[1], -(-tiles // _TILES)
        row_block = _PANEL * min(max(rows // _PANEL * tile_blocks // (6 * threads), 1), _PANELS)
        tile_block = -(-tiles // tile_blocks)
        product = job._replace(out=out, rows=rows, part=part, tile_block=tile_block, row_block=row_block)
        tasks = -(-tiles // tile_block) * -(-rows // row_block)
        stages.append(Stage(_multiply, product, tasks, row_block * (2 + block), waits=not number))
    return stages
