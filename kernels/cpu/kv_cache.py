"""The KV cache as the attention kernels see it: their shared arguments, where a head's tokens lie, and the writer."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from strata.kernels.cpu.compiling import helper, kernel
from strata.kernels.cpu.intrinsics import (
    Floats,
    Integers,
    Pointer,
    exp2,
    largest,
    pointer_like,
    reader,
    rounded_like,
    splat,
)
from strata.kernels.cpu.pages import exact_bytes, find_run, read_exact
from strata.kernels.cpu.schedule import Stage, Table

UNBOUNDED = 2**40  # tokens: a window that hides nothing. A larger one might overflow.

# From `part` on, a layer's row holds the number of each KV head's group.
# Then it describes each group: its window, which is 0 for global heads, the windows of its exact and its quantized
# tokens, the addresses of its keys' and its values' `Code`, and the keys, values and slots of each store.
# With pages, each head is a group, and has for each store its keys' and its values' offset in a page, and its slab.
_WINDOWS, _CODECS, _EXACT, _QUANTIZED, _GROUP_FIELDS = 0, 3, 5, 8, 11


class CacheTable(Table):
    """A table whose stores can grow. Each row ends with its groups, and `is_quantized` has a flag for each of those."""

    def __init__(self, rows: Sequence[Sequence[int]], is_quantized: Sequence[Sequence[bool]]) -> None:
        super().__init__(rows)
        self._places: list[int] = []
        for layer, (row, flags) in enumerate(zip(rows, is_quantized, strict=True)):
            end = layer * self.size + len(row)
            for number, flag in enumerate(flags):
                group = end - (len(flags) - number) * _GROUP_FIELDS
                self._places += (group + _EXACT, group + _QUANTIZED) if flag else (group + _EXACT,)

    def move_stores(self, stores: Iterable[Sequence[torch.Tensor]]) -> None:
        """Take the new keys and values of every store: by layer and group, and the exact one first."""
        table = self.values
        for place, (keys, values) in zip(self._places, stores, strict=True):
            table[place], table[place + 1], table[place + 2] = keys.data_ptr(), values.data_ptr(), keys.shape[2]


class Attention(NamedTuple):
    """One step's attention. Its states are `[batch, width, heads or kv_heads, head_dim]`."""

    query: Floats
    keys: Floats
    values: Floats
    out: Floats
    starts: Integers  # real tokens in each row, before the step
    ends: Integers  # and after it
    batch: int
    width: int
    kv_heads: int
    group: int
    head_dim: int
    sinks: int
    part: int
    scale: float  # of the scores, for a softmax in powers of two
    writes_rings: bool
    digits: int  # of 16 bits each, that integer products take for the model's precision
    are_forks: bool = False  # whether all rows continue the cache's only row, with no padding, and are not stored
    softcap: float = 0.0  # of the scaled scores, or 0
    has_sink_logits: bool = False
    sink_logits: Floats = 0  # [heads], scaled likewise: one more logit in each softmax, which has no value
    is_quantized: bool = False  # whether any head has codecs
    leaving: int = 0  # address of the tokens that this step quantizes: [batch, kv_heads, width], a key and a value
    # With pages, `leaving` has all of the step's tokens as they are stored: [batch, width, kv_heads, 2, head_dim].
    expander: int = 0  # for a long step: the address of the kernel that expands a block of quantized tokens,
    expanded_blocks: int = 0  # the most blocks that a head has,
    expanded: Floats = 0  # and where they wait,
    shares_expanded: bool = False  # if more than one task reads each
    threshold: float = 0.0  # of sparse V
    counts: bool = False  # whether each task adds to its own entries of these two:
    rows: Integers = 0  # the visible rows of values, and the skipped ones
    dropped: Floats = 0  # attention mass
    partials: Floats = 0  # for decoding: the results of each head's chunks
    changed: Floats = 0  # its queries in the basis of the quantized keys
    scores: Floats = 0  # and with sparse V their scores, which wait there for the final peak
    chunks: int = 0  # the most that a head has
    chunk_tasks: int = 0  # that share a head's exact chunks, and as many its quantized ones
    scores_keys: bool = True  # the halves of a chunk's work that a stage does
    sums_values: bool = True
    pages: int = 0  # the address of an engine's `Pages`, if the tokens lie there and not in stores
    requests: Integers = 0  # then each row's request,
    firsts: Integers = 0  # the first of that request's tokens which the step's states have,
    copies: int = 0  # and where in its scratch a task joins a chunk's quantized rows


read_attention = reader(Attention)


class Head(NamedTuple):
    """A KV head in one row of the batch."""

    row: int
    number: int
    window: int  # 0 if it is global
    exact: int  # the latest tokens that it reads exact, beside the sinks
    quantized: int  # and the tokens before those that it reads quantized
    group: int  # where the layer's row describes its group
    place: int  # among the heads of that
    rank: int  # among the rows and heads of its stores


@helper
def find_head(job: Attention, layer: Any, pair: int) -> Head:
    """`pair` counts through the rows, and the heads of each."""
    (row, head), numbers = divmod(pair, job.kv_heads), job.part
    group_number, peers, before = layer[numbers + head], 0, 0
    for other in range(job.kv_heads):
        if layer[numbers + other] == group_number:
            peers += 1
            before += other < head
    group = numbers + job.kv_heads + group_number * _GROUP_FIELDS
    at, rank = group + _WINDOWS, before if job.are_forks else row * peers + before
    return Head(row, head, layer[at], layer[at + 1], layer[at + 2], group, before, rank)


