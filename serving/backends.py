"""The plugin's attention backend: the engine's batch as a `PagedStep`, for the paged kernels or for plain torch."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_layout import KVCacheLayout

from strata.kernels.pages import PagedStep
from strata.serving.dispatch import is_replayable


@dataclass
class SlabBatch:
    """The engine's own tensors, which stay at their addresses. Nothing is computed or copied on the host."""

    table: torch.Tensor
    query_starts: torch.Tensor
    lengths: torch.Tensor
    most_queries: int
    step: PagedStep | None = None  # the first layer leaves it here for the others


class _Builder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base
        super().__init__(*args, **kwargs)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """A launch's shape depends on the most queries of a request, and on no length."""
        can_replay = is_replayable(vllm_config.device_config.device, vllm_config.model_config.hf_config.head_size)
        return AttentionCGSupport.UNIFORM_BATCH if can_replay else AttentionCGSupport.NEVER

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> SlabBatch:
        batch, count = common_attn_metadata, common_attn_metadata.num_reqs
        starts, lengths = batch.query_start_loc[: count + 1], batch.seq_lens[:count]
        return SlabBatch(batch.block_table_tensor, starts, lengths, batch.max_query_len)


class _Impl(AttentionImpl):
    def __init__(self, num_heads: int, head_size: int, scale: float, *settings: Any, **extra: Any) -> None:
        self.num_heads, self.head_size, self.scale, self.kv_cache_dtype = num_heads, head_size, scale, "auto"

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: SlabBatch | None,
        output: torch.Tensor,
        **unused: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:  # there are no pages yet while the engine measures its memory
            return output.zero_()
        layer.attend(attn_metadata, query, key, value, output)
        return output


class PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.float16, torch.bfloat16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return _Impl

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """A page is one run of bytes, whose inside the plugin lays out itself."""
        return (KVCacheLayout.LBHNC,)
