"""Attention over global and local heads in plain torch, with no mask or scores larger than one block of queries.

In order: adding a step to the cache, which gives the parts that its queries see; attention over those; and
`HeadRouter`, which hands a layer to the step's backend. Queries are `[batch, heads, tokens, head_dim]`, keys and values
`[batch, kv_heads, keys, head_dim]`. Below the router, all columns are compact.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.nn import functional as F

from .cache_strata import StrataCacheLayer
from .plan_strata import HeadGroup, is_visible
from .quantization_strata import CalibratedCodec, Code, Coder, Float8, find_coder
from .sdpa_strata import attention_by_products, fused_attention, products_are_faster
from .step_strata import StaticStep, Step, at_least_float32, is_captured, making_constants, per_row
from .stores_strata import GroupCache, RingStore, States, Store, forms_of

_MAX_EXPONENT = 80.0  # its power still fits a float32
PIECE = 1024  # quantized tokens that are expanded at once
_FEW_QUERIES = 32


class Scoring(NamedTuple):
    """What some families do to the scores, beside scaling them."""

    softcap: float | None = None
    sink_logits: torch.Tensor | None = None  # [heads]: one more logit in each softmax, which has no value

    def capped(self, scores: torch.Tensor) -> torch.Tensor:
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores

    def softmax(self, scores: torch.Tensor, visible: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights relative to each query's largest, and the total to divide them by.

        `scores` is `[batch, kv_heads, group, queries, keys]`, scaled and at least float32.
        """
        scores = self.capped(scores).masked_fill(~visible, -torch.inf)
        top = scores.detach().amax(-1, keepdim=True)
        weights = (scores - top).exp()
        total = weights.sum(-1, keepdim=True)
        if self.sink_logits is None:
            return weights, total
        sink_logits = self.sink_logits.to(scores).view(*scores.shape[1:3], 1, 1)
        return weights, total + (sink_logits - top).clamp(max=_MAX_EXPONENT).exp()


class AttentionCall(NamedTuple):
    """One layer's attention in one step. In a layer that reads another's keys, `layer_idx` is that other layer."""

    query: torch.Tensor
    states: States
    step: Step | StaticStep
    cache: StrataCacheLayer | None
    layer_idx: int
    dropout: float
    scoring: Scoring | None

    @property
    def groups(self) -> tuple[HeadGroup, ...]:
        return self.step.plan.groups(self.layer_idx)

    @property
    def caches(self) -> Sequence[GroupCache | None]:
        """Of each group."""
        return [None] * len(self.groups) if self.cache is None else self.cache.parts


