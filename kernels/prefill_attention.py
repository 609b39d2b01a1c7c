"""Attention for a step of many tokens, before the cache holds them: flash attention that visits only visible keys.

A task takes some panels of one KV head's queries, those of a whole group side by side. Each block of keys and values
is gathered once, from the cache or from the step, and then serves every panel. With sparse V a first pass over the
keys finds the final peaks, so that the result is that of decoding.
"""

from typing import Any

import numpy as np

from strata.kernels.compiling import helper, kernel
from strata.kernels.dequantize import dequantize_row, row_bytes
from strata.kernels.intrinsics import Pointer, rounded_like
from strata.kernels.kv_cache import (
    Attention,
    exact_window,
    find_head,
    find_quantized,
    place_of,
    quantized_count,
    quantized_window,
    read_attention,
    slot_of,
)
from strata.kernels.machine import COLUMNS, ROWS
from strata.kernels.prefill_softmax import (
    DROPPED,
    NO_PEAK,
    PANEL,
    PEAKS,
    TALLIES,
    TOTALS,
    exponentiate,
    mask_key,
    raise_peaks,
)
from strata.kernels.quantize import find_leaving
from strata.kernels.schedule import Stage
from strata.kernels.tiles import outer_tile

_QUERIES = 384  # of a task, about
_KEYS = 128  # of a block

_score, _weigh = outer_tile(ROWS, COLUMNS, adds=False), outer_tile(ROWS, COLUMNS, adds=True)


