"""Attention over a low-bit cache, or with sparse V, in plain torch.

A head's visible tokens lie in up to two parts, exact and packed, under one softmax. Scores are formed for a block of
queries at a time, and packed rows are expanded a piece at a time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional as F

from .cache_strata import StrataCacheLayer
from .codec_strata import Codec, Coder
from .layout_strata import is_visible
from .step_strata import FixedStep, Step
from .storage_strata import RingStore, States, Store, forms_of

PIECE = 1024  # packed tokens that are expanded at once


class Part(NamedTuple):
    """Some keys and values, and what the visibility rule needs to know of them.

    A step's queries from `first` up to `last` see only the sinks and the columns from `first + low` up to
    `last + high`. None is no bound.
    """

    states: States
    query_index: torch.Tensor  # [batch or 1, width]
    key_index: torch.Tensor  # [batch or 1, keys]
    high: int | None = None
    low: int | None = None
    window: int | None = None
    sinks: int = 0
    codecs: Sequence[Codec] = ()  # none for exact states

    def pieces(self, first: int, last: int) -> Iterator[slice]:
        keys = self.key_index.shape[1]
        start = 0 if self.low is None else max(first + self.low, 0)
        end = keys if self.high is None else min(last + self.high, keys)
        for low, high in ((0, min(self.sinks, start)), (start, end)):
            for column in range(low, high, PIECE):
                yield slice(column, min(column + PIECE, high))

    def read(self, which: int, piece: slice, dtype: torch.dtype) -> torch.Tensor:
        """Keys for 0, and values for 1."""
        rows = self.states[which][:, :, piece]
        return self.codecs[which].decode(rows) if self.codecs else rows.to(dtype)


def _slots(states: States) -> torch.Tensor:
    return torch.arange(states[0].shape[2], device=states[0].device)[None]


def _add(store: Store, step: Step, new: States, cache: StrataCacheLayer) -> tuple[States, torch.Tensor | None]:
    """Write `new`, and return what its queries can see. The indices are None where the slots will do."""
    if isinstance(store, RingStore) and (step.width > 1 or cache.record_past or step.is_first):
        return store.advance(step, new, cache.history.rollback)
    return store.write(step, new), None


def _exact_part(states: States, step: Step, cache: StrataCacheLayer | None, is_local: bool) -> Part:
    window, index = step.layout.exact_window(is_local), step.index.to(states[0].device)
    visible, key_index = (states, index) if cache is None else _add(cache.stores(is_local)[0], step, states, cache)
    if step.is_first:
        visible, key_index = states, index
    if key_index is None:
        return Part(visible, index, _slots(visible), high=max(step.starts))
    offset = key_index.shape[1] - step.width
    return Part(visible, index, key_index, offset, window and offset - window + 1, window, step.layout.sinks)


def _packed_part(states: States, step: Step, cache: StrataCacheLayer | None, is_local: bool, coder: Coder) -> Part:
    """The tokens that leave the exact window in this step are encoded. They form a step of their own, which lags."""
    layout, device = step.layout, states[0].device
    late, window = step.delayed, layout.packed_window(is_local)
    query_index = step.index.to(device) - layout.lag
    if cache is None or step.is_first:
        leaving = [state[:, :, layout.sinks : layout.sinks + late.width] for state in states]
    else:
        ring = cache.stores(is_local)[0]
        assert isinstance(ring, RingStore)
        leaving = ring.read(step.starts, states, late.index.to(device) + layout.sinks)
    rows, key_index = coder.encode(leaving), late.index.to(device)
    if cache is not None and late.width:
        rows, listed = _add(cache.stores(is_local)[1], late, rows, cache)
        if listed is None:
            return Part(rows, query_index, _slots(rows), max(step.starts) - layout.lag, codecs=coder.codecs)
        key_index = listed
    elif cache is not None:
        cache.stores(is_local)[1].reserve(max(late.ends), forms_of(rows))  # a prompt allocates a fixed cache
    # A row that has not yet packed a token reaches its first one only some way into the step.
    offset, waits = key_index.shape[1] - late.width, [max(layout.lag - start, 0) for start in step.starts]
    low = window and offset - max(waits) - window + 1
    return Part(rows, query_index, key_index, offset - min(waits), low, window, codecs=coder.codecs)


def _fixed_parts(
    states: States, step: FixedStep, cache: StrataCacheLayer, is_local: bool, coder: Coder | None
) -> list[Part]:
    (exact, *packed), index, parts = cache.stores(is_local), step.index.to(states[0].device), []
    if packed and coder is not None:
        rows = packed[0].write_fixed(step.delayed, coder.encode(exact.read_fixed(step)))
        parts.append(Part(rows, index - step.layout.lag, _slots(rows), codecs=coder.codecs))
    stored = exact.write_fixed(step, states)
    return [*parts, Part(stored, index, _slots(stored))]


def add_states(
    states: States, step: Step | FixedStep, cache: StrataCacheLayer | None, is_local: bool, coder: Coder | None
) -> list[Part]:
    """Add the step's `states` of one kind of head to the cache. Returns all that their queries can see."""
    if isinstance(step, FixedStep):
        assert cache is not None
        return _fixed_parts(states, step, cache, is_local, coder)
    # First, since the step's tokens overwrite those that are leaving.
    parts = [_packed_part(states, step, cache, is_local, coder)] if coder and step.layout.packs(is_local) else []
    return [*parts, _exact_part(states, step, cache, is_local)]


