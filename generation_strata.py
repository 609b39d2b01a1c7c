"""What `generate` needs to work with a StrataCache."""

import copy
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch
from transformers import GenerationConfig, GenerationMixin

from .cache_strata import GROWTH_BLOCK, StaticStrataCache, StrataCache, check_cache
from .configuration_strata import StrataConfig
from .errors_strata import StrataError
from .graph_adapter_strata import Memories, admit, as_rows

# transformers 5.17 says `past_key_values` where 5.27 says `cache`, in arguments and in outputs.
CACHE_KEY = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


def _cached_prefix(model_kwargs: dict[str, Any]) -> int:
    """How much of the prompt a reused cache has seen. transformers would feed a fully cached prompt twice."""
    cache, positions = model_kwargs.get(CACHE_KEY), model_kwargs.get("position_ids")
    seen = 0 if cache is None else cache.get_seq_length()
    if seen and positions is not None and seen >= positions.shape[-1]:
        raise StrataError(
            f"The cache already holds {seen} tokens, and the prompt has {positions.shape[-1]}. "
            "`generate` takes the whole text, which must be at least one token longer than the cache."
        )
    return seen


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
        return compiled(**inputs)

    return call


class StrataGenerationMixin(GenerationMixin):
    """`generate` inspects the signatures of two of these methods, so their overrides keep them with `wraps`."""

    config: StrataConfig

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
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise StrataError(
                f"cache_implementation={generation_config.cache_implementation!r} cannot hold global and local "
                "heads apart. Leave it unset; `compile_config=CompileConfig()` gives compiled steps of a fixed shape."
            )
        if model_kwargs.get("cache") is not None and model_kwargs.get(CACHE_KEY) is None:
            model_kwargs[CACHE_KEY] = model_kwargs.pop("cache")
        if (cache := model_kwargs.get(CACHE_KEY)) is not None:
            check_cache(cache, self.config)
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
        elif generation_config.compile_config is not None and not generation_config.disable_compile:
            # In whole blocks, so that prompts of like length share one compilation.
            size = max(generation_config.max_cache_len or 0, -(-(max_cache_length + 1) // GROWTH_BLOCK) * GROWTH_BLOCK)
            cache = model_kwargs[CACHE_KEY] = StaticStrataCache(self.config, size)
        else:
            cache = model_kwargs[CACHE_KEY] = StrataCache(self.config, generation_config.max_cache_len)
        cache.graphs, cache.record_past = graphs, bool(generation_config.is_assistant)

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> bool:
        """Only on request, and then on any device."""
        if generation_config.compile_config is None or generation_config.disable_compile:
            return False
        if not hasattr(model_kwargs.get(CACHE_KEY), "commit_static"):
            raise StrataError("compile_config needs a static cache. Pass `model.new_cache(N, fixed=True)`, or none.")
        return True

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise StrataError("The paged cache of continuous batching cannot hold global and local heads apart.")

    @wraps(GenerationMixin.prepare_inputs_for_generation)
    def prepare_inputs_for_generation(
        self, input_ids: torch.Tensor, next_sequence_length: int | None = None, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        cache, positions = kwargs.get(CACHE_KEY), kwargs.get("position_ids")
        # The first call of assisted decoding passes the whole text, whatever a reused cache has seen of it.
        if (
            kwargs.get("is_first_iteration")
            and cache is not None
            and cache.record_past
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
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        seen, size = _cached_prefix(model_kwargs), generation_config.prefill_chunk_size
        if seen and size and CACHE_KEY != "cache":
            # transformers 5.17 would chunk from token 0. Feed all new chunks but the last, and leave it that one.
            mask, positions = model_kwargs["attention_mask"], model_kwargs["position_ids"]
            unseen = mask.shape[1] - seen
            *chunks, last = input_ids[:, -unseen:].split(size, dim=1)
            for chunk in chunks:
                start, seen = seen, seen + chunk.shape[1]
                self(chunk, mask[:, :seen], positions[:, start:seen], model_kwargs[CACHE_KEY], logits_to_keep=1)
            if input_ids.shape != mask.shape:  # the whole text it would cut down by itself
                input_ids = last
            generation_config = copy.copy(generation_config)
            generation_config.prefill_chunk_size = None
        return super()._prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]

    @wraps(GenerationMixin._assisted_decoding)
    def _assisted_decoding(self, *args: Any, **kwargs: Any) -> Any:
        _cached_prefix(kwargs)
        try:
            return super()._assisted_decoding(*args, **kwargs)  # type: ignore[misc]
        finally:
            # transformers leaves recording on, and a cache that is used again would then never evict.
            if (cache := kwargs.get(CACHE_KEY)) is not None:
                cache.record_past = False
