"""Attention over global and local heads, with no mask or scores larger than one block of queries.

In order: attention over a quantized cache or with sparse V, FlexAttention, fused global and banded attention, the
hand-over to the GPU kernels, and `HeadRouter`, which chooses among them. Queries are
`[batch, heads, tokens, head_dim]`, keys and values `[batch, kv_heads, keys, head_dim]`.
Below the router, all columns are compact.
"""

import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .cache_strata import Form, GroupCache, RingStore, States, Store, StrataCacheLayer, forms_of
from .errors_strata import StrataError
from .plan_strata import HeadGroup, is_visible
from .quantization_strata import CalibratedCodec, Code, Coder, Float8, find_coder
from .step_strata import StaticStep, Step, at_least_float32, making_constants, per_row

_MAX_EXPONENT = 80.0  # its power still fits a float32
PIECE = 1024  # quantized tokens that are expanded at once


class Scoring(NamedTuple):
    """What some families do to the scores, beside scaling them."""

    softcap: float | None = None
    sink_logits: torch.Tensor | None = None  # [heads]: one more logit in each softmax, which has no value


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
    codecs: Sequence[Code] = ()  # none for exact states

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
        return (self.codecs[which].decode(rows, self.key_index[:, piece]) if self.codecs else rows).to(dtype)

    def expanded(self, dtype: torch.dtype) -> "Part":
        pieces = [slice(first, first + PIECE) for first in range(0, self.key_index.shape[1], PIECE)]
        if not (self.codecs and pieces):
            return self
        states = [torch.cat([self.read(which, piece, dtype) for piece in pieces], dim=2) for which in (0, 1)]
        return self._replace(states=states, codecs=())


def _slots(states: States) -> torch.Tensor:
    return torch.arange(states[0].shape[2], device=states[0].device)[None]