class Part(NamedTuple):
    """Some keys and values, and what the visibility rule needs to know of them.

    A step's queries from `first` up to `last` see only the sinks and the columns from `first + low` up to
    `last + high`. None is no bound.
    """

    states: States
    query_index: torch.Tensor  # [batch or 1, width]
    key_index: torch.Tensor | None  # [batch or 1, keys]. None where a key's slot will do.
    high: int | None = None
    low: int | None = None
    window: int | None = None
    sinks: int = 0
    codecs: Sequence[Code] = ()  # none for exact states
    is_all_visible: bool = False  # whether every query sees every key

    @property
    def length(self) -> int:
        return self.states[0].shape[2]

    @property
    def is_quantized(self) -> bool:
        """Whether it has codes of some bits, and not FP8."""
        return bool(self.codecs) and not isinstance(self.codecs[0], Float8)

    def spans(self, queries: slice) -> list[slice]:
        """The columns that any of these queries can see."""
        start = 0 if self.low is None else max(queries.start + self.low, 0)
        end = self.length if self.high is None else min(queries.stop + self.high, self.length)
        spans = [slice(0, end)] if start <= self.sinks else [slice(0, self.sinks), slice(start, end)]
        return [span for span in spans if span.start < span.stop]

    def _index(self, columns: slice) -> torch.Tensor:
        if self.key_index is None:
            return torch.arange(columns.start, columns.stop, device=self.query_index.device)[None]
        return self.key_index[:, columns]

    def mask(self, queries: slice, columns: slice) -> torch.Tensor:
        """`[batch or 1, queries, columns]`"""
        return is_visible(self.query_index[:, queries, None], self._index(columns)[:, None], self.window, self.sinks)

    def read(self, which: int, columns: slice, dtype: torch.dtype) -> torch.Tensor:
        """Keys for 0, and values for 1."""
        rows = self.states[which][:, :, columns]
        rows = self.codecs[which].decode(rows, self._index(columns)) if self.codecs else rows
        return rows.to(dtype)

    def _in_basis(self, which: int, columns: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Quantized keys or values in their codec's basis, and the inverse of that."""
        codec = cast(CalibratedCodec, self.codecs[which])
        return codec.decode_in_basis(self.states[which][:, :, columns], self._index(columns)), codec.inverse

    def products(self, queries: torch.Tensor, columns: slice) -> torch.Tensor:
        """With the keys. Queries are fewer than quantized keys, so it is they that change their basis."""
        if not self.is_quantized:
            return queries @ self.read(0, columns, queries.dtype).mT
        keys, inverse = self._in_basis(0, columns)
        return queries @ inverse.mT @ keys.mT

    def weighted_sum(self, weights: torch.Tensor, columns: slice) -> torch.Tensor:
        """Of the values. Likewise, it is the sums that change their basis."""
        if not self.is_quantized:
            return weights @ self.read(1, columns, weights.dtype)
        values, inverse = self._in_basis(1, columns)
        return weights @ values @ inverse

    def expanded(self, dtype: torch.dtype) -> "Part":
        if not (self.codecs and self.length):
            return self
        pieces = pieces_of(slice(0, self.length))
        states = [joined([self.read(which, piece, dtype) for piece in pieces]) for which in (0, 1)]
        return self._replace(states=states, codecs=())


def pieces_of(span: slice, times: int = 1) -> list[slice]:
    size = PIECE * times
    return [slice(first, min(first + size, span.stop)) for first in range(span.start, span.stop, size)]


def joined(tensors: Sequence[torch.Tensor], dim: int = 2) -> torch.Tensor:
    """By default along their tokens. A single one is not copied."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def held_tokens(slots: torch.Tensor, newest: torch.Tensor, window: int) -> torch.Tensor:
    """The number of the token in these slots of a quantized ring. Its rows have reached `newest`, a column."""
    return slots + ((newest - slots) // window).clamp(min=0) * window


def _key_index(rows: States, newest: torch.Tensor, window: int | None) -> torch.Tensor | None:
    if window is None:
        return None
    return held_tokens(torch.arange(rows[0].shape[2], device=rows[0].device)[None], newest, window)


def _encode(codecs: Sequence[Code], states: States, index: torch.Tensor) -> States:
    return [codec.encode(state, index) for codec, state in zip(codecs, states, strict=True)]


def write_states(store: Store, window: int | None, step: Step, new: States) -> tuple[States, torch.Tensor | None]:
    """Write `new`, and return what its queries can see. The indices are None where the slots will do."""
    if window is not None and (step.width > 1 or store.history.is_recording or step.is_first):
        return cast(RingStore, store).advance(step, new, store.history.rollback)
    # After the write, a ring's filled slots too are exactly the visible tokens, and their order does not matter.
    return store.write(step, new), None


def add_exact(states: States, step: Step | StaticStep, group: HeadGroup, cache: GroupCache | None) -> Part:
    window, index = group.exact_window, step.index.to(states[0].device)
    if step.is_static:
        return Part(cast(GroupCache, cache).stores[0].write_static(step, states), index, None)
    visible, key_index = (states, index) if cache is None else write_states(cache.stores[0], window, step, states)
    if step.is_first:
        visible, key_index = states, index
    if key_index is None:
        is_all_visible = step.width == 1 and min(step.starts) + 1 >= visible[0].shape[2]
        return Part(visible, index, None, high=max(step.starts), is_all_visible=is_all_visible)
    offset = key_index.shape[1] - step.width
    return Part(visible, index, key_index, offset, window and offset - window + 1, window, group.sinks)


def _add_quantized_static(step: StaticStep, cache: GroupCache, codecs: Sequence[Code]) -> Part:
    (exact, quantized), late = cache.stores, step.delayed(cache.group)
    device = exact.states[0].device
    rows = quantized.write_static(late, _encode(codecs, exact.read_static(step), late.index.to(device)))
    newest = step.index.to(device) - cache.group.lag
    return Part(rows, newest, _key_index(rows, newest, cache.group.quantized_window), codecs=codecs)


def lagging_part(states: States, key_index: torch.Tensor, step: Step, group: HeadGroup, window: int | None) -> Part:
    """Tokens that have left the exact window, in their order. The last ones did so in this step."""
    # A row that has not yet quantized a token reaches its first one only some way into the step.
    offset, waits = key_index.shape[1] - step.delayed(group).width, [max(group.lag - start, 0) for start in step.starts]
    low = window and offset - max(waits) - window + 1
    return Part(states, step.index.to(key_index.device) - group.lag, key_index, offset - min(waits), low, window)


def add_quantized(
    states: States, step: Step | StaticStep, group: HeadGroup, cache: GroupCache | None, codecs: Sequence[Code]
) -> Part:
    """The tokens that leave the exact window in this step are encoded. They form a step of their own, which lags."""
    if step.is_static:
        return _add_quantized_static(step, cast(GroupCache, cache), codecs)
    late, window, device = step.delayed(group), group.quantized_window, states[0].device
    key_index = late.index.to(device)
    if cache is None or step.is_first:
        leaving = [state[:, :, group.sinks : group.sinks + late.width] for state in states]
    else:
        leaving = cache.ring.read(step.starts, states, key_index + group.sinks)
    rows = _encode(codecs, leaving, key_index)
    if cache is not None and late.width:
        rows, listed = write_states(cache.stores[1], window, late, rows)
        if listed is None:
            held = _key_index(rows, per_row(late.ends, device) - 1, window)
            return Part(rows, step.index.to(device) - group.lag, held, max(step.starts) - group.lag, codecs=codecs)
        key_index = listed
    elif cache is not None:
        cache.stores[1].reserve(max(late.ends), forms_of(rows))  # a prompt allocates a static cache
    return lagging_part(rows, key_index, step, group, window)._replace(codecs=codecs)


def add_states(
    states: States, step: Step | StaticStep, group: HeadGroup, cache: GroupCache | None, codecs: Sequence[Code]
) -> list[Part]:
    """Add the step's `states` of one group to the cache. Returns all that their queries can see.

    `codecs` are those of the group's quantized store, if it has one.
    """
    if step.plan.cache_dtype:
        float8 = [Float8(step.plan.cache_dtype)] * 2
        return [add_exact(_encode(float8, states, step.index), step, group, cache)._replace(codecs=float8)]
    if codecs and not step.is_static and max(step.ends) <= group.lag and not (cache and cache.stores[1].reserved):
        codecs = ()  # no token has left the exact window yet
    # First, since the step's tokens overwrite those that are leaving.
    parts = [add_quantized(states, step, group, cache, codecs)] if codecs else []
    return [*parts, add_exact(states, step, group, cache)]


def _query_block(query: torch.Tensor) -> int:
    # A small block wastes less of the band; an accelerator needs a large one to be kept busy.
    return 128 if query.is_cpu else 512


def _blocks(query: torch.Tensor, first: int = 0) -> list[slice]:
    width, size = query.shape[2], _query_block(query)
    return [slice(start, min(start + size, width)) for start in range(first, width, size)]


def _mask_over(spans: Sequence[tuple[Part, slice]], queries: slice) -> torch.Tensor:
    """`[batch or 1, queries, keys]`, for the columns of several parts side by side."""
    masks = [part.mask(queries, columns) for part, columns in spans]
    rows = max([len(mask) for mask in masks])
    return joined([mask.expand(rows, -1, -1) for mask in masks])


class _BlockMasks:
    """The masks of a step's blocks of queries. Making one takes about as long as attending under it.

    So where all rows are alike, the last block's serves every layer, and the last columns of a whole block's serve
    earlier blocks.
    """

    def __init__(self, parts: Sequence[Part], step: Step | StaticStep, query: torch.Tensor) -> None:
        self._parts, self._step, self._query, self._size = parts, step, query, _query_block(query)

    def _lender(self, queries: slice) -> slice | None:
        """The block whose mask serves this one. For another's, it must be whole, with no sink in its exact window."""
        step, exact, end = self._step, self._parts[-1], self._query.shape[2]
        if step.is_static or not step.is_aligned or torch.compiler.is_compiling() or is_captured():
            return None
        if queries.stop == end:
            return queries
        is_regular = step.starts[0] + queries.start >= (exact.window or 0) + exact.sinks
        return slice(end - self._size, end) if is_regular else None

    def _additive(self, queries: slice, spans: Sequence[tuple[Part, slice]]) -> torch.Tensor:
        visible = _mask_over(spans, queries)
        return self._query.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)

    def of(self, queries: slice, spans: Sequence[tuple[Part, slice]]) -> torch.Tensor:
        if (lender := self._lender(queries)) is None:
            return self._additive(queries, spans)
        query, rules = self._query, ((part.window, part.sinks, part.length) for part in self._parts)
        key = "mask", lender.start, query.dtype, query.device, *rules
        widest = cast(Step, self._step).remember(key, lambda: self._additive(lender, _spans(self._parts, lender)))
        mask = widest[..., -sum(span.stop - span.start for _, span in spans) :]
        return mask if mask.is_cpu else mask.contiguous()  # a GPU's kernels need it to begin at an aligned address