def _thin(weights: torch.Tensor, visible: torch.Tensor, step: Step | FixedStep, tokens: slice) -> torch.Tensor:
    """Sparse V. `weights` is `[batch, kv_heads, group, tokens, keys]`, relative to each query's largest."""
    skipped = weights < step.threshold
    if isinstance(step, Step) and step.tally is not None:
        real = step.is_real[:, None, None, tokens].to(weights.device)
        rows = (visible & real[..., None])[:, :, 0].expand_as(skipped[:, :, 0])
        dropped = (weights.detach() * skipped).sum(-1) / weights.detach().sum(-1) * real
        step.tally.add(int(rows.sum()), int((rows & skipped.all(2)).sum()), float(dropped.sum()))
    return weights.masked_fill(skipped, 0)


def lossy_attention(
    query: torch.Tensor, parts: Sequence[Part], step: Step | FixedStep, block: int, dropout: float
) -> torch.Tensor:
    """In the precision of `query`, which is at least float32."""
    groups = query.unflatten(1, (parts[0].states[0].shape[1], -1)) * query.shape[-1] ** -0.5
    outputs = []
    for first in range(0, query.shape[2], block):
        tokens = slice(first, min(first + block, query.shape[2]))
        pieces = [(part, piece) for part in parts for piece in part.pieces(tokens.start, tokens.stop)]
        queries = groups[:, :, :, tokens].flatten(2, 3)
        scores = torch.cat([queries @ part.read(0, piece, query.dtype).mT for part, piece in pieces], dim=-1)
        masks = [
            is_visible(part.query_index[:, tokens, None], part.key_index[:, None, piece], part.window, part.sinks)
            for part, piece in pieces
        ]
        visible = torch.cat([mask.expand(max(map(len, masks)), -1, -1) for mask in masks], dim=-1)[:, None, None]
        scores = scores.to(query.dtype).unflatten(2, (groups.shape[2], -1)).masked_fill(~visible, -torch.inf)
        weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
        total = weights.sum(-1, keepdim=True)  # with the skipped rows
        if step.threshold:
            weights = _thin(weights, visible, step, tokens)
        shares = F.dropout(weights, dropout).flatten(2, 3).split([mask.shape[-1] for mask in masks], dim=-1)
        sums = [share @ part.read(1, piece, query.dtype) for share, (part, piece) in zip(shares, pieces, strict=True)]
        outputs.append(sum(sums[1:], sums[0]).unflatten(2, total.shape[2:4]) / total)
    return torch.cat(outputs, dim=3).flatten(1, 2)
