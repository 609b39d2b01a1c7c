"""Where a group of heads keeps its keys and values: in a store that grows, or in a ring."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch

from .plan_strata import HeadGroup, Plan, row_bytes
from .quantization_strata import CalibratedCodec, Coder
from .step_strata import StaticStep, Step, per_row

_Visible = TypeVar("_Visible")

# Keys and values, each [batch, kv_heads, slots, head_dim], or with a quantized row's bytes in place of head_dim.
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


def take_tokens(state: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Copies of those in `columns`, which is `[batch or 1, tokens]`."""
    if len(columns) == 1:
        return state.index_select(2, columns[0])
    return state.take_along_dim(columns[:, None, :, None], dim=2)


class Scratch(dict[str, Any]):
    """What a backend remembers about a model or a cache, such as addresses. A copy of it is empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


@dataclass
class History:
    """What the cache has seen. All layers share it."""

    seen: int = 0  # columns, padding included
    counts: tuple[int, ...] = ()  # real tokens in each row
    real: torch.Tensor | None = None  # [batch, seen] on the host; None without padding
    tokens: torch.Tensor = field(default_factory=lambda: torch.empty(0, 0, dtype=torch.long))  # [batch, seen]
    rollback: int = 0  # latest columns whose evictions were kept
    is_recording: bool = False  # whether rings keep what they evict until the next `crop`
    interrupted: bool = False
    capacity: int = 0  # real tokens of a row that the stores have room for, so that they all grow in one step
    edits: int = 0  # how often tokens were taken back, or rows chosen
    rope_context: int = 0  # with LongRoPE, the length of text whose frequencies turned the keys

    def mask(self) -> torch.Tensor:
        return torch.ones(len(self.counts), self.seen, dtype=torch.bool) if self.real is None else self.real


class Store:
    """Keys and values of some heads, in buffers that are written in place and grow to the history's capacity.

    Args:
        reserved: The tokens of a row to allocate for at once.
        lag: The tokens of a row that another store holds.
    """

    def __init__(self, history: History, reserved: int, lag: int = 0) -> None:
        self.history, self.lag = history, lag
        self.reserved = reserved and max(reserved - lag, 1)
        self.states: States = []
        self.evicted: States = []  # of a ring: the tokens just before its window, oldest first, kept for rollback
        self._seen_by_autograd = False

    @property
    def slots(self) -> int:
        return self.states[0].shape[2] if self.states else 0

    @property
    def room(self) -> float:
        """The most tokens that a row can have before this store must grow."""
        return self.slots + self.lag

    def tensors(self) -> States:
        return self.states + self.evicted

    def select_rows(self, rows: torch.Tensor) -> None:
        self._replace([state.index_select(0, rows.to(state.device)) for state in self.states])

    def _replace(self, states: States) -> None:
        self.states, self._seen_by_autograd = states, torch.is_grad_enabled()

    def _capacity(self, tokens: int) -> int:
        return max(tokens, self.reserved, self.history.capacity - self.lag)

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

    def grow(self, zeros: Callable[..., torch.Tensor]) -> None:
        """`reserve` for full buffers that otherwise fit. A short row grows at every token, so this is kept cheap."""
        capacity, grown = self._capacity(0), []
        for state in self.states:
            batch, heads, slots, size = state.shape
            grown.append(torch.cat((state, zeros(batch, heads, capacity - slots, size, state.dtype)), 2))
        self.states = grown

    def _may_overwrite(self) -> bool:
        if torch.is_grad_enabled() or self._seen_by_autograd:
            return False
        return torch.is_inference_mode_enabled() or not self.states[0].is_inference()

    def slot_of(self, index: int | torch.Tensor) -> int | torch.Tensor:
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
                first = self.slot_of(step.starts[0])
                stored[:, :, first : first + step.width] = state
            else:
                rows, columns, index = step.real_tokens.to(state.device)
                stored[rows, :, self.slot_of(index)] = state[rows, :, columns].to(stored.dtype)
        return [stored[:, :, :tokens] for stored in self.states]

    def write_token(self, step: Step, new: States) -> None:
        """`write` for a step of one real token in each row, with a few operators where the buffers can stay."""
        held = self.states
        fits = held and step.is_aligned and step.starts[0] + self.lag < self.room and self._may_overwrite()
        if not (fits and held[0].dtype == new[0].dtype and held[0].device == new[0].device):
            self.write(step, new)
            return
        slot, self.evicted = self.slot_of(step.starts[0]), []
        held[0].narrow(2, slot, 1).copy_(new[0])
        held[1].narrow(2, slot, 1).copy_(new[1])

    def read_static(self, step: StaticStep) -> States:
        """Copies of what `write_static` would overwrite."""
        rows = torch.arange(len(step.index), device=self.states[0].device)
        return [stored[rows, :, self.slot_of(step.index[:, 0].to(rows.device))][:, :, None] for stored in self.states]

    def write_static(self, step: StaticStep, new: States) -> States:
        """Store one token of each row in the buffers as they are, and return them whole."""
        rows, slots = torch.arange(len(new[0]), device=new[0].device), self.slot_of(step.index[:, 0].to(new[0].device))
        real = step.real[:, :, None].to(new[0].device)
        for stored, state in zip(self.states, new, strict=True):
            stored[rows, :, slots] = torch.where(real, state[:, :, 0].to(stored.dtype), stored[rows, :, slots])
        return self.states

    def rewind(self, counts: Sequence[int], kept: Sequence[int]) -> None:
        """Go back from `counts` real tokens in each row to `kept`."""
        if self.slots > (slots := self._capacity(max(kept))):
            self._resize(slots, forms_of(self.states))


class SavedSlots(NamedTuple):
    """Some slots of a ring, as they were."""

    slots: torch.Tensor  # [batch, count]
    states: States  # each [batch, count, kv_heads, size]


class RingStore(Store):
    """The first `sinks` tokens of each row, then a ring of its latest `window`.

    A token's slot follows from its index alone, so no positions are stored. `write` serves one token at a time,
    which overwrites exactly the token that has just left its window. Longer steps go through `advance`.
    """

    def __init__(self, history: History, reserved: int, window: int, sinks: int, lag: int = 0) -> None:
        super().__init__(history, reserved, lag)
        self.window = window
        self.sinks = sinks

    @property
    def room(self) -> float:
        slots = self.slots
        return math.inf if slots >= self.sinks + self.window else slots + self.lag

    def select_rows(self, rows: torch.Tensor) -> None:
        super().select_rows(rows)
        self.evicted = [state.index_select(0, rows.to(state.device)) for state in self.evicted]

    def _capacity(self, tokens: int) -> int:
        return min(super()._capacity(tokens), self.sinks + self.window)

    def slot_of(self, index: int | torch.Tensor) -> int | torch.Tensor:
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
        visible, index = new, step.index.to(device)
        if step.is_first and not rollback:
            slots = self._capacity(max(step.ends))
            held = partial(self._held, step.ends, device, step.width - 1)
            columns = step.remember(("held", self.window, self.sinks, slots, device), held)
            self._replace([take_tokens(state, columns) for state in new])
            return visible, index
        fetch = self._reader(step.starts, new)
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
        super().rewind(counts, kept)

    def save_ahead(self, counts: Sequence[int], first: int, last: int) -> SavedSlots | None:
        """What rows of `counts` tokens lose to their further tokens from `first` up to `last`. None if nothing."""
        last = min(last, self.window)
        if not self.slots or first >= last or max(counts) + last <= self.sinks + self.window:
            return None
        device = self.states[0].device
        index = per_row(counts, device) + torch.arange(first, last, device=device)
        slots = cast(torch.Tensor, self.slot_of(index)).clamp(max=self.slots - 1).expand(len(counts), -1)
        rows = torch.arange(len(counts), device=device)[:, None]
        return SavedSlots(slots, [state.detach()[rows, :, slots] for state in self.states])

    def put_back(self, saved: SavedSlots, origins: torch.Tensor) -> None:
        """`origins` has for each row the one that it was when `saved` was taken."""
        device = self.states[0].device
        slots, *states = (tensor[origins.to(tensor.device)].to(device) for tensor in (saved.slots, *saved.states))
        rows, columns = (slots < self.slots).nonzero().unbind(1)
        for stored, state in zip(self.reserve(0, forms_of(self.states)), states, strict=True):
            stored[rows, :, slots[rows, columns]] = state[rows, columns].to(stored.dtype)

    def _reader(self, counts: Sequence[int], new: States) -> Callable[[torch.Tensor], States]:
        """A function from token indices to copies of their states, wherever those are: ring, evicted or `new`.

        An index that is in none of them gets some finite filler.
        """
        parts = [part for part in (self.states, self.evicted, new) if part]
        # The model may have moved to another dtype or device since the last step.
        parts = [[state.to(like) for state, like in zip(part, parts[-1], strict=True)] for part in parts]
        source = parts[0] if len(parts) == 1 else [torch.cat(pieces, dim=2) for pieces in zip(*parts, strict=True)]
        held = self.slots + (self.evicted[0].shape[2] if self.evicted else 0)
        count = per_row(counts, source[0].device)

        def fetch(index: torch.Tensor) -> States:
            in_ring = (index < self.sinks) | (index >= count - self.window)
            old = torch.where(in_ring, self.slot_of(index), held + index - (count - self.window))
            columns = torch.where(index >= count, held + index - count, old).clamp(0, source[0].shape[2] - 1)
            return [take_tokens(state, columns) for state in source]

        return fetch

    def _held(self, counts: Sequence[int], device: torch.device, last: int | None = None) -> torch.Tensor:
        """The index of each slot's token in rows of `counts`. An empty slot has a later one, up to the `last`."""
        slot = torch.arange(self._capacity(max(counts)), device=device)
        laps = (slot >= self.sinks) * ((per_row(counts, device) - 1 - slot) // self.window).clamp(min=0)
        return (slot + laps * self.window).clamp(0, last)

    def _refill(
        self, fetch: Callable[[torch.Tensor], States], counts: Sequence[int], rollback: int, device: torch.device
    ) -> None:
        count = per_row(counts, device)
        self._replace(fetch(self._held(counts, device)))
        depth = min(rollback, max(counts) - self.window - self.sinks)
        self.evicted = fetch(count - self.window + torch.arange(-depth, 0, device=device)) if depth > 0 else []


def store_forms(plan: Plan, group: HeadGroup, tokens: int, exact: Form) -> list[tuple[int, list[Form]]]:
    """For a group's exact and any quantized store: how many of `tokens` reach it, and its keys' and values' forms."""
    tiers = [(tokens, [exact._replace(dtype=torch.uint8) if plan.cache_dtype else exact] * 2)]
    if group.bits is not None and group.quantized_window != 0:
        sizes = [row_bytes(exact.size, bits) for bits in group.bits]
        tiers.append((max(tokens - group.lag, 0), [exact._replace(size=size, dtype=torch.uint8) for size in sizes]))
    return tiers


class GroupCache:
    """One group of a layer's heads.

    In a low-bit cache it keeps its exact tokens in a ring. A token that leaves that goes to a second store, quantized,
    so none is held twice.
    """

    def __init__(self, group: HeadGroup, history: History, reserved: int, is_shared: bool) -> None:
        exact, quantized = group.exact_window, group.quantized_window
        self.group, self.history, self.is_shared = group, history, is_shared
        self.stores = [Store(history, reserved) if exact is None else RingStore(history, reserved, exact, group.sinks)]
        if quantized is None:
            self.stores.append(Store(history, reserved, lag=group.lag))
        elif quantized:
            self.stores.append(RingStore(history, reserved, window=quantized, sinks=0, lag=group.lag))
        self.coder: Coder | None = None  # for static steps, which cannot look one up
        self.codecs: Sequence[CalibratedCodec] = ()  # likewise
        self.visible: Any = None  # during a step, what its queries can see, if later layers read these keys too

    @property
    def ring(self) -> RingStore:
        """The exact store of a group with an exact window."""
        return cast(RingStore, self.stores[0])

    def once(self, write: Callable[[], _Visible]) -> _Visible:
        """`write()`, which stores the step and returns what it can see. A layer that shares these keys only reads."""
        if not self.is_shared:
            return write()
        if self.visible is None:
            self.visible = write()
        return self.visible

    def tier_counts(self, counts: Sequence[int]) -> list[Sequence[int]]:
        """For rows of so many tokens, how many have reached each store."""
        return [counts, self.group.quantized_counts(counts)][: len(self.stores)]
