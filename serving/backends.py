"""The engine's attention backend in three forms: for its own kernel, for the slow path, and for a slab."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from strata.serving import gathering
from strata.serving.sink_blocks import Chunk, chunks_of, move_sinks
from strata.serving.slabs import Kind

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class _OncePerBatch:
    """Parts with different numbers of heads have a builder each, and those are all given the same batch."""

    def __init__(self, prepare: Callable[[Any, Kind, int], Any]) -> None:
        self._prepare = prepare
        self._last: tuple[Any, Any, Any] = None, None, None

    def __call__(self, batch: Any, *settings: Any) -> Any:
        last_batch, last_settings, result = self._last
        if batch is not last_batch or settings != last_settings:
            self._last = batch, settings, (result := self._prepare(batch, *settings))
        return result


def _chunks(batch: Any) -> list[Chunk]:
    """The host's bound on the lengths is exact without speculative decoding, and spares a wait for the device."""
    lengths = batch.seq_lens if batch.seq_lens_cpu_upper_bound is None else batch.seq_lens_cpu_upper_bound
    return chunks_of(batch.query_start_loc_cpu.tolist(), lengths[: batch.num_reqs].tolist())


@_OncePerBatch
def _with_moved_sinks(batch: Any, kind: Kind, block_size: int) -> Any:
    if kind.window is None or not kind.sinks or not (chunks := _chunks(batch)):
        return batch
    starts, lengths, table = move_sinks(chunks, batch.block_table_tensor, kind.window, kind.sinks, block_size)
    return batch.replace(
        query_start_loc=starts.to(table.device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(table.device),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(lengths),
        max_query_len=int(starts.diff().max()),
        block_table_tensor=table,
        _num_computed_tokens_cache=None,
    )


@dataclass
class Gathers:
    gathers: list[gathering.Gather]


@_OncePerBatch
def _as_gathers(batch: Any, kind: Kind, block_size: int) -> Gathers:
    return Gathers(list(gathering.plan_gathers(_chunks(batch), batch.block_table_tensor, *kind, block_size)))


def _form(stock: Any, name: str, builder: type, impl: type | None = None) -> Any:
    """The engine gives the layers whose backends have one name a common builder."""
    classes = {"get_builder_cls": builder, "get_impl_cls": impl or stock.get_impl_cls()}
    return type(name, (stock,), {method: staticmethod(lambda own=own: own) for method, own in classes.items()})


@cache
def kernel_backend(stock: Any, kind: Kind, kv_heads: int) -> Any:
    stock_builder: Any = stock.get_builder_cls()
    stock_impl: Any = stock.get_impl_cls()

    class Builder(stock_builder):
        supports_update_block_table = False

        def __init__(self, kv_cache_spec: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(replace(kv_cache_spec, num_kv_heads=kv_heads), *args, **kwargs)  # the spec is the slab's

        @classmethod
        def get_cudagraph_support(cls, *args: Any, **kwargs: Any) -> Any:
            return AttentionCGSupport.NEVER  # each step has new tables, so attention stays outside the graphs

        def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
            batch = _with_moved_sinks(common_attn_metadata, kind, self.kv_cache_spec.block_size)
            return super().build(0, batch, fast_build)

    class Impl(stock_impl):
        def do_kv_cache_update(self, layer: Any, key: torch.Tensor, value: torch.Tensor, *place: torch.Tensor) -> None:
            if fp8 := FP8.get(self.kv_cache_dtype):  # the CPU kernel would round toward zero, with twice the error
                key, value = (gathering.to_fp8(states, fp8).to(states.dtype) for states in (key, value))
            super().do_kv_cache_update(layer, key, value, *place)

    return _form(stock, f"Kernel{kind}x{kv_heads}", Builder, Impl)


class _Idle(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Gathers:
        return Gathers([])


@cache
def slab_backend(stock: Any) -> Any:
    """A slab attends to nothing."""
    return _form(stock, "Slab", _Idle)


@cache
def gathering_backend(stock: Any, kind: Kind) -> Any:
    stock_impl: Any = stock.get_impl_cls()

    class Builder(_Idle):
        def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Gathers:
            return _as_gathers(common_attn_metadata, kind, self.kv_cache_spec.block_size)

    class Impl(stock_impl):
        def do_kv_cache_update(
            self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
        ) -> None:
            if kv_cache.numel():  # there are no pages yet while the engine measures its memory
                gathering.write(kv_cache, key, value, slot_mapping, FP8.get(self.kv_cache_dtype))

        def forward(
            self,
            layer: Any,
            query: torch.Tensor,
            key: torch.Tensor,
            value: torch.Tensor,
            kv_cache: torch.Tensor,
            attn_metadata: Gathers | None,
            output: torch.Tensor,
            **unused: Any,
        ) -> torch.Tensor:
            output.zero_()
            if attn_metadata is not None:
                scoring = gathering.Scoring(self.scale, self.logits_soft_cap, self.sinks)
                gathering.attend(query, kv_cache, attn_metadata.gathers, scoring, FP8.get(self.kv_cache_dtype), output)
            return output

    return _form(stock, f"Gathering{kind}", Builder, Impl)
