"""What `generate` needs to work with a StrataCache."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import pairwise
from typing import Any, NoReturn

import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.utils import logging

from .cache_strata import GROWTH_BLOCK, UNKNOWN_TOKEN, StrataCache, check_cache, passed_cache
from .configuration_strata import StrataConfig
from .errors_strata import StrataError
from .graph_adapter_strata import Memories, admit, as_rows

logger = logging.get_logger("transformers.strata")  # only transformers' own loggers reach its handler

# Up to 5.23, transformers says `past_key_values` for `cache`, in arguments and in outputs.
CACHE_KEY = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)
_REPLY_HEADER = 16  # tokens at the end of a prompt, within which a template begins the reply
_LONG_PROMPT = 512  # tokens, beside which one more call costs little, should nobody take the returned cache
_DECODING_KEYS = frozenset({CACHE_KEY, "position_ids", "attention_mask", "use_cache", "logits_to_keep", "plan"})


def _meet_prompt(input_ids: torch.Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any]) -> int:
    """Take a reused cache back to where it parts from the prompt. Returns the prompt's columns that it then lacks."""
    cache, mask, embeds = (model_kwargs.get(key) for key in (CACHE_KEY, "attention_mask", "inputs_embeds"))
    # Beside a mask for the whole text, the ids may be only its end. A mask of ones is dropped, but its positions stay.
    given = (input_ids if embeds is None else embeds, mask, model_kwargs.get("position_ids"))
    total = max(tensor.shape[1] for tensor in given if tensor is not None)
    if cache is None or not (seen := cache.get_seq_length()):
        return total
    # Whatever an assistant drafts is checked anyway, and `forward` refuses other rows.
    is_compared = embeds is None and not generation_config.is_assistant and cache.batch_size == len(input_ids)
    first = total - input_ids.shape[1]
    shared = min(cache.shared_columns(input_ids, mask, first) if is_compared else seen, total - 1)
    if shared == seen:
        return total - seen
    kept = cache.reachable(shared)
    if not is_compared or kept < first or (cache.history.tokens[:, kept:shared] == UNKNOWN_TOKEN).any():
        raise StrataError(
            f"The cache holds {seen} tokens, and the prompt of {total} does not continue them after column {shared}. "
            "To go back, `generate` needs the ids of the whole text, in as many rows. Or use a new cache."
        )
    if cache.graphs and any(cache.graphs):
        raise StrataError(
            f"The cache holds a graph of its {seen} tokens, and the prompt of {total} does not continue them after "
            f"column {shared}. Use a new cache, with the graph of this text."
        )
    cache.go_back(kept)
    return total - kept


def _restore_columns(input_ids: torch.Tensor, generation_config: GenerationConfig, unseen: int) -> list[int]:
    """Where the next prompt is likely to part from this one, counted from the first of its `unseen` columns.

    That is just before its end if the reply is regenerated or rewritten, and where the last turn begins if that is
    edited. Many templates end every turn with an end token.
    """
    last, end_tokens = max(unseen - _REPLY_HEADER, 0), generation_config.eos_token_id
    ends = torch.as_tensor([] if end_tokens is None else end_tokens, dtype=input_ids.dtype, device=input_ids.device)
    turns = torch.isin(input_ids[:, -unseen:][:, :last], ends).any(0).nonzero()[:, 0].tolist()
    return sorted({0, *turns[-2:], last})


def _compiles(generation_config: GenerationConfig) -> bool:
    return generation_config.compile_config is not None and not generation_config.disable_compile


def _keeps_restore_points(cache: Any, generation_config: GenerationConfig, unseen: int) -> bool:
    """Only a cache that the caller will see again does. An assistant's is taken back by `crop`."""
    is_returned = generation_config.return_dict_in_generate and unseen >= _LONG_PROMPT
    is_kept = getattr(cache, "_is_user_defined", False) or is_returned
    return bool(cache is not None and is_kept and not generation_config.is_assistant and cache.needs_restore_points)