def _spans(parts: Sequence[Part], queries: slice) -> list[tuple[Part, slice]]:
    return [(part, span) for part in parts for span in part.spans(queries)]


def _baseline(query: torch.Tensor, exact: Part) -> torch.Tensor:
    """Each query's score for its own key, or for the row's first if that is a sink and higher. Few are much higher."""
    keys, groups = exact.states[0], query.unflatten(1, (exact.states[0].shape[1], -1))
    scores = (groups * keys[:, :, None, -query.shape[2] :]).sum(4, keepdim=True)
    if exact.sinks:
        scores = scores.maximum((groups * keys[:, :, None, :1]).sum(4, keepdim=True))
    return scores.flatten(1, 2) * query.shape[3] ** -0.5


def attend_expanded(
    query: torch.Tensor, parts: Sequence[Part], step: Step | StaticStep, dropout: float
) -> torch.Tensor:
    """A call for each block of queries, over just the columns that it can see. The parts have no codecs.

    Two cases need no mask: one token that sees every slot, and a first step until a token leaves the window.
    """
    exact, outputs, causal, is_first = parts[-1], [], 0, not step.is_static and step.is_first
    if len(parts) == 1 and (exact.is_all_visible or (is_first and exact.window is None)):
        return fused_attention(query, exact.states, dropout, causal=is_first)
    if is_first and (len(parts) == 1 or query.shape[2] > _query_block(query)):
        causal = min(query.shape[2], (exact.window or 0) + exact.sinks)
    if causal:
        states = [state[:, :, :causal] for state in exact.states]
        outputs.append(fused_attention(query[:, :, :causal], states, dropout, causal=True))
    # Heads without bits keep to SDPA, and so to the source's own rounding.
    baseline = _baseline(query, exact) if len(parts) > 1 and not dropout and products_are_faster(query) else None
    masks = _BlockMasks(parts, step, query)
    for queries in _blocks(query, causal):
        spans = _spans(parts, queries)
        states = [joined([part.states[which][:, :, span] for part, span in spans]) for which in (0, 1)]
        block, mask = query[:, :, queries], masks.of(queries, spans)
        if baseline is None:
            outputs.append(fused_attention(block, states, dropout, mask))
        else:
            outputs.append(attention_by_products(block, states, mask, baseline[:, :, queries]))
    return joined(outputs)


