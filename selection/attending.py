"""Attention of a few queries under a mask, over a context that was read before and their own keys."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from strata.attention_strata import Scoring, fused_attention
from strata.cache_strata import States
from strata.selection.quicker import attention_kernels
from strata.selection.shape import Shape
from strata.step_strata import at_least_float32


class Keys(NamedTuple):
    """With their values. Nothing is differentiated by the `context`."""

    context: States
    own: States

    def joined(self) -> States:
        return [torch.cat(pair, dim=2) for pair in zip(self.context, self.own, strict=True)]


@dataclass(eq=False)
class Mask:
    """It keeps what each way of attending makes of it, for the next layer."""

    visible: torch.Tensor  # [queries, keys]
    context: int  # the first keys

    def __post_init__(self) -> None:
        self._tiles: Any = None

    @cached_property
    def band(self) -> torch.Tensor:
        """The keys that any query sees."""
        return self.visible.any(0)

    def tiles(self, kernels: Any) -> Any:
        self._tiles = self._tiles or kernels.tile_mask(self.visible, self.context)
        return self._tiles


# From a window, or None, and the sinks.
Masks = Callable[[int | None, int], Mask]


def masked_attention(query: torch.Tensor, keys: Keys, mask: Mask, scoring: Scoring | None) -> torch.Tensor:
    if scoring is None and (kernels := attention_kernels(query, [*keys.context, *keys.own])) is not None:
        return kernels.frozen_attention(query, *keys, mask.tiles(kernels))
    states, visible = keys.joined(), mask.visible.to(query.device)
    if not mask.band.all():
        band = mask.band.to(query.device)
        states, visible = [own[:, :, band] for own in states], visible[:, band]
    if scoring is None:
        widen = at_least_float32 if query.is_cpu else lambda own: own  # there the way back is quicker so
        return fused_attention(widen(query), list(map(widen, states)), 0.0, visible[None]).to(query.dtype)
    wide, values = (at_least_float32(own)[:, :, None] for own in states)
    scores = at_least_float32(query).unflatten(1, (wide.shape[1], -1)) @ wide.mT * query.shape[-1] ** -0.5
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sink_logits is not None:
        total = total.logaddexp(scoring.sink_logits.to(total).view(*scores.shape[1:3], 1, 1))
    return ((scores - total).exp() @ values).flatten(1, 2).to(query.dtype)


def gated_attention(
    shape: Shape,
    masks: Masks,
    gates: torch.Tensor,
    layer: int,
    query: torch.Tensor,
    keys: Keys,
    scoring: Scoring | None,
) -> torch.Tensor:
    """`gates` has one for each head of the model that can be local: 0 is global, and 1 is local."""
    if (window := shape.row(layer).window) is not None:
        return masked_attention(query, keys, masks(window, 0), scoring)
    own = gates.split([shape.row(index).localizable for index in range(shape.layers)])[layer]
    rules = (None, 0), (shape.local_window, shape.sink_tokens)
    whole, local = (masked_attention(query, keys, masks(*rule), scoring) for rule in rules)
    return whole + own.to(query).repeat_interleave(query.shape[1] // len(own))[:, None, None] * (local - whole)