@helper
def find_exact(job: Attention, layer: Any, head: Head, stored: Pointer) -> tuple[Pointer, Pointer]:
    """Its exact keys and values."""
    store = head.group + _EXACT
    offset = head.rank * layer[store + 2] * job.head_dim
    return pointer_like(stored, layer[store]) + offset, pointer_like(stored, layer[store + 1]) + offset


@helper
def find_codec(layer: Any, head: Head, which: int) -> int:
    """The address of its keys' code for 0, and its values' for 1."""
    return layer[head.group + _CODECS + which]


@helper
def find_quantized(layer: Any, head: Head, which: int, size: int) -> int:
    """Likewise, the address of its quantized rows, which have `size` bytes."""
    store = head.group + _QUANTIZED
    return layer[store + which] + head.rank * layer[store + 2] * size


@helper
def find_paged(
    job: Attention, layer: Any, head: Head, is_quantized: bool, which: int, size: int, index: int
) -> tuple[int, int]:
    """The address of a token's key or value in the pages, and that page's rows from there on."""
    store = head.group + (_QUANTIZED if is_quantized else _EXACT)
    return find_run(job.pages, layer[store + 2], job.requests[head.row], index, layer[store + which], size)


@helper
def quantized_count(job: Attention, head: Head, tokens: int) -> int:
    """Of so many tokens, those that have left the exact window for the quantized one. They are numbered from 0."""
    return max(tokens - job.sinks - head.exact, 0) if head.quantized else 0


@helper
def slot_of(job: Attention, head: Head, index: int) -> int:
    return job.sinks + (index - job.sinks) % head.exact if index >= job.sinks + head.exact else index


@helper
def place_of(job: Attention, head: Head, index: int) -> int:
    """Of a new token's key or value in the step's states."""
    return ((head.row * job.width + index - job.starts[head.row]) * job.kv_heads + head.number) * job.head_dim


@helper
def sink_weight(job: Attention, pair: int, member: int, peak: float) -> float:
    """What a learned sink adds to the weights of a query of the head's group, whose largest scaled score is `peak`."""
    if not job.has_sink_logits:
        return np.float32(0)  # type: ignore[return-value]
    return largest(exp2(splat(job.sink_logits[pair % job.kv_heads * job.group + member] - peak)))


@helper
def _copy(target: Pointer, source: Pointer, head_dim: int, stored: Pointer) -> None:
    for channel in range(head_dim):
        target[channel] = rounded_like(stored, source[channel])


@helper
def gather_paged(
    job: Attention, layer: Any, head: Head, which: int, low: int, high: int, target: Pointer, stored: Pointer
) -> None:
    """The exact keys or values from `low` up to `high`, from the pages or from the step, whose states are rounded."""
    index, held, depth = low, min(high, job.firsts[head.row]), job.head_dim
    while index < held:
        address, run = find_paged(job, layer, head, False, which, depth * exact_bytes(job.pages), index)
        run = min(run, held - index)
        read_exact(job.pages, target + (index - low) * depth, address, run * depth, stored)
        index += run
    states = job.values if which else job.keys
    for new in range(index, high):
        _copy(target + (new - low) * depth, states + place_of(job, head, new), depth, target)


@helper
def gather(
    job: Attention, layer: Any, head: Head, low: int, high: int, keys: Pointer, values: Pointer, stored: Pointer
) -> None:
    """The exact tokens from `low` up to `high`, from the cache or from the step.

    A new token is rounded as the cache will round it, so that it reads the same now and later.
    """
    if job.pages:
        for which in range(2):
            gather_paged(job, layer, head, which, low, high, values if which else keys, stored)
        return
    cached_keys, cached_values = find_exact(job, layer, head, stored)
    for index in range(low, high):
        key, value = keys + (index - low) * job.head_dim, values + (index - low) * job.head_dim
        if index < job.starts[head.row]:
            slot = slot_of(job, head, index) * job.head_dim
            _copy(key, cached_keys + slot, job.head_dim, keys)
            _copy(value, cached_values + slot, job.head_dim, keys)
        else:
            _copy(key, job.keys + place_of(job, head, index), job.head_dim, stored)
            _copy(value, job.values + place_of(job, head, index), job.head_dim, stored)


@kernel("attention")
def _write(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    head = find_head(job, layer, task)
    keys, values = find_exact(job, layer, head, stored)
    if head.window and not job.writes_rings:
        return
    for index in range(job.starts[head.row], job.ends[head.row]):
        if index < job.sinks or index >= job.ends[head.row] - head.exact:
            source, target = place_of(job, head, index), slot_of(job, head, index) * job.head_dim
            for channel in range(job.head_dim):
                keys[target + channel] = job.keys[source + channel]
            for channel in range(job.head_dim):
                values[target + channel] = job.values[source + channel]


def write_stage(job: Attention, waits: bool = True) -> Stage:
    """Put the step's real tokens in the exact stores."""
    return Stage(_write, job, job.batch * job.kv_heads, waits=waits)