def _thin(weights: torch.Tensor, visible: torch.Tensor, step: Step | StaticStep, queries: slice) -> torch.Tensor:
    """Sparse V. `weights` is `[batch, kv_heads, group, queries, keys]`, relative to each query's largest."""
    skipped = weights < step.plan.sparse_v
    if not step.is_static and step.tally is not None:
        real = step.is_real[:, None, None, queries].to(weights.device)
        rows = (visible & real[..., None])[:, :, 0].expand_as(skipped[:, :, 0])
        dropped = (weights.detach() * skipped).sum(-1) / weights.detach().sum(-1) * real
        step.tally.add(int(rows.sum()), int((rows & skipped.all(2)).sum()), float(dropped.sum()))
    return weights.masked_fill(skipped, 0)


def _attend_scored(
    query: torch.Tensor, parts: Sequence[Part], step: Step | StaticStep, dropout: float, scoring: Scoring
) -> torch.Tensor:
    """Scores are formed for a block of queries at a time, and quantized rows are expanded a piece at a time."""
    groups = query.unflatten(1, (parts[0].states[0].shape[1], -1)) * query.shape[-1] ** -0.5
    outputs = []
    for queries in _blocks(query):
        pieces = [(part, piece) for part in parts for span in part.spans(queries) for piece in pieces_of(span)]
        block, visible = groups[:, :, :, queries], _mask_over(pieces, queries)[:, None, None]
        folded = block.flatten(2, 3)
        scores = torch.cat([part.products(folded, piece) for part, piece in pieces], dim=-1)
        scores = scores.to(query.dtype).unflatten(2, block.shape[2:4])
        weights, total = scoring.softmax(scores, visible)  # the total counts the rows that sparse V skips
        if step.plan.sparse_v:
            weights = _thin(weights, visible, step, queries)
        sizes = [piece.stop - piece.start for _, piece in pieces]
        shares = F.dropout(weights, dropout).flatten(2, 3).split(sizes, dim=-1)
        sums = [part.weighted_sum(share, piece) for share, (part, piece) in zip(shares, pieces, strict=True)]
        outputs.append(sum(sums[1:], sums[0]).unflatten(2, block.shape[2:4]) / total)
    return torch.cat(outputs, dim=3).flatten(1, 2)