def _held(states: States, newest: torch.Tensor, window: int | None) -> torch.Tensor:
    """The number of the token in each slot of a quantized store. Its rows have reached `newest`, a column."""
    slots = _slots(states)
    return slots if window is None else slots + ((newest - slots) // window).clamp(min=0) * window


def _encode(codecs: Sequence[Code], states: States, index: torch.Tensor) -> States:
    return [codec.encode(state, index) for codec, state in zip(codecs, states, strict=True)]


def _add(store: Store, step: Step, new: States, cache: GroupCache) -> tuple[States, torch.Tensor | None]:
    """Write `new`, and return what its queries can see. The indices are None where the slots will do."""
    if isinstance(store, RingStore) and (step.width > 1 or cache.history.is_recording or step.is_first):
        return store.advance(step, new, cache.history.rollback)
    # After the write, a ring's filled slots too are exactly the visible tokens, and their order does not matter.
    return store.write(step, new), None


def _exact_part(states: States, step: Step, group: HeadGroup, cache: GroupCache | None) -> Part:
    window, index = group.exact_window, step.index.to(states[0].device)
    visible, key_index = (states, index) if cache is None else _add(cache.stores[0], step, states, cache)
    if step.is_first:
        visible, key_index = states, index
    if key_index is None:
        return Part(visible, index, _slots(visible), high=max(step.starts))
    offset = key_index.shape[1] - step.width
    return Part(visible, index, key_index, offset, window and offset - window + 1, window, group.sinks)


def _quantized_part(
    states: States, step: Step, group: HeadGroup, cache: GroupCache | None, codecs: Sequence[Code]
) -> Part:
    """The tokens that leave the exact window in this step are encoded. They form a step of their own, which lags."""
    late, window, device = step.delayed(group), group.quantized_window, states[0].device
    query_index = step.index.to(device) - group.lag
    if cache is None or step.is_first:
        leaving = [state[:, :, group.sinks : group.sinks + late.width] for state in states]
    else:
        leaving = cache.ring.read(step.starts, states, late.index.to(device) + group.sinks)
    rows = _encode(codecs, leaving, key_index := late.index.to(device))
    if cache is not None and late.width:
        rows, listed = _add(cache.stores[1], late, rows, cache)
        if listed is None:
            held = _held(rows, per_row(late.ends, device) - 1, window)
            return Part(rows, query_index, held, max(step.starts) - group.lag, codecs=codecs)
        key_index = listed
    elif cache is not None:
        cache.stores[1].reserve(max(late.ends), forms_of(rows))  # a prompt allocates a static cache
    # A row that has not yet quantized a token reaches its first one only some way into the step.
    offset, waits = key_index.shape[1] - late.width, [max(group.lag - start, 0) for start in step.starts]
    low = window and offset - max(waits) - window + 1
    return Part(rows, query_index, key_index, offset - min(waits), low, window, codecs=codecs)


def _static_quantized_part(step: StaticStep, cache: GroupCache, codecs: Sequence[Code]) -> Part:
    (exact, quantized), late = cache.stores, step.delayed(cache.group)
    device = exact.states[0].device
    rows = quantized.write_static(late, _encode(codecs, exact.read_static(step), late.index.to(device)))
    newest = step.index.to(device) - cache.group.lag
    return Part(rows, newest, _held(rows, newest, cache.group.quantized_window), codecs=codecs)


def _static_parts(states: States, step: StaticStep, cache: GroupCache, codecs: Sequence[Code]) -> list[Part]:
    parts = [_static_quantized_part(step, cache, codecs)] if codecs else []
    stored = cache.stores[0].write_static(step, states)
    return [*parts, Part(stored, step.index.to(states[0].device), _slots(stored))]


def add_states(
    states: States, step: Step | StaticStep, group: HeadGroup, cache: GroupCache | None, codecs: Sequence[Code]
) -> list[Part]:
    """Add the step's `states` of one group to the cache. Returns all that their queries can see.

    `codecs` are those of the group's quantized store, if it has one.
    """
    float8 = [Float8(name)] * 2 if (name := step.plan.cache_dtype) else []
    states = _encode(float8, states, step.index) if float8 else states
    if isinstance(step, StaticStep):
        assert cache is not None
        *parts, exact = _static_parts(states, step, cache, codecs)
    else:
        # First, since the step's tokens overwrite those that are leaving.
        parts = [_quantized_part(states, step, group, cache, codecs)] if codecs else []
        exact = _exact_part(states, step, group, cache)
    return [*parts, exact._replace(codecs=float8)]


def _thin(weights: torch.Tensor, visible: torch.Tensor, step: Step | StaticStep, tokens: slice) -> torch.Tensor:
    """Sparse V. `weights` is `[batch, kv_heads, group, tokens, keys]`, relative to each query's largest."""
    skipped = weights < step.threshold
    if isinstance(step, Step) and step.tally is not None:
        real = step.is_real[:, None, None, tokens].to(weights.device)
        rows = (visible & real[..., None])[:, :, 0].expand_as(skipped[:, :, 0])
        dropped = (weights.detach() * skipped).sum(-1) / weights.detach().sum(-1) * real
        step.tally.add(int(rows.sum()), int((rows & skipped.all(2)).sum()), float(dropped.sum()))
    return weights.masked_fill(skipped, 0)


def _attend_to_parts(
    query: torch.Tensor,
    parts: Sequence[Part],
    step: Step | StaticStep,
    dropout: float,
    scoring: Scoring,
    centers: torch.Tensor | None,
) -> torch.Tensor:
    """One softmax over all parts, in the precision of `query`, which is at least float32.

    Scores are formed for a block of queries at a time, and quantized rows are expanded a piece at a time.
    `centers`, `[kv_heads, head_dim]`, were taken from the keys. Only a plain softmax does not notice that.
    """
    block, (softcap, sink_logits) = _query_block(query), scoring
    groups = query.unflatten(1, (parts[0].states[0].shape[1], -1)) * query.shape[-1] ** -0.5
    if isinstance(step, Step) and step.is_first:  # whose keys and values are all in memory anyway
        parts = [part.expanded(query.dtype) for part in parts]
    is_fused = query.shape[2] > block and not (step.threshold or softcap or sink_logits is not None)
    outputs = []
    for first in range(0, query.shape[2], block):
        tokens = slice(first, min(first + block, query.shape[2]))
        pieces = [(part, piece) for part in parts for piece in part.pieces(tokens.start, tokens.stop)]
        masks = [
            is_visible(part.query_index[:, tokens, None], part.key_index[:, None, piece], part.window, part.sinks)
            for part, piece in pieces
        ]
        visible = torch.cat([mask.expand(max(map(len, masks)), -1, -1) for mask in masks], dim=-1)[:, None, None]
        if is_fused and not any(part.codecs for part in parts):
            seen = [torch.cat([part.read(which, piece, query.dtype) for part, piece in pieces], 2) for which in (0, 1)]
            output = fused_attention(query[:, :, tokens], seen, dropout, visible[:, 0, 0])
            outputs.append(output.unflatten(1, groups.shape[1:3]))
            continue
        queries = groups[:, :, :, tokens].flatten(2, 3)
        scores = torch.cat([queries @ part.read(0, piece, query.dtype).mT for part, piece in pieces], dim=-1)
        scores = scores.to(query.dtype).unflatten(2, (groups.shape[2], -1))
        if centers is not None:
            scores = scores + groups[:, :, :, tokens] @ centers[:, None, :, None]
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        weights = (scores - (top := scores.detach().amax(-1, keepdim=True))).exp()
        total = weights.sum(-1, keepdim=True)  # with the skipped rows
        if sink_logits is not None:
            total = total + (sink_logits.view(*groups.shape[1:3], 1, 1) - top).clamp(max=_MAX_EXPONENT).exp()
        if step.threshold:
            weights = _thin(weights, visible, step, tokens)
        shares = F.dropout(weights, dropout).flatten(2, 3).split([mask.shape[-1] for mask in masks], dim=-1)
        sums = [share @ part.read(1, piece, query.dtype) for share, (part, piece) in zip(shares, pieces, strict=True)]
        outputs.append(sum(sums[1:], sums[0]).unflatten(2, total.shape[2:4]) / total)
    return torch.cat(outputs, dim=3).flatten(1, 2)


BLOCK = 128
_LEAST_HEAD_DIM = 16  # of the GPU kernel


@cache
def _compiled() -> Callable[..., torch.Tensor]:
    """Uncompiled, FlexAttention forms all the scores."""
    return torch.compile(flex_attention)


def suits_flex(query: torch.Tensor, step: Step, groups: Sequence[HeadGroup], dropout: float) -> bool:
    """Whether it is asked for, can run, and has something to skip."""
    can_run = query.dtype != torch.float64 and query.shape[-1] >= _LEAST_HEAD_DIM
    if not (step.flex and step.is_first and can_run) or dropout or torch.is_grad_enabled():
        return False
    return any(group.window is not None and step.width > group.window + group.sinks for group in groups)


def _listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each head and block of queries, how many blocks of keys are marked, and those first."""
    order = blocks.to(torch.int8).argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32)[None], order.to(torch.int32)[None]


def block_mask(windows: torch.Tensor, sinks: int, tokens: int) -> BlockMask:
    """For query heads with these `windows`. It follows from the blocks' corners, so no token-sized mask is formed."""
    first = torch.arange(0, tokens, BLOCK, device=windows.device)
    last, window = first + BLOCK - 1, windows[:, None, None]
    some = (first <= last[:, None]) & ((last > first[:, None] - window) | (first < sinks))
    every = (last <= first[:, None]) & ((last < sinks) | (first.clamp(min=sinks) > last[:, None] - window))
    every &= (last < tokens)[:, None]
    held_sinks = torch.full_like(windows, sinks)  # a number would be compiled in, or become a symbol

    def rule(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return is_visible(query, key, windows[head], held_sinks[head])

    return BlockMask.from_kv_blocks(
        *_listed(some & ~every), *_listed(every), BLOCK_SIZE=BLOCK, mask_mod=rule, seq_lengths=(tokens, tokens)
    )


def flex_prefill(query: torch.Tensor, states: States, step: Step, groups: Sequence[HeadGroup]) -> torch.Tensor:
    """All heads of a layer at once, so that layers with different modes share one compiled kernel."""
    windows = {head: min(group.window or step.width, step.width) for group in groups for head in group.heads}
    repeats = query.shape[1] // len(windows)
    spans = torch.tensor([windows[head // repeats] for head in range(query.shape[1])], device=query.device)
    mask = block_mask(spans, groups[0].sinks, step.width)
    return _compiled()(query, *states, block_mask=mask, enable_gqa=repeats > 1)


def _query_block(query: torch.Tensor) -> int:
    # A small block wastes less of the band; an accelerator needs a large one to be kept busy.
    return 128 if query.is_cpu else 512


class _CudnnOff:
    """torch has one switch for all threads. So the first to come turns it off, and the last to leave sets it back."""

    def __init__(self) -> None:
        self._lock, self._callers, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._callers += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                torch.backends.cuda.enable_cudnn_sdp(self._was_on)


_cudnn_off = _CudnnOff()


@torch.compiler.assume_constant_result
def _other_backends() -> tuple[str, ...]:
    """The names of SDPA's backends that the user has left on, but for cuDNN."""
    enabled = torch.nn.attention._cur_sdpa_kernel_backends()
    return tuple(backend.name for backend in enabled if backend != SDPBackend.CUDNN_ATTENTION)


def without_cudnn() -> AbstractContextManager[None]:
    """A block in which SDPA does not take cuDNN, which builds a plan for each new shape, and so for every token."""
    if torch.compiler.is_dynamo_compiling():  # which follows only this way of choosing
        return sdpa_kernel([getattr(SDPBackend, name) for name in _other_backends()])
    return _cudnn_off


def fused_attention(
    query: torch.Tensor, states: States, dropout: float, mask: torch.Tensor | None = None, causal: bool = False
) -> torch.Tensor:
    """One fused attention call. `mask` is `[batch or 1, tokens, keys]`.

    Grouped queries share their keys through views: `enable_gqa` copies them on backends that lack it.
    """
    batch, heads, tokens, head_dim = query.shape
    kv_heads = states[0].shape[1]
    group = heads // kv_heads
    mask = None if mask is None else mask[:, None]
    if tokens == 1:
        # A group's heads pose as the queries of one head, so that its keys are read once.
        query, causal = query.reshape(batch, kv_heads, group, head_dim), False
    elif group > 1:
        query = query.reshape(batch * kv_heads, group, tokens, head_dim)
        states = [state.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for state in states]
        if mask is not None and len(mask) > 1:
            mask = mask.repeat_interleave(kv_heads, dim=0)
    keys, values = states
    with without_cudnn():
        output = F.scaled_dot_product_attention(query, keys, values, mask, dropout_p=dropout, is_causal=causal)
    return output.reshape(batch, heads, tokens, head_dim)


def _prefix_attention(query: torch.Tensor, states: States, step: Step, dropout: float) -> torch.Tensor:
    """Attention over cached slots, of which a query sees those up to its own index."""
    slots, block = states[0].shape[2], _query_block(query)
    if step.width == 1 and min(step.starts) + 1 >= slots:
        return fused_attention(query, states, dropout)
    query_index = step.index.to(query.device)[:, :, None]
    outputs = []
    for first in range(0, step.width, block):
        last = min(first + block, step.width)
        end = min(max(step.starts) + last, slots)
        mask = is_visible(query_index[:, first:last], torch.arange(end, device=query.device))
        outputs.append(fused_attention(query[:, :, first:last], [state[:, :, :end] for state in states], dropout, mask))
    return torch.cat(outputs, dim=2)


def _banded_attention(
    query: torch.Tensor, states: States, key_index: torch.Tensor, step: Step, window: int, sinks: int, dropout: float
) -> torch.Tensor:
    """Local attention at a cost linear in the tokens. The keys begin with the sinks and end with the step's own."""
    offset, block = states[0].shape[2] - step.width, _query_block(query)
    query_index = step.index.to(query.device)[:, :, None]

    def band(tensor: torch.Tensor, start: int, end: int) -> torch.Tensor:
        if start <= sinks:
            return tensor[:, :, :end]
        return torch.cat([tensor[:, :, :sinks], tensor[:, :, start:end]], dim=2) if sinks else tensor[:, :, start:end]

    # Until the first token leaves the window, the rule is plain causality.
    causal = min(step.width, window + sinks) if step.is_first else 0
    outputs = []
    if causal:
        outputs.append(
            fused_attention(query[:, :, :causal], [state[:, :, :causal] for state in states], dropout, causal=True)
        )
    for first in range(causal, step.width, block):
        last = min(first + block, step.width)
        start, end = offset + first - window + 1, offset + last
        mask = is_visible(query_index[:, first:last], band(key_index[:, None], start, end), window, sinks)
        outputs.append(
            fused_attention(query[:, :, first:last], [band(state, start, end) for state in states], dropout, mask)
        )
    return torch.cat(outputs, dim=2)


def _group_attention(
    query: torch.Tensor,
    states: States,
    step: Step | StaticStep,
    group: HeadGroup,
    cache: GroupCache | None,
    dropout: float,
) -> torch.Tensor:
    """Fused attention for one group of heads, whose `states` it adds to the cache."""
    if isinstance(step, StaticStep):  # reads all slots under a mask
        assert cache is not None
        stored = cache.once(lambda: cache.stores[0].write_static(step, states))
        mask = is_visible(step.index[:, :, None].to(query.device), _slots(stored)[0])
        return fused_attention(query, stored, dropout, mask)
    if cache is None:
        visible, key_index = states, cast("torch.Tensor | None", step.index.to(query.device))
    else:
        visible, key_index = cache.once(lambda: _add(cache.stores[0], step, states, cache))
    if group.window is not None and key_index is not None:
        return _banded_attention(query, visible, key_index, step, group.window, group.sinks, dropout)
    if step.is_first:
        return fused_attention(query, states, dropout, causal=True)
    return _prefix_attention(query, visible, step, dropout)


@lru_cache(maxsize=4096)
def _head_order(groups: tuple[HeadGroup, ...], device: torch.device) -> tuple[torch.Tensor, ...]:
    """Each group's KV heads, and last the order that restores the source's from all of them joined."""
    with making_constants():
        order = torch.tensor([head for group in groups for head in group.heads], device="cpu").to(device)
        return *order.split([len(group.heads) for group in groups]), order.argsort()


def _take_heads(states: torch.Tensor, heads: torch.Tensor | Sequence[int], kv_heads: int) -> torch.Tensor:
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
    joined = [head for group in groups for head in group.heads]
    if isinstance(step, StaticStep):  # which may take no tensor from the host
        order = [*(group.heads for group in groups), [joined.index(head) for head in range(len(joined))]]
    else:
        order = _head_order(groups, tensors[0].device)
    outputs = [
        attend(number, [_take_heads(tensor, heads, len(joined)) for tensor in tensors])
        for number, heads in enumerate(order[:-1])
    ]
    return _take_heads(torch.cat(outputs, dim=1), order[-1], len(joined))


def _find_codecs(
    query: torch.Tensor,
    step: Step | StaticStep,
    groups: Sequence[HeadGroup],
    caches: Sequence[GroupCache | None],
    layer_idx: int,
) -> tuple[Coder | None, list[Sequence[Code]]]:
    """The coder of a low-bit cache, and each group's codecs."""
    if caches[0] and caches[0].coder and isinstance(step, StaticStep):
        return caches[0].coder, [cast(GroupCache, cache).codecs for cache in caches]
    if (quantizer := step.plan.quantizer) is None:
        return None, [()] * len(groups)
    coder = find_coder(quantizer, query.shape[3], query.device, query.dtype)
    return coder, [coder.codecs(layer_idx, group) for group in groups]


def _scored_attention(
    query: torch.Tensor,
    states: States,
    step: Step | StaticStep,
    groups: tuple[HeadGroup, ...],
    caches: Sequence[GroupCache | None],
    layer_idx: int,
    dropout: float,
    scoring: Scoring | None,
) -> torch.Tensor:
    """For all that must see the scores: a low-bit or FP8 cache, sparse V, a softcap and learned sinks."""
    dtype, extras = query.dtype, {}
    coder, codecs = _find_codecs(query, step, groups, caches, layer_idx)
    if coder is not None and not coder.is_calibrated:
        query, states = coder.rotate(query), coder.rotate_states(layer_idx, states)
        if scoring is not None:
            extras["centers"] = coder.rotate(coder.centers[None, layer_idx, : states[0].shape[1]])
    query, (softcap, sink_logits) = at_least_float32(query), scoring or Scoring()
    if sink_logits is not None:
        extras["sink_logits"] = sink_logits.to(query).reshape(1, -1)

    def attend(number: int, tensors: States) -> torch.Tensor:
        cache, own = caches[number], {name: tensor[0] for name, tensor in zip(extras, tensors[3:], strict=True)}
        add = partial(add_states, tensors[1:3], step, groups[number], cache, codecs[number])
        parts, own_scoring = add() if cache is None else cache.once(add), Scoring(softcap, own.get("sink_logits"))
        return _attend_to_parts(tensors[0], parts, step, dropout, own_scoring, own.get("centers"))

    output = _by_group([query, *states, *extras.values()], step, groups, attend)
    return (output if coder is None or coder.is_calibrated else output @ coder.rotation.T).to(dtype)


TRITON = "strata_triton"  # as an `attn_implementation`
GPU_INTERFACE = 1
_gpu_kernels: Any = None


def find_gpu_kernels() -> Any:
    """The `strata` package's Triton kernels. They are asked for by name, so their absence is an error."""
    global _gpu_kernels  # `torch.compile` reads a global, but would trace an import through `functools.cache`
    if _gpu_kernels is None:
        try:
            kernels = importlib.import_module("strata.kernels.gpu.interface")
        except ImportError as error:
            raise StrataError(
                f"attn_implementation={TRITON!r} needs the strata-headquotient package and Triton 3.6 or later, which "
                f"comes with torch for CUDA on Linux: {error}. Install them, or leave attn_implementation out."
            ) from error
        if kernels.INTERFACE != GPU_INTERFACE:
            raise StrataError(
                f"attn_implementation={TRITON!r} cannot run: this checkpoint's code is for version {GPU_INTERFACE} of "
                f"the kernels, and the package has {kernels.INTERFACE}. Run `import strata` before loading the model."
            )
        _gpu_kernels = kernels
    return _gpu_kernels


def _decodes(step: Step | StaticStep, cache: GroupCache | None) -> bool:
    """Whether the step is one token, which may overwrite the oldest."""
    if isinstance(step, StaticStep):
        return True
    return cache is not None and step.width == 1 and not (step.is_first or cache.history.is_recording)


def _suits_triton(
    query: torch.Tensor, states: States, step: Step | StaticStep, caches: Sequence[GroupCache | None], dropout: float
) -> bool:
    if step.threshold or step.plan.cache_dtype or dropout:
        return False
    if torch.is_grad_enabled() or torch.is_autocast_enabled(query.device.type):
        return False
    held = [cache for cache in caches if cache is not None]
    if isinstance(step, StaticStep):
        is_alike = held[0].stores[0].states[0].dtype == query.dtype
        return is_alike and find_gpu_kernels().suits(query, *states, held[0].group.sinks, held[0].stores[0].reserved)
    if torch.compiler.is_compiling():
        return False
    # A later chunk reads the exact stores as they were before it, which a layer that shares them has missed.
    if not (step.is_first or _decodes(step, caches[0])) and any(own.is_shared or len(own.stores) > 1 for own in held):
        return False
    return find_gpu_kernels().suits(query, *states, step.plan.sinks, max(step.ends))


def _reserve(keys: torch.Tensor, step: Step | StaticStep, cache: GroupCache) -> States:
    """A group's exact buffers, with room for the step."""
    store = cache.stores[0]
    if isinstance(step, StaticStep):
        return store.states
    if not cache.history.is_recording:
        store.evicted = []
    form = Form(len(keys), len(cache.group.heads), keys.shape[3], keys.dtype, keys.device)
    return store.reserve(max(step.ends), [form, form])


def _heads_of(states: States, group: HeadGroup) -> States:
    return [_take_heads(state, group.heads, state.shape[1]) for state in states]


def _rounded(states: States, groups: Sequence[HeadGroup], parts: Sequence[Part | None]) -> States:
    """A first step's keys and values as its later queries read them, where `parts` has them quantized."""
    rounded = [state.new_zeros(state.shape) for state in states]
    for group, part, heads in zip(groups, parts, _head_order(tuple(groups), states[0].device), strict=False):
        if part is not None and part.key_index.shape[1]:
            for whole, own in zip(rounded, part.expanded(states[0].dtype).states, strict=True):
                whole[:, heads, group.sinks : group.sinks + own.shape[2]] = own
    return rounded


def _calibration(coder: Coder, layer_idx: int, groups: Sequence[HeadGroup]) -> list[torch.Tensor]:
    """The calibrated code's tensors for all of a layer's heads, which do not depend on their bits."""
    heads = tuple(range(sum(len(group.heads) for group in groups)))
    keys, values = cast("Sequence[CalibratedCodec]", coder.codecs(layer_idx, HeadGroup(heads, None, 0, 1, (8, 8))))
    return [keys.turns, keys.inverse, keys.means, values.inverse, values.means]


def _quantize_leaving(
    states: States, step: Step | StaticStep, group: HeadGroup, cache: GroupCache | None, codecs: Sequence[Code]
) -> Part:
    """Encode and store the tokens that leave a group's exact window. `states` has all of the layer's heads."""
    if isinstance(step, StaticStep):
        add = partial(_static_quantized_part, step, cast(GroupCache, cache), codecs)
    else:
        add = partial(_quantized_part, _heads_of(states, group), step, group, cache, codecs)
    return add() if cache is None else cache.once(add)


def _quantized_stores(coder: Coder, caches: Sequence[GroupCache]) -> tuple[States, list[torch.Tensor]]:
    """Each group's rows of keys and of values, and their levels. A group that has none gets empty ones."""
    empty = [coder.rotation.new_empty(0, 0, 0, 0, dtype=torch.uint8)] * 2
    rows = [state for own in caches for state in (own.stores[1].states if own.stores[1:] else empty)]
    return rows, [coder.by_width[bits].levels for own in caches for bits in own.group.bits or (8, 8)]


def _triton_attention(
    query: torch.Tensor,
    states: States,
    step: Step | StaticStep,
    groups: tuple[HeadGroup, ...],
    caches: Sequence[GroupCache | None],
    layer_idx: int,
    scoring: Scoring | None,
) -> torch.Tensor:
    """All groups in one launch. The kernels write the exact stores, and torch encodes the tokens that leave those."""
    kernels, centers, is_static = find_gpu_kernels(), None, isinstance(step, StaticStep)
    coder, codecs = _find_codecs(query, step, groups, caches, layer_idx)
    if coder is not None and not coder.is_calibrated:
        query, states = coder.rotate(query).to(query.dtype), coder.rotate_states(layer_idx, states)
        centers = None if scoring is None else coder.rotate(coder.centers[layer_idx, : states[0].shape[1]])
    parts = [
        _quantize_leaving(states, step, *own) if own[2] else None for own in zip(groups, caches, codecs, strict=True)
    ]
    # Made in a prompt too, since a compiled step can only look them up.
    calibration = _calibration(coder, layer_idx, groups) if coder and coder.is_calibrated and any(codecs) else []

    held = [own for own in caches if own is not None]
    stores = [state for own in held for state in _reserve(states[0], step, own)]
    numbers = {head: number for number, group in enumerate(groups) for head in group.heads}
    owners, sinks = [numbers[head] for head in range(len(numbers))], groups[0].sinks
    index = step.index.to(query.device)
    real = (step.real if isinstance(step, StaticStep) else step.is_real).to(query.device)
    softcap, sink_logits = scoring or Scoring()
    scores = float(softcap) if softcap else None, None if sink_logits is None else sink_logits.flatten(), centers

    if isinstance(step, StaticStep) or _decodes(step, caches[0]):
        rows, levels = _quantized_stores(coder, held) if coder and any(codecs) else ([], [])
        decode, lags = kernels.decode_operator if is_static else kernels.decode, [group.lag for group in groups]
        output = decode(query, *states, index, real, owners, stores, sinks, *scores, rows, levels, lags, calibration)
    else:
        windows = [(group.window, group.exact_window) for group in groups]
        rounded = _rounded(states, groups, parts) if any(codecs) else []
        before = [] if step.is_first else stores
        output = kernels.prefill(query, *states, index, owners, before, sinks, *scores, windows, rounded)
        if held and held[0].history.is_recording:
            for own in held:
                _add(own.stores[0], step, _heads_of(states, own.group), own)
        elif held:
            kernels.write(*states, index, real, owners, stores, sinks)
    return output if coder is None or coder.is_calibrated else (output.float() @ coder.rotation.T).to(output.dtype)


def _attend(
    query: torch.Tensor,
    states: States,
    step: Step | StaticStep,
    cache: StrataCacheLayer | None,
    layer_idx: int,
    dropout: float,
    scoring: Scoring | None,
) -> torch.Tensor:
    groups = step.plan.groups(layer_idx) if cache is None else cache.groups
    caches: Sequence[GroupCache | None] = [None] * len(groups) if cache is None else cache.parts
    if step.triton and _suits_triton(query, states, step, caches, dropout):
        return _triton_attention(query, states, step, groups, caches, layer_idx, scoring)
    if step.plan.quantizer is not None or step.plan.cache_dtype or step.threshold or scoring is not None:
        return _scored_attention(query, states, step, groups, caches, layer_idx, dropout, scoring)
    if isinstance(step, Step) and suits_flex(query, step, groups, dropout):
        for part, heads in zip(cache.parts if cache else (), _head_order(groups, query.device), strict=False):
            part.once(partial(_add, part.stores[0], step, [state.index_select(1, heads) for state in states], part))
        return flex_prefill(query, states, step, groups)

    def attend(number: int, tensors: States) -> torch.Tensor:
        return _group_attention(tensors[0], tensors[1:], step, groups[number], caches[number], dropout)

    return _by_group([query, *states], step, groups, attend)


def _attend_by_sequence(tensors: States, step: Step, *settings: Any) -> torch.Tensor:
    """For packed rows of queries, keys and values. Each sequence is read as if it stood alone, with its own sinks."""
    rows = []
    for sequences, *row in zip(step.sequences, *(tensor.split(1) for tensor in tensors), strict=True):
        pieces = zip(sequences, *(tensor.split([own.width for own in sequences], dim=2) for tensor in row), strict=True)
        rows.append(torch.cat([_attend(query, states, own, None, *settings) for own, query, *states in pieces], dim=2))
    return torch.cat(rows)


class HeadRouter(nn.Module):
    """Sends each group of a layer's heads to its attention. A module, so that an audit can hook it.

    It takes and returns the caller's columns. In a layer that reads another's keys, `layer_idx` is that other layer.
    """

    def __init__(self, layer_idx: int, dropout: float, own_idx: int | None = None) -> None:
        super().__init__()
        self.layer_idx, self.own_idx = layer_idx, layer_idx if own_idx is None else own_idx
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
        settings = (self.layer_idx, dropout, scoring)
        if isinstance(step, StaticStep):
            return _attend(query, states, step, cache, *settings)
        query, *states = (step.compact(tensor, dim=2) for tensor in (query, *states))
        if step.breaks:
            return step.restore(_attend_by_sequence([query, *states], step, *settings), dim=2)
        output = (
            None if dropout or not step.attend else step.attend(query, states, step, cache, self.layer_idx, scoring)
        )
        return step.restore(_attend(query, states, step, cache, *settings) if output is None else output, dim=2)
