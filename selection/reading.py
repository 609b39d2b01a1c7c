"""A context that is read once, and a few tokens that are run after it many times, with attention of the caller's."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from strata.attention_strata import Scoring
from strata.cache_strata import States
from strata.configuration_strata import HeadModes, is_visible
from strata.eval.scoring import block_logits, using_heads
from strata.selection.passes import around_layers, final_states, lossless, recomputing
from strata.step_strata import at_least_float32

# From a layer's number, the rows' queries, all keys and values, and the layer's scoring, to the rows' outputs.
Attend = Callable[[int, torch.Tensor, States, Scoring | None], torch.Tensor]


def margins_of(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each label's logit, less the best other one."""
    labels = labels[:, None].to(logits.device)
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).max(1).values


def seen_by(shared: int, rows: Sequence[torch.Tensor], window: int | None, sinks: int) -> torch.Tensor:
    """`[queries, keys]`. The rows stand one after another, padded, so that they all read one copy of the context."""
    width = max(map(len, rows))
    index = torch.arange(-shared, width * len(rows))
    positions, row = shared + torch.where(index < 0, index, index % width), index // width
    return ((index < 0) | (row[shared:, None] == row)) & is_visible(positions[shared:, None], positions, window, sinks)


class Reading:
    """The keys and values of `tokens`, under these heads and with no compression.

    A recurrent layer's state cannot skip tokens, so a model with such layers reads them again, for one row at a time.
    """

    def __init__(
        self, model: Any, tokens: torch.Tensor, head_modes: HeadModes | None, head_windows: Any = None
    ) -> None:
        self.model, self.tokens, self._heads = model, tokens, (head_modes, head_windows)
        self.is_whole, self._kept = model.config.has_recurrent_layers, dict[Any, States]()
        if not self.is_whole:
            with torch.no_grad(), using_heads(model, *self._heads), model.using_compression(), ExitStack() as hooks:
                for router in filter(None, model.strata_model.routers):
                    hooks.enter_context(router.register_forward_pre_hook(self._keep))
                final_states(model, tokens)

    def _keep(self, router: Any, args: tuple[Any, ...]) -> None:
        self._kept[router] = args[1]

    def _attend(
        self, shared: int, attend: Attend, router: Any, args: tuple[Any, ...], output: torch.Tensor
    ) -> torch.Tensor:
        query, own, _, _, scoring = args
        if self.is_whole:
            return torch.cat([output[:, :, :shared], attend(router.layer_idx, query[:, :, shared:], own, scoring)], 2)
        query, *own = (tensor.transpose(0, 1).flatten(1, 2)[None] for tensor in (query, *own))
        states = [torch.cat([kept[:, :, :shared], new], 2) for kept, new in zip(self._kept[router], own, strict=True)]
        return attend(router.layer_idx, query, states, scoring)[0].unflatten(1, (len(output), -1)).transpose(0, 1)

    def logits(self, shared: int, rows: Sequence[torch.Tensor], counts: Sequence[int], attend: Attend) -> torch.Tensor:
        """Of the last `counts` tokens of each of `rows`, which all continue the first `shared` tokens."""
        model, first = self.model, 0 if self.is_whole else shared
        rows = [torch.cat([self.tokens[first:shared], row]) for row in rows]
        ids = pad_sequence(rows, batch_first=True).to(model.device)  # nothing that is scored sees the padding
        positions = (first + torch.arange(ids.shape[1], device=model.device)).expand_as(ids)
        routers, hook = model.strata_model.routers, partial(self._attend, shared, attend)

        def hooked(layer: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with nullcontext() if (router := routers[layer]) is None else router.register_forward_hook(hook):
                return forward(*args, **kwargs)

        plan = lossless(model, *self._heads) if self.is_whole else lossless(model)
        with plan, around_layers(model, hooked), recomputing(model) if self.is_whole else nullcontext():
            states = model.strata_model(ids, position_ids=positions, use_cache=False).last_hidden_state
        scored = [own[len(row) - count : len(row)] for own, row, count in zip(states, rows, counts, strict=True)]
        return at_least_float32(block_logits(model, torch.cat(scored)))
