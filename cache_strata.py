"""The KV cache: two kinds of store, the cache that holds them for every layer, and its static form.

Each group of a layer's heads has its own store, which grows if they keep everything and is otherwise a ring.
Whatever changes a cache marks it as interrupted until it is done, so after Ctrl-C a cache is either right or refuses
further use.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch.nn import functional as F
from transformers.cache_utils import Cache, CacheLayerMixin

from .configuration_strata import StrataConfig
from .errors_strata import StrataError
from .graph_adapter_strata import GraphMemory, Memories, TokenVectors
from .graph_strata import PredicateGraph
from .plan_strata import HeadGroup, Plan, read_centers, row_bytes
from .quantization_strata import CalibratedCodec, Coder, find_coder, unrotated
from .saving_strata import Author, Tensors, read_cache, write_cache
from .step_strata import StaticStep, Step, per_row

GROWTH_BLOCK = 256  # the most slots that a store grows by for one token
GROWTH_DIVISOR = 32  # a row has at most one spare slot for so many tokens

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

    def read_static(self, step: StaticStep) -> States:
        """Copies of what `write_static` would overwrite."""
        rows = torch.arange(len(step.index), device=self.states[0].device)
        return [stored[rows, :, self._slot(step.index[:, 0].to(rows.device))][:, :, None] for stored in self.states]

    def write_static(self, step: StaticStep, new: States) -> States:
        """Store one token of each row in the buffers as they are, and return them whole."""
        rows, slots = torch.arange(len(new[0]), device=new[0].device), self._slot(step.index[:, 0].to(new[0].device))
        real = step.real[:, :, None].to(new[0].device)
        for stored, state in zip(self.states, new, strict=True):
            stored[rows, :, slots] = torch.where(real, state[:, :, 0].to(stored.dtype), stored[rows, :, slots])
        return self.states

    def rewind(self, counts: Sequence[int], kept: Sequence[int]) -> None:
        """Go back from `counts` real tokens in each row to `kept`."""
        if self.slots > (slots := self._capacity(max(kept))):
            self._resize(slots, forms_of(self.states))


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
        super().rewind(counts, kept)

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


# Tokens of a recorded prompt that can be taken back when the caller does not say how many are drafts.
PROMPT_ROLLBACK = 32


_Visible = TypeVar("_Visible")
UNKNOWN_TOKEN = -1  # in a history, for a column that came as an embedding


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


class StrataCacheLayer(CacheLayerMixin):
    """One layer's groups of heads, stored apart. A layer with no keys of its own has none."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, history: History, parts: list[GroupCache]) -> None:
        # Not the base class's constructor, which only sets the three fields that are properties here.
        self.history, self.parts = history, parts
        self.groups = tuple(part.group for part in parts)
        self.stores = [part.stores for part in parts]
        self.scratch = Scratch()

    @property
    def is_initialized(self) -> bool:
        return self.history.seen > 0

    @property
    def keys(self) -> None:  # type: ignore[override]
        """None while the layer is empty. After that no one tensor has them, and None would say that it still is."""
        if self.is_initialized:
            raise StrataError(
                "A StrataCache stores global and local heads apart, in different lengths, so a layer has no `keys` "
                "or `values` tensor. Use the cache's own `nbytes`, `crop`, `reorder_cache`, `reset` and `save`."
            )

    values = keys

    @property
    def record_past(self) -> bool:
        return self.history.is_recording

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self.history.is_recording = value

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def get_seq_length(self) -> int:
        return self.history.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.history.seen + query_length, 0

    def get_max_length(self) -> int:
        return -1  # transformers' value for "no limit"

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise StrataError("A StrataCache stores global and local heads apart, so only a Strata model can fill it.")

    lazy_initialization = update


