"""The forms in which one set of weights is timed."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import CompileConfig

from strata.backend_strata import BackendReport
from strata.eval.kv_size import KVResult, kv_size
from strata.kernels.lookup import find_kernels
from strata.modeling_strata import StrataForCausalLM
from strata.plan_strata import Plan
from strata.sdpa_strata import without_cudnn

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
        """The Strata variants share one model, so each sets its attention for the length of a run."""
        with without_cudnn(), ExitStack() as stack:  # the stock model too, or it would be unfairly slow
            if self.plan is not None:
                config = self.model.config
                stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
                config._attn_implementation = self.attention or ("flex_attention" if self.is_compiled else "sdpa")
            if self.name == PLAIN:
                stack.enter_context(self.model.using_plain_torch())
            yield

    @property
    def options(self) -> dict[str, Any]:
        """For `generate`."""
        options: dict[str, Any] = {} if self.plan is None else {"plan": self.plan}
        if self.is_compiled:
            options["compile_config"] = CompileConfig(fullgraph=True, dynamic=False)
        return options

    @property
    def last_backend(self) -> BackendReport | None:
        return None if self.plan is None else self.model.explain_backend()

    def kv_bytes(self, batch: int, tokens: int) -> int:
        """Without spare slots."""
        return batch * self.kv.at(tokens).needed_bytes


def _steps(name: str, plan: Plan) -> dict[str, Plan]:
    """By their names: the plan's heads alone, then with its bits or FP8, and then with its sparse V."""
    steps = {name: plan.uncompressed()} if plan.has_local_heads or not plan.is_compressed else {}
    if plan.quantizer or plan.cache_dtype:
        bits = "{}/{} bits".format(*plan.default_bits) if plan.default_bits else "FP8"
        name += ", each head's bits" if plan.fields.head_bits else f", {bits}"
        steps[name] = plan.with_fields(sparse_v_threshold=0.0)
    if plan.sparse_v:
        steps[f"{name}, sparse V"] = plan
    return steps


def make_variants(
    model: StrataForCausalLM, stock: Any, plans: Mapping[str, Plan], context: int, compiled: bool = False
) -> list[Variant]:
    """Each differs from the one before in one thing: our cache, our kernels, a plan, its bits, and sparse V."""
    dense = next(iter(plans.values()), model.config.plan).dense()

    def size(plan: Plan) -> KVResult:
        return kv_size(model.config, plan, context, model.dtype)

    variants = [] if stock is None else [Variant(STOCK, stock, None, size(dense))]
    if compiled or find_kernels(model.device, model.dtype, 1) is not None:
        variants.append(Variant(PLAIN, model, dense, size(dense)))
    for name, plan in {DENSE: dense, **plans}.items():
        before = DENSE
        for label, step in _steps(name, plan).items():
            variants.append(Variant(label, model, step, size(step), compiled, before if step.is_compressed else None))
            before = label
    return variants


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def streamed_bytes(model: StrataForCausalLM) -> int:
    """The weights that a decoding step reads whole. Of the embeddings it reads only a row."""
    unread: list[torch.nn.Module] = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    unread += filter(None, [model.strata_model.graph_adapter])
    read = set(model.parameters()).difference(*(module.parameters() for module in unread))
    return sum(parameter.nbytes for parameter in read.union(model.get_output_embeddings().parameters()))
