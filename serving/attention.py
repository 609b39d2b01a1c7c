"""The worker's side: slabs that own the pages, and for each layer an attention that knows its heads' seats there."""

from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention

from strata.convert.ranks import heads_of_rank
from strata.kernels.pages import PagedLayer, PagedStep
from strata.serving.backends import PagedBackend, SlabBatch
from strata.serving.blocks import Reach, spec_of
from strata.serving.dispatch import choose_attention
from strata.serving.seating import seat_heads
from strata.serving.settings import logger, plan_of, sizing_of, stored_dtype
from strata.serving.slabs import find_layout


class Scoring(NamedTuple):
    scale: float
    softcap: float | None = None
    sink_logits: torch.Tensor | None = None  # [heads]: one more term in each softmax, as gpt-oss has


class _Slab(Attention):
    """It attends to nothing. For its sake the engine keeps a block table."""

    def __init__(self, spec: Any) -> None:
        super().__init__(1, 1, 1.0, prefix=f"slabs.{spec.number}", attn_backend=PagedBackend)
        self._spec = spec

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        return self._spec


class PagedAttention(Attention):
    """It takes the place of a layer's `Attention`, and owns no pages."""

    def __init__(self, slabs: "SlabLayers", index: int, repeats: int, scoring: Scoring) -> None:
        kv_heads = slabs.kv_heads(index)
        super().__init__(
            kv_heads * repeats,
            slabs.plan.layers[index].head_dim,
            scoring.scale,
            kv_heads,
            prefix=f"layers.{index}.paged_attention",
            kv_sharing_target_layer_name=slabs.layers[0].layer_name,
            attn_backend=PagedBackend,
            sinks=scoring.sink_logits,
        )
        self._given = slabs, index, scoring  # in a tuple, so that neither is listed as a part of this module

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Here the kernels are compiled, so that no request waits for that."""
        super().process_weights_after_loading(act_dtype)
        slabs, index, (scale, softcap, sink_logits) = self._given
        self.paged = PagedLayer(
            seat_heads(slabs.plan, slabs.layout, index, slabs.rank, slabs.dtype, slabs.device),
            repeats=self.num_heads // self.num_kv_heads,
            head_dim=self.head_size,
            dtype=slabs.dtype,
            scale=scale,
            softcap=softcap or None,
            sink_logits=None if sink_logits is None else sink_logits.detach(),
        )
        self._attend, reason = choose_attention(self.paged, slabs.device)
        if reason:
            logger.warning_once("Strata: Attention runs in plain torch, which is far slower, since %s.", reason)

    def attend(self, batch: SlabBatch, *states: torch.Tensor) -> None:
        """`states` are the query, the keys, the values and the output, each `[tokens, heads, head_dim]`."""
        if batch.step is None:
            batch.step = self._given[0].step(batch)
        self._attend(batch.step, *states)


class SlabLayers(nn.Module):
    """This rank's cache, as the engine sees it."""

    def __init__(self, vllm_config: Any) -> None:
        super().__init__()
        self.plan, self.dtype, self.sizing = plan_of(vllm_config), stored_dtype(vllm_config), sizing_of(vllm_config)
        self.rank, self.ranks = get_tensor_model_parallel_rank(), vllm_config.parallel_config.tensor_parallel_size
        self.device = torch.empty(0, device=vllm_config.device_config.device).device  # with its index
        self.layout = find_layout(self.plan, self.ranks, self.sizing)
        step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        reach = Reach.of(vllm_config.model_config.hf_config)
        self.layers = nn.ModuleList(
            _Slab(spec_of(self.layout, number, self.sizing, step_tokens, reach))
            for number in range(len(self.layout.slabs))
        )
        self._slabs: tuple[Any, ...] = tuple(self.layers)  # a tuple is quicker to go through in every step

    def kv_heads(self, layer: int) -> int:
        return len(heads_of_rank(self.plan.layers[layer].kv_heads, self.rank, self.ranks))

    def step(self, batch: SlabBatch) -> PagedStep:
        pages, batches = self._slabs[0].kv_cache, get_forward_context().attn_metadata
        assert all(slab.kv_cache.data_ptr() == pages.data_ptr() for slab in self._slabs), "slabs share their memory"
        tables = [batches[slab.layer_name].table for slab in self._slabs]
        sizes = [slab.block_size for slab in self.layout.slabs]
        return PagedStep(
            pages.view(len(pages), -1), tables, sizes, batch.query_starts, batch.lengths, batch.most_queries
        )
