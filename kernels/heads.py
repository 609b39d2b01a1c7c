"""What the attention kernels share: their arguments, and where a head's cached tokens lie. Also the cache's writer."""

from typing import Any, NamedTuple

from strata.kernels.compiling import helper
from strata.kernels.pointers import Floats, Integers, Pointer, pointer_like, reader
from strata.kernels.schedule import Stage


class Attention(NamedTuple):
    """One step's attention. Its states are `[batch, width, heads or kv_heads, head_dim]`.

    From `part` on, a layer's row holds the keys, values and slots of its global store, the same for its ring, and
    for each KV head whether it is local.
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
    part: int
    scale: float  # of the scores, for a softmax in powers of two
    writes_rings: bool
    partials: Floats = 0  # for decoding: the results of each head's chunks
    chunks: int = 0


read_attention = reader(Attention)


@helper
def find_head(job: Attention, layer: Any, row: int, head: int, stored: Pointer) -> tuple[bool, Pointer, Pointer]:
    """Whether a KV head is local, and its cached keys and values in one row of the batch."""
    flags, peers, before = job.part + 6, 0, 0
    for other in range(job.kv_heads):
        if layer[flags + other] == layer[flags + head]:
            peers += 1
            before += other < head
    store = job.part + 3 * layer[flags + head]
    offset = (row * peers + before) * layer[store + 2] * job.head_dim
    keys, values = pointer_like(stored, layer[store]), pointer_like(stored, layer[store + 1])
    return layer[flags + head] != 0, keys + offset, values + offset


@helper
def slot_of(job: Attention, is_local: bool, index: int) -> int:
    return job.sinks + (index - job.sinks) % job.window if is_local and index >= job.sinks else index


def _write(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    row, head = divmod(task, job.kv_heads)
    is_local, keys, values = find_head(job, layer, row, head, stored)
    if is_local and not job.writes_rings:
        return
    start, end = job.starts[row], job.ends[row]
    for index in range(start, end):
        if not is_local or index < job.sinks or index >= end - job.window:
            source = ((row * job.width + index - start) * job.kv_heads + head) * job.head_dim
            target = slot_of(job, is_local, index) * job.head_dim
            for channel in range(job.head_dim):
                keys[target + channel] = job.keys[source + channel]
            for channel in range(job.head_dim):
                values[target + channel] = job.values[source + channel]


def writing(job: Attention) -> Stage:
    """Put the step's real tokens in the cache."""
    return Stage(_write, job, job.batch * job.kv_heads)