def _attend_to_parts(
    query: torch.Tensor, parts: Sequence[Part], step: Step | StaticStep, dropout: float, scoring: Scoring
) -> torch.Tensor:
    """One softmax over all parts. Many queries read one expanded copy of any rows, and a few read the rows."""
    needs_scores = bool(step.plan.sparse_v or scoring.softcap) or scoring.sink_logits is not None
    is_expanded = (not step.is_static and step.is_first) or query.shape[2] > _FEW_QUERIES
    if not needs_scores and (is_expanded or not parts[0].is_quantized):
        return attend_expanded(query, [part.expanded(query.dtype) for part in parts], step, dropout)
    wide = at_least_float32(query)
    parts = [part.expanded(wide.dtype) for part in parts] if is_expanded else parts
    return _attend_scored(wide, parts, step, dropout, scoring).to(query.dtype)


@lru_cache(maxsize=4096)
def head_order(groups: tuple[HeadGroup, ...], device: torch.device) -> tuple[torch.Tensor, ...]:
    """Each group's KV heads, and last the order that restores the source's from all of them joined."""
    with making_constants():
        order = torch.tensor([head for group in groups for head in group.heads], device="cpu").to(device)
        return *order.split([len(group.heads) for group in groups]), order.argsort()


def take_heads(states: torch.Tensor, heads: torch.Tensor | Sequence[int], kv_heads: int) -> torch.Tensor:
    """The given KV heads of `states`, or their query heads. A list is taken by slices, which need no index tensor."""
    states = states.unflatten(1, (kv_heads, -1))
    if isinstance(heads, torch.Tensor):
        return states.index_select(1, heads).flatten(1, 2)
    return torch.cat([states[:, head] for head in heads], dim=1)


def _by_group(
    tensors: States,
    step: Step | StaticStep,
    groups: tuple[HeadGroup, ...],
    attend: Callable[[int, States], torch.Tensor],
) -> torch.Tensor:
    """`attend(number, tensors)` with each group's heads of `tensors`, which are `[batch or 1, heads, ...]`."""
    if len(groups) == 1:
        return attend(0, tensors)
    order: Sequence[Any]
    heads = [head for group in groups for head in group.heads]
    if step.is_static:  # which may take no tensor from the host
        order = [*(group.heads for group in groups), [heads.index(head) for head in range(len(heads))]]
    else:
        order = head_order(groups, tensors[0].device)
    outputs = [
        attend(number, [take_heads(tensor, members, len(heads)) for tensor in tensors])
        for number, members in enumerate(order[:-1])
    ]
    return take_heads(torch.cat(outputs, dim=1), order[-1], len(heads))


