"""The KV cache, which holds the stores of every layer, and its static form.

Each group of a layer's heads has its own store, which grows if they keep everything and is otherwise a ring.
Whatever changes a cache marks it as interrupted until it is done, so after Ctrl-C a cache is either right or refuses
further use.
"""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch.nn import functional as F
from transformers.cache_utils import Cache, CacheLayerMixin

from .configuration_strata import StrataConfig
from .errors_strata import StrataError
from .graph_adapter_strata import GraphMemory, Memories, TokenVectors
from .graph_strata import PredicateGraph
from .plan_strata import Plan, read_centers
from .quantization_strata import find_coder, unrotated
from .restore_points_strata import RestorePoint, RestorePoints
from .saving_strata import Author, Tensors, read_cache, write_cache
from .step_strata import StaticStep, Step
from .stores_strata import GroupCache, History, Scratch, States, Store, forms_of

GROWTH_BLOCK = 256  # the most slots that a store grows by for one token
GROWTH_DIVISOR = 32  # a row has at most one spare slot for so many tokens

# Tokens of a recorded prompt that can be taken back when the caller does not say how many are drafts.
PROMPT_ROLLBACK = 32
RESTORE_POINTS = 4  # two for each turn of a chat
UNKNOWN_TOKEN = -1  # in a history, for a column that came as an embedding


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
        self.max_restore_points = RESTORE_POINTS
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
        self._restore_points = RestorePoints(history, [part for layer in self.layers for part in layer.parts])

    def refill(self, config: StrataConfig, read: Callable[["StrataCache"], object]) -> None:
        """Replace what this cache holds by what `read` puts in an empty one. If that fails, nothing has changed."""
        fresh = StrataCache(config, self._reserved or None, self.plan)
        fresh.record_past, fresh.expected_tokens = self.record_past, self.expected_tokens
        fresh.max_restore_points = self.max_restore_points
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
    def restore_nbytes(self) -> int:
        """Bytes that the restore points hold, apart from `nbytes`."""
        return self._restore_points.nbytes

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

    def shared_columns(self, ids: torch.Tensor, mask: torch.Tensor | None, first: int) -> int:
        """How many of its columns a prompt with the same rows begins with. The `ids` begin at column `first`."""
        history = self.history
        self._check_whole()
        end = min(history.seen, first + ids.shape[1])
        held, real = history.tokens[:, first:end].cpu(), history.mask()[:, :end]
        differs = ~real if mask is None else real != mask[:, :end].to("cpu", torch.bool)
        differs[:, first:] |= (held != ids[:, : held.shape[1]].cpu()) & (held != UNKNOWN_TOKEN) & real[:, first:]
        return int((~differs.any(0)).cumprod(0).sum())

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

    def make_room(self, tokens: int) -> None:
        """Grow now for so many more tokens of each row. That is cheapest before the rows are repeated."""
        with self._changing() as history:
            history.capacity = max(history.capacity, max(history.counts, default=0) + tokens)
            for store in self._stores():
                if store.states:
                    store.reserve(0, forms_of(store.states))

    def begin(self, step: Step | StaticStep, drafts: int | None = None) -> None:
        """Announce a step, of which at most the last `drafts` tokens may be taken back."""
        assert not step.is_static
        history = self.history
        history.interrupted = True
        self.prepare_to_go_back(step.ends)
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
        history.edits += 1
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
        if not self._can_crop(history.seen - removed):
            raise StrataError(
                f"Cannot take back {removed} tokens: heads have overwritten or quantized the tokens before their "
                f"window, and can restore {history.rollback}. Call `activate_past_recording` before the tokens that "
                "may be taken back, or keep a `copy.deepcopy` of the cache."
            )
        with self._changing():
            self._restore_points.drop_after(history.seen - removed)
            self._cut(history.seen - removed)

    def _can_crop(self, seen: int) -> bool:
        history, intact = self.history, self._intact
        pairs = zip(history.counts, history.mask()[:, :seen].sum(1).tolist(), strict=True)
        needs_evicted = any(intact and old > max(new, intact) for old, new in pairs)
        return history.seen - seen <= history.rollback or not needs_evicted

    def _cut(self, seen: int) -> None:
        history = self._history
        real = history.mask()[:, :seen]
        kept = tuple(real.sum(1).tolist())
        history.capacity = min(history.capacity, self._capacity(max(kept) - 1, max(kept)))
        for part in (part for layer in self.layers for part in layer.parts):
            for store, *move in zip(part.stores, *map(part.tier_counts, (history.counts, kept)), strict=True):
                store.rewind(*move)
        history.seen, history.counts, history.rollback = seen, kept, 0
        history.real, history.tokens = None if real.all() else real.clone(), history.tokens[:, :seen]
        self._keep(self.graphs)

    @property
    def needs_restore_points(self) -> bool:
        """A cache that never drops a token can go back anywhere, and one with a graph nowhere."""
        return self.max_restore_points > 0 and not self.graphs and (self._is_recurrent or self._intact is not None)

    def add_restore_point(self) -> None:
        """Let `go_back` return to the present length."""
        if self.history.seen and self.needs_restore_points:
            self._check_whole()
            self._restore_points.add(self.recurrent)
            self._restore_points.limit(self.max_restore_points, self.nbytes)

    def prepare_to_go_back(self, counts: Sequence[int]) -> None:
        """Save what rows lose on their way to `counts` tokens. Every step does, but a static one."""
        if self._restore_points.points and self._restore_points.save_until(counts):
            self._restore_points.limit(self.max_restore_points, self.nbytes)

    def reachable(self, seen: int) -> int:
        """The most columns, up to `seen`, that `go_back` can keep."""
        if seen >= self.history.seen or (not self._is_recurrent and self._can_crop(seen)):
            return min(seen, self.history.seen)
        point = self._restore_points.latest(seen)
        return point.seen if point else 0

    def go_back(self, seen: int) -> None:
        """Keep as many of the first `seen` columns as it can, which may be none."""
        self._check_whole()
        if (seen := self.reachable(seen)) == self.history.seen:
            return
        point = self._restore_points.latest(seen)
        if point is not None and point.seen == seen:
            self._restore(point)
        else:
            self.crop(seen - self.history.seen)

    def _restore(self, point: RestorePoint) -> None:
        with self._changing():
            self._restore_points.undo_until(point)
            self.recurrent = copy.deepcopy(point.recurrent)
            self._cut(point.seen)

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
            self._restore_points.select_rows(rows)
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

    def _restore(self, point: RestorePoint) -> None:
        self._on_host(super()._restore, point)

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
