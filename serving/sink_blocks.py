"""Sinks that fill whole blocks, on a kernel that knows only a sliding window.

Attention does not depend on the order of past keys. So the kernel gets a block table in which the sinks' blocks stand
just before the block of the first query, and a window that is longer by the sinks. The blocks that the sinks passed
have moved back by as much, so the window still ends at the same token. No key is copied.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch


class Chunk(NamedTuple):
    """Consecutive queries of one request, at the positions from `start` up to `end`."""

    request: int
    start: int
    end: int


def chunks_of(query_starts: Sequence[int], lengths: Sequence[int]) -> list[Chunk]:
    """Each request's queries, from the engine's running count of queries and its tokens for each request."""
    counts = [after - before for before, after in pairwise(query_starts[: len(lengths) + 1])]
    pairs = enumerate(zip(counts, lengths, strict=True))
    return [Chunk(request, max(end - count, 0), max(end, count)) for request, (count, end) in pairs if count]


class Batch(NamedTuple):
    """What the kernel is told in place of the engine's batch. A request may have become several."""

    query_starts: torch.Tensor  # [requests + 1], on the host
    lengths: torch.Tensor  # [requests], on the host
    block_table: torch.Tensor


def move_sinks(chunks: Sequence[Chunk], block_table: torch.Tensor, window: int, sinks: int, block_size: int) -> Batch:
    """The batch in which a sliding window of `window + sinks` sees what the visibility rule allows."""
    kept, cut = sinks // block_size, []
    for request, start, end in chunks:
        while start < end:
            # A query further than the window from that block's start would lose a sink, so it starts a new chunk.
            stop = min(max(start // block_size, kept) * block_size + window, end)
            cut.append(Chunk(request, start, stop))
            start = stop
    requests, starts, ends = torch.tensor(cut, dtype=torch.int64).view(-1, 3).T
    first = (starts // block_size).clamp(min=kept).to(block_table.device)[:, None]
    column = torch.arange(block_table.shape[1], device=block_table.device)
    moved = torch.where(column < first - kept, column + kept, column - first + kept)
    table = block_table[requests.to(block_table.device)[:, None], torch.where(column < first, moved, column)]
    query_starts = torch.tensor([0, *accumulate(chunk.end - chunk.start for chunk in cut)], dtype=torch.int32)
    return Batch(query_starts, ends.to(torch.int32).contiguous(), table)
