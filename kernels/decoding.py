"""Attention for one new token in each row, which the cache already holds.

A task reads one chunk of one KV head, once for the whole group of queries: first its keys, then its values. The
chunks let a few heads keep many threads busy, and they do not depend on the threads, so neither does the result.
"""

from typing import Any

import numpy as np

from strata.kernels.compiling import helper
from strata.kernels.heads import Attention, find_head, read_attention
from strata.kernels.machine import LANES, ROWS
from strata.kernels.pointers import Pointer
from strata.kernels.products import add_products
from strata.kernels.schedule import Stage, floats
from strata.kernels.tiles import outer_tile
from strata.kernels.vectors import exp2, largest, load, maximum, splat, store, total

_CHUNK = 1024  # keys, at most
_STRIDE = _CHUNK + 16  # between two queries' scores
_RUNS = ROWS  # of values, read side by side as the keys are, since the processor then fetches more at once

_three, _two, _one = (outer_tile(rows, 4, adds=True) for rows in (3, 2, 1))
_narrow = outer_tile(1, 1, adds=True)


@helper
def _share(job: Attention, is_local: bool, row: int) -> tuple[int, int]:
    """A head's filled slots, which are exactly its visible tokens, and how many of them make a chunk."""
    slots = min(job.ends[row], job.sinks + job.window) if is_local else job.ends[row]
    chunks = max(-(-slots // _CHUNK), 1)
    return slots, max(-(-slots // (chunks * 16)), 1) * 16


@helper
def _soften(scores: Pointer, count: int, scale: float) -> tuple[float, float]:
    """Turn scores into weights relative to the largest. Returns that score, scaled, and the sum of the weights."""
    for spare in range(count, count + LANES):
        scores[spare] = -np.inf
    peaks, sums = splat(-np.inf), splat(0.0)
    for first in range(0, count, LANES):
        peaks = maximum(peaks, load(scores + first))
    peak = largest(peaks)
    for first in range(0, count, LANES):
        weights = exp2((load(scores + first) - splat(peak)) * splat(scale))
        store(scores + first, weights)
        sums = sums + weights
    return peak * scale, total(sums)


@helper
def _add_values(
    out: Pointer, weights: Pointer, group: int, values: Pointer, head_dim: int, count: int, gap: int
) -> None:
    """Add `count` weighted values that lie `gap` slots apart."""
    wide, whole, stride = head_dim - head_dim % (4 * LANES), head_dim - head_dim % LANES, gap * head_dim
    for query in range(0, group, 3):
        target, factors = out + query * head_dim, weights + query * _STRIDE
        for channel in range(0, wide, 4 * LANES):
            if group - query >= 3:
                _three(target + channel, head_dim, factors, _STRIDE, gap, values + channel, stride, count)
            elif group - query == 2:
                _two(target + channel, head_dim, factors, _STRIDE, gap, values + channel, stride, count)
            else:
                _one(target + channel, head_dim, factors, _STRIDE, gap, values + channel, stride, count)
    for query in range(group if wide < head_dim else 0):
        target, factors = out + query * head_dim, weights + query * _STRIDE
        for channel in range(wide, whole, LANES):
            _narrow(target + channel, head_dim, factors, _STRIDE, gap, values + channel, stride, count)
        for key in range(count):
            for channel in range(whole, head_dim):
                target[channel] += factors[key * gap] * values[key * stride + channel]


def _attend_chunk(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, chunk = divmod(task, job.chunks)
    row, head = divmod(pair, job.kv_heads)
    is_local, keys, values = find_head(job, layer, row, head, stored)
    slots, share = _share(job, is_local, row)
    count, first, size = min(share, slots - chunk * share), chunk * share * job.head_dim, job.group * job.head_dim
    if count <= 0:
        return
    # A chunk leaves its queries' weighted values, then their peaks, then their sums of weights.
    partial = job.partials + task * (size + 2 * job.group)
    for query in range(job.group):
        for key in range(count):
            scratch[query * _STRIDE + key] = 0.0
    add_products(scratch, _STRIDE, job.query + pair * size, job.group, keys + first, count, job.head_dim)
    for query in range(job.group):
        partial[size + query], partial[size + job.group + query] = _soften(scratch + query * _STRIDE, count, job.scale)
    for channel in range(size):
        partial[channel] = 0.0
    gap, rest = divmod(count, _RUNS)
    for key in range(gap):
        _add_values(partial, scratch + key, job.group, values + (first + key * job.head_dim), job.head_dim, _RUNS, gap)
    last = count - rest
    _add_values(partial, scratch + last, job.group, values + (first + last * job.head_dim), job.head_dim, rest, 1)


def _join_chunks(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    row, head = divmod(task, job.kv_heads)
    slots, share = _share(job, find_head(job, layer, row, head, stored)[0], row)
    chunks, size = -(-slots // share), job.group * job.head_dim
    stride = size + 2 * job.group
    partials = job.partials + task * job.chunks * stride
    for query in range(job.group):
        out, peak, weights = job.out + (task * size + query * job.head_dim), np.float32(-np.inf), np.float32(0)
        for chunk in range(chunks):
            peak = max(peak, partials[chunk * stride + size + query])
        for chunk in range(chunks):
            scratch[chunk] = largest(exp2(splat(partials[chunk * stride + size + query] - peak)))
            weights += scratch[chunk] * partials[chunk * stride + size + job.group + query]
        for channel in range(job.head_dim):
            out[channel] = 0.0
        for chunk in range(chunks):
            factor, partial = scratch[chunk] / weights, partials + (chunk * stride + query * job.head_dim)
            for channel in range(job.head_dim):
                out[channel] += factor * partial[channel]


def decoding(job: Attention, longest: int) -> list[Stage]:
    """`longest` is the most slots that any head has filled."""
    pairs, chunks = job.batch * job.kv_heads, max(-(-longest // _CHUNK), 1)
    job = job._replace(partials=floats(pairs, chunks, job.group, job.head_dim + 2), chunks=chunks)
    return [Stage(_attend_chunk, job, pairs * chunks, job.group * _STRIDE), Stage(_join_chunks, job, pairs, chunks)]
