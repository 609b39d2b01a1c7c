"""Linear layers of many tokens on bfloat16 weights, in 16-bit integers.

The inputs are rounded once for all layers that read them. A task rounds its own weights, a block at a time, into panels
that stay in the second-level cache while its tokens pass. Nothing is kept of them, so a changed weight is seen at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from strata.kernels.compiling import helper, kernel
from strata.kernels.intrinsics import Floats, Pointer, pointer_like, reader
from strata.kernels.linear import start_outputs
from strata.kernels.machine import FEW_TOKENS, LANES
from strata.kernels.pairwise import HAS_PAIRS, integer_tile, pair_up, transpose_pairs
from strata.kernels.rounding import round_pairs, round_row
from strata.kernels.schedule import Stage, floats

_LINES, _VECTORS = 6, 4 if LANES == 16 else 2  # of a tile's sums
_PANEL = _VECTORS * LANES  # outputs
_DEPTH = 1024  # values that share a unit, at most
_PANELS = 256 // _PANEL  # of a task, at most
_TOKENS = 2052  # likewise
_ROUNDED_AT_ONCE = 8 * _LINES  # tokens
_PACE = 4 * _LINES // 4  # bytes for each pair: four panels fetch the next tile's inputs

_tile = integer_tile(_LINES, _VECTORS, adds=True, pace=_PACE)


class _Product(NamedTuple):
    inputs: Floats
    pairs: Floats  # the inputs as integers: [blocks, lines, block / 2]
    units: Floats  # [blocks, lines]
    tokens: int
    lines: int  # the tokens, in whole tiles
    depth: int
    block: int
    is_transposed: bool  # whether the weights are [depth, rows]
    adds: bool
    out: Floats = 0
    rows: int = 0
    part: int = 0
    token_block: int = 0
    row_block: int = 0


_read_product = reader(_Product)


@kernel("pairs", reads_stored=False)
def _round_inputs(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_product(arguments)
    for token in range(task * _ROUNDED_AT_ONCE, min((task + 1) * _ROUNDED_AT_ONCE, job.tokens)):
        for first in range(0, job.depth, job.block):
            line, values = first // job.block * job.lines + token, job.inputs + (token * job.depth + first)
            job.units[line] = round_row(job.pairs + line * job.block // 2, values, min(job.block, job.depth - first))


@helper
def _lay_panels(job: _Product, panels: Pointer, weights: Pointer, row: int, rows: int, first: int, span: int) -> None:
    """A panel has a line for each pair of the `span` inputs from `first` on, and a lane for each of its rows."""
    if job.is_transposed:
        for pair in range(span // 2):
            source = weights + ((first + 2 * pair) * job.rows + row)
            for own in range(0, rows, LANES):
                target = panels + ((own // _PANEL * (span // 2) + pair) * _PANEL + own % _PANEL)
                pair_up(target, source + own, source + (job.rows + own))
        return
    for own in range(0, rows, LANES):
        for pair in range(0, span // 2, LANES):
            target = panels + ((own // _PANEL * (span // 2) + pair) * _PANEL + own % _PANEL)
            transpose_pairs(target, _PANEL, weights + ((row + own) * job.depth + first + 2 * pair), job.depth)


@kernel("pairs")
def _multiply(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = _read_product(arguments)
    token_task, row_task = divmod(task, -(-job.rows // job.row_block))
    begin, row = token_task * job.token_block, row_task * job.row_block
    end, rows = min(begin + job.token_block, job.tokens), min(job.row_block, job.rows - row)
    weights, bias = pointer_like(stored, layer[job.part]), layer[job.part + 1]
    units, panels = scratch, scratch + job.row_block
    for first in range(0, job.depth, job.block):
        pairs = min(job.block, job.depth - first) // 2
        _lay_panels(job, panels, weights, row, rows, first, 2 * pairs)
        for own in range(0, rows, _PANEL):
            round_pairs(panels + own * pairs, units + own, pairs, _PANEL)
        for token in range(begin, end, _LINES):
            out, count = job.out + (token * job.rows + row), min(_LINES, end - token)
            if not first:
                start_outputs(out, job.rows, count, row, rows, job.adds, bias, stored)
            line, stride = first // job.block * job.lines + token, job.block // 2
            for own in range(0, rows, _PANEL):
                inputs, panel = job.pairs + line * stride, panels + own * pairs
                ahead = 4 * _LINES * stride + own // _PANEL % 4 * _PACE * pairs
                _tile(out + own, job.rows, count, inputs, stride, 1, job.units + line, panel, units + own, pairs, ahead)


def takes_integers(dtype: torch.dtype, tokens: int) -> bool:
    """float32 weights keep their precision, and few tokens would not pay for rounding the weights."""
    return HAS_PAIRS and dtype == torch.bfloat16 and tokens > FEW_TOKENS


def suits_integers(dtype: torch.dtype, depth: int, rows: Sequence[int]) -> bool:
    """Whether `integer_stages` can take layers of these sizes, which must fill its tiles."""
    return HAS_PAIRS and dtype == torch.bfloat16 and depth % (2 * LANES) == 0 and not any(own % _PANEL for own in rows)


def integer_stages(
    inputs: torch.Tensor,
    *outs: torch.Tensor,
    parts: Sequence[int] = (0,),
    adds: bool = False,
    is_transposed: bool = False,
) -> list[Stage]:
    """As `linear_stage`, for each of `outs` and its part."""
    (tokens, depth), threads = inputs.shape, torch.get_num_threads()
    blocks, lines = -(-depth // _DEPTH), -(-tokens // _LINES) * _LINES
    block = -(-depth // (blocks * 2 * LANES)) * 2 * LANES
    pairs, units = floats(blocks, lines, block // 2), floats(blocks, lines)
    job = _Product(inputs, pairs, units, tokens, lines, depth, block, is_transposed, adds)
    stages = [Stage(_round_inputs, job, -(-tokens // _ROUNDED_AT_ONCE))]
    for number, (out, part) in enumerate(zip(outs, parts, strict=True)):
        rows, token_blocks = out.shape[1], -(-tokens // _TOKENS)
        row_block = _PANEL * min(max(rows // _PANEL * token_blocks // (6 * threads), 1), _PANELS)
        token_block = -(-tokens // (token_blocks * _LINES)) * _LINES
        own = job._replace(out=out, rows=rows, part=part, token_block=token_block, row_block=row_block)
        tasks = -(-tokens // token_block) * -(-rows // row_block)
        stages.append(Stage(_multiply, own, tasks, row_block * (1 + block // 2), waits=not number))
    return stages
