"""Attention of a few queries under a mask, over a context that was read before and their own keys.

Nothing that is as long as the context is kept for the way back: no copy of its keys, and no scores.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from strata.attention_strata import Scoring
from strata.runtime.cpu_autograd import attention_kernels
from strata.sdpa_strata import fused_attention
from strata.step_strata import at_least_float32
from strata.stores_strata import States

_KEYS_AT_ONCE = 1024  # whose scores are formed, where a family changes them


class Keys(NamedTuple):
    """With their values. Nothing is differentiated by the `context`."""

    context: States
    continuation: States

    def joined(self) -> States:
        return [torch.cat(pair, dim=2) for pair in zip(self.context, self.continuation, strict=True)]


@dataclass(eq=False)
class Mask:
    """It keeps what each way of attending makes of it, for the next layer."""

    visible: torch.Tensor  # [queries, keys]
    context: int  # the first keys

    def __post_init__(self) -> None:
        self._tiles: Any = None

    @cached_property
    def columns(self) -> list[torch.Tensor]:
        """The keys that any query sees: their places in the context, and in the continuation."""
        return [part.nonzero()[:, 0] for part in self.visible.any(0).tensor_split([self.context])]

    def over(self, part: int, columns: torch.Tensor) -> torch.Tensor:
        """`[queries, columns]`, for places in the context if `part` is 0, and in the continuation if it is 1."""
        return self.visible[:, columns + part * self.context]

    def tiles(self, kernels: Any) -> Any:
        self._tiles = self._tiles or kernels.tile_mask(self.visible, self.context)
        return self._tiles


# From a window, or None, and the sinks.
Masks = Callable[[int | None, int], Mask]


def _fused(mask: Mask, query: torch.Tensor, *states: torch.Tensor) -> torch.Tensor:
    """`states` are the context's keys and values, and then the own ones."""
    keys, visible = Keys([*states[:2]], [*states[2:]]), mask.visible
    if sum(map(len, mask.columns)) < visible.shape[1]:
        keys = Keys(*([state[:, :, at] for state in part] for part, at in zip(keys, mask.columns, strict=True)))
        visible = torch.cat([mask.over(*part) for part in enumerate(mask.columns)], dim=1)
    tensors = [query, *keys.joined()]
    if query.is_cpu:  # there the way back is quicker so
        tensors = list(map(at_least_float32, tensors))
    return fused_attention(tensors[0], tensors[1:], 0.0, visible[None].to(query.device)).to(query.dtype)


class _Piece(NamedTuple):
    """Some keys with their values, each `[1, kv_heads, keys, head_dim]` and at least float32."""

    keys: torch.Tensor
    values: torch.Tensor
    hidden: torch.Tensor  # [queries, keys]
    new_columns: torch.Tensor | None  # their places in the continuation. None in the context.

    def scores(self, query: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        """`[1, kv_heads, group, queries, keys]`. A hidden one is the least number, so a row of them stays finite."""
        scores = (query.flatten(2, 3) @ self.keys.mT).unflatten(2, query.shape[2:4])
        return scoring.capped(scores).masked_fill(self.hidden, torch.finfo(scores.dtype).min)

    def weigh(self, weights: torch.Tensor) -> torch.Tensor:
        return (weights.flatten(2, 3) @ self.values).unflatten(2, weights.shape[2:4])


def _pieces(mask: Mask, states: tuple[torch.Tensor, ...]) -> Iterator[_Piece]:
    for part, (keys, values) in enumerate((states[:2], states[2:])):
        seen = mask.columns[part]
        for first in range(0, len(seen), _KEYS_AT_ONCE):
            columns = seen[first : first + _KEYS_AT_ONCE]
            hidden, columns = ~mask.over(part, columns).to(keys.device), columns.to(keys.device)
            taken = [at_least_float32(state.index_select(2, columns)) for state in (keys, values)]
            yield _Piece(taken[0], taken[1], hidden, columns if part else None)


class _ScoredAttention(torch.autograd.Function):
    """With a softcap or learned sinks, a piece of the keys at a time, as in FlashAttention (Dao and others, 2022).

    The query is scaled, and `[1, kv_heads, group, queries, head_dim]`. The states are as for `_fused`.
    """

    @staticmethod
    def forward(ctx: Any, mask: Mask, scoring: Scoring, query: torch.Tensor, *states: torch.Tensor) -> torch.Tensor:
        output, log_total = torch.zeros_like(query), torch.full_like(query[..., :1], -torch.inf)
        if scoring.sink_logits is not None:
            log_total.copy_(scoring.sink_logits.view(*query.shape[1:3], 1, 1))
        for piece in _pieces(mask, states):
            scores = piece.scores(query, scoring)
            before, log_total = log_total, log_total.logaddexp(scores.logsumexp(-1, keepdim=True))
            output = output * (before - log_total).exp() + piece.weigh((scores - log_total).exp())
        ctx.mask, ctx.scoring = mask, scoring
        ctx.save_for_backward(query, output, log_total, *states)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, output, log_total, *states = (tensor.detach() for tensor in ctx.saved_tensors)
        totals = [torch.zeros_like(tensor) for tensor in (query, *states[2:])]
        through_total = (gradient * output).sum(-1, keepdim=True)
        for piece in _pieces(ctx.mask, tuple(states)):
            inputs = [query] if piece.new_columns is None else [query, piece.keys, piece.values]
            with torch.enable_grad():
                for tensor in inputs:
                    tensor.requires_grad_()
                weights = (piece.scores(query, ctx.scoring) - log_total).exp()
                outputs = piece.weigh(weights), weights.sum(-1, keepdim=True)
            of_query, *of_states = torch.autograd.grad(outputs, inputs, (gradient, -through_total))
            totals[0] += of_query
            for total, of_state in zip(totals[1:], of_states, strict=False):
                total[:, :, piece.new_columns] = of_state.to(total.dtype)
        return None, None, totals[0], None, None, *totals[1:]


def masked_attention(query: torch.Tensor, keys: Keys, mask: Mask, scoring: Scoring | None) -> torch.Tensor:
    states = [*keys.context, *keys.continuation]
    if scoring is not None:
        grouped = at_least_float32(query).unflatten(1, (states[0].shape[1], -1)) * query.shape[-1] ** -0.5
        return _ScoredAttention.apply(mask, scoring, grouped, *states).flatten(1, 2).to(query.dtype)
    if (kernels := attention_kernels(query, states)) is not None:
        return kernels.frozen_attention(query, *keys, mask.tiles(kernels))
    return checkpoint(_fused, mask, query, *states, use_reentrant=False, preserve_rng_state=False)