def _ends_in_padding(mask: torch.Tensor | None) -> bool:
    return mask is not None and not mask[:, -1].all()


def _read_in_chunks(model: Callable[..., Any], inputs: dict[str, Any], size: int | None, points: Sequence[int]) -> Any:
    """The last chunk's output, with the logits of each row's last real token, in whichever chunk that stands.

    The cache gets a restore point before each of the columns `points`.
    """
    name = "inputs_embeds" if inputs.get("input_ids") is None else "input_ids"
    (batch, width), mask = inputs[name].shape[:2], inputs.get("attention_mask")
    real = inputs[name].new_ones(batch, width, dtype=torch.bool) if mask is None else mask[:, -width:].bool()
    last, logits = real.cumsum(1).argmax(1, keepdim=True), None
    for start, end in pairwise(sorted({*range(0, width, size or width), *points, width})):
        if start in points:
            inputs[CACHE_KEY].add_restore_point()
        keys = [key for key in (name, "position_ids", "token_type_ids") if inputs.get(key) is not None]
        chunk = inputs | {key: inputs[key][:, start:end] for key in keys}
        chunk |= {"logits_to_keep": (last - start).clamp(0, end - start - 1), "draft_tokens": 1, "return_dict": True}
        if mask is not None:
            chunk["attention_mask"] = mask[:, : mask.shape[1] - width + end]
        outputs = model(**chunk)
        is_reached = (last >= start)[..., None].to(outputs.logits.device)
        outputs.logits = logits = outputs.logits if logits is None else outputs.logits.where(is_reached, logits)
    return outputs


