"""The worker's side: slabs that own the pages, and for each layer an attention that sends its heads to theirs."""

from dataclasses import fields
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import _encode_layer_name

from strata.serving.backends import gathering_backend, kernel_backend, slab_backend
from strata.serving.blocks import SinkWindowSpec
from strata.serving.gathering import Scoring
from strata.serving.limits import fits_blocks
from strata.serving.settings import kernel_takes_heads, sizing_of, stock_backend
from strata.serving.slabs import Kind, Part, Slabs


class _Heads(Attention):
    """A layer of the engine's, whose KV heads are of one kind."""

    def __init__(self, kind: Kind, **settings: Any) -> None:
        super().__init__(per_layer_sliding_window=kind.window and kind.window + kind.sinks, **settings)
        self.kind = kind

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        spec = super().get_kv_cache_spec(vllm_config)
        if self.kind.window is None:
            return spec
        stock = {field.name: getattr(spec, field.name) for field in fields(spec)}
        return SinkWindowSpec(**stock | {"sliding_window": self.kind.window, "sinks": self.kind.sinks})


class PartAttention(_Heads):
    """It owns no pages, but reads and writes a run of a slab's heads."""

    def __init__(self, kind: Kind, slab: str, offset: int, query_heads: list[int], **settings: Any) -> None:
        learned = settings.pop("sinks")
        super().__init__(kind, sinks=None if learned is None else learned.detach()[query_heads], **settings)
        self.kv_sharing_target_layer_name, self.offset = slab, offset
        self._learned = learned, query_heads  # in a tuple, so that it is not listed as a second parameter

    def process_weights_after_loading(self, *args: Any) -> None:
        learned, query_heads = self._learned
        if learned is not None:
            self.impl.sinks = learned.detach()[query_heads]
        super().process_weights_after_loading(*args)

    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        super().bind_kv_cache(kv_cache[:, self.offset : self.offset + self.num_kv_heads])

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """`[tokens, heads, head_dim]`. The stock one would not write, as it shares pages only with their writer."""
        output, name = query.new_empty(query.shape), _encode_layer_name(self.layer_name)
        written = torch.ops.vllm.unified_kv_cache_update(key, value, name)
        torch.ops.vllm.unified_attention_with_output(query, key, value, output, name, kv_cache_dummy_dep=written)
        return output


class SplitAttention(nn.Module):
    """It takes the place of a layer's `Attention`."""

    order: torch.Tensor
    restore: torch.Tensor

    def __init__(self, parts: dict[Part, PartAttention]) -> None:
        super().__init__()
        self.parts, self.sizes = nn.ModuleList(parts.values()), [len(part.heads) for part in parts]
        first, order = next(iter(parts.values())), [head for part in parts for head in part.heads]
        self.kv_heads, self.head_size = len(order), first.head_size
        self.group, self.has_sink = first.num_heads // first.num_kv_heads, first.has_sink
        self.is_in_order = order == sorted(order)
        self.register_buffer("order", torch.tensor(order), persistent=False)
        self.register_buffer("restore", self.order.argsort(), persistent=False)

    def _split(self, states: torch.Tensor, group: int) -> list[torch.Tensor]:
        states = states.reshape(-1, self.kv_heads, group, self.head_size)
        ordered = states if self.is_in_order else states.index_select(1, self.order)
        return [own.flatten(1, 2) for own in ordered.split(self.sizes, dim=1)]

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """`[tokens, heads * head_dim]`."""
        inputs = zip(self._split(query, self.group), self._split(key, 1), self._split(value, 1), strict=True)
        outputs = [part(*own) for part, own in zip(self.parts, inputs, strict=True)]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        output = output.view(-1, self.kv_heads, self.group * self.head_size)
        return (output if self.is_in_order else output.index_select(1, self.restore)).flatten(1)


def _slab_name(kind: Kind, index: int) -> str:
    return f"slabs_w{kind.window}_s{kind.sinks}.{index}"  # the engine wants exactly one number between dots


class SlabLayers(nn.Module):
    """This rank's cache, as the engine sees it."""

    def __init__(self, vllm_config: Any) -> None:
        super().__init__()
        config, self._cache_config = vllm_config.model_config.hf_config, vllm_config.cache_config
        self._backend, self._head_size = stock_backend(), config.head_size
        self._has_kernel = kernel_takes_heads(vllm_config)
        self.slabs = slabs = Slabs.of(config, vllm_config.parallel_config.tensor_parallel_size, sizing_of(vllm_config))
        self._places = slabs.places[get_tensor_model_parallel_rank()]
        common = self._settings(slabs.width, 1, 1.0) | {"attn_backend": slab_backend(self._backend)}
        self.layers = nn.ModuleList(
            _Heads(kind, prefix=_slab_name(kind, index), **common)
            for kind, count in slabs.counts.items()
            for index in range(count)
        )

    def _settings(self, kv_heads: int, group: int, scale: float) -> dict[str, Any]:
        sizes = {"num_heads": kv_heads * group, "num_kv_heads": kv_heads, "head_size": self._head_size}
        return sizes | {"scale": scale, "cache_config": self._cache_config}

    def parts(self, layer: int) -> list[Part]:
        return sorted((part for part in self._places if part.layer == layer), key=lambda part: part.heads)

    def attention(self, layer: int, group: int, scoring: Scoring) -> SplitAttention:
        """For a layer with `group` query heads to each KV head."""
        modules = {}
        for part in self.parts(layer):
            kind, heads, (slab, offset) = part.kind, part.heads, self._places[part]
            if self._has_kernel and fits_blocks(*kind, self._cache_config.block_size):
                backend = kernel_backend(self._backend, kind, len(heads))
            else:
                backend = gathering_backend(self._backend, kind)
            modules[part] = PartAttention(
                kind,
                _slab_name(kind, slab),
                offset,
                [head * group + member for head in heads for member in range(group)],
                prefix=f"layers.{layer}.attn_h{heads[0]}",
                attn_backend=backend,
                logits_soft_cap=scoring.softcap,
                sinks=scoring.sink_logits,
                **self._settings(len(heads), group, scoring.scale),
            )
        return SplitAttention(modules)
