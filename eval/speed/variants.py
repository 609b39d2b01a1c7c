"""The forms in which one set of weights is timed."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import CompileConfig

from strata.attention_strata import without_cudnn
from strata.configuration_strata import Compression
from strata.convert.plan import Plan
from strata.eval.kv_size import KVResult, kv_size
from strata.kernels_strata import find_kernels
from strata.modeling_strata import StrataForCausalLM

STOCK, PLAIN, DENSE = "stock", "dense, plain torch", "dense"


@dataclass(frozen=True)
class Variant:
    name: str
    model: Any
    plan: Plan | None  # None for the stock model
    kv: KVResult
    is_compiled: bool = False
    uncompressed: str | None = None  # the variant that differs from this one in a step of compression alone
    attention: str | None = None  # an `attn_implementation` in place of the usual one

    @contextmanager
    def active(self) -> Iterator[None]:
        """The Strata variants share one model, so each sets it up for the length of a run."""
        with without_cudnn(), ExitStack() as stack:  # the stock model too, or it would be unfairly slow
            if self.plan is not None:
                config = self.model.config
                stack.callback(Plan.of(config).apply, config)
                self.plan.apply(config)
                stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
                config._attn_implementation = self.attention or ("flex_attention" if self.is_compiled else "sdpa")
            if self.name == PLAIN:
                stack.enter_context(self.model.using_plain_torch())
            yield

    @property
    def options(self) -> dict[str, Any]:
        """For `generate`."""
        return {"compile_config": CompileConfig(fullgraph=True, dynamic=False)} if self.is_compiled else {}

    def kv_bytes(self, batch: int, tokens: int) -> int:
        """Without spare slots."""
        return batch * self.kv.bytes_at(tokens)[1]


def make_variants(
    model: StrataForCausalLM, stock: Any, plans: Mapping[str, Plan], context: int, compiled: bool = False
) -> list[Variant]:
    """Each differs from the one before in one thing: our cache, our kernels, a plan, its bits, and sparse V."""
    config, own = model.config, Plan.of(model.config)
    dense = Plan(config.resolve_modes(None), config.local_window, config.sink_tokens)

    def size(plan: Plan) -> KVResult:
        plan.apply(config)
        try:
            return kv_size(config, context, model.dtype)
        finally:
            own.apply(config)

    variants = [] if stock is None else [Variant(STOCK, stock, None, size(dense))]
    if compiled or find_kernels(model.device, model.dtype, 1) is not None:
        variants.append(Variant(PLAIN, model, dense, size(dense)))
    for name, plan in {DENSE: dense, **plans}.items():
        asked, before = plan.compression.resolved(plan.local_window), None
        steps = {name: Compression()} if plan.has_local_heads or not asked.is_compressed else {}
        if asked.is_quantized or asked.cache_dtype:
            bits = "each head's bits" if asked.head_bits else f"{asked.key_bits}/{asked.value_bits} bits"
            steps[name := f"{name}, {'FP8' if asked.cache_dtype else bits}"] = asked._replace(sparse_v_threshold=0.0)
        if asked.sparse_v_threshold:
            steps[f"{name}, sparse V"] = asked
        for label, compression in steps.items():
            step = replace(
                plan, compression=compression, calibration=plan.calibration if compression.is_quantized else None
            )
            baseline = (before or DENSE) if compression.is_compressed else None
            variants.append(Variant(before := label, model, step, size(step), compiled, baseline))
    return variants


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def streamed_bytes(model: StrataForCausalLM) -> int:
    """The weights that a decoding step reads whole. Of the embeddings it reads only a row."""
    unread: list[torch.nn.Module] = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    unread += filter(None, [model.strata_model.graph_adapter])
    read = set(model.parameters()).difference(*(module.parameters() for module in unread))
    return sum(parameter.nbytes for parameter in read.union(model.get_output_embeddings().parameters()))
