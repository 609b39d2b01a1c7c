"""The KV cache as the attention kernels see it: their shared arguments, where a head's tokens lie, and the writer."""

from typing import Any, NamedTuple

from strata.kernels.compiling import helper, kernel
from strata.kernels.intrinsics import Floats, Integers, Pointer, pointer_like, reader
from strata.kernels.schedule import Stage

_EXACT, _QUANTIZED, _GROUP_FIELDS = 1, 4, 7  # places in the description of a group, and its length


class Attention(NamedTuple):
    """One step's attention. Its states are `[batch, width, heads or kv_heads, head_dim]`.

    From `part` on, a layer's row holds the number of each KV head's group, and then it describes each group: its
    window, at most `reach` and 0 for global heads, and the keys, values and slots of its exact and its quantized store.
    """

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
    reach: int  # a window that hides nothing in this step
    part: int
    scale: float  # of the scores, for a softmax in powers of two
    writes_rings: bool
    exact: int  # the window beyond which tokens are quantized, or `reach`
    key_bits: int = 0  # 0 without a quantized cache
    value_bits: int = 0
    key_levels: Floats = 0
    value_levels: Floats = 0
    leaving: int = (
        0  # address of the tokens that this step quantizes: [batch, kv_heads, width], a key's and a value's row
    )
    threshold: float = 0.0  # of sparse V
    counts: bool = False  # whether each task adds to its own entries of these two:
    rows: Integers = 0  # the visible rows of values, and the skipped ones
    dropped: Floats = 0  # attention mass
    partials: Floats = 0  # for decoding: the results of each head's chunks
    scores: Floats = 0  # and with sparse V their scores, which wait there for the final peak
    chunks: int = 0
    exact_chunks: int = 0  # the others are quantized
    scores_keys: bool = True  # the halves of a chunk's work that a stage does
    sums_values: bool = True


read_attention = reader(Attention)


@helper
def _find_group(job: Attention, layer: Any, row: int, head: int) -> tuple[int, int]:
    """Where the layer's row describes the head's group, and the head's rank among the rows and heads of its stores."""
    own, peers, before = layer[job.part + head], 0, 0
    for other in range(job.kv_heads):
        if layer[job.part + other] == own:
            peers += 1
            before += other < head
    return job.part + job.kv_heads + own * _GROUP_FIELDS, row * peers + before


@helper
def find_head(job: Attention, layer: Any, row: int, head: int, stored: Pointer) -> tuple[int, Pointer, Pointer]:
    """A KV head's window, which is 0 if it is global, and its exact keys and values in one row of the batch."""
    group, rank = _find_group(job, layer, row, head)
    store = group + _EXACT
    offset = rank * layer[store + 2] * job.head_dim
    keys, values = pointer_like(stored, layer[store]), pointer_like(stored, layer[store + 1])
    return layer[group], keys + offset, values + offset


@helper
def find_quantized(job: Attention, layer: Any, row: int, head: int, key_size: int, value_size: int) -> tuple[int, int]:
    """The addresses of its quantized keys and values, whose rows have so many bytes."""
    group, rank = _find_group(job, layer, row, head)
    store = group + _QUANTIZED
    offset = rank * layer[store + 2]
    return layer[store] + offset * key_size, layer[store + 1] + offset * value_size


@helper
def exact_window(job: Attention, window: int) -> int:
    return min(window, job.exact) if window else job.exact


@helper
def quantized_window(job: Attention, window: int) -> int:
    return max((window if window else job.reach) - job.exact, 0)


@helper
def quantized_count(job: Attention, tokens: int) -> int:
    """Of so many tokens, those that have left the exact window. They are numbered from 0."""
    return max(tokens - job.sinks - job.exact, 0)


@helper
def slot_of(job: Attention, window: int, index: int) -> int:
    exact = exact_window(job, window)
    return job.sinks + (index - job.sinks) % exact if index >= job.sinks + exact else index


@helper
def place_of(job: Attention, row: int, head: int, index: int) -> int:
    """Of a new token's key or value in the step's states."""
    return ((row * job.width + index - job.starts[row]) * job.kv_heads + head) * job.head_dim


@kernel
def _write(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    row, head = divmod(task, job.kv_heads)
    window, keys, values = find_head(job, layer, row, head, stored)
    if window and not job.writes_rings:
        return
    for index in range(job.starts[row], job.ends[row]):
        if index < job.sinks or index >= job.ends[row] - exact_window(job, window):
            source, target = place_of(job, row, head, index), slot_of(job, window, index) * job.head_dim
            for channel in range(job.head_dim):
                keys[target + channel] = job.keys[source + channel]
            for channel in range(job.head_dim):
                values[target + channel] = job.values[source + channel]


def write_stage(job: Attention, waits: bool = True) -> Stage:
    """Put the step's real tokens in the exact stores."""
    return Stage(_write, job, job.batch * job.kv_heads, waits=waits)