@contextmanager
def _kept_if_refused(cache: StrataCache) -> Iterator[None]:
    """Undo what `generate` has done to prepare the caller's cache, if it stops before its first step."""
    seen, rows, graphs, recording = cache.get_seq_length(), cache.batch_size, cache.graphs, cache.record_past
    try:
        yield
    except BaseException:
        if cache.get_seq_length() == seen and not cache.history.interrupted:
            if cache.batch_size != rows:
                cache.batch_select_indices(torch.arange(rows) * (cache.batch_size // rows))
            cache.graphs, cache.record_past = graphs, recording
        raise


def _take_graphs(model_kwargs: dict[str, Any], config: StrataConfig, batch: int, copies: int) -> Memories:
    """Check `graph=` against the whole prompt, once, and give each beam its row's.

    It leaves the keywords, which transformers would pass to every step and to an assistant model.
    """
    cache, mask = model_kwargs.get(CACHE_KEY), model_kwargs.get("attention_mask")
    held, cached = ((), ()) if cache is None else (cache.graphs, cache.history.counts)
    if (given := model_kwargs.pop("graph", None)) is None and not held:
        return ()
    if len(cached) > batch:  # the caller's cache has a row for each beam already
        given, batch, copies = [graph for graph in as_rows(given) for _ in range(copies)], batch * copies, 1
    lengths = [model_kwargs["position_ids"].shape[-1]] * batch if mask is None else mask[::copies].sum(1).tolist()
    return tuple(row for row in admit(given, held, config, cached or (0,) * batch, lengths) for _ in range(copies))


def compiled_for_static_steps(model: Callable[..., Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A call that gives static steps to `compiled`, always in the same shapes and strides, and others to `model`."""

    def call(**inputs: Any) -> Any:
        ids, cache = inputs.get("input_ids"), inputs.get(CACHE_KEY)
        if ids is None or cache is None or inputs.get("graph") is not None or not cache.takes_static_step(ids.shape[1]):
            return model(**inputs)
        for name in ("input_ids", "position_ids", "attention_mask"):
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][:, -1:].clone(memory_format=torch.contiguous_format)
        try:
            return compiled(**inputs)
        except KeyboardInterrupt:  # compiled code drops the mark that a step sets while it writes
            cache.mark_interrupted()
            raise

    return call


class StrataGenerationMixin(GenerationMixin):
    """`generate` inspects the signatures of some of these methods, so their overrides keep them with `wraps`."""

    config: StrataConfig
    new_cache: Callable[..., StrataCache]
    _has_said_reach = False

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        cache = passed_cache(kwargs.pop("cache", None), kwargs.pop("past_key_values", None))
        if cache is None:
            return super().generate(*args, **kwargs)
        check_cache(cache, self.config.plan_for(kwargs.get("plan")))
        with _kept_if_refused(cache):
            return super().generate(*args, **kwargs, **{CACHE_KEY: cache})

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Padding gets the position before it, since the first new token counts on from the last column."""
        return super()._prepare_position_ids_for_generation(*args, **kwargs).cummax(-1).values

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if generation_config.cache_implementation not in (None, "dynamic", "static"):
            raise StrataError(
                f"cache_implementation={generation_config.cache_implementation!r} cannot hold global and local "
                "heads apart. Leave it unset, or use 'static'."
            )
        if generation_config.assistant_early_exit is not None:
            raise StrataError(
                "assistant_early_exit is not supported: a plan and its cache cover every layer. Use "
                "prompt_lookup_num_tokens or assistant_model for drafts."
            )
        cache, plan = model_kwargs.get(CACHE_KEY), model_kwargs.get("plan")
        if cache is not None and generation_config.use_cache is False:
            raise StrataError("A cache was passed, but use_cache is False. Pass `use_cache=True`, or no cache.")
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        graphs = _take_graphs(model_kwargs, self.config, batch_size, copies)
        if cache is not None:
            cache._is_user_defined = True  # tells `generate` that the caller will see this cache again
            if copies > 1 and cache.batch_size == batch_size:
                cache.batch_repeat_interleave(copies)
        elif generation_config.use_cache is False:
            if graphs:
                model_kwargs["graph"] = [row and row.graph for row in graphs]
            return
        elif _compiles(generation_config) or generation_config.cache_implementation == "static":
            # In whole blocks, so that prompts of like length share one compilation.
            size = max(generation_config.max_cache_len or 0, -(-(max_cache_length + 1) // GROWTH_BLOCK) * GROWTH_BLOCK)
            cache = model_kwargs[CACHE_KEY] = self.new_cache(size, static=True, plan=plan)
        else:
            cache = model_kwargs[CACHE_KEY] = self.new_cache(generation_config.max_cache_len, plan=plan)
        cache.graphs, cache.record_past = graphs, bool(generation_config.is_assistant)
        cache.expected_tokens = 0 if generation_config.is_assistant else max_cache_length

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> bool:
        """Only on request, and then on any device."""
        if not _compiles(generation_config):
            return False
        if not hasattr(model_kwargs.get(CACHE_KEY), "next_column"):
            raise StrataError("compile_config needs a static cache: `model.new_cache(N, static=True)`, or none.")
        return True

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise StrataError("The paged cache of continuous batching cannot hold global and local heads apart.")

    @wraps(GenerationMixin.prepare_inputs_for_generation)
    def prepare_inputs_for_generation(
        self: Any, input_ids: torch.Tensor, next_sequence_length: int | None = None, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        cache: Any = kwargs.get(CACHE_KEY)
        positions: Any = kwargs.get("position_ids")
        tokens = (input_ids if positions is None else positions).shape[-1]
        if not self._has_said_reach and "plan" not in kwargs and (warning := self.config.reach_warning(tokens)):
            self._has_said_reach = True
            logger.warning(warning)
        is_next = next_sequence_length == 1 and not args and positions is not None and type(cache) is StrataCache
        if is_next and _DECODING_KEYS.issuperset(kwargs) and input_ids.device == self.device:
            # The general case asks each layer of the cache and more, at a tenth of a token's time in Python.
            return kwargs | {
                "input_ids": input_ids[:, -1:].contiguous(),
                "position_ids": positions[..., -1:].contiguous(),
            }
        # The first call of assisted decoding passes the whole text, whatever a reused cache has seen of it.
        if (
            kwargs.get("is_first_iteration")
            and cache is not None
            and getattr(cache, "record_past", False)  # `forward` refuses a stock cache
            and cache.get_seq_length()
            and positions is not None
            and positions.shape[-1] == input_ids.shape[-1]
        ):
            next_sequence_length = input_ids.shape[-1] - cache.get_seq_length()
        return super().prepare_inputs_for_generation(input_ids, next_sequence_length, *args, **kwargs)

    def _prefill(
        self: Any,
        input_ids: Any,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        is_first_iteration: bool = True,
    ) -> Any:
        """Versions of transformers chunk a prompt differently, and all read a right-padded row's logits at padding."""
        unseen, size = _meet_prompt(input_ids, generation_config, model_kwargs), generation_config.prefill_chunk_size
        if size is not None and (size < 1 or model_kwargs.get(CACHE_KEY) is None):
            raise StrataError(f"prefill_chunk_size must be at least 1, and needs use_cache=True; got {size}.")
        inputs = self.prepare_inputs_for_generation(
            input_ids, next_sequence_length=unseen, is_first_iteration=is_first_iteration, **model_kwargs
        )
        cache, points = inputs.get(CACHE_KEY), list[int]()
        if _keeps_restore_points(cache, generation_config, unseen):
            is_whole = generation_config.output_hidden_states or inputs.get("input_ids") is None
            points = [0] if is_whole else _restore_columns(input_ids, generation_config, unseen)
        if size is None and not points and not _ends_in_padding(inputs.get("attention_mask")):
            return self(**inputs, return_dict=True)
        outputs = _read_in_chunks(self, inputs, size, points)
        if points and cache.takes_static_step(1):
            to_come = cache.expected_tokens - cache.history.seen
            cache.prepare_to_go_back([count + to_come for count in cache.history.counts])
        return outputs

    def _get_candidate_generator(self: Any, *args: Any, **kwargs: Any) -> Any:
        """An assistant model gets a copy of the keywords, but has its own plan."""
        kwargs["model_kwargs"] = {name: value for name, value in kwargs["model_kwargs"].items() if name != "plan"}
        return super()._get_candidate_generator(*args, **kwargs)  # type: ignore[misc]

    def _read_to_last_restore_point(
        self: Any, input_ids: torch.Tensor, generation_config: GenerationConfig, kwargs: dict[str, Any], unseen: int
    ) -> None:
        """With drafts, transformers reads all the rest of the prompt in one call."""
        *points, last = _restore_columns(input_ids, generation_config, unseen)
        if last:
            inputs: dict[str, Any] = {
                key: kwargs.get(key) for key in (CACHE_KEY, "attention_mask", "position_ids", "plan")
            }
            inputs["input_ids"], end = input_ids, last - unseen
            for key, start in (("input_ids", -unseen), ("position_ids", -unseen), ("attention_mask", 0)):
                inputs[key] = None if inputs[key] is None else inputs[key][:, start:end]
            _read_in_chunks(self, inputs, None, points)
        kwargs[CACHE_KEY].add_restore_point()

    @wraps(GenerationMixin._assisted_decoding)
    def _assisted_decoding(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if _ends_in_padding(kwargs.get("attention_mask")):
            raise StrataError("Drafts cannot follow right padding. Leave it out, or set padding_side='left'.")
        generation_config, cache = kwargs["generation_config"], kwargs.get(CACHE_KEY)
        unseen = _meet_prompt(input_ids, generation_config, kwargs)
        if _keeps_restore_points(cache, generation_config, unseen) and kwargs.get("inputs_embeds") is None:
            self._read_to_last_restore_point(input_ids, generation_config, kwargs, unseen)
        try:
            return super()._assisted_decoding(input_ids, *args, **kwargs)  # type: ignore[misc]
        finally:
            # transformers leaves recording on, and a cache that is used again would then never evict.
            if cache is not None:
                cache.record_past = False
