"""A decoding step's attention over a chunk of quantized tokens. Their codes go from the cache to registers."""

from typing import Any

from llvmlite import ir

from strata.kernels.compiling import helper, kernel
from strata.kernels.decode_softmax import STRIDE, begin_chunk, exponentiate, find_partial, find_scores, list_rows, span
from strata.kernels.dequantize import HAS_BYTE_LOOKUP, SCALE_BYTES, WIDTHS, Codes, row_bytes, scale_at, value_at
from strata.kernels.intrinsics import (
    F32,
    FLOATS,
    I32,
    I64,
    INT,
    INTEGERS,
    VOID,
    Memory,
    Pointer,
    Value,
    integers_in,
    primitive,
)
from strata.kernels.kv_cache import find_head, find_quantized, quantized_count, quantized_window, read_attention
from strata.kernels.machine import LANES
from strata.kernels.tiles import add_listed, dot_products, rolled, spaced

_KEYS = 4  # of a tile
_KEYS_AHEAD = 2048  # bytes


def _scale(builder: ir.IRBuilder, row: Value, size: Value) -> Value:
    return scale_at(builder, builder.add(row, builder.sub(size, I64(SCALE_BYTES))))


def _score_tile(queries: int, bits: int, run: int) -> Any:
    """`out[q, k] = inputs[q, :depth] . key k` for `count` rows of `size` bytes. It writes at least one whole tile.

    `depth` is a multiple of `run` vectors.
    """

    @primitive(VOID, FLOATS, INT, FLOATS, INT, INT, INT, FLOATS, INT, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        out_stride: Value,
        inputs: Memory,
        stride: Value,
        first: Value,
        size: Value,
        levels: Memory,
        depth: Value,
        count: Value,
    ) -> None:
        def smaller(one: Value, other: Value) -> Value:
            return builder.select(builder.icmp_signed("<", one, other), one, other)

        # No tile reads past the last row: the last one overlaps the one before, or repeats a row if it is the only one.
        last, final = builder.sub(count, I64(1)), builder.sub(count, smaller(count, I64(_KEYS)))
        offsets = [builder.mul(smaller(I64(place), last), size) for place in range(_KEYS)]
        with rolled(builder, builder.udiv(builder.add(last, I64(_KEYS)), I64(_KEYS))) as index:
            start, rows, scales = smaller(builder.mul(index, I64(_KEYS)), final), [], ir.VectorType(F32, _KEYS)(None)
            base = builder.add(first, builder.mul(start, size))
            for place, offset in enumerate(offsets):
                rows.append(Codes(builder, row := builder.add(base, offset), levels, bits))
                scales = builder.insert_element(scales, _scale(builder, row, size), I32(place))
                rows[-1].prefetch(I64(_KEYS_AHEAD))
            products = dot_products(builder, spaced(inputs, stride, queries), rows, depth, run=run)
            for line, (totals,) in zip(spaced(out, out_stride, queries), products, strict=True):
                (line + start).store(builder.fmul(totals, scales))

    return tile


def _value_tile(queries: int, vectors: int, bits: int) -> Any:
    """As `listed_tile`, for rows of `size` bytes, from their `channel` on."""

    @primitive(VOID, FLOATS, INT, FLOATS, INT, INTEGERS, INT, INT, INT, FLOATS, INT)
    def tile(
        builder: ir.IRBuilder,
        out: Memory,
        stride: Value,
        weights: Memory,
        weight_stride: Value,
        listed: Value,
        count: Value,
        first: Value,
        size: Value,
        levels: Memory,
        channel: Value,
    ) -> None:
        def find(number: Value, later: Value) -> tuple[Codes, Value]:
            row = builder.add(first, builder.mul(number, size))
            Codes(builder, builder.add(first, builder.mul(later, size)), levels, bits).prefetch(I64(0))
            return Codes(builder, row, levels, bits, channel), _scale(builder, row, size)

        lines = spaced(weights, weight_stride, queries)
        add_listed(builder, spaced(out, stride, queries), lines, vectors, listed, count, find)

    return tile


def _key_reader(bits: int, run: int = 1) -> Any:
    three, two, one = (_score_tile(queries, bits, run) for queries in (3, 2, 1))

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
    three, two, one = (_value_tile(queries, 4, bits) for queries in (3, 2, 1))
    narrow = _value_tile(1, 1, bits)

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
def attend_quantized_chunk(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, number = divmod(task, job.chunks - job.exact_chunks)
    row, head = divmod(pair, job.kv_heads)
    window, chunk = quantized_window(job, find_head(job, layer, row, head, stored)[0]), job.exact_chunks + number
    first, count = span(min(quantized_count(job, job.ends[row]), window), number)
    key_size, value_size = row_bytes(job.head_dim, job.key_bits), row_bytes(job.head_dim, job.value_bits)
    keys, values = find_quantized(job, layer, row, head, key_size, value_size)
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
        exponentiate(job, pair, chunk, scores, count)
        listed, needed = integers_in(scratch), list_rows(job, pair, chunk, scores, count, scratch)
        out, values = find_partial(job, pair, chunk), values + first * value_size
        if job.value_bits == 3:
            _add_three_bits(out, scores, group, values, job.value_levels, depth, listed, needed)
        elif job.value_bits == 4:
            _add_four_bits(out, scores, group, values, job.value_levels, depth, listed, needed)
        else:
            _add_eight_bits(out, scores, group, values, job.value_levels, depth, listed, needed)
