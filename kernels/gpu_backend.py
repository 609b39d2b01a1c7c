"""The Triton kernels as a backend. They write the exact stores, and torch encodes the tokens that leave those.

The model may be remote code, so nothing here asks whether an object is of our class.
"""

from collections.abc import Sequence
from functools import partial

import torch

from strata.attention_strata import (
    AttentionCall,
    Part,
    Scoring,
    add_quantized,
    add_states,
    find_codecs,
    head_order,
    take_heads,
)
from strata.backend_strata import TRITON, Backend, Request
from strata.kernels.gpu import launch as kernels
from strata.plan_strata import HeadGroup
from strata.quantization_strata import Code, Coder
from strata.step_strata import StaticStep, Step, is_captured
from strata.stores_strata import Form, GroupCache, States


def _why_watched(device: torch.device) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are enabled. Call the model under torch.no_grad()"
    return "autocast is on" if torch.is_autocast_enabled(device.type) else None


def _decodes(call: AttentionCall) -> bool:
    """Whether the step is one token, which may overwrite the oldest."""
    step, cache = call.step, call.cache
    return step.is_static or (cache is not None and step.width == 1 and not (step.is_first or cache.record_past))


def _why_not_layer(call: AttentionCall) -> str | None:
    query, (keys, values), step, cache = call[:4]
    held = [] if cache is None else cache.parts
    if call.dropout:
        return "dropout is active. Call model.eval()"
    if step.is_static:
        store = held[0].stores[0]
        if store.states[0].dtype != query.dtype:
            return "the cache has another dtype than the queries"
        return kernels.why_not(query, keys, values, max(held[0].group.sinks, store.reserved))
    # A later chunk reads the exact stores as they were before it, which a layer that shares them has missed.
    if not (step.is_first or _decodes(call)) and any(part.is_shared or len(part.stores) > 1 for part in held):
        return "a later chunk or a draft goes to keys that are quantized or shared"
    return kernels.why_not(query, keys, values, max(step.plan.sinks, *step.ends))


def _reserve(keys: torch.Tensor, step: Step | StaticStep, cache: GroupCache) -> States:
    """A group's exact buffers, with room for the step."""
    store = cache.stores[0]
    if step.is_static:
        return store.states
    if not cache.history.is_recording:
        store.evicted = []
    form = Form(len(keys), len(cache.group.heads), keys.shape[3], keys.dtype, keys.device)
    return store.reserve(max(step.ends), [form, form])


def _heads_of(states: States, group: HeadGroup) -> States:
    return [take_heads(state, group.heads, state.shape[1]) for state in states]


def _rounded(states: States, groups: tuple[HeadGroup, ...], parts: Sequence[Part | None]) -> States:
    """A first step's keys and values as its later queries read them, where `parts` has them quantized."""
    rounded = [state.new_zeros(state.shape) for state in states]
    for group, part, heads in zip(groups, parts, head_order(groups, states[0].device), strict=False):
        if part is not None and part.length:
            for whole, expanded in zip(rounded, part.expanded(states[0].dtype).states, strict=True):
                whole[:, heads, group.sinks : group.sinks + part.length] = expanded
    return rounded


def _calibration(coder: Coder, layer_idx: int, kv_heads: int) -> list[torch.Tensor]:
    """The calibration's tensors for all of a layer's heads, which do not depend on their bits."""
    everyone = HeadGroup(tuple(range(kv_heads)), None, 0, 1, (8, 8))
    keys, values = coder.codecs(layer_idx, everyone)
    return [keys.turns, keys.inverse, keys.means, values.inverse, values.means]


def _quantize_leaving(
    states: States, step: Step | StaticStep, group: HeadGroup, cache: GroupCache | None, codecs: Sequence[Code]
) -> Part | None:
    """Encode and store the tokens that leave a group's exact window. `states` has all of the layer's heads."""
    if not codecs:
        return None
    # In a static step they all come from the ring.
    add = partial(add_quantized, [] if step.is_static else _heads_of(states, group), step, group, cache, codecs)
    return add() if cache is None else cache.once(add)


def _quantized_stores(coder: Coder, caches: Sequence[GroupCache]) -> tuple[States, list[torch.Tensor]]:
    """Each group's rows of keys and of values, and their levels. A group that has none gets empty ones."""
    empty = [coder.by_width[8].levels.new_empty(0, 0, 0, 0, dtype=torch.uint8)] * 2
    rows = [state for cache in caches for state in (cache.stores[1].states if cache.stores[1:] else empty)]
    return rows, [coder.by_width[bits].levels for cache in caches for bits in cache.group.bits or (8, 8)]


def _group_numbers(groups: Sequence[HeadGroup]) -> list[int]:
    """For each KV head."""
    numbers = {head: number for number, group in enumerate(groups) for head in group.heads}
    return [numbers[head] for head in range(len(numbers))]


def _score_arguments(scoring: Scoring | None) -> tuple[float | None, torch.Tensor | None]:
    softcap, sink_logits = scoring or Scoring()
    return float(softcap) if softcap else None, None if sink_logits is None else sink_logits.flatten()


def _attend(call: AttentionCall) -> torch.Tensor:
    query, states, step, cache, layer_idx, _, scoring = call
    groups, (keys, values) = call.groups, states
    held = [] if cache is None else cache.parts
    coder, codecs = find_codecs(call)
    coder = coder if any(codecs) else None
    parts = [_quantize_leaving(states, step, *group) for group in zip(groups, call.caches, codecs, strict=True)]
    # Made in a prompt too, since a compiled step can only look them up.
    calibration = _calibration(coder, layer_idx, keys.shape[1]) if coder else []

    stores = [state for part in held for state in _reserve(keys, step, part)]
    owners, sinks, scores = _group_numbers(groups), groups[0].sinks, _score_arguments(scoring)
    index = step.index.to(query.device)
    real = (step.real if step.is_static else step.is_real).to(query.device)

    if step.is_static or _decodes(call):
        rows, levels = _quantized_stores(coder, held) if coder else ([], [])
        decode = kernels.decode_operator if step.is_static else kernels.decode
        lags = [group.lag for group in groups]
        return decode(query, keys, values, index, real, owners, stores, sinks, *scores, rows, levels, lags, calibration)

    windows = [(group.window, group.exact_window) for group in groups]
    rounded = _rounded(states, groups, parts) if coder else []
    before = [] if step.is_first else stores
    output = kernels.prefill(query, keys, values, index, owners, before, sinks, *scores, windows, rounded)
    if cache is not None and cache.record_past:
        for part in held:
            add_states(_heads_of(states, part.group), step, part.group, part, ())
    elif held:
        kernels.write(keys, values, index, real, owners, stores, sinks)
    return output


class TritonBackend(Backend):
    """All groups of a layer's heads in one launch."""

    name = TRITON

    @classmethod
    def for_step(cls, request: Request) -> Backend | str:
        step, device = request.step, request.states.device
        if not kernels.runs_on(device):
            return f"{device} is no NVIDIA GPU of compute capability 8.0 or later"
        if step.plan.sparse_v or step.plan.cache_dtype:
            return "the plan has sparse V or an FP8 cache"
        if not step.is_static and (torch.compiler.is_compiling() or is_captured()):
            return "only one token on a static cache can be compiled, exported or traced"
        return _why_watched(device) or cls()

    def attend(self, call: AttentionCall) -> torch.Tensor:
        reason = _why_watched(call.query.device) or _why_not_layer(call)
        return self.leave_to_torch(call, reason) if reason else _attend(call)
