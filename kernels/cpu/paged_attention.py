"""Attention over a serving engine's pages: the writer, decoding over exact pages, and a step as a list of stages.

Quantized tokens and long chunks take the kernels of a plain cache, which know where pages have their rows.
"""

from array import array
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from strata.kernels.cpu.codec import find_code
from strata.kernels.cpu.compiling import helper, kernel
from strata.kernels.cpu.decode_attention import decode_stages
from strata.kernels.cpu.decode_softmax import (
    STRIDE,
    begin_chunk,
    exact_slots,
    exact_span,
    exponentiate,
    find_exact_chunks,
    find_partial,
    find_scores,
    scratch_size,
)
from strata.kernels.cpu.intrinsics import LOG2_E, Pointer, copy_bytes, pack
from strata.kernels.cpu.kv_cache import (
    UNBOUNDED,
    Attention,
    Head,
    find_head,
    find_paged,
    gather_paged,
    place_of,
    read_attention,
)
from strata.kernels.cpu.linear import add_products, add_weighted, clear
from strata.kernels.cpu.pages import Pages, exact_bytes, has_block
from strata.kernels.cpu.prefill_attention import prefill_stages
from strata.kernels.cpu.prefill_quantized import expanded_size
from strata.kernels.cpu.quantize import VECTORS, change_basis, quantize_row, quantize_scratch
from strata.kernels.cpu.schedule import Program, Stage, Table, floats
from strata.kernels.pages import Chunk, PagedLayer, PagedStep, numbers_of

_FEW_QUERIES = 8  # up to so many, as with drafts, each of a request's queries is decoded as a row of its own
_RUN = 32  # exact tokens that are read at once


