"""A decoding step's attention over a chunk of quantized tokens. Their codes go from the cache to registers.

A head's queries are taken to the rows' basis once for all of its chunks. Each chunk takes its weighted sum of values
back from it.
"""

from typing import Any

from strata.kernels.cpu.codec import Code, call_reader, find_code, find_matrices
from strata.kernels.cpu.compiling import helper, kernel
from strata.kernels.cpu.decode_softmax import (
    CHUNK,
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
from strata.kernels.cpu.dequantize import row_bytes
from strata.kernels.cpu.integer_readers import fetched_early, integer_scratch
from strata.kernels.cpu.intrinsics import Pointer, address_in, copy_bytes, fetch
from strata.kernels.cpu.kv_cache import (
    Attention,
    Head,
    find_head,
    find_paged,
    find_quantized,
    quantized_count,
    read_attention,
)
from strata.kernels.cpu.linear import add_products, add_weighted, clear
from strata.kernels.cpu.machine import LANES
from strata.kernels.cpu.schedule import Stage, floats
from strata.kernels.cpu.turning import mean_scratch, score_means


@helper
def _changed_size(group: int, head_dim: int) -> int:
    """A head's queries, and then their factors for the most phases that a turning mean can have."""
    return group * (2 * head_dim + 2) + LANES


@kernel("low-bit", reads_stored=False)
def _change_queries(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    head, group, depth = find_head(job, layer, task), job.group, job.head_dim
    if not quantized_slots(job, head):
        return
    code, changed = find_code(job, layer, head, 0)[0], job.changed + task * _changed_size(group, depth)
    (_, inverse, means), phases = find_matrices(job, code, head), 2 * code.frequencies
    clear(changed, _changed_size(group, depth))
    add_products(changed, depth, job.query + task * group * depth, group, inverse, depth, depth, scratch)
    add_products(changed + group * depth, phases, changed, group, means, phases, depth, scratch)


def with_changed_queries(job: Attention) -> tuple[Attention, Stage]:
    """The job for `quantized_chunk_stage`, and the stage before that, which may run beside the cache's writers."""
    pairs = job.batch * job.kv_heads
    job = job._replace(changed=floats(pairs, _changed_size(job.group, job.head_dim)))
    return job, Stage(_change_queries, job, pairs, waits=False)


@helper
def _ring_run(job: Attention, head: Head, slot: int, count: int) -> tuple[int, int]:
    """The number of the token in a slot, and how many of the `count` from there on are in order.

    In a ring, the oldest token follows the newest.
    """
    newest = quantized_count(job, head, job.ends[head.row]) - 1
    number = slot + (newest - slot) // head.quantized * head.quantized
    return number, min(count, newest + 1 - number)


@helper
def _find_rows(job: Attention, layer: Any, head: Head, which: int, first: int, count: int, scratch: Pointer) -> int:
    """The address of the rows in so many slots. From pages they are joined in `scratch`, as a ring would hold them."""
    size = find_code(job, layer, head, which)[1]
    if not job.pages:
        return find_quantized(layer, head, which, size) + first * size
    rows, done = address_in(scratch + job.copies), 0
    while done < count:
        number, run = _ring_run(job, head, first + done, count - done)
        source, in_page = find_paged(job, layer, head, True, which, size, number + job.sinks)
        if in_page < run:
            fetch(find_paged(job, layer, head, True, which, size, number + job.sinks + in_page)[0], in_page * size)
        run = min(run, in_page)
        copy_bytes(rows + done * size, source, run * size)
        done += run
    return rows


@helper
def _score(
    job: Attention, layer: Any, head: Head, pair: int, scores: Pointer, first: int, count: int, scratch: Pointer
) -> None:
    (code, size), group, depth = find_code(job, layer, head, 0), job.group, job.head_dim
    rows, rest = _find_rows(job, layer, head, 0, first, count, scratch), scratch + scratch_size(group)
    queries = job.changed + pair * _changed_size(group, depth)
    factors, done = queries + group * depth, 0
    while done < count:
        number, run = _ring_run(job, head, first + done, count - done)
        wanted = rows + fetched_early(done * size)
        score_means(
            scores + done,
            STRIDE,
            factors,
            group,
            code.turns,
            code.phases,
            code.frequencies,
            number + job.sinks,
            run,
            rest,
            wanted,
            fetched_early(size),
        )
        done += run
    call_reader(code.score, scores, queries, group, rows, code.factors, depth, count, rest, job.digits)


@helper
def _restore(job: Attention, code: Code, head: Head, pair: int, chunk: int, spare: Pointer) -> None:
    """Take a chunk's sums of quantized values back to the basis of the exact ones."""
    (_, inverse, mean), out, depth = find_matrices(job, code, head), find_partial(job, pair, chunk), job.head_dim
    for query in range(job.group):
        weight, sums, target = kept_weight(job, pair, chunk, query), out + query * depth, spare + query * depth
        for channel in range(depth):
            target[channel] = sums[channel] + weight * mean[channel]
    clear(out, job.group * depth)
    add_weighted(out, spare, depth, job.group, inverse, depth, depth, 1)


@helper
def _attend(job: Attention, layer: Any, head: Head, pair: int, chunk: int, chunks: int, scratch: Pointer) -> None:
    first, count = span(quantized_slots(job, head), chunk)
    scores, spare = find_scores(job, pair, chunk, scratch), scratch + scratch_size(job.group)
    if job.scores_keys:
        _score(job, layer, head, pair, scores, first, count, scratch)
        begin_chunk(job, pair, chunk, scores, count)
    if job.sums_values:
        code, size = find_code(job, layer, head, 1)
        out, rows = find_partial(job, pair, chunk), _find_rows(job, layer, head, 1, first, count, scratch)
        exponentiate(job, pair, chunk, chunks, scores, count, rows, 0 if job.threshold else fetched_early(size))
        needed = list_rows(job, pair, chunk, scores, count, scratch)
        call_reader(code.add, out, scores, job.group, rows, code.factors, job.head_dim, needed, scratch, job.digits)
        _restore(job, code, head, pair, chunk, spare)


@kernel("low-bit", reads_stored=False)
def _attend_quantized_chunk(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, first = divmod(task, job.chunk_tasks)
    head = find_head(job, layer, pair)
    quantized, chunks = count_chunks(job, head)
    for chunk in range(first, quantized, job.chunk_tasks):
        _attend(job, layer, head, pair, chunk, chunks, scratch)


def quantized_chunk_stage(job: Attention) -> Stage:
    spare = max(mean_scratch(job.group, job.head_dim // 2 + 1), integer_scratch(job.group, job.head_dim))
    tasks = job.batch * job.kv_heads * job.chunk_tasks
    job = job._replace(copies=scratch_size(job.group) + spare)
    copies = (CHUNK + LANES) * row_bytes(job.head_dim, 8) // 4 if job.pages else 0
    return Stage(_attend_quantized_chunk, job, tasks, job.copies + copies)
