"""FixedCache: decoding with fixed shapes and addresses, for `torch.compile` and CUDA graphs.

A compiled or replayed step cannot count in Python. So the counts live on the device, in a cursor that each step moves
in place, and the host reads them back only when it is asked.
"""

from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple

import torch

from .cache_strata import History, StrataCache
from .codec_strata import find_coder
from .configuration_strata import StrataConfig
from .errors_strata import StrataError
from .memory_strata import Memories
from .step_strata import FixedStep, Step
from .storage_strata import States


class _Cursor(NamedTuple):
    seen: torch.Tensor  # [1]
    counts: torch.Tensor  # [batch, 1]
    real: torch.Tensor  # [batch, max_cache_len]


def _pinned(tensor: torch.Tensor, home: torch.Tensor | None) -> torch.Tensor:
    """The values of `tensor`, in `home` if they fit there, and otherwise in a new home."""
    if home is None or (home.shape, home.dtype, home.device) != (tensor.shape, tensor.dtype, tensor.device):
        with torch.inference_mode(False):  # so that steps inside and outside that mode may write it
            home = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        # Without a guard, another cache of the same size needs no new compilation.
        torch._dynamo.mark_static_address(home, guard=False)
    return home if home is tensor else home.copy_(tensor)


class FixedCache(StrataCache):
    """A cache for at most `max_cache_len` columns, allocated whole by the prompt.

    A later step of one token reads every slot under a mask. All other steps run as with any cache.
    """

    def __init__(self, config: StrataConfig, max_cache_len: int | None) -> None:
        if max_cache_len is None:
            raise StrataError("A fixed cache needs max_cache_len: the prompt's length plus the tokens to generate.")
        super().__init__(config, max_cache_len)

    def reset(self) -> None:
        self._cursor: _Cursor | None = None
        super().reset()
        self._homes: list[States] = [[] for _ in self._stores()]
        for store in self._stores():
            store.reserved = store.reserved or self._reserved

    @property
    def history(self) -> History:
        """Brought up to date, which waits for the device."""
        history, cursor = self._history, self._cursor
        if cursor is not None and not history.interrupted and (seen := int(cursor.seen)) != history.seen:
            real = cursor.real[:, :seen].to("cpu", copy=True)
            history.seen, history.counts, history.rollback = seen, tuple(real.sum(1).tolist()), 0
            history.real = None if real.all() else real
        return history

    @property
    def is_croppable(self) -> bool:
        """If told so at all times, `generate` on CUDA would record every step, and then none would be fixed."""
        return self.record_past

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.history.seen

    def takes_fixed_step(self, width: int) -> bool:
        is_plain = not (self.graphs or self.record_past or self._history.interrupted or torch.is_grad_enabled())
        return width == 1 and self._cursor is not None and is_plain

    def next_column(self, batch: int, attention_mask: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """A fixed step's index in each row, and whether it is real. Only the mask's last column is read."""
        assert self._cursor is not None
        seen, counts, _ = self._cursor
        if batch != len(counts) or (attention_mask is not None and attention_mask.shape[:-1] != (batch,)):
            raise StrataError(f"The cache holds {len(counts)} rows, so the input and its 2D attention_mask must too.")
        fits = seen < self._reserved
        torch._assert_async(fits[0], "The fixed cache is full. Raise max_cache_len.")
        real = fits.expand(batch, 1) if attention_mask is None else fits & attention_mask[:, -1:].bool()
        return counts.clamp(max=self._reserved - 1), real

    def commit_fixed(self, step: FixedStep) -> None:
        assert self._cursor is not None
        seen, counts, real = self._cursor
        real |= step.real & (torch.arange(self._reserved, device=real.device) == seen)
        counts += step.real
        seen += seen < self._reserved

    def begin(self, step: Step, drafts: int | None = None) -> None:
        if torch.is_grad_enabled():
            raise StrataError("A fixed cache is written in place, so it cannot take gradients. Use `torch.no_grad()`.")
        if (needed := self.history.seen + step.width) > self._reserved:
            raise StrataError(f"The fixed cache holds {self._reserved} tokens, not {needed}. Raise max_cache_len.")
        super().begin(step, drafts)

    def commit(self, step: Step, graphs: Memories = ()) -> None:
        self._on_host(super().commit, step, graphs)

    def crop(self, tokens_to_remove: int | torch.Tensor) -> None:
        self._on_host(super().crop, tokens_to_remove)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._on_host(super().batch_select_indices, indices)

    def _on_host(self, change: Callable[..., None], *args: Any) -> None:
        """Make a change that the host counts, then put the cursor and the buffers back where fixed steps find them."""
        _, cursor, self._cursor = self.history, self._cursor, None
        try:
            change(*args)
        finally:
            if self._history.seen:
                self._pin(cursor)

    def _pin(self, cursor: _Cursor | None) -> None:
        for store, homes in zip(self._stores(), self._homes, strict=True):
            homes[:] = map(_pinned, store.states, homes or repeat(None))
            store.states = list(homes)
        for layer in self.layers:
            like = (layer.global_store.states or layer.local_store.states)[0]
            layer.coder = self.layout.packing and find_coder(self.layout.packing, like.device, like.dtype)
        history, device = self._history, next(homes[0].device for homes in self._homes if homes)
        real = torch.nn.functional.pad(history.mask(), (0, self._reserved - history.seen))
        values = (torch.tensor([history.seen]), torch.tensor(history.counts)[:, None], real)
        self._cursor = _Cursor(*map(_pinned, [value.to(device) for value in values], cursor or repeat(None)))
