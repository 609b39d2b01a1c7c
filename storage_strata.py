"""The two kinds of physical store: a growing buffer, as for global heads, and a ring, as for local ones."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .step_strata import FixedStep, Step, per_row

GROWTH_BLOCK = 256

# Keys and values, each [batch, kv_heads, slots, head_dim], or with a packed row's bytes in place of head_dim.
States = list[torch.Tensor]


class Form(NamedTuple):
    """All there is to say of a buffer of keys or of values, but for its slots."""

    batch: int
    heads: int
    size: int
    dtype: torch.dtype
    device: torch.device


def forms_of(states: States) -> list[Form]:
    return [Form(state.shape[0], state.shape[1], state.shape[3], state.dtype, state.device) for state in states]


class Store:
    """Keys and values of some heads, in buffers that grow in blocks and are written in place."""

    def __init__(self, context: int, reserved: int = 0) -> None:
        self.context = context
        self.reserved = reserved
        self.states: States = []
        self.evicted: States = []  # of a ring: the tokens just before its window, oldest first, kept for rollback
        self._seen_by_autograd = False

    @property
    def slots(self) -> int:
        return self.states[0].shape[2] if self.states else 0

    def tensors(self) -> States:
        return self.states + self.evicted

    def select_rows(self, rows: torch.Tensor) -> None:
        self._replace([state.index_select(0, rows.to(state.device)) for state in self.states])

    def _replace(self, states: States) -> None:
        self.states, self._seen_by_autograd = states, torch.is_grad_enabled()

    def _capacity(self, tokens: int) -> int:
        if tokens <= self.reserved:
            return self.reserved
        blocks = -(-tokens // GROWTH_BLOCK) * GROWTH_BLOCK
        return min(blocks, self.context) if tokens <= self.context else blocks

    def _resize(self, slots: int, forms: Sequence[Form]) -> None:
        # Zeros, since a masked slot still enters the products, where a stray NaN would spread.
        resized = [
            torch.zeros(batch, heads, slots, size, dtype=dtype, device=device)
            for batch, heads, size, dtype, device in forms
        ]
        kept = min(slots, self.slots)
        for new, old in zip(resized, self.states, strict=False):
            new[:, :, :kept] = old[:, :, :kept]
        self._replace(resized)

    def _may_overwrite(self) -> bool:
        if torch.is_grad_enabled() or self._seen_by_autograd:
            return False
        return torch.is_inference_mode_enabled() or not self.states[0].is_inference()

    def _slot(self, index: int | torch.Tensor) -> int | torch.Tensor:
        return index

    def _fits(self, slots: int, forms: Sequence[Form]) -> bool:
        for state, (batch, heads, size, dtype, device) in zip(self.states, forms, strict=True):
            is_alike = state.shape == (batch, heads, slots, size) and state.dtype == dtype and state.device == device
            if not (is_alike and state.is_contiguous()):
                return False
        return True

    def reserve(self, tokens: int, forms: Sequence[Form]) -> States:
        """Contiguous buffers of these forms, with room for `tokens`, that may be written in place."""
        slots = max(self.slots, self._capacity(tokens))
        if not (self.states and self._fits(slots, forms) and self._may_overwrite()):
            self._resize(slots, forms)
        return self.states

    def write(self, step: Step, new: States) -> States:
        """Store the step's real tokens, and return views of all the filled slots."""
        tokens = max(step.ends)
        for stored, state in zip(self.reserve(tokens, forms_of(new)), new, strict=True):
            if step.is_aligned:
                first = self._slot(step.starts[0])
                stored[:, :, first : first + step.width] = state
            else:
                rows, columns, index = step.real_tokens.to(state.device)
                stored[rows, :, self._slot(index)] = state[rows, :, columns].to(stored.dtype)
        return [stored[:, :, :tokens] for stored in self.states]

    def read_fixed(self, step: FixedStep) -> States:
        """Copies of what `write_fixed` would overwrite."""
        rows = torch.arange(len(step.index), device=self.states[0].device)
        return [stored[rows, :, self._slot(step.index[:, 0].to(rows.device))][:, :, None] for stored in self.states]

    def write_fixed(self, step: FixedStep, new: States) -> States:
        """Store one token of each row in the buffers as they are, and return them whole."""
        rows, slots = torch.arange(len(new[0]), device=new[0].device), self._slot(step.index[:, 0].to(new[0].device))
        real = step.real[:, :, None].to(new[0].device)
        for stored, state in zip(self.states, new, strict=True):
            stored[rows, :, slots] = torch.where(real, state[:, :, 0].to(stored.dtype), stored[rows, :, slots])
        return self.states

    def rewind(self, counts: Sequence[int], kept: Sequence[int]) -> None:
        """Go back from `counts` real tokens in each row to `kept`."""
        # Spare a block that the very next token would allocate again.
        if self.slots > self._capacity(max(kept) + 1):
            self._resize(self._capacity(max(kept)), forms_of(self.states))


