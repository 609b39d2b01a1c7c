"""One timed prefill or decode, through plain `generate`."""

import copy
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation import BaseStreamer

from strata.eval.speed.variants import Variant
from strata.generation_strata import CACHE_KEY


class _Clock(BaseStreamer):
    """Notes when the prompt and each new token arrive. They arrive on the host, so a GPU has finished them."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@dataclass(frozen=True)
class Prompted:
    """A cache, and its text with one more token."""

    ids: torch.Tensor
    cache: Any

    def repeated(self, batch: int) -> "Prompted":
        """A copy with its only row `batch` times."""
        cache = copy.deepcopy(self.cache)
        if batch > 1:
            cache.batch_repeat_interleave(batch)
        return Prompted(self.ids.repeat(batch, 1), cache)

    @property
    def cache_bytes(self) -> int:
        if hasattr(self.cache, "nbytes"):
            return self.cache.nbytes
        states = [state for layer in self.cache.layers for state in (layer.keys, layer.values)]
        return sum(state.untyped_storage().nbytes() for state in states)


def _generate(variant: Variant, ids: torch.Tensor, cache: Any, tokens: int) -> tuple[list[float], Prompted]:
    clock, model = _Clock(), variant.model
    own, model.generation_config = model.generation_config, GenerationConfig()  # no end token, and no penalties
    try:
        with variant.active():
            output = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=tokens,
                use_cache=True,
                streamer=clock,
                return_dict_in_generate=True,
                **({} if cache is None else {CACHE_KEY: cache}),
                **variant.options,
            )
    finally:
        model.generation_config = own
    assert len(clock.times) == tokens + 1
    return clock.times, Prompted(output.sequences, output[CACHE_KEY])


def time_prefill(variant: Variant, ids: torch.Tensor, room: int) -> tuple[float, Prompted]:
    """Tokens a second, until the first new token. `room` counts the tokens that the cache will take later."""
    with variant.active():
        cache = variant.model.new_cache(ids.shape[1] + room, fixed=True) if variant.is_compiled else None
    (start, first), prompted = _generate(variant, ids, cache, 1)
    return ids.numel() / (first - start), prompted


def time_decode(variant: Variant, prompted: Prompted, tokens: int) -> float:
    """Tokens a second over all rows, from the first new token to the last, so without the set-up of `generate`."""
    _, first, *_, last = _generate(variant, prompted.ids, prompted.cache, tokens)[0]
    return len(prompted.ids) * (tokens - 1) / (last - first)