@helper
def _padded(head_dim: int) -> int:
    """Channels in a gathered key or value: whole tiles, and whole cache lines."""
    return -(-head_dim // 16) * 16


@helper
def _task_tokens(group: int) -> int:
    return max(_QUERIES // group, 1)


@helper
def _copy(target: Pointer, source: Pointer, head_dim: int, stored: Pointer) -> None:
    """A new token is rounded as the cache will round it, so that it reads the same now and later."""
    for channel in range(head_dim):
        target[channel] = rounded_like(stored, source[channel])


@helper
def _gather(job: Attention, layer: Any, pair: int, low: int, high: int, keys: Pointer, stored: Pointer) -> None:
    """The exact tokens from `low` up to `high`. Their values go `_KEYS` rows after their keys."""
    row, head = divmod(pair, job.kv_heads)
    (window, cached_keys, cached_values), channels = find_head(job, layer, row, head, stored), _padded(job.head_dim)
    for index in range(low, high):
        key, value = keys + (index - low) * channels, keys + (index - low + _KEYS) * channels
        if index < job.starts[row]:
            slot = slot_of(job, window, index) * job.head_dim
            _copy(key, cached_keys + slot, job.head_dim, keys)
            _copy(value, cached_values + slot, job.head_dim, keys)
        else:
            _copy(key, job.keys + place_of(job, row, head, index), job.head_dim, stored)
            _copy(value, job.values + place_of(job, row, head, index), job.head_dim, stored)


@helper
def _gather_quantized(job: Attention, layer: Any, pair: int, low: int, high: int, keys: Pointer, window: int) -> None:
    (row, head), channels = divmod(pair, job.kv_heads), _padded(job.head_dim)
    key_size, value_size = row_bytes(job.head_dim, job.key_bits), row_bytes(job.head_dim, job.value_bits)
    cached_keys, cached_values = find_quantized(job, layer, row, head, key_size, value_size)
    for index in range(low, high):
        number = index - job.sinks
        key, value = cached_keys + number % window * key_size, cached_values + number % window * value_size
        if number >= quantized_count(job, job.starts[row]):
            key, value = find_leaving(job, row, head, number)
        dequantize_row(keys + (index - low) * channels, key, job.key_levels, job.key_bits, job.head_dim)
        dequantize_row(keys + (index - low + _KEYS) * channels, value, job.value_levels, job.value_bits, job.head_dim)


@helper
def _place(job: Attention, pair: int, query: int) -> int:
    """Where a query lies in the step's states. A head's queries count through its group, token by token."""
    (row, head), (token, member) = divmod(pair, job.kv_heads), divmod(query, job.group)
    return (((row * job.width + token) * job.kv_heads + head) * job.group + member) * job.head_dim


@helper
def _count_needed(needed: Pointer, keys: int, tokens: int, stride: int, group: int) -> int:
    """`needed` has the weights of a block's keys. Counts each token whose group has any, and clears them."""
    count = 0
    for key in range(keys):
        for token in range(tokens):
            joint = np.float32(0)
            for place in range(key * stride + token * group, key * stride + (token + 1) * group):
                joint, needed[place] = joint + needed[place], 0.0
            count += joint != 0
    return count


@kernel
def _attend_panels(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    size, group, head_dim, channels = _task_tokens(job.group), job.group, job.head_dim, _padded(job.head_dim)
    pair, block = divmod(task, -(-job.width // size))
    row, head = divmod(pair, job.kv_heads)
    window, start = find_head(job, layer, row, head, stored)[0], job.starts[row]
    # The last queries see the most keys. They go first, so that the threads finish together.
    token = ((job.width - 1) // size - block) * size
    tokens = max(min(size, job.ends[row] - start - token), 0)
    first, end, lanes = token * group, (token + tokens) * group, -(-tokens * group // PANEL) * PANEL
    for query in range(end, min(token + size, job.width) * group):  # padding
        for channel in range(head_dim):
            job.out[_place(job, pair, query) + channel] = 0.0

    # Scratch holds a block's keys, values and scores, each panel's queries and running sums, and a block's weights.
    keys, values, scores = scratch, scratch + _KEYS * channels, scratch + 2 * _KEYS * channels
    panels, rows = scores + _KEYS * PANEL, 2 * channels + TALLIES
    needed, read = panels + lanes * rows, 0
    for place in range(_KEYS * (2 * channels + PANEL) + lanes * (rows + _KEYS * job.counts)):
        scratch[place] = 0.0
    for query in range(end - first):
        lane, source = panels + (query // PANEL * PANEL * rows + query % PANEL), _place(job, pair, first + query)
        for channel in range(head_dim):
            lane[channel * PANEL] = job.query[source + channel] * job.scale
        lane[(2 * channels + PEAKS) * PANEL] = NO_PEAK

    # The sinks, the quantized tokens and the exact ones. A query sees a key from `near` tokens back, up to `far`.
    exact, quantized = exact_window(job, window), quantized_window(job, window)
    sinks = job.sinks if window or job.key_bits else 0  # or they would change the rounding of a dense model
    for turn in range((0 if job.threshold else 3) if tokens else 6, 6):
        is_sinks, is_quantized, weighs = turn % 3 == 0, turn % 3 == 1, turn >= 3
        near, far = (0, job.reach) if is_sinks else (exact, exact + quantized) if is_quantized else (0, exact)
        begin, stop = 0 if is_sinks else max(start + token - far + 1, sinks), start + token + tokens - near
        stop = min(stop, sinks) if is_sinks else stop if near < far else begin
        for low in range(begin, stop, _KEYS):
            high = min(low + _KEYS, stop)
            if is_quantized:
                _gather_quantized(job, layer, pair, low, high, keys, quantized)
            else:
                _gather(job, layer, pair, low, high, keys, stored)
            for query in range(first, end, PANEL):
                earliest, latest = start + query // group, start + (query + PANEL - 1) // group
                count = min(high, latest - near + 1) - low
                if count <= 0 or high <= earliest - far + 1:
                    continue
                queries, tiled = panels + (query - first) * rows, -(-count // ROWS) * ROWS
                sums = queries + channels * PANEL
                for key in range(0, tiled, ROWS):
                    _score(scores + key * PANEL, PANEL, keys + key * channels, channels, 1, queries, PANEL, head_dim)
                if low + count > earliest - near + 1 or low <= latest - far:
                    for key in range(count):
                        own = (low + key - start) * group - query
                        mask_key(scores + key * PANEL, own + near * group, own + far * group)
                for place in range(count * PANEL, tiled * PANEL):
                    scores[place] = -np.inf
                if not (weighs and job.threshold):
                    raise_peaks(scores, tiled, sums, channels)
                if not weighs:
                    continue
                exponentiate(scores, tiled, sums, channels, job.threshold)
                for channel in range(0, head_dim, ROWS):
                    _weigh(sums + channel * PANEL, PANEL, values + channel, 1, channels, scores, PANEL, count)
                for key in range(count if job.counts else 0):
                    for place in range(PANEL):
                        needed[key * lanes + query - first + place] = scores[key * PANEL + place]
            if job.counts and weighs:
                read += _count_needed(needed, high - low, tokens, lanes, group)

    for query in range(end - first):
        lane = panels + ((query // PANEL * rows + channels) * PANEL + query % PANEL)
        out, factor = job.out + _place(job, pair, first + query), np.float32(1) / lane[(channels + TOTALS) * PANEL]
        for channel in range(head_dim):
            out[channel] = lane[channel * PANEL] * factor
        if job.counts:
            job.dropped[task] += lane[(channels + DROPPED) * PANEL] * factor
    if job.counts:
        visible = 0
        for index in range(start + token, start + token + tokens):
            visible += min(index + 1, job.sinks + exact + quantized)
        job.rows[2 * task] += visible
        job.rows[2 * task + 1] += visible - read


def prefill_stage(job: Attention) -> Stage:
    channels, size = _padded(job.head_dim), _task_tokens(job.group)
    lanes = -(-size * job.group // PANEL) * PANEL
    scratch = _KEYS * (2 * channels + PANEL) + lanes * (2 * channels + TALLIES + _KEYS * job.counts)
    return Stage(_attend_panels, job, job.batch * job.kv_heads * -(-job.width // size), scratch)
