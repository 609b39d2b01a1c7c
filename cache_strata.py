"""StrataCache: the stores of every layer, behind the cache interface of transformers."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NoReturn, cast

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from .codec_strata import Coder, row_bytes
from .configuration_strata import StrataConfig
from .errors_strata import StrataError
from .layout_strata import HeadLayout
from .memory_strata import Memories
from .step_strata import Step
from .storage_strata import Form, RingStore, Store

# Tokens of a recorded prompt that can be taken back when the caller does not say how many are drafts.
PROMPT_ROLLBACK = 32


@dataclass
class History:
    """What the cache has seen. All layers share it."""

    seen: int = 0  # columns, padding included
    counts: tuple[int, ...] = ()  # real tokens in each row
    real: torch.Tensor | None = None  # [batch, seen] on the host; None without padding
    rollback: int = 0  # latest columns whose evictions were kept
    interrupted: bool = False

    def mask(self) -> torch.Tensor:
        return torch.ones(len(self.counts), self.seen, dtype=torch.bool) if self.real is None else self.real


def _make_stores(layout: HeadLayout, is_local: bool, context: int, reserved: int) -> list[Store]:
    exact, packed = layout.exact_window(is_local), layout.packed_window(is_local)
    stores = [Store(context, reserved) if exact is None else RingStore(context, exact, layout.sinks)]
    if packed != 0:
        context, reserved = max(context - layout.lag, 1), reserved and max(reserved - layout.lag, 1)
        stores.append(Store(context, reserved) if packed is None else RingStore(context, packed, 0))
    return stores


def store_forms(layout: HeadLayout, tokens: int, exact: Form) -> list[tuple[int, list[Form]]]:
    """For the exact and any packed store: how many of `tokens` reach it, and the forms of its keys and values."""
    tiers = [(tokens, [exact, exact])]
    if (packing := layout.packing) is not None:
        sizes = [row_bytes(exact.size, bits) for bits in (packing.key_bits, packing.value_bits)]
        tiers.append((max(tokens - layout.lag, 0), [exact._replace(size=size, dtype=torch.uint8) for size in sizes]))
    return tiers


class StrataCacheLayer(CacheLayerMixin):
    """One layer's global and local heads, stored apart. A store with no heads stays empty.

    In a low-bit cache, either kind keeps its exact tokens in a ring. A token that leaves it goes to a second store,
    packed, so none is held twice.
    """

    is_croppable = True
    supports_early_init = False

    def __init__(self, history: History, layout: HeadLayout, context: int, reserved: int) -> None:
        super().__init__()
        self.history = history
        self._stores = [_make_stores(layout, is_local, context, reserved) for is_local in (False, True)]
        self.coder: Coder | None = None  # for fixed steps, which cannot look one up
        self.record_past = False

    def stores(self, is_local: bool) -> list[Store]:
        """The exact store of one kind of head, and then any packed one."""
        return self._stores[is_local]

    @property
    def global_store(self) -> Store:
        return self._stores[False][0]

    @property
    def local_store(self) -> RingStore:
        return cast(RingStore, self._stores[True][0])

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
    """The KV cache of a Strata model, for the plan that `config` has now.

    Args:
        config: The model's config.
        max_cache_len: Allocate this many slots for global heads at once, instead of growing in blocks.
    """

    layers: list[StrataCacheLayer]  # type: ignore[assignment]

    def __init__(self, config: StrataConfig, max_cache_len: int | None = None) -> None:
        if max_cache_len is not None and max_cache_len < 1:
            raise StrataError(f"max_cache_len must be at least 1; got {max_cache_len}.")
        super().__init__(layers=[])
        self.layout = config.layout
        self._context = config.max_position_embeddings
        self._reserved = max_cache_len or 0
        self.reset()

    def reset(self) -> None:
        """Forget everything and free the storage."""
        self._history = History()
        self.graphs: Memories = ()
        self.layers = [
            StrataCacheLayer(self._history, self.layout, self._context, self._reserved) for _ in self.layout.local
        ]

    @property
    def history(self) -> History:
        return self._history

    def _stores(self) -> list[Store]:
        return [store for layer in self.layers for is_local in (False, True) for store in layer.stores(is_local)]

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
    def record_past(self) -> bool:
        """Whether rings keep what they evict until the next `crop`."""
        return self.layers[0].record_past

    @record_past.setter
    def record_past(self, value: bool) -> None:
        for layer in self.layers:
            layer.record_past = value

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

    def takes_fixed_step(self, width: int) -> bool:
        """Whether a step of this `width` is a FixedStep, which only a FixedCache takes."""
        return False

    def begin(self, step: Step, drafts: int | None = None) -> None:
        """Announce a step, of which at most the last `drafts` tokens may be taken back."""
        history = self.history
        history.interrupted = True
        if drafts is None:
            drafts = PROMPT_ROLLBACK if step.is_first else step.width
        if not self.record_past:
            history.rollback = 0
        elif drafts < step.width:
            history.rollback = drafts
        else:
            history.rollback += step.width

    def commit(self, step: Step, graphs: Memories = ()) -> None:
        """Count a step that every layer has stored, and keep the rows' graphs as it left them."""
        history = self.history
        history.counts = step.ends
        if step.real is not None or history.real is not None:
            real = torch.ones(len(step.ends), step.width, dtype=torch.bool) if step.real is None else step.real
            history.real = torch.cat([history.mask(), real], dim=1)
        history.seen += step.width
        self._keep(graphs)
        history.interrupted = False

    def _keep(self, graphs: Memories) -> None:
        """A row that can return to before its first eviction can take back any number of tokens."""
        intact, rollback = self.layout.intact_tokens, self.history.rollback
        self.graphs = tuple(
            row and row.at(count, rollback if intact and count - rollback > intact else count)
            for row, count in zip(graphs, self.history.counts, strict=False)
        )

    def _check_whole(self) -> None:
        if self.history.interrupted:
            raise StrataError("An earlier call stopped while it was writing this cache. Call `reset` and start again.")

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
        real = history.mask()[:, : history.seen - removed]
        kept = tuple(real.sum(1).tolist())
        if removed > history.rollback and self._needs_evicted(kept):
            raise StrataError(
                f"Cannot take back {removed} tokens: heads have overwritten or packed the tokens before their window, "
                f"and can restore {history.rollback}. Call `activate_past_recording` before the tokens that may be "
                "taken back, or keep a `copy.deepcopy` of the cache."
            )
        moves = [(history.counts, kept), (self.layout.packed_counts(history.counts), self.layout.packed_counts(kept))]
        for layer, is_local in product(self.layers, (False, True)):
            for store, move in zip(layer.stores(is_local), moves, strict=False):
                store.rewind(*move)
        history.seen, history.counts, history.rollback = history.seen - removed, kept, 0
        history.real = None if real.all() else real.clone()
        self._keep(self.graphs)

    def _needs_evicted(self, kept: tuple[int, ...]) -> bool:
        intact = self.layout.intact_tokens
        return any(intact and old > max(new, intact) for old, new in zip(self.history.counts, kept, strict=True))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        history = self.history
        if not history.seen:
            return
        rows = torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()]
        for store in self._stores():
            store.select_rows(rows)
        history.counts = tuple(history.counts[row] for row in rows.tolist())
        history.real = None if history.real is None else history.real[rows]
        self.graphs = tuple(self.graphs[row] for row in rows.tolist()) if self.graphs else ()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.history.counts)).repeat_interleave(repeats))

    def offload(self, layer_idx: int, only_non_sliding: bool = True) -> NoReturn:
        raise StrataError("A StrataCache cannot be offloaded. It stays on the devices of the model's layers.")


def check_cache(cache: Any, config: StrataConfig) -> None:
    """Refuse a cache that cannot hold this config's heads. No `isinstance`: remote code has its own classes."""
    if not hasattr(cache, "layout"):
        raise StrataError(
            f"A {type(cache).__name__} cannot hold global and local heads apart. Pass `model.new_cache()`, or no cache."
        )
    if cache.layout != config.layout:
        raise StrataError(
            "This cache was made for other head modes, another window, other sinks or other low-bit settings. "
            "Use `model.new_cache()`."
        )