class RingStore(Store):
    """The first `sinks` tokens of each row, then a ring of its latest `window`.

    A token's slot follows from its index alone, so no positions are stored. `write` serves one token at a time,
    which overwrites exactly the token that has just left its window. Longer steps go through `advance`.
    """

    def __init__(self, context: int, window: int, sinks: int) -> None:
        super().__init__(context)
        self.window = window
        self.sinks = sinks

    def select_rows(self, rows: torch.Tensor) -> None:
        super().select_rows(rows)
        self.evicted = [state.index_select(0, rows.to(state.device)) for state in self.evicted]

    def _capacity(self, tokens: int) -> int:
        return min(super()._capacity(tokens), self.sinks + self.window)

    def _slot(self, index: int | torch.Tensor) -> int | torch.Tensor:
        laps = (index >= self.sinks) * ((index - self.sinks) // self.window)
        return index - laps * self.window

    def write(self, step: Step, new: States) -> States:
        self.evicted = []
        return super().write(step, new)

    def advance(self, step: Step, new: States, rollback: int) -> tuple[States, torch.Tensor]:
        """Store a step of any width, such that its last `rollback` tokens can be taken back.

        Returns the keys and values that its queries can see, with their indices `[batch or 1, keys]`: the sinks,
        the window before the step, and the step itself.
        """
        device = new[0].device
        fetch = self._reader(step.starts, new)
        visible, index = new, step.index.to(device)
        if not step.is_first:
            before = min(self.window - 1, max(step.starts))
            recent = per_row(step.starts, device) + torch.arange(-before, step.width, device=device)
            sinks = torch.arange(self.sinks, device=device).expand(len(recent), -1)
            visible = fetch(torch.cat([sinks, recent], dim=1))
            # A sink must count once, and a short row has nothing before 0: such columns move past every query.
            future = max(step.starts) + step.width
            index = torch.cat([sinks, recent.masked_fill(recent < self.sinks, future)], dim=1)
        self._refill(fetch, step.ends, rollback, device)
        return visible, index

    def read(self, counts: Sequence[int], new: States, index: torch.Tensor) -> States:
        """Copies of the tokens at `index`, `[batch or 1, tokens]`, in rows of `counts` tokens that `new` continues."""
        return self._reader(counts, new)(index)

    def rewind(self, counts: Sequence[int], kept: Sequence[int]) -> None:
        if self.evicted and counts != kept:
            self._refill(self._reader(counts, []), kept, 0, self.states[0].device)
        self.evicted = []

    def _reader(self, counts: Sequence[int], new: States) -> Callable[[torch.Tensor], States]:
        """A function from token indices to copies of their states, wherever those are: ring, evicted or `new`.

        An index that is in none of them gets some finite filler.
        """
        parts = [part for part in (self.states, self.evicted, new) if part]
        source = parts[0] if len(parts) == 1 else [torch.cat(pieces, dim=2) for pieces in zip(*parts, strict=True)]
        held = self.slots + (self.evicted[0].shape[2] if self.evicted else 0)
        count = per_row(counts, source[0].device)

        def fetch(index: torch.Tensor) -> States:
            in_ring = (index < self.sinks) | (index >= count - self.window)
            old = torch.where(in_ring, self._slot(index), held + index - (count - self.window))
            columns = torch.where(index >= count, held + index - count, old).clamp(0, source[0].shape[2] - 1)
            if len(columns) == 1:
                return [state.index_select(2, columns[0]) for state in source]
            return [state.take_along_dim(columns[:, None, :, None], dim=2) for state in source]

        return fetch

    def _refill(
        self, fetch: Callable[[torch.Tensor], States], counts: Sequence[int], rollback: int, device: torch.device
    ) -> None:
        count = per_row(counts, device)
        slot = torch.arange(self._capacity(max(counts)), device=device)
        laps = (slot >= self.sinks) * ((count - 1 - slot) // self.window).clamp(min=0)
        self._replace(fetch(slot + laps * self.window))
        depth = min(rollback, max(counts) - self.window - self.sinks)
        self.evicted = fetch(count - self.window + torch.arange(-depth, 0, device=device)) if depth > 0 else []
