"""A layer's attention as a list of stages, its groups of heads as a row of the layer table, and attention alone."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch

from strata.kernels.cpu.codec import Codec
from strata.kernels.cpu.decode_attention import decode_stages
from strata.kernels.cpu.intrinsics import LOG2_E
from strata.kernels.cpu.kv_cache import UNBOUNDED, Attention, write_stage
from strata.kernels.cpu.prefill_attention import prefill_stages, prefill_tasks
from strata.kernels.cpu.quantize import leaving_size, quantize_stage, write_quantized_stage
from strata.kernels.cpu.schedule import Program, Stage, Table, floats


class Heads(NamedTuple):
    """The KV heads of a layer that share their stores. A store is keys and values with room for the step, or empty."""

    window: int | None  # None keeps every token
    exact: Sequence[torch.Tensor]
    quantized: Sequence[torch.Tensor] = ()
    exact_window: int | None = None  # the latest tokens that are not quantized. None is all.
    codecs: Sequence[Codec] = ()  # of the keys and of the values, if any token is


class Sparse(NamedTuple):
    threshold: float
    counts: bool


def describe_windows(window: int | None, exact_window: int | None, codecs: Sequence[Codec]) -> list[int]:
    """A group's fields in a layer's row, up to its stores."""
    visible = min(window or UNBOUNDED, UNBOUNDED)
    latest = min(exact_window or visible, visible)
    return [visible if window else 0, latest, visible - latest, *([codec.address for codec in codecs] or (0, 0))]


def _describe_store(states: Sequence[torch.Tensor]) -> tuple[int, int, int]:
    return (states[0].data_ptr(), states[1].data_ptr(), states[0].shape[2]) if states else (0, 0, 0)


def describe_heads(numbers: Sequence[int], groups: Sequence[Heads]) -> list[int]:
    """A layer's row from `part` on. `numbers` has each KV head's place in `groups`."""
    row = list(numbers)
    for window, exact, quantized, exact_window, codecs in groups:
        row += describe_windows(window, exact_window, codecs)
        row += (*_describe_store(exact), *_describe_store(quantized))
    return row


def make_job(
    batch: int,
    width: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    sinks: int,
    part: int,
    writes_rings: bool,
    dtype: torch.dtype,
) -> Attention:
    """With unset states, `[batch * width, heads or kv_heads * head_dim]`, and unset counts of tokens."""
    query, keys, values, out = (floats(batch * width, count * head_dim) for count in (heads, kv_heads, kv_heads, heads))
    starts, ends = torch.empty(2, batch, dtype=torch.int64, device="cpu")
    sizes = batch, width, kv_heads, heads // kv_heads, head_dim, min(sinks, UNBOUNDED)
    scale, digits = LOG2_E * head_dim**-0.5, dtype.itemsize // 2
    return Attention(query, keys, values, out, starts, ends, *sizes, part, scale, writes_rings, digits)


def set_counts(job: Attention, starts: Sequence[int], ends: Sequence[int]) -> None:
    (ctypes.c_int64 * (2 * job.batch)).from_address(job.starts.data_ptr())[:] = [*starts, *ends]


class AttentionStages:
    """From the queries, keys and values of `job` to its `out`.

    Args:
        longest: The most tokens that any row has after the step.
        writes: Whether to update the cache.
        is_quantized: Whether any heads have codecs.
    """

    def __init__(self, job: Attention, longest: int, writes: bool, is_quantized: bool, sparse: Sparse | None) -> None:
        decodes, before = job.width == 1 and job.writes_rings, []
        if sparse is not None:
            tasks = job.batch * job.kv_heads if decodes else prefill_tasks(job)
            self._rows = torch.zeros(tasks, 2, dtype=torch.int64, device="cpu")
            self._dropped = torch.zeros(tasks, dtype=torch.float32, device="cpu")
            threshold = max(sparse.threshold, torch.finfo(torch.float32).tiny)  # the kernels take 0 for "off"
            job = job._replace(threshold=threshold, counts=sparse.counts, rows=self._rows, dropped=self._dropped)
        if is_quantized:
            size = job.batch * job.kv_heads * job.width * 2 * leaving_size(job.head_dim)
            self._leaving = torch.empty(size, dtype=torch.uint8, device="cpu")
            job = job._replace(is_quantized=True, leaving=self._leaving.data_ptr())
            before.append(quantize_stage(job))
        storing = [write_quantized_stage(job), write_stage(job, waits=False)] if is_quantized else [write_stage(job)]
        self.stages: list[Stage]
        if decodes:
            self.stages = [*before, *storing, *decode_stages(job, longest)]
        else:  # a longer step overwrites tokens in a ring that its first queries see
            self.stages = [*before, *prefill_stages(job, longest), *(storing if writes else ())]

    def tally(self) -> tuple[int, int, float]:
        """Since it was last asked: the visible rows of values, the skipped ones, and the attention mass dropped."""
        rows, skipped = self._rows.sum(0).tolist()
        dropped = float(self._dropped.double().sum())
        self._rows.zero_()
        self._dropped.zero_()
        return rows, skipped, dropped


class AttentionPass:
    """One step's attention, for layers that are otherwise torch's. It serves all that have the same shape.

    Args:
        query: One of theirs, `[batch, heads, width, head_dim]`, for its shape and dtype.
        softcap: Of the scaled scores, if any.
        The others are as for a `Pass`.
    """

    def __init__(
        self,
        query: torch.Tensor,
        kv_heads: int,
        sinks: int,
        softcap: float | None,
        has_sink_logits: bool,
        starts: Sequence[int],
        ends: Sequence[int],
        writes_globals: bool,
        writes_rings: bool,
        is_quantized: bool,
        sparse: Sparse | None,
    ) -> None:
        batch, heads, width, head_dim = query.shape
        job = make_job(batch, width, heads, kv_heads, head_dim, sinks, 0, writes_rings, query.dtype)
        job = job._replace(softcap=LOG2_E * (softcap or 0), has_sink_logits=has_sink_logits, sink_logits=floats(heads))
        set_counts(job, starts, ends)
        self._query, self.keys, self.values, self._out = (
            states.view(batch, width, -1, head_dim).transpose(1, 2) for states in job[:4]
        )
        self._sink_logits, self.attention = (
            job.sink_logits,
            AttentionStages(job, max(ends), writes_globals, is_quantized, sparse),
        )
        self._program = Program(self.attention.stages, query.dtype)

    def run(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        sink_logits: torch.Tensor | None,
        table: Table,
    ) -> torch.Tensor:
        """For the one layer of `table`."""
        self._query.copy_(query)
        self.keys.copy_(keys)
        self.values.copy_(values)
        if sink_logits is not None:
            self._sink_logits.copy_(sink_logits.flatten()).mul_(LOG2_E)
        self._program.run(table)
        return self._out.to(query.dtype, copy=True)
