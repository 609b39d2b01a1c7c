"""Attention for a step of many tokens, before the cache holds them: flash attention that visits only visible keys.

A task takes some panels of one KV head's queries, those of a whole group side by side. Each block of keys and values
is gathered once, from the cache or from the step, and then serves every panel. With sparse V a first pass over the
keys finds the final peaks, so that the result is that of decoding.

Short forks share a task, and so each block of the cache. A block with tokens of their own is taken once for each.
"""

from typing import Any

import numpy as np

from strata.kernels.cpu.compiling import helper, kernel
from strata.kernels.cpu.intrinsics import Pointer, call_kernel, itemsize
from strata.kernels.cpu.kv_cache import UNBOUNDED, Attention, Head, find_head, gather, read_attention, sink_weight
from strata.kernels.cpu.linear import clear
from strata.kernels.cpu.machine import COLUMNS, FEW_TOKENS, LANES, ROWS
from strata.kernels.cpu.pairwise import HAS_PAIRS
from strata.kernels.cpu.prefill_integers import (
    query_rows,
    round_keys,
    round_queries,
    round_values,
    rounded_size,
    score_block,
    suits_scores,
    weigh_block,
)
from strata.kernels.cpu.prefill_quantized import BLOCK, expand_scratch, find_expanded, oldest_quantized, with_expansion
from strata.kernels.cpu.prefill_softmax import (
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
from strata.kernels.cpu.schedule import Stage
from strata.kernels.cpu.tiles import outer_tile
from strata.kernels.cpu.tokenwise import cap

_QUERIES = 384  # of a task, about

_score, _weigh = outer_tile(ROWS, COLUMNS, adds=False), outer_tile(ROWS, COLUMNS, adds=True)


@helper
def _padded(head_dim: int) -> int:
    """Channels in a panel: whole tiles."""
    return -(-head_dim // 16) * 16


@helper
def _panel_rows(head_dim: int) -> int:
    """A panel has its queries, their running sums, and the queries as integers."""
    return 2 * _padded(head_dim) + TALLIES + query_rows(head_dim)


@helper
def _task_tokens(group: int) -> int:
    return max(_QUERIES // group, 1)


@helper
def _task_rows(are_forks: bool, batch: int, width: int, group: int) -> int:
    tasks = -(-batch // max(_task_tokens(group) // width, 1))
    return -(-batch // tasks) if are_forks else 1


@helper
def _place(job: Attention, head: Head, forks: int, query: int) -> int:
    """Where a query lies in the step's states. They count through the group, the task's forks, and then the tokens."""
    (token, fork), member = divmod(query // job.group, forks), query % job.group
    row = head.row + fork
    return (((row * job.width + token) * job.kv_heads + head.number) * job.group + member) * job.head_dim


@helper
def _hide_other_forks(scores: Pointer, count: int, query: int, group: int, fork: int, forks: int) -> None:
    """For `count` keys of one, in the panel that begins at `query`."""
    for lane in range(PANEL):
        for key in range(count if (query + lane) // group % forks != fork else 0):
            scores[key * PANEL + lane] = -np.inf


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


@helper
def score_floats(scores: Pointer, keys: Pointer, queries: Pointer, count: int, head_dim: int) -> None:
    for key in range(0, count, ROWS):
        _score(scores + key * PANEL, PANEL, keys + key * head_dim, head_dim, 1, queries, PANEL, head_dim)


@helper
def weigh_floats(sums: Pointer, values: Pointer, weights: Pointer, count: int, head_dim: int) -> None:
    for channel in range(0, head_dim, ROWS):
        _weigh(sums + channel * PANEL, PANEL, values + channel, 1, head_dim, weights, PANEL, count)


@kernel("attention")
def _attend_panels(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    size, head_dim, channels = _task_tokens(job.group), job.head_dim, _padded(job.head_dim)
    most_forks = _task_rows(job.are_forks, job.batch, job.width, job.group)
    pair, block = divmod(task, -(-job.width // size))
    pair += pair // job.kv_heads * (most_forks - 1) * job.kv_heads
    head = find_head(job, layer, pair)
    row, start, forks = head.row, job.starts[head.row], min(most_forks, job.batch - head.row)
    group = forks * job.group  # the queries of a token
    # The last queries see the most keys. They go first, so that the threads finish together.
    token = ((job.width - 1) // size - block) * size
    tokens = max(min(size, job.ends[row] - start - token), 0)
    first, end, lanes = token * group, (token + tokens) * group, -(-tokens * group // PANEL) * PANEL
    for query in range(end, min(token + size, job.width) * group):  # padding
        for channel in range(head_dim):
            job.out[_place(job, head, forks, query) + channel] = 0.0

    # Scratch holds a block's keys and values, their integers, its scores, the panels, and a block's weights.
    rounded = scratch + expand_scratch(head_dim)
    scores = rounded + rounded_size(head_dim)
    takes_integers = HAS_PAIRS and itemsize(stored) == 2 and head_dim % (2 * LANES) == 0
    takes_integers &= most_forks * job.width > FEW_TOKENS
    panels, rows = scores + BLOCK * PANEL, _panel_rows(head_dim)
    rounded_queries = panels + (2 * channels + TALLIES) * PANEL
    needed, read = panels + lanes * rows, 0
    # Tiles read past a block, and subnormal numbers there would be slow.
    clear(scratch, 2 * BLOCK * head_dim + channels)
    clear(rounded, rounded_size(head_dim) * takes_integers)
    clear(panels, lanes * (rows + BLOCK * job.counts))
    for query in range(end - first):
        lane, source = panels + (query // PANEL * PANEL * rows + query % PANEL), _place(job, head, forks, first + query)
        for channel in range(head_dim):
            lane[channel * PANEL] = job.query[source + channel] * job.scale
        lane[(2 * channels + PEAKS) * PANEL] = NO_PEAK
    for query in range(0, lanes * takes_integers, PANEL):
        round_queries(rounded_queries + query * rows, panels + query * rows, head_dim)

    # The sinks, the quantized tokens and the exact ones. A query sees a key from `near` tokens back, up to `far`.
    exact, quantized = head.exact, head.quantized
    sinks = job.sinks if exact < UNBOUNDED else 0  # or they would change the rounding of a dense model
    for turn in range((0 if job.threshold else 3) if tokens else 6, 6):
        is_sinks, is_quantized, weighs = turn % 3 == 0, turn % 3 == 1, turn >= 3
        near, far = (0, UNBOUNDED) if is_sinks else (exact, exact + quantized) if is_quantized else (0, exact)
        begin, stop = 0 if is_sinks else max(start + token - far + 1, sinks), start + token + tokens - near
        stop = min(stop, sinks) if is_sinks else stop if near < far else begin
        low, fork = begin, 0
        while low < stop:
            high = min(low + BLOCK, stop)
            high = start if forks > 1 and low < start < high and not is_quantized else high
            is_own, owner = forks > 1 and high > start, pair + fork * job.kv_heads
            keys, values, place = scratch, scratch + BLOCK * head_dim, low - sinks - oldest_quantized(job, head)
            if not is_quantized:
                gather(job, layer, find_head(job, layer, owner), low, high, keys, values, stored)
            elif job.shares_expanded:
                keys, values = (
                    find_expanded(job, pair, 0) + place * head_dim,
                    find_expanded(job, pair, 1) + place * head_dim,
                )
            else:
                call_kernel(job.expander, arguments, layer, owner * job.expanded_blocks + place // BLOCK, scratch)
            key_unit = round_keys(rounded, keys, high - low, head_dim) if takes_integers else np.inf
            weighs_integers = takes_integers and weighs and round_values(rounded, values, high - low, head_dim)
            for query in range(first, end, PANEL):
                earliest, latest = start + query // group, start + (query + PANEL - 1) // group
                oldest = max(low, earliest - far + 1)
                oldest -= (oldest - low) % 2 * takes_integers  # values come in pairs
                count = min(high, latest - near + 1) - oldest
                if count <= 0:
                    continue
                queries, tiled = panels + (query - first) * rows, -(-count // ROWS) * ROWS
                sums, whole_queries = queries + channels * PANEL, rounded_queries + (query - first) * rows
                if takes_integers and suits_scores(whole_queries, key_unit, head_dim):
                    score_block(scores, rounded, whole_queries, oldest - low, count, head_dim)
                else:
                    score_floats(scores, keys + (oldest - low) * head_dim, queries, count, head_dim)
                if job.softcap:
                    cap(scores, tiled * PANEL, job.softcap)
                if oldest + count > earliest - near + 1 or oldest <= latest - far:
                    for key in range(count):
                        key_lane = (oldest + key - start) * group - query
                        mask_key(scores + key * PANEL, key_lane + near * group, key_lane + far * group)
                if is_own:
                    _hide_other_forks(scores, count, query, job.group, fork, forks)
                for place in range(count * PANEL, tiled * PANEL):
                    scores[place] = -np.inf
                if not (weighs and job.threshold):
                    raise_peaks(scores, tiled, sums, channels)
                if not weighs:
                    continue
                exponentiate(scores, tiled, sums, channels, job.threshold)
                if weighs_integers:
                    weigh_block(sums, rounded, scores, oldest - low, count, head_dim)
                else:
                    weigh_floats(sums, values + (oldest - low) * head_dim, scores, count, head_dim)
                for key in range(count if job.counts else 0):
                    for place in range(PANEL):
                        needed[(oldest - low + key) * lanes + query - first + place] = scores[key * PANEL + place]
            if job.counts and weighs:
                read += _count_needed(needed, high - low, tokens, lanes, group)
            low, fork = (low, fork + 1) if is_own and fork + 1 < forks else (high, 0)

    for query in range(end - first):
        lane = panels + ((query // PANEL * rows + channels) * PANEL + query % PANEL)
        out, weights = job.out + _place(job, head, forks, first + query), lane[(channels + TOTALS) * PANEL]
        factor = np.float32(1) / (weights + sink_weight(job, pair, query % job.group, lane[(channels + PEAKS) * PANEL]))
        for channel in range(head_dim):
            out[channel] = lane[channel * PANEL] * factor
        if job.counts:
            job.dropped[task] += lane[(channels + DROPPED) * PANEL] / weights
    if job.counts:
        visible = 0
        for index in range(start + token, start + token + tokens):
            visible += min(index + 1, job.sinks + exact + quantized)
        job.rows[2 * task] += visible
        job.rows[2 * task + 1] += visible - read


def prefill_tasks(job: Attention) -> int:
    rows = _task_rows(job.are_forks, job.batch, job.width, job.group)
    return -(-job.batch // rows) * job.kv_heads * -(-job.width // _task_tokens(job.group))


def prefill_stages(job: Attention, longest: int) -> list[Stage]:
    """`longest` is the most tokens that any row has. The last stage's tasks are those that count."""
    size = _task_tokens(job.group)
    job, before = with_expansion(job, longest, job.width > size) if job.is_quantized else (job, [])
    lanes = -(-size * job.group // PANEL) * PANEL
    scratch = expand_scratch(job.head_dim) + rounded_size(job.head_dim) + BLOCK * PANEL
    scratch += lanes * (_panel_rows(job.head_dim) + BLOCK * job.counts)
    return [*before, Stage(_attend_panels, job, prefill_tasks(job), scratch)]
