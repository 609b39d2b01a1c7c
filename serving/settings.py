"""The engine's settings for a Strata model: those that the plugin sets, those that it refuses, and its notes."""

import copy
import sys
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from strata.convert.ranks import Balance
from strata.errors_strata import StrataError
from strata.plan_strata import Plan
from strata.quantization_strata import load_calibration
from strata.serving.limits import LARGEST_BLOCK, SMALLEST_BLOCK, check_servable
from strata.serving.slabs import Layout, Sizing, choose_chunk

logger = init_logger("vllm.strata")  # only the engine's own loggers reach its log

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_LARGEST_BLOCK = "strata_largest_block"  # in the additional config, since the engine overwrites its own block size


def _stock_backend() -> Any:
    """For the stock layers of a hosted model, until they are replaced. It takes every family's attention."""
    if current_platform.is_cpu():
        return AttentionBackendEnum.CPU_ATTN
    if current_platform.is_cuda_alike():
        return AttentionBackendEnum.TRITON_ATTN
    raise StrataError(
        f"Strata's plugin has no attention backend for {current_platform.device_name}, only for CPUs, CUDA and ROCm. "
        "Use `strata serve --engine transformers`."
    )


def plan_of(vllm_config: Any) -> Plan:
    """With its calibration read. The engine's own config keeps only the hash, since it is hashed and printed."""
    model = vllm_config.model_config
    config = copy.copy(model.hf_config)
    load_calibration(config, revision=model.revision, token=model.hf_token)
    return config.plan


def stored_dtype(vllm_config: Any) -> torch.dtype:
    """Of the exact tokens."""
    return FP8.get(vllm_config.cache_config.cache_dtype, vllm_config.model_config.dtype)


def sizing_of(vllm_config: Any) -> Sizing:
    scheduler = vllm_config.scheduler_config
    cap = 0 if scheduler.long_prefill_token_threshold_adaptive else scheduler.long_prefill_token_threshold
    return Sizing(
        context=vllm_config.model_config.max_model_len,
        itemsize=stored_dtype(vllm_config).itemsize,
        chunk=min(cap or scheduler.max_num_batched_tokens, scheduler.max_num_batched_tokens),
        steps=vllm_config.max_concurrent_batches,
        drafts=vllm_config.num_speculative_tokens,
        caches_prefixes=bool(vllm_config.cache_config.enable_prefix_caching),
        largest_block=vllm_config.additional_config[_LARGEST_BLOCK],
    )


def _check_cache(vllm_config: Any) -> None:
    given, plan = vllm_config.cache_config.cache_dtype, vllm_config.model_config.hf_config.plan
    if plan.cache_dtype and FP8.get(given) != getattr(torch, plan.cache_dtype):
        raise StrataError(
            f"This model was confirmed with a cache in {plan.cache_dtype} (its cache_dtype), but --kv-cache-dtype is "
            f"{given}. Leave that flag out."
        )
    if given != "auto" and plan.quantizer:
        raise StrataError(
            f"This model has a low-bit cache of its own, which does not go with --kv-cache-dtype {given}. Leave that "
            "flag out."
        )
    if given != "auto" and given not in FP8:
        raise StrataError(
            f"A Strata model has no cache in {given}. Give --kv-cache-dtype one of auto, {', '.join(FP8)}."
        )
    if (size := vllm_config.additional_config[_LARGEST_BLOCK]) % SMALLEST_BLOCK:
        raise StrataError(f"--block-size is {size}, but a Strata model needs a multiple of {SMALLEST_BLOCK}.")


def _unsupported_flags(vllm_config: Any) -> list[str]:
    parallel, cache, attention = vllm_config.parallel_config, vllm_config.cache_config, vllm_config.attention_config
    drafts = vllm_config.speculative_config
    flags = {
        "--speculative-config with a method other than ngram": drafts and drafts.method != "ngram",
        "--kv-transfer-config": vllm_config.kv_transfer_config,
        "--kv-offloading-size": cache.kv_offloading_size,
        "--enable-lora for a model with experts": vllm_config.lora_config and vllm_config.model_config.is_moe,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo": parallel.enable_dbo,
        "--disable-hybrid-kv-cache-manager": vllm_config.scheduler_config.disable_hybrid_kv_cache_manager,
        "--disable-sliding-window": vllm_config.model_config.disable_sliding_window,
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        "--runner pooling": vllm_config.model_config.runner_type != "generate",
        f"an --attention-backend other than {_stock_backend().name}": (
            attention.backend not in (None, _stock_backend()) or attention.backend_per_kind
        ),
    }
    return [flag for flag, is_used in flags.items() if is_used]


