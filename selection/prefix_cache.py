"""A context that is read once, and a few tokens that are run after it many times, with attention of the caller's."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from strata.attention_strata import AttentionCall, Scoring
from strata.backend_strata import Backend
from strata.plan_strata import Plan, is_visible
from strata.runtime.cpu_autograd import AutogradBackend
from strata.runtime.passes import final_states, recomputing
from strata.runtime.scoring import block_logits
from strata.selection.masked_attention import Keys, Mask
from strata.step_strata import at_least_float32
from strata.stores_strata import States

# From a layer's number, the rows' queries, the keys, and the layer's scoring, to the rows' outputs.
Attend = Callable[[int, torch.Tensor, Keys, Scoring | None], torch.Tensor]


def margins_of(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each label's logit, less the best other one."""
    labels = labels[:, None].to(logits.device)
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).max(1).values


def seen_by(shared: int, rows: Sequence[torch.Tensor], window: int | None, sinks: int) -> Mask:
    """The rows stand one after another, padded, so that they all read one copy of the context."""
    width = max(map(len, rows))
    index = torch.arange(-shared, width * len(rows))
    positions, row = shared + torch.where(index < 0, index, index % width), index // width
    is_near = is_visible(positions[shared:, None], positions, window, sinks)
    return Mask(((index < 0) | (row[shared:, None] == row)) & is_near, shared)


class CustomAttention(Backend):
    """The caller's attention in every layer, also in one that runs again on the way back."""

    name = "custom"

    def __init__(self, attend: Callable[[AttentionCall], torch.Tensor]) -> None:
        super().__init__()
        self._attend = attend

    def attend(self, call: AttentionCall) -> torch.Tensor:
        return self._attend(call)


class PrefilledContext:
    """The keys and values of `tokens`, under a `plan` with no compression.

    Rows that go past LongRoPE's switch have them read again, with its other frequencies.
    A recurrent layer's state cannot skip tokens, so a model with such layers reads them again, for one row at a time.
    """

    def __init__(self, model: Any, plan: Plan, tokens: torch.Tensor) -> None:
        self.model, self.plan, self.tokens = model, model.config.plan_for(plan), tokens
        self.is_whole, self._kept = model.config.has_recurrent_layers, dict[int, States]()
        self._is_past_switch: bool | None = None  # of the kept keys
        self._read(len(tokens))

    @torch.no_grad()
    def _read(self, context: int) -> None:
        """Keep the keys and values as a text of `context` tokens has them."""
        model, is_past_switch = self.model, self.model.config.is_past_rope_switch(context)
        if self.is_whole or is_past_switch == self._is_past_switch:
            return
        with model.using_rope_context(context):
            final_states(model, self.plan, self.tokens, CustomAttention(self._keep))
        self._is_past_switch = is_past_switch

    def _keep(self, call: AttentionCall) -> torch.Tensor:
        self._kept[call.layer_idx] = [state.contiguous() for state in call.states]
        return AutogradBackend().attend(call)

    def _attend(self, shared: int, attend: Attend, call: AttentionCall) -> torch.Tensor:
        query, states, layer, scoring = call.query, call.states, call.layer_idx, call.scoring
        if self.is_whole:
            keys = Keys([state[:, :, :shared] for state in states], [state[:, :, shared:] for state in states])
            context = AutogradBackend().attend(call)[:, :, :shared]
            return torch.cat([context, attend(layer, query[:, :, shared:], keys, scoring)], dim=2)
        joined, *states = (tensor.transpose(0, 1).flatten(1, 2)[None] for tensor in (query, *states))
        keys = Keys([kept[:, :, :shared] for kept in self._kept[layer]], states)
        return attend(layer, joined, keys, scoring)[0].unflatten(1, (len(query), -1)).transpose(0, 1)

    def logits(self, shared: int, rows: Sequence[torch.Tensor], counts: Sequence[int], attend: Attend) -> torch.Tensor:
        """Of the last `counts` tokens of each of `rows`, which all continue the first `shared` tokens."""
        model, first = self.model, 0 if self.is_whole else shared
        context = max(len(self.tokens), shared + max(map(len, rows)))
        self._read(context)
        rows = [torch.cat([self.tokens[first:shared], row]) for row in rows]
        ids = pad_sequence(rows, batch_first=True).to(model.device)  # nothing that is scored sees the padding
        positions = (first + torch.arange(ids.shape[1], device=model.device)).expand_as(ids)
        backend = CustomAttention(partial(self._attend, shared, attend))
        plan, again = (self.plan, recomputing(model)) if self.is_whole else (self.plan.dense(), nullcontext())
        with model.using_plain_torch(), model.using_rope_context(context), again:
            output = model.strata_model(ids, position_ids=positions, use_cache=False, plan=plan, backend=backend)
        each = zip(output.last_hidden_state, rows, counts, strict=True)
        scored = [states[len(row) - count : len(row)] for states, row, count in each]
        return at_least_float32(block_logits(model, torch.cat(scored)))
