"""Attention for one new token in each row, which the cache already holds.

A task reads chunks of one KV head, each once for the whole group of queries: first its keys, then its values. Sparse V
needs each query's final peak before it can leave out a value, so there the two halves are stages of their own.
"""

from typing import Any

import torch

from strata.kernels.cpu.compiling import Kernel, helper, kernel
from strata.kernels.cpu.decode_quantized import quantized_chunk_stage, with_changed_queries
from strata.kernels.cpu.decode_softmax import (
    CHUNK,
    STRIDE,
    begin_chunk,
    exact_span,
    exponentiate,
    find_exact_chunks,
    find_partial,
    find_scores,
    join_chunks,
    list_rows,
    partial_size,
    scratch_size,
)
from strata.kernels.cpu.intrinsics import Pointer, integers_in
from strata.kernels.cpu.kv_cache import Attention, Head, find_exact, read_attention
from strata.kernels.cpu.linear import add_products, add_weighted, clear, spare_size
from strata.kernels.cpu.machine import LANES, READS_IN_ORDER, ROWS
from strata.kernels.cpu.schedule import Stage, floats
from strata.kernels.cpu.tiles import listed_tile

_RUNS = ROWS  # of values, read side by side as the keys are, since the processor then fetches more at once
_TASKS = 16  # of a stage, for each thread. More would share the work more evenly, but each costs a trip between cores.

_listed_three, _listed_two, _listed_one = (listed_tile(queries, 4) for queries in (3, 2, 1))
_listed_narrow = listed_tile(1, 1)


@helper
def _add_all(out: Pointer, weights: Pointer, group: int, values: Pointer, head_dim: int, count: int) -> None:
    if READS_IN_ORDER and head_dim == 4 * LANES:  # any other row takes several passes, which are out of order
        block = CHUNK if group <= 3 else _RUNS
        for key in range(0, count, block):
            add_weighted(
                out, weights + key, STRIDE, group, values + key * head_dim, head_dim, min(block, count - key), 1
            )
        return
    gap, rest = divmod(count, _RUNS)
    for key in range(gap):
        add_weighted(out, weights + key, STRIDE, group, values + key * head_dim, head_dim, _RUNS, gap)
    last = count - rest
    add_weighted(out, weights + last, STRIDE, group, values + last * head_dim, head_dim, rest, 1)


@helper
def _add_listed(
    out: Pointer, weights: Pointer, group: int, values: Pointer, head_dim: int, listed: Any, count: int
) -> None:
    """Add the first `count` of the `listed` values, and read no other."""
    wide, whole = head_dim - head_dim % (4 * LANES), head_dim - head_dim % LANES
    for query in range(0, group, 3):
        target, factors = out + query * head_dim, weights + query * STRIDE
        for channel in range(0, wide, 4 * LANES):
            if group - query >= 3:
                _listed_three(target + channel, head_dim, factors, STRIDE, listed, count, values + channel)
            elif group - query == 2:
                _listed_two(target + channel, head_dim, factors, STRIDE, listed, count, values + channel)
            else:
                _listed_one(target + channel, head_dim, factors, STRIDE, listed, count, values + channel)
    for query in range(group if wide < head_dim else 0):
        target, factors = out + query * head_dim, weights + query * STRIDE
        for channel in range(wide, whole, LANES):
            _listed_narrow(target + channel, head_dim, factors, STRIDE, listed, count, values + channel)
        for place in range(count):
            for channel in range(whole, head_dim):
                target[channel] += factors[listed[place]] * values[listed[place] * head_dim + channel]


@helper
def _find_chunk(job: Attention, layer: Any, head: Head, chunk: int, stored: Pointer) -> tuple[Pointer, Pointer, int]:
    """Its keys, its values and their count."""
    (keys, values), (first, count) = find_exact(job, layer, head, stored), exact_span(job, head, chunk)
    return keys + first * job.head_dim, values + first * job.head_dim, count


@kernel("attention")
def _attend_chunk(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, head, first, chunks = find_exact_chunks(job, layer, task)
    queries, spare = job.query + pair * job.group * job.head_dim, scratch + scratch_size(job.group)
    for chunk in range(first, chunks, job.chunk_tasks):
        keys, values, count = _find_chunk(job, layer, head, chunk, stored)
        scores = find_scores(job, pair, chunk, scratch)
        for query in range(job.group):
            clear(scores + query * STRIDE, count)
        add_products(scores, STRIDE, queries, job.group, keys, count, job.head_dim, spare)
        begin_chunk(job, pair, chunk, scores, count)
        if job.sums_values:
            exponentiate(job, pair, chunk, chunks, scores, count, 0, 0)
            _add_all(find_partial(job, pair, chunk), scores, job.group, values, job.head_dim, count)


@kernel("sparse")
def _sum_sparse_values(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, head, first, chunks = find_exact_chunks(job, layer, task)
    for chunk in range(first, chunks, job.chunk_tasks):
        _, values, count = _find_chunk(job, layer, head, chunk, stored)
        weights, out = find_scores(job, pair, chunk, scratch), find_partial(job, pair, chunk)
        exponentiate(job, pair, chunk, chunks, weights, count, 0, 0)
        needed = list_rows(job, pair, chunk, weights, count, scratch)
        _add_listed(out, weights, job.group, values, job.head_dim, integers_in(scratch), needed)


def decode_stages(job: Attention, longest: int, attend_chunk: Kernel = _attend_chunk, spare: int = 0) -> list[Stage]:
    """`longest` is the most tokens that any row has. The last stage's tasks are those that count.

    `attend_chunk` takes the exact tokens, with at least so much `spare` scratch.
    """
    pairs, each, is_quantized = job.batch * job.kv_heads, max(-(-longest // CHUNK), 1), job.is_quantized
    chunks, scratch = each + is_quantized, scratch_size(job.group) + max(spare, spare_size(job.head_dim))
    partials = floats(pairs, chunks, partial_size(job.group, job.head_dim))
    tasks = min(each, -(-_TASKS * torch.get_num_threads() // pairs))
    job = job._replace(partials=partials, chunks=chunks, chunk_tasks=tasks)
    stages = []
    if is_quantized:
        job, changing = with_changed_queries(job)
        stages.append(changing)
    halves = [(attend_chunk, job)]
    if job.threshold:
        job = job._replace(scores=floats(pairs, chunks, job.group, STRIDE))
        halves = [
            (_attend_chunk, job._replace(sums_values=False)),
            (_sum_sparse_values, job._replace(scores_keys=False)),
        ]
    for function, half in halves:
        if is_quantized:  # first, as the longer tasks
            stages.append(quantized_chunk_stage(half))
        stages.append(Stage(function, half, pairs * tasks, scratch, waits=not is_quantized))
    return [*stages, Stage(join_chunks, job, pairs, chunks)]
