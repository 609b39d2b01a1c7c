"""The engine's settings for a Strata model: those that the plugin sets, those that it refuses, and its notes."""

from typing import Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from strata.convert.ranks import Balance
from strata.errors_strata import StrataError
from strata.serving.backends import FP8
from strata.serving.limits import BLOCK_SIZE, check_servable
from strata.serving.slabs import Kind, Sizing, Slabs

logger = init_logger("vllm.strata")  # only the engine's own loggers reach its log


def _backend() -> Any:
    """Others keep state for the whole model's heads, or have not been checked on a slice of a slab."""
    if current_platform.is_cpu():
        return AttentionBackendEnum.CPU_ATTN
    if current_platform.is_cuda_alike():
        return AttentionBackendEnum.TRITON_ATTN
    raise StrataError(
        f"Strata's plugin has no attention backend for {current_platform.device_name}, only for CPUs, CUDA and ROCm. "
        "Use `strata serve --engine transformers`."
    )


def stock_backend() -> Any:
    return _backend().get_class()


def kernel_takes_heads(vllm_config: Any) -> bool:
    size = vllm_config.model_config.hf_config.head_size
    needs_32 = current_platform.is_cpu() and vllm_config.cache_config.cache_dtype in FP8
    return stock_backend().supports_head_size(size) and not (needs_32 and size % 32)


def sizing_of(vllm_config: Any) -> Sizing:
    block_size, context = vllm_config.cache_config.block_size, vllm_config.model_config.max_model_len
    return Sizing(block_size, context, vllm_config.max_in_flight_tokens)


def _fp8_types() -> set[torch.dtype]:
    if current_platform.is_cpu():
        return set(FP8.values()) if torch.cpu._is_avx512_supported() else set()
    return {current_platform.fp8_dtype()} & set(FP8.values())  # the Triton kernel reads every FP8 page as this


def _check_cache_dtype(vllm_config: Any) -> None:
    given, own = vllm_config.cache_config.cache_dtype, vllm_config.model_config.hf_config.cache_dtype
    if own and FP8.get(given) != getattr(torch, own):
        raise StrataError(
            f"This model was confirmed with a cache in {own} (its cache_dtype), but --kv-cache-dtype is {given}. "
            "Leave that flag out."
        )
    if given != "auto" and FP8.get(given) not in _fp8_types():
        usable = ", ".join(["auto", *(name for name, dtype in FP8.items() if dtype in _fp8_types())])
        way_out = "Use `strata serve --engine transformers`" if own else f"Give --kv-cache-dtype one of {usable}"
        raise StrataError(
            f"With a Strata model, {_backend().name} on this machine has no cache in {own or given}"
            f"{' (the cache_dtype of this model)' if own else ''}. {way_out}."
        )


def _unsupported_flags(vllm_config: Any) -> list[str]:
    parallel, cache, attention = vllm_config.parallel_config, vllm_config.cache_config, vllm_config.attention_config
    flags = {
        "--speculative-config": vllm_config.speculative_config,
        "--kv-transfer-config": vllm_config.kv_transfer_config,
        "--kv-offloading-size": cache.kv_offloading_size,
        "--enable-lora": vllm_config.lora_config,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo": parallel.enable_dbo,
        "--disable-hybrid-kv-cache-manager": vllm_config.scheduler_config.disable_hybrid_kv_cache_manager,
        "--disable-sliding-window": vllm_config.model_config.disable_sliding_window,
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        "--runner pooling": vllm_config.model_config.runner_type != "generate",
        f"an --attention-backend other than {_backend().name}": (
            attention.backend not in (None, _backend()) or attention.backend_per_kind
        ),
    }
    return [flag for flag, is_used in flags.items() if is_used]


def check_settings(vllm_config: Any) -> list[str]:
    """Refuse what would give other results than Strata's own model, or free no memory. Returns the notes."""
    config, context = vllm_config.model_config.hf_config, vllm_config.model_config.max_model_len
    notes = check_servable(config, vllm_config.cache_config.block_size)
    if flags := _unsupported_flags(vllm_config):
        raise StrataError(
            f"Strata's plugin does not support {' or '.join(flags)}. Start without that, or serve the dense model "
            "that `strata export` writes."
        )
    _check_cache_dtype(vllm_config)
    if config.position_embedding == "learned" and context > config.max_position_embeddings:
        raise StrataError(
            f"--max-model-len is {context}, but this model has positions for {config.max_position_embeddings} tokens. "
            "Give at most that."
        )
    if not kernel_takes_heads(vllm_config):
        notes.append(
            f"{_backend().name} has no kernel for heads of {config.head_size} dimensions in this cache, so all heads "
            "take a slower path, with the same results."
        )
    if note := Balance.of(config.plan, vllm_config.parallel_config.tensor_parallel_size, context).note:
        notes.append(note)
    return notes


def log_cache(vllm_config: Any, slabs: Slabs) -> None:
    sizing = sizing_of(vllm_config)
    dense = sum(len(part.heads) for part in slabs.places[0]) * sizing.blocks(Kind(None, 0))
    logger.info_once(
        "Strata: A request of %d tokens reserves %.0f%% of the cache that it would if every head kept every token. "
        "A lower --max-num-batched-tokens lowers what a window reserves.",
        sizing.context,
        100 * slabs.request_size(sizing) / dense,
    )


def configure(vllm_config: Any) -> None:
    """Once, while the engine's config is made, and so before any weights are read."""
    cache, own = vllm_config.cache_config, vllm_config.model_config.hf_config.cache_dtype
    if not cache.user_specified_block_size:
        cache.block_size, cache.user_specified_block_size = BLOCK_SIZE, True
    if own and cache.cache_dtype == "auto":
        cache.cache_dtype = next(name for name in reversed(FP8) if FP8[name] == getattr(torch, own))
    for note in check_settings(vllm_config):
        logger.warning("Strata: %s", note)
    vllm_config.attention_config.backend = _backend()  # also for the stock layers of a hosted model
