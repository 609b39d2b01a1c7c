"""Attention for a step of many tokens, before the cache holds them: flash attention that visits only visible keys.

A task takes some panels of one KV head's queries, those of a whole group side by side. The queries lie along the
vector lanes, so the softmax needs no sums across lanes. Each block of keys and values is gathered once, from the
cache or from the step, and then serves every panel.
"""

from typing import Any

import numpy as np

from strata.kernels.compiling import helper
from strata.kernels.heads import Attention, find_head, read_attention, slot_of
from strata.kernels.machine import COLUMNS, LANES, ROWS
from strata.kernels.pointers import Pointer, rounded_like
from strata.kernels.schedule import Stage
from strata.kernels.tiles import outer_tile
from strata.kernels.vectors import exp2, load, maximum, store

_PANEL = COLUMNS * LANES  # queries
_QUERIES = 384  # of a task
_KEYS = 128  # of a block
_NO_PEAK = -1e38  # finite, so that a query which has seen no key yet gets weights of 0 and not NaN

_score, _weigh = outer_tile(ROWS, COLUMNS, adds=False), outer_tile(ROWS, COLUMNS, adds=True)


@helper
def _padded(head_dim: int) -> int:
    """Channels in a gathered key or value: whole tiles, and whole cache lines."""
    return -(-head_dim // 16) * 16


@helper
def _gather(target: Pointer, source: Pointer, head_dim: int, stored: Pointer) -> None:
    """A new token is rounded as the cache will round it, so that it reads the same now and later."""
    for channel in range(head_dim):
        target[channel] = rounded_like(stored, source[channel])


@helper
def _soften(scores: Pointer, count: int, sums: Pointer, channels: int) -> None:
    """Turn a block's scores into weights, and bring the panel's running sums to the new peaks.

    `sums` has a row for each channel of the weighted values, one for the weights, and one with the peaks.
    """
    for lane in range(0, _PANEL, LANES):
        totals, peaks = sums + (channels * _PANEL + lane), sums + ((channels + 1) * _PANEL + lane)
        even = odd = load(peaks)
        for key in range(0, count, 2):
            even = maximum(even, load(scores + (key * _PANEL + lane)))
            odd = maximum(odd, load(scores + ((key + 1) * _PANEL + lane)))
        peak = maximum(even, odd)
        fade = exp2(load(peaks) - peak)
        total = load(totals) * fade
        for key in range(count):
            weight = exp2(load(scores + (key * _PANEL + lane)) - peak)
            store(scores + (key * _PANEL + lane), weight)
            total = total + weight
        store(peaks, peak)
        store(totals, total)
        for channel in range(channels):
            store(sums + (channel * _PANEL + lane), load(sums + (channel * _PANEL + lane)) * fade)


@helper
def _hide(job: Attention, scores: Pointer, index: int, query: int, start: int, is_local: bool) -> None:
    """The visibility rule, for the key with this `index` and a panel that begins with this `query`."""
    first = (index - start) * job.group - query
    end = first + job.window * job.group if is_local and index >= job.sinks else _PANEL
    for lane in range(_PANEL):
        scores[lane] = scores[lane] if first <= lane < end else np.float32(-np.inf)


@helper
def _place(job: Attention, row: int, head: int, query: int) -> int:
    """Where a query lies in the step's states. A head's queries count through its group, token by token."""
    token, member = divmod(query, job.group)
    return (((row * job.width + token) * job.kv_heads + head) * job.group + member) * job.head_dim


def _attend(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, block = divmod(task, -(-job.width * job.group // _QUERIES))
    row, head = divmod(pair, job.kv_heads)
    is_local, cached_keys, cached_values = find_head(job, layer, row, head, stored)
    start, head_dim, channels = job.starts[row], job.head_dim, _padded(job.head_dim)
    # The last queries see the most keys. They go first, so that the threads finish together.
    first = ((job.width * job.group - 1) // _QUERIES - block) * _QUERIES
    end = min(first + _QUERIES, job.width * job.group)

    # Scratch holds a block's keys, values and scores, and then each panel's queries and running sums.
    keys, values, scores = scratch, scratch + _KEYS * channels, scratch + 2 * _KEYS * channels
    panels, rows = scores + _KEYS * _PANEL, 2 * channels + 2
    for place in range(_KEYS * (2 * channels + _PANEL) + -(-(end - first) // _PANEL) * _PANEL * rows):
        scratch[place] = 0.0
    for query in range(first, end):
        lane = panels + ((query - first) // _PANEL * _PANEL * rows + query % _PANEL)
        source = job.query + _place(job, row, head, query)
        for channel in range(head_dim):
            lane[channel * _PANEL] = source[channel] * job.scale
        lane[(rows - 1) * _PANEL] = _NO_PEAK

    oldest = max(start + first // job.group - job.window + 1, 0) if is_local else 0
    for begin, stop in ((0, min(job.sinks, oldest)), (oldest, start + (end - 1) // job.group + 1)):
        for low in range(begin, stop, _KEYS):
            high = min(low + _KEYS, stop)
            for index in range(low, high):
                target = (index - low) * channels
                if index < start:
                    slot = slot_of(job, is_local, index) * head_dim
                    _gather(keys + target, cached_keys + slot, head_dim, scratch)
                    _gather(values + target, cached_values + slot, head_dim, scratch)
                else:
                    slot = ((row * job.width + index - start) * job.kv_heads + head) * head_dim
                    _gather(keys + target, job.keys + slot, head_dim, stored)
                    _gather(values + target, job.values + slot, head_dim, stored)
            for query in range(first, end, _PANEL):
                earliest, latest = start + query // job.group, start + (query + _PANEL - 1) // job.group
                count = min(high, latest + 1) - low
                if count <= 0 or (is_local and low >= job.sinks and high <= earliest - job.window + 1):
                    continue
                queries, tiled = panels + (query - first) * rows, -(-count // ROWS) * ROWS
                sums = queries + channels * _PANEL
                for key in range(0, tiled, ROWS):
                    _score(scores + key * _PANEL, _PANEL, keys + key * channels, channels, 1, queries, _PANEL, head_dim)
                if low + count > earliest + 1 or (is_local and low <= latest - job.window):
                    for key in range(count):
                        _hide(job, scores + key * _PANEL, low + key, query, start, is_local)
                for place in range(count * _PANEL, tiled * _PANEL):
                    scores[place] = -np.inf
                _soften(scores, tiled, sums, channels)
                for channel in range(0, head_dim, ROWS):
                    _weigh(sums + channel * _PANEL, _PANEL, values + channel, 1, channels, scores, _PANEL, count)

    for query in range(first, end):
        lane = panels + (((query - first) // _PANEL * rows + channels) * _PANEL + query % _PANEL)
        out, factor = job.out + _place(job, row, head, query), np.float32(1) / lane[channels * _PANEL]
        for channel in range(head_dim):
            out[channel] = lane[channel * _PANEL] * factor


def prefill(job: Attention) -> Stage:
    channels = _padded(job.head_dim)
    scratch = _KEYS * (2 * channels + _PANEL) + _QUERIES * (2 * channels + 2)
    return Stage(_attend, job, job.batch * job.kv_heads * -(-job.width * job.group // _QUERIES), scratch)