@kernel("paged")
def _write_pages(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    """Some of a head's new tokens, exact and as codes. `leaving` has the step's states as they are stored."""
    job = read_attention(arguments)
    pair, block = divmod(task, -(-job.width // VECTORS))
    head, depth, itemsize = find_head(job, layer, pair), job.head_dim, exact_bytes(job.pages)
    first = job.starts[head.row] + block * VECTORS
    end = min(first + VECTORS, job.ends[head.row])
    changed, spare = scratch + VECTORS * depth, scratch + 2 * VECTORS * depth
    for which in range(2):
        for index in range(first, end):
            row = find_paged(job, layer, head, False, which, depth * itemsize, index)[0]
            if has_block(job.pages, row):
                source = job.leaving + (2 * place_of(job, head, index) + which * depth) * itemsize
                copy_bytes(row, source, depth * itemsize)
        if not head.quantized:
            continue
        code, size = find_code(job, layer, head, which)
        gather_paged(job, layer, head, which, first, end, scratch, stored)
        change_basis(job, code, head, changed, scratch, first - job.sinks, end - first, spare)
        for index in range(first, end):
            row = find_paged(job, layer, head, True, which, size, index)[0]
            if has_block(job.pages, row):
                quantize_row(row, changed + (index - first) * depth, code, depth, spare)


@helper
def _attend_exact(
    job: Attention, layer: Any, head: Head, pair: int, chunk: int, chunks: int, scratch: Pointer, stored: Pointer
) -> None:
    """One chunk of a decoding head's exact tokens, whose slots are the sinks and then the latest tokens."""
    (first, count), hidden = exact_span(job, head, chunk), job.ends[head.row] - exact_slots(job, head)
    group, depth = job.group, job.head_dim
    scores, rows = find_scores(job, pair, chunk, scratch), scratch + scratch_size(group)
    for query in range(group):
        clear(scores + query * STRIDE, count)
    for which in range(2):
        done = 0
        while done < count:
            slot = first + done
            is_sink = slot < job.sinks
            index = slot if is_sink else slot + hidden
            run = min(_RUN - index % _RUN, count - done, job.sinks - slot if is_sink else _RUN)
            gather_paged(job, layer, head, which, index, index + run, rows, stored)
            if which:
                add_weighted(find_partial(job, pair, chunk), scores + done, STRIDE, group, rows, depth, run, 1)
            else:
                add_products(scores + done, STRIDE, job.query + pair * group * depth, group, rows, run, depth, rows)
            done += run
        if not which:
            begin_chunk(job, pair, chunk, scores, count)
            exponentiate(job, pair, chunk, chunks, scores, count, 0, 0)


@kernel("paged")
def _attend_exact_pages(arguments: int, layer: Any, task: int, scratch: Pointer, stored: Pointer) -> None:
    job = read_attention(arguments)
    pair, head, first, chunks = find_exact_chunks(job, layer, task)
    for chunk in range(first, chunks, job.chunk_tasks):
        _attend_exact(job, layer, head, pair, chunk, chunks, scratch, stored)


def compute_dtype(stored: torch.dtype) -> torch.dtype:
    """That for which the kernels are compiled."""
    return torch.bfloat16 if stored == torch.bfloat16 else torch.float32


def _segments(chunks: Sequence[Chunk]) -> list[tuple[int, int, list[tuple[int, int, int]]]]:
    """Runs of the step's tokens: the first, the width of a row, and each row's request, start and chunk's start."""
    segments = []
    for is_short, run in groupby(chunks, lambda chunk: chunk.end - chunk.start <= _FEW_QUERIES):
        rows: list[tuple[int, int, int]] = []
        following = None
        for chunk in run:
            if not is_short:
                segments.append((chunk.first, chunk.end - chunk.start, [(chunk.request, chunk.start, chunk.start)]))
                continue
            if chunk.first != following:
                rows = []
                segments.append((chunk.first, 1, rows))
            rows += [(chunk.request, start, chunk.start) for start in range(chunk.start, chunk.end)]
            following = chunk.tokens.stop
    return segments


class PagedPass:
    """One step's attention. It serves all layers that differ from `layer` only in their heads and learned sinks."""

    def __init__(self, layer: PagedLayer, step: PagedStep, tokens: int) -> None:
        kv_heads, depth, dtype = len(layer.heads), layer.head_dim, compute_dtype(layer.dtype)
        self._query = floats(tokens, kv_heads * layer.repeats, depth)
        self._out, self._states = torch.zeros_like(self._query), floats(2, tokens, kv_heads, depth)
        self._stored = torch.empty(tokens, kv_heads, 2, depth, dtype=layer.dtype, device="cpu")
        self._halves, self._sink_logits = self._stored.permute(2, 0, 1, 3), floats(kv_heads * layer.repeats)
        slabs = [
            (table.data_ptr(), table.stride(0), size) for table, size in zip(step.tables, step.block_sizes, strict=True)
        ]
        self._slabs = torch.tensor(slabs, device="cpu")
        numbers = 0 if layer.dtype == dtype else numbers_of(layer.dtype, self._slabs.device)
        sizes = step.pages.data_ptr(), step.pages.stride(0), self._slabs, layer.dtype.itemsize
        self._pages = array("q", pack(Pages(*sizes, layer.dtype != dtype, numbers)))
        jobs = [self._job(layer, *segment) for segment in _segments(step.chunks)]
        expanding = [job for job in jobs if job.width > 1 and job.is_quantized]  # one after the other
        expanded = floats(max((expanded_size(job, int(job.ends[0])) for job in expanding), default=0))
        # All write first: a prefix hit may read what another request writes in this very step.
        stages = [
            Stage(_write_pages, job, job.batch * kv_heads * -(-job.width // VECTORS), quantize_scratch(depth), False)
            for job in jobs
        ]
        for job in jobs:
            if job.width == 1:
                stages += decode_stages(job, int(job.ends.max()), _attend_exact_pages, _RUN * depth)
            else:
                stages += prefill_stages(job._replace(expanded=expanded), int(job.ends[0]))
        self._program = Program(stages, dtype)

    def _job(self, layer: PagedLayer, first: int, width: int, rows: list[tuple[int, int, int]]) -> Attention:
        requests, starts, firsts = torch.tensor(rows, device="cpu").T.contiguous()
        return Attention(
            query=self._query[first:],
            keys=self._states[0, first:],
            values=self._states[1, first:],
            out=self._out[first:],
            starts=starts,
            ends=starts + width,
            batch=len(rows),
            width=width,
            kv_heads=len(layer.heads),
            group=layer.repeats,
            head_dim=layer.head_dim,
            sinks=min(layer.sinks, UNBOUNDED),
            part=0,
            scale=LOG2_E * layer.scale,
            writes_rings=True,
            digits=compute_dtype(layer.dtype).itemsize // 2,
            softcap=LOG2_E * (layer.softcap or 0),
            has_sink_logits=layer.sink_logits is not None,
            sink_logits=self._sink_logits,
            is_quantized=layer.is_quantized,
            leaving=self._stored[first:].data_ptr(),
            pages=self._pages.buffer_info()[0],
            requests=requests,
            firsts=firsts,
        )

    def run(
        self, layer: PagedLayer, table: Table, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        """In float32, until the next call. `table` has the one row of `layer`."""
        self._query.copy_(query)
        torch.stack([layer.as_stored(keys), layer.as_stored(values)], dim=2, out=self._stored)
        self._states.copy_(self._halves)
        if layer.sink_logits is not None:
            self._sink_logits.copy_(layer.sink_logits).mul_(LOG2_E)
        self._program.run(table)
        return self._out
