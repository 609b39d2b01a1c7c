"""A decoding step's softmax, over chunks of a head's keys.

The chunks let a few heads keep many threads busy, and they do not depend on the threads, so neither does the result.
A head's quantized chunks come first, and then at least one of exact tokens.
Each leaves a partial result: its queries' weighted values, their peaks, their sums of weights, the parts of those
that sparse V dropped, and last its rows and how many of them it skipped.
"""

from typing import Any

import numpy as np

from strata.kernels.cpu.compiling import helper, kernel
from strata.kernels.cpu.intrinsics import (
    Pointer,
    exp2,
    fetch_lines,
    integers_in,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    zero_below,
)
from strata.kernels.cpu.kv_cache import Attention, Head, find_head, quantized_count, read_attention, sink_weight
from strata.kernels.cpu.machine import LANES, LINE
from strata.kernels.cpu.tiles import AHEAD
from strata.kernels.cpu.tokenwise import cap
from strata.kernels.cpu.turning import MEAN_BLOCK

CHUNK = 1024  # keys, at most
STRIDE = CHUNK + MEAN_BLOCK + 16  # between two queries' scores
ALL_ROWS = -1  # as the first entry, it stands for a whole list
_PEAKS, _SUMS, _DROPPED, _ROWS = range(4)


@helper
def partial_size(group: int, head_dim: int) -> int:
    return group * (head_dim + _ROWS) + 2


@helper
def scratch_size(group: int) -> int:
    """The list of rows, and then the scores."""
    return (2 + group) * STRIDE + 2 * AHEAD


@helper
def find_partial(job: Attention, pair: int, chunk: int) -> Pointer:
    return job.partials + (pair * job.chunks + chunk) * partial_size(job.group, job.head_dim)


@helper
def _field(job: Attention, pair: int, chunk: int, field: int) -> Pointer:
    return find_partial(job, pair, chunk) + job.group * (job.head_dim + field)


@helper
def find_scores(job: Attention, pair: int, chunk: int, scratch: Pointer) -> Pointer:
    kept = job.scores + (pair * job.chunks + chunk) * job.group * STRIDE
    return kept if job.threshold else scratch + 2 * (STRIDE + AHEAD)


