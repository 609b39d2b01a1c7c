"""The KV cache as the attention kernels see it: their shared arguments, where a head's tokens lie, and the writer."""

from typing import Any, NamedTuple

from strata.kernels.compiling import helper, kernel
from strata.kernels.intrinsics import Floats, Integers, Pointer, pointer_like, reader
from strata.kernels.schedule import Stage

_QUANTIZED, _FLAGS = 6, 12  # in a layer's row, from `part` on


class Attention(NamedTuple):
    """One step's attention. Its states are `[batch, width, heads or kv_heads, head_dim]`.

    From `part` on, a layer's row holds the keys, values and slots of four stores: the exact ones of its global and of
    its local heads, and then the quantized ones. Last, it says for each KV head whether it is local.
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
    window: int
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
def _rank(job: Attention, layer: Any, row: int, head: int) -> int:
    """Among the rows and heads of its stores."""
    flags, peers, before = job.part + _FLAGS, 0, 0
    for other in range(job.kv_heads):
        if layer[flags + other] == layer[flags + head]:
            peers += 1
            before += other < head
    return row * peers + before


@helper
def find_head(job: Attention, layer: Any, row: int, head: int, stored: Pointer) -> tuple[bool, Pointer, Pointer]:
    """Whether a KV head is local, and its exact keys and values in one row of the batch."""
    is_local = layer[job.part + _FLAGS + head]
    store = job.part + 3 * is_local
    offset = _rank(job, layer, row, head) * layer[store + 2] * job.head_dim
    keys, values = pointer_like(stored, layer[store]), pointer_like(stored, layer[store + 1])
    return is_local != 0, keys + offset, values + offset


@helper
def find_quantized(job: Attention, layer: Any, row: int, head: int, key_size: int, value_size: int) -> tuple[int, int]:
    """The addresses of its quantized keys and values, whose rows have so many bytes."""
    store = job.part + _QUANTIZED + 3 * layer[job.part + _FLAGS + head]
    offset = _rank(job, layer, row, head) * layer[store + 2]
    return layer[store] + offset * key_size, layer[store + 1] + offset * value_size


@helper
def exact_window(job: Attention, is_local: bool) -> int:
    return min(job.window, job.exact) if is_local else job.exact


@helper
def quantized_window(job: Attention, is_local: bool) -> int:
    return max((job.window if is_local else job.reach) - job.exact, 0)


@helper
def quantized_count(job: Attention, tokens: int) -> int:
    """Of so many tokens, those that have left the exact window. They are numbered from 0."""
    return max(tokens - job.sinks - job.exact, 0)


@helper
def slot_of(job: Attention, is_local: bool, index: int) -> int:
    window = exact_window(job, is_local)
    return job.sinks + (index - job.sinks) % window if index >= job.sinks + window else index


@helper
def place_of(job: Attention, row: int, head: int, index: int) -> int:
    """Of a new token's key or value in the step's states."""
    return ((row * job.width + index - job.starts[row]) * job.kv_heads + head) * job.head_dim


@kernel
def _write(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    row, head = divmod(task, job.kv_heads)
    is_local, keys, values = find_head(job, layer, row, head, stored)
    if is_local and not job.writes_rings:
        return
    for index in range(job.starts[row], job.ends[row]):
        if index < job.sinks or index >= job.ends[row] - exact_window(job, is_local):
            source, target = place_of(job, row, head, index), slot_of(job, is_local, index) * job.head_dim
            for channel in range(job.head_dim):
                keys[target + channel] = job.keys[source + channel]
            for channel in range(job.head_dim):
                values[target + channel] = job.values[source + channel]


def write_stage(job: Attention, waits: bool = True) -> Stage:
    """Put the step's real tokens in the exact stores."""
    return Stage(_write, job, job.batch * job.kv_heads, waits=waits)
