"""A prompt's attention in one FlexAttention call, which skips the blocks that a head does not see."""

from collections.abc import Callable
from functools import cache

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .layout_strata import is_visible
from .step_strata import Step
from .storage_strata import States

BLOCK = 128
_LEAST_HEAD_DIM = 16  # of the GPU kernel


@cache
def _compiled() -> Callable[..., torch.Tensor]:
    """Uncompiled, FlexAttention forms all the scores."""
    return torch.compile(flex_attention)


def suits_flex(query: torch.Tensor, step: Step, dropout: float) -> bool:
    """Whether it is asked for, can run, and has something to skip."""
    can_run = query.dtype != torch.float64 and query.shape[-1] >= _LEAST_HEAD_DIM
    is_inference = not (dropout or torch.is_grad_enabled())
    return step.flex and step.is_first and step.width > step.layout.local_slots and can_run and is_inference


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


def flex_prefill(query: torch.Tensor, states: States, step: Step, local: tuple[bool, ...]) -> torch.Tensor:
    """All heads of a layer at once, so that layers with different modes share one compiled kernel."""
    group, windows = query.shape[1] // len(local), [step.layout.window if own else step.width for own in local]
    spans = torch.tensor([window for window in windows for _ in range(group)], device=query.device)
    mask = block_mask(spans, step.layout.sinks, step.width)
    return _compiled()(query, *states, block_mask=mask, enable_gqa=group > 1)
