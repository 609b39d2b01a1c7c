"""The quantized tokens that a long step can see, expanded to float32 in the basis of the exact ones.

If several tasks read a head, a stage of its own expands its blocks once. Otherwise the one task asks for each in turn.
"""

from typing import Any

import torch

from strata.kernels.cpu.codec import call_reader, find_code, find_matrices
from strata.kernels.cpu.compiling import helper, kernel, kernel_address
from strata.kernels.cpu.intrinsics import Pointer
from strata.kernels.cpu.kv_cache import (
    Attention,
    Head,
    find_head,
    find_paged,
    find_quantized,
    quantized_count,
    read_attention,
)
from strata.kernels.cpu.linear import add_weighted, clear
from strata.kernels.cpu.machine import LANES
from strata.kernels.cpu.quantize import add_means, find_leaving, leaving_size, phases_size
from strata.kernels.cpu.schedule import Stage, floats

BLOCK = 128  # keys
_SPARE = 16  # rows, which a tile may read past the last


@helper
def oldest_quantized(job: Attention, head: Head) -> int:
    """The number of the first quantized token that the step sees, where the head's first block begins."""
    return max(job.starts[head.row] - job.sinks - head.exact - head.quantized + 1, 0)


@helper
def find_expanded(job: Attention, pair: int, which: int) -> Pointer:
    """A head's keys for 0, and its values for 1."""
    return job.expanded + (2 * pair + which) * job.expanded_blocks * BLOCK * job.head_dim


@helper
def expand_scratch(head_dim: int) -> int:
    """A block's keys and values, if they are not shared, and what it takes to make them."""
    return 3 * BLOCK * head_dim + -(-phases_size(BLOCK, head_dim) // 16) * 16


@helper
def _find_run(job: Attention, layer: Any, head: Head, which: int, size: int, number: int) -> tuple[int, int, int]:
    """The address of a token's row of `size` bytes, the step from it to the next, and how many follow at that step."""
    if job.pages:
        rows, run = find_paged(job, layer, head, True, which, size, number + job.sinks)
        return rows, size, run
    held, slot = quantized_count(job, head, job.starts[head.row]), number % head.quantized
    if number >= held:
        return find_leaving(job, head, number, which), 2 * leaving_size(job.head_dim), BLOCK
    return find_quantized(layer, head, which, size) + slot * size, size, min(held - number, head.quantized - slot)


@kernel("low-bit", reads_stored=False)
def _expand_block(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, block = divmod(task, job.expanded_blocks)
    head, depth = find_head(job, layer, pair), job.head_dim
    low = oldest_quantized(job, head) + block * BLOCK
    high = min(low + BLOCK, quantized_count(job, head, job.ends[head.row]))
    for which in range(2 if low < high else 0):
        (code, size), number = find_code(job, layer, head, which), low
        out = (
            find_expanded(job, pair, which) + block * BLOCK * depth
            if job.shares_expanded
            else scratch + which * BLOCK * depth
        )
        levels = scratch + 2 * BLOCK * depth
        while number < high:
            rows, step, run = _find_run(job, layer, head, which, size, number)
            run = min(run, high - number)
            call_reader(
                code.expand,
                levels + (number - low) * depth,
                levels,
                step,
                rows,
                code.levels,
                depth,
                run,
                scratch,
                job.digits,
            )
            number += run
        add_means(job, code, head, levels, low, high - low, 1.0, scratch + 3 * BLOCK * depth)
        clear(out, (high - low) * depth)
        add_weighted(out, levels, depth, high - low, find_matrices(job, code, head)[1], depth, depth, 1)


def expanded_size(job: Attention, longest: int) -> int:
    """A head with a window touches only the start of its part, so the system never maps the rest."""
    return (2 * job.batch * job.kv_heads * max(-(-longest // BLOCK), 1) * BLOCK + _SPARE) * job.head_dim + LANES


def with_expansion(job: Attention, longest: int, is_shared: bool) -> tuple[Attention, list[Stage]]:
    """`job` with all it needs to read quantized tokens, and any stage that must come first. It may bring `expanded`."""
    pairs, blocks = job.batch * job.kv_heads, max(-(-longest // BLOCK), 1)
    job = job._replace(expander=kernel_address(_expand_block, torch.float32), expanded_blocks=blocks)
    if not is_shared:
        return job, []
    expanded = floats(expanded_size(job, longest)) if isinstance(job.expanded, int) else job.expanded
    job = job._replace(expanded=expanded, shares_expanded=True)
    return job, [Stage(_expand_block, job, pairs * blocks, expand_scratch(job.head_dim))]
