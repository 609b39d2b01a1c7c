"""A decoding step's attention over a chunk of packed tokens. Their codes go from the cache to registers."""

from typing import Any

from strata.kernels.cache_tiles import packed_listed_tile, packed_score_tile
from strata.kernels.chunks import STRIDE, begin_chunk, find_partial, find_scores, list_rows, soften, span
from strata.kernels.codes import HAS_BYTE_LOOKUP, WIDTHS, row_bytes, value_at
from strata.kernels.compiling import helper, kernel
from strata.kernels.heads import find_head, find_packed, packed_count, packed_window, read_attention
from strata.kernels.machine import LANES
from strata.kernels.pointers import Pointer, integers_in


def _key_reader(bits: int, run: int = 1) -> Any:
    three, two, one = (packed_score_tile(queries, bits, run) for queries in (3, 2, 1))

    @helper
    def score(out: Pointer, queries: Pointer, group: int, rows: int, levels: Pointer, depth: int, count: int) -> None:
        size, whole = row_bytes(depth, bits), depth - depth % LANES
        for query in range(0, group, 3):
            target, given = out + query * STRIDE, queries + query * depth
            if group - query >= 3:
                three(target, STRIDE, given, depth, rows, size, levels, whole, count)
            elif group - query == 2:
                two(target, STRIDE, given, depth, rows, size, levels, whole, count)
            else:
                one(target, STRIDE, given, depth, rows, size, levels, whole, count)
        for channel in range(whole, depth):
            for key in range(count):
                value = value_at(rows + key * size, levels, bits, depth, channel)
                for query in range(group):
                    out[query * STRIDE + key] += queries[query * depth + channel] * value

    return score


def _value_reader(bits: int) -> Any:
    three, two, one = (packed_listed_tile(queries, 4, bits) for queries in (3, 2, 1))
    narrow = packed_listed_tile(1, 1, bits)

    @helper
    def add(
        out: Pointer, weights: Pointer, group: int, rows: int, levels: Pointer, depth: int, listed: Any, count: int
    ) -> None:
        size, wide, whole = row_bytes(depth, bits), depth - depth % (4 * LANES), depth - depth % LANES
        for query in range(0, group, 3):
            target, factors = out + query * depth, weights + query * STRIDE
            for channel in range(0, wide, 4 * LANES):
                if group - query >= 3:
                    three(target + channel, depth, factors, STRIDE, listed, count, rows, size, levels, channel)
                elif group - query == 2:
                    two(target + channel, depth, factors, STRIDE, listed, count, rows, size, levels, channel)
                else:
                    one(target + channel, depth, factors, STRIDE, listed, count, rows, size, levels, channel)
        for query in range(group if wide < depth else 0):
            target, factors = out + query * depth, weights + query * STRIDE
            for channel in range(wide, whole, LANES):
                narrow(target + channel, depth, factors, STRIDE, listed, count, rows, size, levels, channel)
            for place in range(count):
                row = rows + listed[place] * size
                for channel in range(whole, depth):
                    target[channel] += factors[listed[place]] * value_at(row, levels, bits, depth, channel)

    return add


_score_three_bits, _score_four_bits, _score_eight_bits = map(_key_reader, WIDTHS)
_score_by_bytes = _key_reader(8, run=4) if HAS_BYTE_LOOKUP else _score_eight_bits
_add_three_bits, _add_four_bits, _add_eight_bits = map(_value_reader, WIDTHS)


@kernel
def attend_packed_chunk(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, number = divmod(task, job.chunks - job.exact_chunks)
    row, head = divmod(pair, job.kv_heads)
    window, chunk = packed_window(job, find_head(job, layer, row, head, stored)[0]), job.exact_chunks + number
    first, count = span(min(packed_count(job, job.ends[row]), window), number)
    key_size, value_size = row_bytes(job.head_dim, job.key_bits), row_bytes(job.head_dim, job.value_bits)
    keys, values = find_packed(job, layer, row, head, key_size, value_size)
    scores, group, depth = find_scores(job, pair, chunk, scratch), job.group, job.head_dim
    if job.scores_keys:
        queries, keys = job.query + pair * group * depth, keys + first * key_size
        if job.key_bits == 3:
            _score_three_bits(scores, queries, group, keys, job.key_levels, depth, count)
        elif job.key_bits == 4:
            _score_four_bits(scores, queries, group, keys, job.key_levels, depth, count)
        elif depth % (4 * LANES) == 0:
            _score_by_bytes(scores, queries, group, keys, job.key_levels, depth, count)
        else:
            _score_eight_bits(scores, queries, group, keys, job.key_levels, depth, count)
        begin_chunk(job, pair, chunk, scores, count)
    if job.sums_values and count:
        soften(job, pair, chunk, scores, count)
        listed, needed = integers_in(scratch), list_rows(job, pair, chunk, scores, count, scratch)
        out, values = find_partial(job, pair, chunk), values + first * value_size
        if job.value_bits == 3:
            _add_three_bits(out, scores, group, values, job.value_levels, depth, listed, needed)
        elif job.value_bits == 4:
            _add_four_bits(out, scores, group, values, job.value_levels, depth, listed, needed)
        else:
            _add_eight_bits(out, scores, group, values, job.value_levels, depth, listed, needed)
