"""The slow path: visible keys are gathered from their pages, and attended under a mask in plain torch.

It takes any sinks, window and head width. Pages are `[blocks, kv_heads, block_size, 2 * head_dim]`, keys first.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional as F

from strata import attention_strata
from strata.attention_strata import without_cudnn
from strata.plan_strata import is_visible
from strata.serving.sink_blocks import Chunk

_QUERIES = 128  # of one request at a time
_KEYS = 2**15  # gathered at a time, and
_SCORES = 2**21  # computed at a time for each head, unless one request has more


class Gather(NamedTuple):
    """Chunks with equally many queries. It holds for every layer of a step."""

    rows: torch.Tensor  # [chunks, queries], among the step's tokens
    blocks: torch.Tensor  # [chunks, keys]
    slots: torch.Tensor  # [chunks, keys], within the block
    mask: torch.Tensor  # [chunks, 1, queries, keys]


def plan_gathers(
    chunks: Sequence[Chunk], block_table: torch.Tensor, window: int | None, sinks: int, block_size: int
) -> Iterator[Gather]:
    """They touch only slots that the request has written and still holds."""
    by_count: dict[int, list[tuple[int, int, int]]] = {}
    row, device = 0, block_table.device
    for request, start, end in chunks:
        for first in range(start, end, _QUERIES):
            by_count.setdefault(count := min(_QUERIES, end - first), []).append((request, row, first + count))
            row += count
    for count, alike in by_count.items():
        longest = max(end for _, _, end in alike)
        kept, recent = min(sinks, longest), min(longest, (window or longest) + count - 1)
        size = max(min(_KEYS, _SCORES // count) // (kept + recent), 1)
        for batch in torch.tensor(alike, device=device).split(size):
            requests, rows, ends = batch.T[:, :, None]
            queries = torch.arange(count, device=device)
            latest = ends - recent + torch.arange(recent, device=device)
            keys = torch.cat([torch.arange(kept, device=device).expand(len(batch), -1), latest], dim=1)
            mask = is_visible((ends - count + queries)[:, :, None], keys[:, None], window, sinks)
            mask[:, :, kept:] &= latest[:, None] >= kept  # the others are sinks, or before the first token
            keys = keys.clamp(min=0).minimum(ends - 1)
            blocks = block_table[requests, keys // block_size].long()
            yield Gather(rows + queries, blocks, keys % block_size, mask[:, None])


def to_fp8(states: torch.Tensor, fp8: torch.dtype) -> torch.Tensor:
    """To the nearest, and saturated, as Strata's own model stores them."""
    return states.clamp(torch.finfo(fp8).min, torch.finfo(fp8).max).to(fp8)


def write(
    pages: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor, fp8: torch.dtype | None
) -> None:
    """A slot of -1 is padding, which leaves zeros in block 0. The engine gives that block to no request."""
    count = min(len(slots), len(keys))
    rows, slots = torch.cat([keys[:count], values[:count]], dim=-1), slots[:count]
    rows, slots = rows.masked_fill_((slots < 0)[:, None, None], 0), slots.clamp(min=0)
    rows = rows if fp8 is None else to_fp8(rows, fp8).view(pages.dtype)
    pages[slots // pages.shape[2], :, slots % pages.shape[2]] = rows


class Scoring(NamedTuple):
    scale: float
    softcap: float | None = None
    sink_logits: torch.Tensor | None = None  # [heads]: one more term in each softmax, as gpt-oss has


def _attend(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scoring: Scoring
) -> torch.Tensor:
    """`query` is `[chunks, kv_heads, group, queries, head_dim]`. A group reads its keys once."""
    folded = query.flatten(2, 3)
    if not scoring.softcap and scoring.sink_logits is None:
        mask = mask if mask.shape[2] == 1 else mask.repeat(1, 1, query.shape[2], 1)
        with without_cudnn():
            return F.scaled_dot_product_attention(folded, keys, values, mask, scale=scoring.scale).view_as(query)
    scores = (folded @ keys.mT).float().unflatten(2, query.shape[2:4]) * scoring.scale
    weights, total = attention_strata.Scoring(scoring.softcap, scoring.sink_logits).softmax(scores, mask[:, :, None])
    return ((weights / total).to(values.dtype).flatten(2, 3) @ values).view_as(query)


def attend(
    query: torch.Tensor,
    pages: torch.Tensor,
    gathers: Sequence[Gather],
    scoring: Scoring,
    fp8: torch.dtype | None,
    output: torch.Tensor,
) -> None:
    """`query` and `output` are `[tokens, heads, head_dim]`."""
    for rows, blocks, slots, mask in gathers:
        held = pages[blocks, :, slots]  # [chunks, keys, kv_heads, 2 * head_dim]
        keys, values = (held if fp8 is None else held.view(fp8).to(query.dtype)).transpose(1, 2).chunk(2, dim=-1)
        grouped = query[rows].unflatten(2, (pages.shape[1], -1)).permute(0, 2, 3, 1, 4)
        output[rows] = _attend(grouped, keys, values, mask, scoring).permute(0, 3, 1, 2, 4).flatten(2, 3)