class StrataCache(Cache):
    """The KV cache of a Strata model, for one plan.

    Args:
        config: The model's config.
        max_cache_len: Allocate for this many tokens at once, instead of growing with them.
        plan: By default, the one that `config` has now.
    """

    layers: list[StrataCacheLayer]  # type: ignore[assignment]

    def __init__(self, config: StrataConfig, max_cache_len: int | None = None, plan: Plan | None = None) -> None:
        if max_cache_len is not None and max_cache_len < 1:
            raise StrataError(f"max_cache_len must be at least 1; got {max_cache_len}.")
        super().__init__(layers=[])
        self.plan = config.plan_for(plan)
        self._context, self._intact = config.max_context, self.plan.intact_tokens
        self._shared = {layer.shares for layer in config.attention_layers} - {None}
        self._is_recurrent = config.has_recurrent_layers
        self._reserved = max_cache_len or 0
        self.expected_tokens = 0  # the most that `generate` will have it hold, so that it grows no further
        self._history, self.author = History(), Author()
        self.reset()

    def reset(self) -> None:
        """Forget everything and free the storage."""
        self._history = History(interrupted=True)
        self._clear()
        self._history.interrupted = False

    def _clear(self) -> None:
        self.graphs: Memories = ()
        self.recurrent: Any = None  # transformers' own cache for a hosted backbone's recurrent layers
        history, reserved = self._history, self._reserved
        self.layers = [
            StrataCacheLayer(
                history,
                [GroupCache(group, history, reserved, index in self._shared) for group in self.plan.groups(index)],
            )
            for index in range(len(self.plan.layers))
        ]

    def refill(self, config: StrataConfig, read: Callable[["StrataCache"], object]) -> None:
        """Replace what this cache holds by what `read` puts in an empty one. If that fails, nothing has changed."""
        fresh = StrataCache(config, self._reserved or None, self.plan)
        fresh.record_past, fresh.expected_tokens = self.record_past, self.expected_tokens
        read(fresh)
        vars(self).update(vars(fresh))

    @property
    def history(self) -> History:
        return self._history

    def _stores(self) -> list[Store]:
        return [store for layer in self.layers for part in layer.parts for store in part.stores]

    def _end_sharing(self) -> None:
        for index in self._shared:
            for part in self.layers[cast(int, index)].parts:
                part.visible = None

    def _refuse_if_recurrent(self, action: str) -> None:
        if self._is_recurrent:
            raise StrataError(f"{action} is not supported with recurrent layers. Keep a `copy.deepcopy` of the cache.")

    @property
    def nbytes(self) -> int:
        """Bytes of storage that keys and values hold, spare slots and scales included."""
        return sum(tensor.untyped_storage().nbytes() for store in self._stores() for tensor in store.tensors())

    @property
    def graph_nbytes(self) -> int:
        """Bytes of storage that graph state holds, apart from `nbytes`. Beams share their nodes' states."""
        held = {id(part.values): part.values for row in self.graphs if row for part in (row.states, row.words)}
        return sum(tensor.untyped_storage().nbytes() for tensor in held.values() if tensor is not None)

    @property
    def batch_size(self) -> int:
        return len(self.history.counts) or -1  # transformers' value for "not known yet"

    @property
    def max_cache_len(self) -> int:
        """transformers' value for "no limit". PEFT asks for it."""
        return -1

    @property
    def is_initialized(self) -> bool:
        return self._history.seen > 0

    @property
    def record_past(self) -> bool:
        """Whether rings keep what they evict until the next `crop`."""
        return self._history.is_recording

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self._history.is_recording = value

    def note_author(self, decoder: torch.nn.Module) -> None:
        """Remember whose keys these are, for `save`."""
        if not self._history.seen:
            self.author = Author(decoder)
        elif not self.author.is_model(decoder):
            self.author = Author()

    def starts(self, batch: int, mask: torch.Tensor | None) -> tuple[int, ...]:
        """Real tokens in each row, once it is clear that a call with this `batch` and `mask` continues them."""
        history = self.history
        self._check_whole()
        if not history.seen:
            return (0,) * batch
        if batch != self.batch_size:
            raise StrataError(
                f"The cache holds {self.batch_size} rows, but the input has {batch}. Use a new cache, or "
                "`batch_repeat_interleave` to repeat its rows."
            )
        if mask is not None and not torch.equal(mask[:, : history.seen], history.mask()):
            raise StrataError(
                f"attention_mask differs from the mask that the {history.seen} cached tokens were read with. "
                "Extend that mask, or use a new cache."
            )
        return history.counts

    def check_prompt(self, ids: torch.Tensor, first: int) -> None:
        """Refuse a prompt that is not the cached text. Its `ids` begin at column `first`."""
        history = self.history
        self._check_whole()
        held = history.tokens[:, first:].cpu()
        given = ids[:, : held.shape[1]].cpu()
        if given.shape != held.shape:  # other rows are `starts`' to refuse
            return
        wrong = ((held != given) & (held != UNKNOWN_TOKEN) & history.mask()[:, first:]).nonzero()
        if len(wrong):
            row, column = wrong[0].tolist()
            raise StrataError(
                f"The cache holds other tokens than the start of the prompt: row {row} has {int(held[row, column])} "
                f"at column {first + column}, and the prompt has {int(given[row, column])}. `generate` takes the whole "
                "text, beginning with the ids that the cache has read. For another text, use a new cache."
            )

    def takes_static_step(self, width: int, dtype: torch.dtype | None = None) -> bool:
        """Whether a step of this `width` and `dtype` is a StaticStep, which only a static cache takes."""
        return False

    def _capacity(self, held: int, tokens: int) -> int:
        """The tokens to have room for, in a row that goes from `held` to `tokens`. Growth is geometric, then linear."""
        grown = max(tokens, held + min(1 + held // GROWTH_DIVISOR, GROWTH_BLOCK))
        for limit in (self.expected_tokens, self._context, self._reserved):
            if tokens <= limit:
                grown = min(grown, limit)
        return grown

    def begin(self, step: Step | StaticStep, drafts: int | None = None) -> None:
        """Announce a step, of which at most the last `drafts` tokens may be taken back."""
        assert not step.is_static
        history = self.history
        history.interrupted = True
        if (tokens := max(step.ends)) > history.capacity:
            # A prompt gets spare slots only if more tokens are known to follow.
            held = tokens - 1 if step.is_first and self.expected_tokens > tokens else max(step.starts)
            history.capacity = self._capacity(held, tokens)
        if drafts is None:
            drafts = PROMPT_ROLLBACK if step.is_first else step.width
        if not self.record_past:
            history.rollback = 0
        elif drafts < step.width:
            history.rollback = drafts
        else:
            history.rollback += step.width

    def commit(self, step: Step | StaticStep, tokens: torch.Tensor, dtype: torch.dtype, graphs: Memories) -> None:
        """Count a step that every layer has stored, and keep the rows' graphs as it left them."""
        assert not step.is_static
        history = self.history
        history.counts = step.ends
        self._end_sharing()
        if step.real is not None or history.real is not None:
            real = torch.ones(len(step.ends), step.width, dtype=torch.bool) if step.real is None else step.real
            history.real = torch.cat([history.mask(), real], dim=1)
        history.tokens = torch.cat([history.tokens.to(tokens), tokens], dim=1) if history.seen else tokens.clone()
        history.seen += step.width
        self._keep(graphs)
        history.interrupted = False

    def _keep(self, graphs: Memories) -> None:
        """A row that can return to before its first eviction can take back any number of tokens."""
        intact, rollback = self._intact, self.history.rollback
        self.graphs = tuple(
            row and row.at(count, rollback if intact and count - rollback > intact else count)
            for row, count in zip(graphs, self.history.counts, strict=False)
        )

    def _check_whole(self) -> None:
        if self.history.interrupted:
            raise StrataError("An earlier call stopped while it was writing this cache. Call `reset` and start again.")

    @contextmanager
    def _changing(self) -> Iterator[History]:
        self._check_whole()
        history = self.history
        history.interrupted = True
        yield history
        history.interrupted = False

    def crop(self, tokens_to_remove: int | torch.Tensor) -> None:
        """Take back the last `-tokens_to_remove` tokens, and drop what was kept for rollback."""
        history, removed = self.history, -int(tokens_to_remove)
        self._check_whole()
        if not 0 <= removed <= history.seen:
            raise StrataError(f"crop takes minus the tokens to remove, from {-history.seen} to 0; got {-removed}.")
        if removed == history.seen:
            recording = self.record_past
            self.reset()
            self.record_past = recording
            return
        if removed:
            self._refuse_if_recurrent("Taking tokens back")
        real = history.mask()[:, : history.seen - removed]
        kept = tuple(real.sum(1).tolist())
        if removed > history.rollback and self._needs_evicted(kept):
            raise StrataError(
                f"Cannot take back {removed} tokens: heads have overwritten or quantized the tokens before their "
                f"window, and can restore {history.rollback}. Call `activate_past_recording` before the tokens that "
                "may be taken back, or keep a `copy.deepcopy` of the cache."
            )
        with self._changing():
            history.capacity = min(history.capacity, self._capacity(max(kept) - 1, max(kept)))
            for part in (part for layer in self.layers for part in layer.parts):
                for store, *move in zip(part.stores, *map(part.tier_counts, (history.counts, kept)), strict=True):
                    store.rewind(*move)
            history.seen, history.counts, history.rollback = history.seen - removed, kept, 0
            history.real, history.tokens = None if real.all() else real.clone(), history.tokens[:, : history.seen]
            self._keep(self.graphs)

    def _needs_evicted(self, kept: tuple[int, ...]) -> bool:
        intact = self._intact
        return any(intact and old > max(new, intact) for old, new in zip(self.history.counts, kept, strict=True))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if not self.history.seen:
            return
        rows = torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()]
        if rows.ndim != 1 or not len(rows):
            raise StrataError("A cache's rows are chosen by a list of at least one. `reset` empties it.")
        with self._changing() as history:
            for store in self._stores():
                store.select_rows(rows)
            if self.recurrent is not None:
                self.recurrent.reorder_cache(rows)
            history.counts = tuple(history.counts[row] for row in rows.tolist())
            history.real, history.tokens = None if history.real is None else history.real[rows], history.tokens[rows]
            self.graphs = tuple(self.graphs[row] for row in rows.tolist()) if self.graphs else ()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.history.counts)).repeat_interleave(repeats))

    def offload(self, layer_idx: int, only_non_sliding: bool = True) -> NoReturn:
        raise StrataError("A StrataCache cannot be offloaded. It stays on the devices of the model's layers.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this cache as one safetensors file, which `model.load_cache` opens. It holds the prompt's ids too."""
        history = self.history
        self._check_whole()
        if not history.seen:
            raise StrataError("This cache is empty, so there is nothing to save. Pass it to the model first.")
        self._refuse_if_recurrent("Saving a cache")
        tensors = {"tokens": history.tokens, "real": history.mask()}
        for name, store, filled in self._named_stores():
            for part, state in zip(("keys", "values"), store.states if filled else (), strict=False):
                tensors[f"{name}.{part}"] = state[:, :, :filled]
        graphs = [memory and _describe(memory, f"graphs.{row}", tensors) for row, memory in enumerate(self.graphs)]
        fields = {"graphs": graphs, "rope_context": history.rope_context}
        write_cache(path, self.author, self.plan, fields, tensors)

    def load(self, path: str | os.PathLike[str], decoder: torch.nn.Module) -> None:
        """Fill this empty cache from a file that `save` wrote for the same weights and plan."""
        fields, tensors = read_cache(path, decoder, self.plan)
        real = tensors["real"].cpu()
        self.note_author(decoder)
        with self._changing() as history:
            for name, store, _ in self._named_stores():
                store.states = [tensors[key] for part in ("keys", "values") if (key := f"{name}.{part}") in tensors]
            if fields["version"] == 1:
                self._unrotate_exact_tokens()
            history.seen, history.counts = real.shape[1], tuple(real.sum(1).tolist())
            history.real, history.tokens = None if real.all() else real, tensors["tokens"]
            history.rope_context = fields.get("rope_context", max(history.counts))
            self.graphs = tuple(
                graph and _recall(graph, f"graphs.{row}", tensors) for row, graph in enumerate(fields["graphs"])
            )

    def _unrotate_exact_tokens(self) -> None:
        """Without a calibration, a file of version 1 has them in the basis of the quantized ones."""
        quantizer = self.plan.quantizer
        if quantizer is None or quantizer.calibration:
            return
        for layer, centers in zip(self.layers, read_centers(quantizer.centers, quantizer.shape), strict=True):
            for part in layer.parts:
                exact = part.stores[0]
                exact.states = exact.states and unrotated(exact.states, centers[list(part.group.heads)])

    def _named_stores(self) -> Iterator[tuple[str, Store, int]]:
        """Each store, with its name in a file and the most tokens that have reached it."""
        for index, layer in enumerate(self.layers):
            for number, part in enumerate(layer.parts):
                tiers = zip(("exact", "quantized"), part.stores, part.tier_counts(self._history.counts), strict=False)
                for tier, store, counts in tiers:
                    yield f"layers.{index}.groups.{number}.{tier}", store, max(counts, default=0)


def _describe(memory: GraphMemory, name: str, tensors: Tensors) -> dict[str, Any]:
    """A row's graph memory for a file: the fields. Its vectors are added to `tensors`."""
    parts = {"states": memory.states, "words": memory.words}
    tensors |= {f"{name}.{part}": kept.values for part, kept in parts.items() if kept.values is not None}
    return {"graph": memory.graph.to_dict()} | {part: kept.tokens for part, kept in parts.items()}


def _recall(fields: dict[str, Any], name: str, tensors: Tensors) -> GraphMemory:
    """Undo `_describe`."""
    states, words = (TokenVectors(tuple(fields[part]), tensors.get(f"{name}.{part}")) for part in ("states", "words"))
    return replace(GraphMemory.of(PredicateGraph.of(fields["graph"])), states=states, words=words)


def passed_cache(cache: StrataCache | None, past_key_values: StrataCache | None) -> StrataCache | None:
    if cache is not None and past_key_values is not None:
        raise StrataError("`cache` and `past_key_values` name the same argument. Pass one of them.")
    return past_key_values if cache is None else cache


def check_cache(cache: Any, plan: Plan) -> None:
    """Refuse a cache that cannot hold this plan's heads. No `isinstance`: remote code has its own classes."""
    if not hasattr(cache, "plan"):
        raise StrataError(
            f"A {type(cache).__name__} cannot hold global and local heads apart. Pass `model.new_cache()`, or no "
            "cache. PEFT's prefix tuning passes its own, so use prompt tuning or LoRA instead."
        )
    if cache.plan is not plan and cache.plan.storage != plan.storage:
        raise StrataError(
            "This cache was made for other head modes, another window, other sinks or other low-bit settings. "
            "Use `model.new_cache()`."
        )


class _Cursor(NamedTuple):
    seen: torch.Tensor  # [1]
    counts: torch.Tensor  # [batch, 1]
    real: torch.Tensor  # [batch, max_cache_len]
    tokens: torch.Tensor  # likewise


def _pinned(tensor: torch.Tensor, home: torch.Tensor | None) -> torch.Tensor:
    """The values of `tensor`, in `home` if they fit there, and otherwise in a new home."""
    if home is None or (home.shape, home.dtype, home.device) != (tensor.shape, tensor.dtype, tensor.device):
        with torch.inference_mode(False):  # so that steps inside and outside that mode may write it
            home = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        # Without a guard, another cache of the same size needs no new compilation.
        torch._dynamo.mark_static_address(home, guard=False)
    return home if home is tensor else home.copy_(tensor)


class StaticStrataCache(StrataCache):
    """A cache for at most `max_cache_len` columns, allocated whole by the prompt.

    A later step of one token reads every slot under a mask, with fixed shapes and addresses, for `torch.compile` and
    CUDA graphs. Such a step cannot count in Python. So the counts live on the device, in a cursor that each step moves
    in place, and the host reads them back only when it is asked. All other steps run as with any cache.
    """

    def __init__(self, config: StrataConfig, max_cache_len: int | None, plan: Plan | None = None) -> None:
        if max_cache_len is None:
            raise StrataError("A static cache needs max_cache_len: the prompt's length plus the tokens to generate.")
        if config.has_recurrent_layers or config.rope_switch:
            raise StrataError("A static cache is not supported with recurrent layers or LongRoPE. Use a growing one.")
        super().__init__(config, max_cache_len, plan)

    def _clear(self) -> None:
        self._cursor: _Cursor | None = None
        self._dtype: torch.dtype | None = None
        super()._clear()
        self._homes: list[States] = [[] for _ in self._stores()]

    @property
    def history(self) -> History:
        """Brought up to date, which waits for the device."""
        history, cursor = self._history, self._cursor
        if cursor is not None and not history.interrupted and (seen := int(cursor.seen)) != history.seen:
            real = cursor.real[:, :seen].to("cpu", copy=True)
            history.counts, history.rollback = tuple(real.sum(1).tolist()), 0
            history.real, history.tokens = None if real.all() else real, cursor.tokens[:, :seen].clone()
            history.seen = seen  # last, so that an interrupted update is made again
        return history

    @property
    def max_cache_len(self) -> int:
        return self._reserved

    @property
    def is_croppable(self) -> bool:
        """If told so at all times, `generate` on CUDA would record every step, and then none would be fixed."""
        return self.record_past

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.history.seen

    def takes_static_step(self, width: int, dtype: torch.dtype | None = None) -> bool:
        is_plain = not (self.graphs or self.record_past or self._history.interrupted or torch.is_grad_enabled())
        return width == 1 and self._cursor is not None and is_plain and dtype in (None, self._dtype)

    def next_column(self, batch: int, attention_mask: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """A static step's index in each row, and whether it is real. Only the mask's last column is read."""
        assert self._cursor is not None
        seen, counts, *_ = self._cursor
        if batch != len(counts) or (attention_mask is not None and attention_mask.shape[:-1] != (batch,)):
            raise StrataError(f"The cache holds {len(counts)} rows, so the input and its 2D attention_mask must too.")
        fits = seen < self._reserved
        torch._assert_async(fits[0], "The static cache is full. Raise max_cache_len.")
        real = fits.expand(batch, 1) if attention_mask is None else fits & attention_mask[:, -1:].bool()
        return counts.clamp(max=self._reserved - 1), real

    def mark_interrupted(self) -> None:
        self._history.interrupted = True

    def _move_cursor(self, step: StaticStep, tokens: torch.Tensor) -> None:
        assert self._cursor is not None
        seen, counts, real, held = self._cursor
        is_next = torch.arange(self._reserved, device=real.device) == seen
        real |= step.real & is_next
        held.copy_(torch.where(is_next, tokens.to(held.device), held))
        counts += step.real
        seen += seen < self._reserved
        self._end_sharing()
        self._history.interrupted = False

    def begin(self, step: Step | StaticStep, drafts: int | None = None) -> None:
        if step.is_static:
            self.mark_interrupted()
            return
        if torch.is_grad_enabled():
            raise StrataError("A static cache is written in place, so it cannot take gradients. Use `torch.no_grad()`.")
        if (needed := self.history.seen + step.width) > self._reserved:
            raise StrataError(f"The static cache holds {self._reserved} tokens, not {needed}. Raise max_cache_len.")
        super().begin(step, drafts)

    def commit(self, step: Step | StaticStep, tokens: torch.Tensor, dtype: torch.dtype, graphs: Memories) -> None:
        if step.is_static:
            self._move_cursor(step, tokens)
            return
        self._dtype = dtype
        self._on_host(super().commit, step, tokens, dtype, graphs)

    def load(self, path: str | os.PathLike[str], decoder: torch.nn.Module) -> None:
        super().load(path, decoder)
        if (seen := self._history.seen) > self._reserved:
            raise StrataError(
                f"{path} holds {seen} tokens, and this static cache {self._reserved}. Raise max_cache_len."
            )

    def crop(self, tokens_to_remove: int | torch.Tensor) -> None:
        self._on_host(super().crop, tokens_to_remove)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._on_host(super().batch_select_indices, indices)

    def _on_host(self, change: Callable[..., None], *args: Any) -> None:
        """Make a change that the host counts, then put the cursor and the buffers back where static steps find them."""
        _, cursor, self._cursor = self.history, self._cursor, None
        try:
            change(*args)
        finally:
            # A loaded cache has no dtype until its first step, which gives the buffers their size.
            if self._history.seen and self._dtype is not None and not self._history.interrupted:
                self._pin(cursor)

    def _pin(self, cursor: _Cursor | None) -> None:
        for store, homes in zip(self._stores(), self._homes, strict=True):
            homes[:] = map(_pinned, store.states, homes or repeat(None))
            store.states = list(homes)
        if (quantizer := self.plan.quantizer) is not None:
            for index, part in ((index, part) for index, layer in enumerate(self.layers) for part in layer.parts):
                like = part.stores[0].states[0]
                part.coder = find_coder(quantizer, self.plan.calibration, like.shape[3], like.device, like.dtype)
                part.codecs = part.coder.codecs(index, part.group)
        history, device = self._history, next(homes[0].device for homes in self._homes if homes)
        columns = [F.pad(held, (0, self._reserved - history.seen)) for held in (history.mask(), history.tokens)]
        values = (torch.tensor([history.seen]), torch.tensor(history.counts)[:, None], *columns)
        self._cursor = _Cursor(*map(_pinned, [value.to(device) for value in values], cursor or repeat(None)))
