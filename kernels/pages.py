"""A serving engine's paged cache as the paged kernels take it. It needs only torch.

A page holds a block of one request's tokens, for the heads of one slab. Each head has its keys there, row after row,
and then its values. A token is written twice: exact, and as codes. Block 0 stands for none, and is never written.
A query reads the exact tokens of its own step from the step's states, so those need a block only for later steps.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from strata.plan_strata import HeadGroup
from strata.quantization_strata import CalibratedCodec


class Seat(NamedTuple):
    """Of one head's exact tokens, or of its quantized ones."""

    slab: int
    block_size: int
    keys: int  # offsets in a page, in bytes
    values: int


class PagedHead(NamedTuple):
    group: HeadGroup  # of this head alone
    exact: Seat
    quantized: Seat | None = None
    codecs: Sequence[CalibratedCodec] = ()  # of its keys and its values, with a `quantized` seat


@dataclass(frozen=True, eq=False)
class PagedLayer:
    """One layer's attention on one rank."""

    heads: Sequence[PagedHead]
    repeats: int  # query heads to a KV head
    head_dim: int
    dtype: torch.dtype  # of the exact tokens in the pages
    scale: float
    softcap: float | None = None
    sink_logits: torch.Tensor | None = None  # [query heads]: one more term in each softmax, as gpt-oss has

    @cached_property
    def sinks(self) -> int:
        return self.heads[0].group.sinks

    @cached_property
    def is_quantized(self) -> bool:
        return any(head.quantized for head in self.heads)

    def as_stored(self, states: torch.Tensor) -> torch.Tensor:
        """In FP8 they are rounded to the nearest, and saturate, as in Strata's own model."""
        if self.dtype.itemsize > 1:
            return states
        return states.clamp(torch.finfo(self.dtype).min, torch.finfo(self.dtype).max).to(self.dtype)


class Chunk(NamedTuple):
    """The queries that a step has of one request."""

    request: int
    first: int  # among the step's tokens
    start: int  # their positions are from here up to `end`
    end: int

    @property
    def tokens(self) -> slice:
        return slice(self.first, self.first + self.end - self.start)


@dataclass(frozen=True, eq=False)
class PagedStep:
    """One step, for all layers. Its tensors are the engine's own, on the device. A padded request has no tokens."""

    pages: torch.Tensor  # [blocks, bytes]
    tables: Sequence[torch.Tensor]  # for each slab, [requests, its blocks] in int32
    block_sizes: Sequence[int]  # of each slab
    query_starts: torch.Tensor  # [requests + 1]: a running count of the step's tokens
    lengths: torch.Tensor  # [requests]: each one's tokens after the step
    most_queries: int  # of any request
    prepared: dict[Hashable, Any] = field(default_factory=dict)  # what the kernels keep from one layer for the next

    @cached_property
    def chunks(self) -> list[Chunk]:
        """It waits for the device."""
        spans = zip(pairwise(self.query_starts.tolist()), self.lengths.tolist(), strict=True)
        return [
            Chunk(request, first, end - (last - first), end)
            for request, ((first, last), end) in enumerate(spans)
            if 0 < last - first <= end
        ]


@cache
def numbers_of(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """What each pattern of bits stands for, in float32. With this a kernel reads a dtype that its device lacks."""
    patterns = torch.arange(256**dtype.itemsize, device="cpu").to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    return patterns.view(dtype).float().to(device)