def check_settings(vllm_config: Any) -> list[str]:
    """Refuse what would give other results than Strata's own model, or free no memory. Returns the notes."""
    config, context = vllm_config.model_config.hf_config, vllm_config.model_config.max_model_len
    notes = check_servable(config)
    if flags := _unsupported_flags(vllm_config):
        raise StrataError(
            f"Strata's plugin does not support {' or '.join(flags)}. Start without that, or serve the dense model "
            "that `strata export` writes."
        )
    _check_cache(vllm_config)
    if config.position_embedding == "learned" and context > config.max_position_embeddings:
        raise StrataError(
            f"--max-model-len is {context}, but this model has positions for {config.max_position_embeddings} tokens. "
            "Give at most that."
        )
    if config.reach_warning(context):
        notes.append(
            f"This model's smaller cache was checked up to {config.verdict_reach} tokens, and longer requests may be "
            f"answered worse. --max-model-len {config.verdict_reach} refuses them."
        )
    if note := Balance.of(config.plan, vllm_config.parallel_config.tensor_parallel_size, context).note:
        notes.append(note)
    return notes


def log_cache(plan: Plan, layout: Layout, sizing: Sizing) -> None:
    dense = plan.dense().nbytes(sizing.context, torch.bfloat16)
    logger.info_once(
        "Strata: A request of %d tokens reserves %.1f%% of what the source's cache takes in 16 bits. Beside others it "
        "gets at most %d tokens a step (--long-prefill-token-threshold), and prefix hits are multiples of %d tokens.",
        sizing.context,
        100 * len(layout.places) * layout.request_bytes(sizing) / dense,
        sizing.chunk,
        layout.alignment,
    )


def _limit_chunks(vllm_config: Any, plan: Plan) -> None:
    """A window also holds the tokens in flight, so vLLM's own long chunks would cost much of the saving."""
    scheduler, sizing = vllm_config.scheduler_config, sizing_of(vllm_config)
    if scheduler.long_prefill_token_threshold or not scheduler.enable_chunked_prefill or plan.intact_tokens is None:
        return
    if vllm_config.model_config.original_max_model_len == -1:  # the context is then fitted to a lone request
        return
    is_asynchronous = scheduler.async_scheduling is not False and not current_platform.is_cpu()  # not yet settled
    ranks = vllm_config.parallel_config.tensor_parallel_size
    chunk = choose_chunk(plan, ranks, sizing._replace(steps=2 if is_asynchronous else 1))
    if chunk < min(scheduler.max_num_batched_tokens, sizing.context):
        scheduler.long_prefill_token_threshold = chunk


def _hide_llvmlite() -> None:
    """vLLM's CPU worker reads `vars()` of all that modules hold, and Numba's library answers with a function.

    So an engine could not start in a process that has run the CPU kernels, as an earlier engine there does.
    """
    if ffi := sys.modules.get("llvmlite.binding.ffi"):
        ffi.lib._fntab["__dict__"] = {}


def configure(vllm_config: Any) -> None:
    """Once, while the engine's config is made, and so before any weights are read."""
    cache, cache_dtype = vllm_config.cache_config, vllm_config.model_config.hf_config.cache_dtype
    largest = cache.block_size if cache.user_specified_block_size else LARGEST_BLOCK
    vllm_config.additional_config = vllm_config.additional_config | {_LARGEST_BLOCK: largest}
    if cache_dtype and cache.cache_dtype == "auto":
        cache.cache_dtype = next(name for name in reversed(FP8) if FP8[name] == getattr(torch, cache_dtype))
    for note in check_settings(vllm_config):
        logger.warning("Strata: %s", note)
    _limit_chunks(vllm_config, plan_of(vllm_config))
    vllm_config.attention_config.backend = _stock_backend()
    _hide_llvmlite()