@helper
def span(slots: int, chunk: int) -> tuple[int, int]:
    """A chunk's first slot, and how many it has of so many filled ones. Those are exactly the visible tokens."""
    share = max(-(-slots // (max(-(-slots // CHUNK), 1) * 16)), 1) * 16
    return chunk * share, max(min(share, slots - chunk * share), 0)


@helper
def exact_slots(job: Attention, head: Head) -> int:
    return min(job.ends[head.row], job.sinks + head.exact)


@helper
def quantized_slots(job: Attention, head: Head) -> int:
    return min(quantized_count(job, head, job.ends[head.row]), head.quantized)


@helper
def count_chunks(job: Attention, head: Head) -> tuple[int, int]:
    """Its quantized chunks, and all of them."""
    quantized = -(-quantized_slots(job, head) // CHUNK)
    return quantized, quantized + max(-(-exact_slots(job, head) // CHUNK), 1)


@helper
def find_exact_chunks(job: Attention, layer: Any, task: int) -> tuple[int, Head, int, int]:
    """A task's row and head as one number, the head, the task's first chunk, and the end of the head's."""
    pair, number = divmod(task, job.chunk_tasks)
    head = find_head(job, layer, pair)
    quantized, chunks = count_chunks(job, head)
    return pair, head, quantized + number, chunks


@helper
def exact_span(job: Attention, head: Head, chunk: int) -> tuple[int, int]:
    return span(exact_slots(job, head), chunk - count_chunks(job, head)[0])


@helper
def kept_weight(job: Attention, pair: int, chunk: int, query: int) -> np.float32:
    return _field(job, pair, chunk, _SUMS)[query] - _field(job, pair, chunk, _DROPPED)[query]


@helper
def begin_chunk(job: Attention, pair: int, chunk: int, scores: Pointer, count: int) -> None:
    """Cap its scores, note their peaks, and clear the rest of its result."""
    partial = find_partial(job, pair, chunk)
    for place in range(partial_size(job.group, job.head_dim)):
        partial[place] = 0.0
    for query in range(job.group):
        query_scores, peaks = scores + query * STRIDE, splat(-np.inf)
        if job.softcap:
            cap(query_scores, count, job.softcap / job.scale)
        for spare in range(count, count + LANES):
            query_scores[spare] = -np.inf
        for first in range(0, count, LANES):
            peaks = maximum(peaks, load(query_scores + first))
        _field(job, pair, chunk, _PEAKS)[query] = largest(peaks)


@helper
def _final_peak(job: Attention, pair: int, chunks: int, query: int) -> np.float32:
    peak = np.float32(-np.inf)
    for chunk in range(chunks):
        peak = max(peak, _field(job, pair, chunk, _PEAKS)[query])
    return peak


@helper
def exponentiate(
    job: Attention, pair: int, chunk: int, chunks: int, scores: Pointer, count: int, wanted: int, each: int
) -> None:
    """Turn scores into weights, relative to the chunk's peak. Sparse V takes the final peak, and zeroes small ones.

    Meanwhile it fetches from the address `wanted` on, so many bytes for `each` key.
    """
    burst = each * LANES // job.group
    lines = -(-burst // LINE)
    for query in range(job.group):
        peak = _final_peak(job, pair, chunks, query) if job.threshold else _field(job, pair, chunk, _PEAKS)[query]
        query_scores, sums, dropped = scores + query * STRIDE, splat(0.0), splat(0.0)
        for first in range(0, count, LANES):
            fetch_lines(wanted, lines)
            wanted += burst
            weights = exp2((load(query_scores + first) - splat(peak)) * splat(job.scale))
            store(query_scores + first, weights)
            sums = sums + weights
        for first in range(0, count if job.threshold else 0, LANES):
            kept = zero_below(load(query_scores + first), splat(job.threshold))
            dropped = dropped + (load(query_scores + first) - kept)
            store(query_scores + first, kept)
        _field(job, pair, chunk, _SUMS)[query] = total(sums)
        _field(job, pair, chunk, _DROPPED)[query] = total(dropped)


@helper
def list_rows(job: Attention, pair: int, chunk: int, weights: Pointer, count: int, scratch: Pointer) -> int:
    """Put the rows that any query of the group needs at the start of `scratch`. Returns how many they are."""
    listed, needed = integers_in(scratch), 0
    if not job.threshold:
        listed[0] = ALL_ROWS
        return count
    sums = scratch + 2 * (STRIDE + AHEAD)
    for first in range(0, count, LANES):
        joint = load(weights + first)
        for query in range(1, job.group):
            joint = joint + load(weights + (query * STRIDE + first))
        store(sums + first, joint)
    for key in range(count):
        listed[needed] = key
        needed += sums[key] != 0
    for spare in range(needed, needed + AHEAD if needed else 0):
        listed[spare] = listed[needed - 1]
    tally = _field(job, pair, chunk, _ROWS)
    tally[0], tally[1] = np.float32(count), np.float32(count - needed)
    return needed


@kernel("attention", reads_stored=False)
def join_chunks(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    row, chunks = task // job.kv_heads, count_chunks(job, find_head(job, layer, task))[1]
    counts = job.counts and job.ends[row] > job.starts[row]
    for query in range(job.group):
        out, peak = job.out + (task * job.group + query) * job.head_dim, _final_peak(job, task, chunks, query)
        weights = dropped = np.float32(0)
        for chunk in range(chunks):
            below = np.float32(0) if job.threshold else _field(job, task, chunk, _PEAKS)[query] - peak
            scratch[chunk] = largest(exp2(splat(below * job.scale)))
            weights += scratch[chunk] * _field(job, task, chunk, _SUMS)[query]
            dropped += _field(job, task, chunk, _DROPPED)[query]
        whole = weights + sink_weight(job, task, query, peak * job.scale)
        for channel in range(job.head_dim):
            out[channel] = 0.0
        for chunk in range(chunks if job.ends[row] else 0):
            factor, partial = scratch[chunk] / whole, find_partial(job, task, chunk) + query * job.head_dim
            for channel in range(job.head_dim):
                out[channel] += factor * partial[channel]
        if counts:
            job.dropped[task] += dropped / weights
    for chunk in range(chunks if counts else 0):
        for kind in range(2):
            job.rows[2 * task + kind] += int(_field(job, task, chunk, _ROWS)[kind])
