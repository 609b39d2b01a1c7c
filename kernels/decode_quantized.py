"""A decoding step's attention over a chunk of quantized tokens. Their codes go from the cache to registers.

In the calibrated code the queries are taken to the rows' basis, and the chunk's weighted sum of values back from it.
"""

from typing import Any

from strata.kernels.codec import Code, call_reader, find_code, find_matrices
from strata.kernels.compiling import helper, kernel
from strata.kernels.decode_softmax import (
    STRIDE,
    begin_chunk,
    count_chunks,
    exponentiate,
    find_partial,
    find_scores,
    kept_weight,
    list_rows,
    quantized_slots,
    scratch_size,
    span,
)
from strata.kernels.intrinsics import Pointer
from strata.kernels.kv_cache import Attention, Head, find_head, find_quantized, quantized_count, read_attention
from strata.kernels.linear import add_products, add_weighted, clear
from strata.kernels.schedule import Stage
from strata.kernels.turning import add_mean_scores, mean_scratch


@helper
def _score(
    job: Attention, layer: Any, head: Head, queries: Pointer, scores: Pointer, first: int, count: int, spare: Pointer
) -> None:
    (code, size), group, depth = find_code(job, layer, head, 0), job.group, job.head_dim
    factors, rest = spare + group * depth, spare + group * (depth + 2 * code.frequencies)
    if code.frequencies:
        _, inverse, means = find_matrices(job, code, head)
        clear(spare, group * (depth + 2 * code.frequencies))
        add_products(spare, depth, queries, group, inverse, depth, depth, rest)
        add_products(factors, 2 * code.frequencies, spare, group, means, 2 * code.frequencies, depth, rest)
        queries = spare
    rows = find_quantized(layer, head, 0, size) + first * size
    call_reader(code.score, scores, queries, group, rows, code.levels, depth, count, rest)
    newest, slot = quantized_count(job, head, job.ends[head.row]) - 1, first
    while code.frequencies and slot < first + count:  # in a ring, the oldest token follows the newest
        number = slot + (newest - slot) // head.quantized * head.quantized
        run, target = min(first + count - slot, newest + 1 - number), scores + (slot - first)
        add_mean_scores(
            target, STRIDE, factors, group, code.turns, code.phases, code.frequencies, number + job.sinks, run, rest
        )
        slot += run


@helper
def _restore(job: Attention, code: Code, head: Head, pair: int, chunk: int, spare: Pointer) -> None:
    """Take a chunk's sums of calibrated values back to the basis of the exact ones."""
    (_, inverse, mean), out, depth = find_matrices(job, code, head), find_partial(job, pair, chunk), job.head_dim
    for query in range(job.group):
        weight, sums, target = kept_weight(job, pair, chunk, query), out + query * depth, spare + query * depth
        for channel in range(depth):
            target[channel] = sums[channel] + weight * mean[channel]
    clear(out, job.group * depth)
    add_weighted(out, spare, depth, job.group, inverse, depth, depth, 1)


@kernel("low-bit", reads_stored=False)
def _attend_quantized_chunk(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, chunk = divmod(task, job.chunk_tasks)
    head = find_head(job, layer, pair)
    own, chunks = count_chunks(job, head)
    if chunk >= own:
        return
    first, count = span(quantized_slots(job, head), chunk)
    scores, spare = find_scores(job, pair, chunk, scratch), scratch + scratch_size(job.group)
    if job.scores_keys:
        _score(job, layer, head, job.query + pair * job.group * job.head_dim, scores, first, count, spare)
        begin_chunk(job, pair, chunk, scores, count)
    if job.sums_values:
        exponentiate(job, pair, chunk, chunks, scores, count)
        (code, size), needed = find_code(job, layer, head, 1), list_rows(job, pair, chunk, scores, count, scratch)
        out, rows = find_partial(job, pair, chunk), find_quantized(layer, head, 1, size) + first * size
        call_reader(code.add, out, scores, job.group, rows, code.levels, job.head_dim, needed, scratch)
        if code.frequencies:
            _restore(job, code, head, pair, chunk, spare)


def quantized_chunk_stage(job: Attention) -> Stage:
    frequencies = job.head_dim // 2 + 1
    spare = job.group * (job.head_dim + 2 * frequencies) + mean_scratch(job.group, frequencies)
    tasks = job.batch * job.kv_heads * job.chunk_tasks
    return Stage(_attend_quantized_chunk, job, tasks, scratch_size(job.group) + spare)
