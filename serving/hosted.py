"""A hosted backbone: the model that vLLM would build for the source, with each layer's attention replaced."""

import copy
from typing import Any

from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.config import replace
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.model_executor.models.utils import extract_layer_index
from vllm.transformers_utils.config import patch_rope_parameters

from strata.errors_strata import StrataError
from strata.hosted_strata import stock_config_of
from strata.serving.attention import PagedAttention, Scoring, SlabLayers


def source_model_config(model_config: Any) -> Any:
    """The engine's `ModelConfig` as it would be for the source."""
    config, source = model_config.hf_config, copy.deepcopy(model_config)
    stock = stock_config_of(config)
    stock.architectures = [architecture := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[stock.model_type]]
    stock.strata_plan = config.plan.sha256  # compiled graphs are stored by this config, and depend on the plan
    patch_rope_parameters(stock)
    source.hf_config = source.hf_text_config = stock
    source.model_arch_config, source.is_submodel_config = source.get_model_arch_config(), True
    if hook := MODELS_CONFIG_MAP.get(architecture):
        hook.verify_and_update_model_config(source)
    return source


def _is_plain(stock: Any, kv_heads: int, head_size: int) -> bool:
    return (
        type(stock) is Attention
        and (stock.num_kv_heads, stock.head_size, stock.head_size_v) == (kv_heads, head_size, head_size)
        and (stock.attn_type, stock.kv_sharing_target_layer_name) == ("decoder", None)
        and stock.impl.alibi_slopes is None
    )


def build_hosted(vllm_config: Any, slabs: SlabLayers) -> nn.Module:
    config = vllm_config.model_config.hf_config
    source, cache = source_model_config(vllm_config.model_config), copy.copy(vllm_config.cache_config)
    cache.cache_dtype = "auto"  # the stock attention is replaced, and would refuse FP8 on many devices
    model = initialize_model(replace(vllm_config, model_config=source, cache_config=cache))
    waiting = {index for index, layer in enumerate(config.attention_layers) if layer.kv_heads}
    refusal = (
        f"vLLM's {type(model).__name__} does not give each layer of this {config.backbone_config['model_type']} model "
        "one plain attention, which the plan could be applied to. Use `strata serve --engine transformers`."
    )
    for name, stock in list(model.named_modules()):
        if not isinstance(stock, AttentionLayerBase):
            continue
        layer = extract_layer_index(name)
        kv_heads = slabs.kv_heads(layer)
        if layer not in waiting or not _is_plain(stock, kv_heads, config.head_size):
            raise StrataError(refusal)
        waiting.remove(layer)
        del vllm_config.compilation_config.static_forward_context[stock.layer_name]  # or it would get pages
        scoring = Scoring(stock.impl.scale, stock.impl.logits_soft_cap, stock.impl.sinks)
        model.set_submodule(name, PagedAttention(slabs, layer, stock.num_heads // kv_heads, scoring))
    if waiting:
        raise StrataError(refusal)
    return model