def find_codecs(call: AttentionCall) -> tuple[Coder | None, list[Sequence[CalibratedCodec]]]:
    """The coder of a low-bit cache, and each group's codecs."""
    query, quantizer = call.query, call.step.plan.quantizer
    if quantizer is None:
        return None, [()] * len(call.groups)
    if call.step.is_static:
        parts = cast(StrataCacheLayer, call.cache).parts
        return parts[0].coder, [part.codecs for part in parts]
    coder = find_coder(quantizer, call.step.plan.calibration, query.shape[3], query.device, query.dtype)
    return coder, [coder.codecs(call.layer_idx, group) for group in call.groups]


def attend_group(call: AttentionCall, number: int, codecs: Sequence[Code], tensors: States) -> torch.Tensor:
    """For one of the layer's groups, from its heads of the queries, the keys, the values and any learned sinks."""
    (query, keys, values, *logits), cache = tensors, call.caches[number]
    add = partial(add_states, [keys, values], call.step, call.groups[number], cache, codecs)
    parts = add() if cache is None else cache.once(add)
    softcap = call.scoring.softcap if call.scoring else None
    return _attend_to_parts(query, parts, call.step, call.dropout, Scoring(softcap, *logits))


def torch_attention(call: AttentionCall) -> torch.Tensor:
    """A layer's attention, group by group. It also adds the keys and values to the cache."""
    (_, codecs), (_, sink_logits) = find_codecs(call), call.scoring or Scoring()

    def attend(number: int, tensors: States) -> torch.Tensor:
        return attend_group(call, number, codecs[number], tensors)

    logits = [] if sink_logits is None else [sink_logits.reshape(1, -1)]
    return _by_group([call.query, *call.states, *logits], call.step, call.groups, attend)


def _attend_by_sequence(call: AttentionCall, step: Step) -> torch.Tensor:
    """For packed rows. Each sequence is read as if it stood alone, with its own sinks."""
    rows, tensors = [], [call.query, *call.states]
    for sequences, *row in zip(step.sequences, *(tensor.split(1) for tensor in tensors), strict=True):
        widths = [sequence.width for sequence in sequences]
        pieces = zip(sequences, *(tensor.split(widths, dim=2) for tensor in row), strict=True)
        calls = [call._replace(query=query, states=states, step=sequence) for sequence, query, *states in pieces]
        rows.append(torch.cat([step.backend.attend(piece) for piece in calls], dim=2))
    return torch.cat(rows)


class HeadRouter(nn.Module):
    """Hands a layer's attention to the step's backend. A module, so that an audit can hook it.

    It takes and returns the caller's columns. In a layer that reads another's keys, `layer_idx` is that other layer.
    """

    def __init__(self, layer_idx: int, dropout: float, reader_idx: int | None = None) -> None:
        super().__init__()
        self.layer_idx, self.reader_idx = layer_idx, layer_idx if reader_idx is None else reader_idx
        self.dropout = nn.Dropout(dropout)  # never called: it holds the rate where trainers look to switch it off

    def forward(
        self,
        query: torch.Tensor,
        states: States,
        step: Step | StaticStep,
        cache: StrataCacheLayer | None,
        scoring: Scoring | None = None,
        dropout: float | None = None,
    ) -> torch.Tensor:
        """A hosted layer has its own rate of `dropout`."""
        if dropout is None:
            dropout = getattr(self.dropout, "p", 0.0) if self.dropout.training else 0.0
        if step.is_static:
            return step.backend.attend(AttentionCall(query, states, step, cache, self.layer_idx, dropout, scoring))
        query, *states = (step.compact(tensor, dim=2) for tensor in (query, *states))
        call = AttentionCall(query, states, step, cache, self.layer_idx, dropout, scoring)
        return step.restore(_attend_by_sequence(call, step) if step.breaks else step.backend.attend(call), dim=2)
